"""Gives phases to the statements of a function in which the training loop runs.

The hooks show which statements step an environment, and which update. The rest follows from the
flow of data: the policy is what computes the action, and the update begins with what feeds it.
"""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from workbench.reporting.profiled import POLICY, UPDATE
from workbench.timing.profile.source import Statement, overlap


@dataclass
class Seen:
    """The statements of one function beneath which the run has seen each thing happen."""

    steps: set[Statement] = field(default_factory=set)
    single_steps: set[Statement] = field(default_factory=set)
    """Those of `steps` that make one step, and not a loop of them."""
    resets: set[Statement] = field(default_factory=set)
    updates: set[Statement] = field(default_factory=set)
    acts: set[Statement] = field(default_factory=set)
    """A loop of forward passes that never updates, in a script whose environment is unknown."""
    direct: set[Statement] = field(default_factory=set)
    """Those of `steps` and `updates` that make the very call."""

    @property
    def rollouts(self) -> set[Statement]:
        return self.steps | self.acts


def _holding(statements: Iterable[Statement]) -> set[Statement]:
    return {outer for each in statements for outer in each.around()}


class Flow:
    """The phases of one function's statements. One that has none is not policy or update."""

    def __init__(self, function: Statement, seen: Seen, is_in_cycle: bool, learns: bool) -> None:
        """It `is_in_cycle` if a loop that steps an environment calls it. Unless the thread `learns`
        through torch, its updates are looked for.
        """
        self._function, self._seen, self._is_in_cycle = function, seen, is_in_cycle
        self._rollouts = _holding(seen.rollouts)
        self._step_loops = {each.loop for each in seen.single_steps}
        self._phases: dict[Statement, str] = {}
        self._for_the_policy = {name for step in seen.steps for name in step.arguments}
        """The variables from which actions are computed."""
        self._updates = _holding(seen.updates)
        for step in seen.single_steps:
            self._find_policy(step)
        if not learns:
            self._updates = _holding(self._changes_of_policy())
        self._find_updates(function)
        for each in function.children if seen.steps else ():
            if isinstance(each.node, ast.Return) and any(step.loop for step in seen.steps):
                self._find_feeders(each)  # A rollout's function may hand back its advantages.

    def phase_of(self, statement: Statement) -> str | None:
        return next((self._phases[s] for s in statement.around() if s in self._phases), None)

    def is_in_cycle(self, statement: Statement) -> bool:
        """Whether a loop repeats it, and environment steps with it."""
        loops = (each for each in statement.around() if each.is_loop)
        return self._is_in_cycle or not self._rollouts.isdisjoint(loops)

    def is_at_every_step(self, statement: Statement) -> bool:
        return statement.loop in self._step_loops

    def _find_policy(self, step: Statement) -> None:
        """From the first statement that feeds the action up to the step, in this turn of the loop.

        After the last such, those that use its results or the environment only store or show them.
        """
        wanted, others = set(step.arguments), self._rollouts | self._updates
        others |= _holding(self._seen.resets)
        passed = list(takewhile(lambda each: each not in others, step.earlier(step.loop)))
        feeders = [at for at, each in enumerate(passed) if self._feeds(each, wanted)]
        if feeders:
            policy = passed[feeders[0] : feeders[-1] + 1]
            results = step.reads.union(*(each.binds for each in policy))
            policy += [each for each in passed[: feeders[0]] if not overlap(each.reads, results)]
        else:  # The turn before may have chosen it.
            turn = reversed(step.loop.children) if step.loop else ()
            later = (each for each in turn if each.lines[0] > step.lines[0] and each not in others)
            plain = (each for each in later if not (each.blocks or each.binds & each.reads))
            policy = [each for each in plain if self._feeds(each, wanted, also_fills=False)]
        self._phases |= dict.fromkeys(policy, POLICY)
        self._for_the_policy |= wanted

    @staticmethod
    def _feeds(statement: Statement, wanted: set[str], also_fills: bool = True) -> bool:
        """Whether it gives a value to a `wanted` variable. If so, what it reads is wanted next."""
        changed = statement.binds | (statement.fills if also_fills else set())
        if statement.is_loop and also_fills:
            changed |= statement.hands_over
        if not overlap(changed, wanted):
            return False
        if not statement.blocks:
            wanted -= statement.binds
        wanted |= statement.reads
        return True

    def _find_updates(self, holder: Statement) -> None:
        for block in holder.blocks:
            previous: int | None = None
            for at, each in enumerate(block):
                if each in self._rollouts:
                    previous = None
                    self._find_updates(each)
                elif each in self._updates and not self._is_one_update(each):
                    self._find_updates(each)
                elif each in self._updates:
                    between = [] if previous is None else block[previous + 1 : at]
                    self._phases |= dict.fromkeys(between, UPDATE)
                    self._take_update(each)
                    self._find_feeders(each)
                    previous = at

    def _is_one_update(self, statement: Statement) -> bool:
        """Outside a cycle of rollouts, a block that updates may be all of training, with logs."""
        return self.is_in_cycle(statement) or not statement.blocks or self._is_the_call(statement)

    def _take_update(self, statement: Statement) -> None:
        if self._is_the_call(statement):
            self._phases[statement] = UPDATE
        elif isinstance(statement.node, ast.If):  # It decides when to learn, and often logs after.
            for block in statement.blocks:
                if updating := [at for at, each in enumerate(block) if each in self._updates]:
                    self._phases |= dict.fromkeys(block[: updating[-1]], UPDATE)
                    self._take_update(block[updating[-1]])
        elif self.is_in_cycle(statement) and not self._also_acts(statement):
            self._phases[statement] = UPDATE

    def _also_acts(self, statement: Statement) -> bool:
        """An agent's one call may both learn and choose the next action."""
        actions = (name for step in self._seen.single_steps for name in step.arguments)
        return not statement.blocks and not statement.binds.isdisjoint(actions)

    def _is_the_call(self, statement: Statement) -> bool:
        return statement in self._seen.direct

    def _find_feeders(self, update: Statement) -> None:
        """If an update is written out in the loop, all between its statements belongs to it."""
        wanted, passed, fed = set(update.reads), [], 0
        is_written_out = self._is_the_call(update)
        for each in update.earlier(update.loop):
            if each in self._rollouts or each in self._updates:
                break
            if self._phases.get(each) != POLICY:
                passed.append(each)
                if self._feeds(each, wanted, not self.is_at_every_step(each)):
                    self._phases[each], fed = UPDATE, len(passed)
        self._phases |= dict.fromkeys(passed[: fed * is_written_out], UPDATE)

    def _changes_of_policy(self) -> list[Statement]:
        """Finds the statements that change, by what the environment gave, what the policy reads."""
        results = {name for step in self._seen.steps for name in step.binds}
        others = [each for each in self._function.walk() if each not in self._rollouts]
        derived: set[str] = set()
        more = results
        while not more <= derived:
            derived |= more
            readers = (each for each in others if overlap(each.reads, derived))
            more = {name for s in readers for name in s.binds | s.fills | s.hands_over}
        found = []
        for each in others:
            if each.blocks or self.phase_of(each) or not self.is_in_cycle(each):
                continue
            in_place = each.fills | each.hands_over | (each.binds & each.reads)
            changed = in_place if self.is_at_every_step(each) else in_place | each.binds
            changed = {name for name in changed - results if overlap([name], self._for_the_policy)}
            if changed and overlap(each.reads - changed, derived):
                found.append(each)
        return found
