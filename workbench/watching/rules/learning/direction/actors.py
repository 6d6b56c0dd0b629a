"""Finds an actor whose loss lowers the critic that it follows."""

from collections import Counter
from collections.abc import Iterator

import torch

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.events import on
from workbench.watching.learning.accusing import Fault, LearningRule
from workbench.watching.learning.graph import Graph, Link, other_operand, slope
from workbench.watching.learning.reader import CriticUnderstood, UpdateRead
from workbench.watching.rules.learning.bonuses import BONUS
from workbench.watching.rules.learning.checks import DIRECTION
from workbench.watching.rules.learning.direction.signs import line_on


class Actors(LearningRule):
    """Follows each understood critic's output to the loss, in updates that do not train it."""

    checks = (DIRECTION,)

    def setup(self) -> None:
        self._critics: dict[int, int] = {}
        """By head: the sign with which it estimates the rewards."""
        self._votes: Counter[bool] = Counter()

    @on(CriticUnderstood)
    def see_critic(self, critic: CriticUnderstood) -> None:
        self._critics |= dict.fromkeys(critic.heads, critic.sign)

    @on(UpdateRead)
    def see_update(self, update: UpdateRead) -> None:
        if not (update.descent and self._critics):
            return
        pushes = list(self._pushes(update.reading.graph, update.descent))
        if not pushes:
            return
        raises = any(push > 0 for push, _ in pushes)
        self._votes[raises] += 1
        self.mark_checked()
        words = (
            f"The actor's loss {'raises' if raises else 'lowers'} the critic's value of its actions"
        )
        self.understanding.say("direction", f"{words}.")
        # An adversary lowers the critic that another actor raises.
        if self._votes[False] >= 2 and not self._votes[True]:
            message = (
                f"{words}. That critic estimates the rewards, so each step makes the policy worse."
            )
            fix = "An optimiser lowers the loss, so the actor's is −Q(s, π(s))."
            fault = Fault(
                DIRECTION, "lowers-critic", message, fix, line_on(pushes[0][1]), key="actor"
            )
            fault.severity, fault.explains = "error" if update.log.streams else "warning", (BONUS,)
            self.accuse(fault, update.blame())

    def _pushes(self, graph: Graph, descent: int) -> Iterator[tuple[int, list[Link]]]:
        for entry in (entry for entry in graph.entries if entry.index in graph.layers):
            signs = {self._critics.get(head, 0) for head in graph.heads(entry.outputs[0])}
            if len(signs) == 1 and (sign := signs.pop()) and (path := graph.path_to_loss(entry)):
                turn = path[-1].sign * slope(path[-1].entry, path[-1].read)
                if turn and _trains_policy(graph, entry, path):
                    yield -sign * turn * descent, path


def _trains_policy(graph: Graph, head: Entry, path: list[Link]) -> bool:
    """Whether the critic is given the policy's action, or its values are weighed by its odds."""
    factors = [other_operand(k.entry, k.read) for k in path if k.entry.op.name == "mul"]
    for odds in (f.detach() for f in factors if isinstance(f, torch.Tensor) and f.requires_grad):
        is_table = odds.dim() > 1 and odds.shape[-1] > 1
        return is_table and bool(((odds.sum(-1) - 1).abs() < 1e-2).all())
    joins = (e for e in graph.behind(head.outputs[0], past_layers=True) if e.op.name == "cat")
    return graph.gradient(head) is not None and any(
        read.requires_grad and graph.from_network(read, entry)
        for entry in joins
        for read in entry.inputs
    )
