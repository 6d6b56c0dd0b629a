"""Says to which phase each sampled stack of a thread belongs."""

from collections import defaultdict
from functools import cache

from workbench.reporting.profiled import ENVIRONMENT, OTHER, POLICY, UPDATE
from workbench.timing.profile.flow import Flow, Seen
from workbench.timing.profile.logs import Stack, Thread
from workbench.timing.profile.records import (
    ACTING,
    BACKWARD,
    LEARNING,
    OPTIMISING,
    RESETTING,
    STEPPING,
    UPDATING,
    Place,
    Role,
    Span,
)
from workbench.timing.profile.source import Statement, function_at

COMPILATION, WARMUP = "compilation", "warmup"
"""Time that is no phase's, wherever in the run it falls."""


@cache
def _statement(place: Place) -> Statement:
    return function_at(place.file, place.line).at(place.line)


def _function(statement: Statement) -> Statement:
    return [*statement.around()][-1]


def _statements(stack: Stack) -> list[Statement]:
    return [_statement(place) for place in stack if place.file]


def users_place(stack: Stack) -> Place | None:
    """Finds the user's innermost line, which is charged with the libraries beneath it."""
    return next((place for place in reversed(stack) if place.is_users), None)


class Phases:
    """Judges by all that has been seen of one thread so far."""

    def __init__(self, thread: Thread, learns: bool) -> None:
        """`learns` says whether any thread of the run updates through torch."""
        self._stacks, self._learns = thread.process.stacks, learns
        self._environments = {function_at(*place) for place in thread.process.environments}
        self._environments = {each for each in self._environments if each.lines.start}
        self._seen: defaultdict[Statement, Seen] = defaultdict(Seen)
        self._flows: dict[tuple[Statement, bool], Flow] = {}
        self._known: dict[tuple[Span, int | None], str] = {}
        sampled = {
            (span.state, at)
            for piece in thread.slices[1:]
            for span, at in piece.seconds
            if at is not None
        }
        self.lacks_source = False
        """Whether a function of the training loop could not be read."""
        for state, at in thread.callers:
            self._see_caller(state, self._stacks[at])
        stacks = [self._stacks[at] for state, at in sampled if state in (ACTING, LEARNING)]
        if not thread.counts["env_steps"]:
            for stack in stacks:
                self._see_acting(stack)
        over_weights = [stack for stack in stacks if any(p.role is Role.WEIGHTS for p in stack)]
        self._over_weights = {
            s for each in over_weights for s in _statements(each)[-1:] if s.is_loop
        }
        """The loops that go through a network's weights, as a target network's update does."""
        known = [self._stacks[at] for _, at in thread.callers] + over_weights
        self._files = {place.file for stack in known for place in stack} - {""}
        """Those of which something is known. A library has too many others to read them all."""
        self._files |= {file for file, _ in thread.process.environments}
        self._update_fields = {
            name
            for function, seen in self._seen.items()
            if seen.updates and not seen.rollouts
            for name in function.fields_read
        }

    def _see_caller(self, state: int, stack: Stack) -> None:
        is_single = state == STEPPING
        for depth, each in enumerate(reversed(_statements(stack))):
            if not each.parent:
                self.lacks_source |= not depth
                continue
            seen = self._seen[_function(each)]
            {STEPPING: seen.steps, RESETTING: seen.resets}.get(state, seen.updates).add(each)
            if is_single:
                seen.single_steps.add(each)
            if not depth and state != RESETTING:
                seen.direct.add(each)
            is_single = is_single and not each.loop

    def _see_acting(self, stack: Stack) -> None:
        roles = [place.role for place in stack]
        if Role.NETWORK in roles:
            callers = _statements(stack[: roles.index(Role.NETWORK)])
            if any(self._never_updates(each.loop) for each in callers):
                for each in callers:
                    if each not in self._seen[_function(each)].updates:
                        self._seen[_function(each)].acts.add(each)

    def _never_updates(self, loop: Statement | None) -> bool:
        return bool(loop and self._seen[_function(loop)].updates.isdisjoint(loop.walk()))

    def of(self, span: Span, at: int | None) -> str:
        """Gives a phase, `COMPILATION` or `WARMUP`, for the stack of this number."""
        if (span, at) not in self._known:
            stack = () if at is None else self._stacks[at]
            self._known[span, at] = (
                COMPILATION if self.is_compiling(at) else self._judge(span, stack)
            )
        return self._known[span, at]

    def is_compiling(self, at: int | None) -> bool:
        return at is not None and any(place.role is Role.COMPILES for place in self._stacks[at])

    def _judge(self, span: Span, stack: Stack) -> str:
        statements = _statements(tuple(place for place in stack if place.file in self._files))
        roles = {place.role for place in self._beneath_the_loop(stack)}
        if Role.IMPORTS in roles:
            return WARMUP
        if span.state <= RESETTING or not self._environments.isdisjoint(map(_function, statements)):
            return ENVIRONMENT
        if span.state == BACKWARD or span == (OPTIMISING, LEARNING):
            return UPDATE
        if Role.ASIDE in roles:
            return OTHER
        phase = self._by_flow(stack, span)
        if phase == UPDATE and self._learns and span.state == ACTING and span.then not in UPDATING:
            phase = None  # It might have fed an update, but none followed.
        if phase:
            return phase
        if Role.WEIGHTS in roles or any(self._over_weights & {*s.around()} for s in statements):
            return UPDATE
        if Role.NETWORK in roles:
            return UPDATE if span.then in UPDATING and not self._acts(statements) else POLICY
        is_inside = not stack and span.state in UPDATING and span.then in UPDATING
        return UPDATE if is_inside or span.state == OPTIMISING else OTHER

    def _beneath_the_loop(self, stack: Stack) -> Stack:
        """Leaves out what calls the training loop, which may be an import or a logger's sweep."""
        for at in reversed(range(len(stack))):
            place = stack[at]
            seen = place.file in self._files and self._seen.get(_function(_statement(place)))
            if seen and (seen.steps or seen.updates):
                return stack[at:]
        return stack

    def _acts(self, statements: list[Statement]) -> bool:
        return any(each in self._seen[_function(each)].acts for each in statements)

    def _by_flow(self, stack: Stack, span: Span) -> str | None:
        """Goes down the stack for as long as a statement calls code of several phases."""
        is_in_cycle = False
        for depth, place in enumerate(stack):
            if place.file not in self._files:
                continue
            function = _function(statement := _statement(place))
            if not (seen := self._seen.get(function)) or not (seen.steps or seen.updates):
                continue
            if (function, is_in_cycle) not in self._flows:
                flow = Flow(function, seen, is_in_cycle, self._learns)
                self._flows[function, is_in_cycle] = flow
            flow = self._flows[function, is_in_cycle]
            if phase := flow.phase_of(statement):
                return phase
            if statement in seen.steps and statement in seen.direct:
                return POLICY  # It computes the step's argument.
            if statement not in seen.steps and statement not in seen.updates:
                may_feed = span.then in UPDATING and not flow.is_at_every_step(statement)
                called = map(_function, _statements(stack[depth + 1 :]) if may_feed else ())
                if any(each.fields_set & self._update_fields for each in called):
                    return UPDATE  # It stores what the update reads, as advantages in a buffer.
                return UPDATE if _is_one_update(function, seen) else None
            is_in_cycle = flow.is_in_cycle(statement)
        return None


def _is_one_update(function: Statement, seen: Seen) -> bool:
    """Whether each call of the function makes an update, and does not act or loop over several."""
    is_plain = not seen.rollouts and seen.updates <= seen.direct
    return is_plain and bool(function.lines.start) and not any(s.loop for s in seen.updates)
