"""Finds a critic that learns actions on one scale, and is asked about them on another."""

from collections import Counter

import numpy as np
import torch

from workbench.core.checks import Check
from workbench.watching.backends.torch.tape import Entry
from workbench.watching.events import on
from workbench.watching.learning import alignment
from workbench.watching.learning.accusing import Fault, LearningRule
from workbench.watching.learning.blame import Blame
from workbench.watching.learning.graph import Graph, numbers
from workbench.watching.learning.reader import UpdateRead
from workbench.watching.learning.reading import raw_forms
from workbench.watching.learning.stores import Stores
from workbench.watching.sites import Site

SCALE = Check(
    code="data.action-scale",
    severities=("error", "warning"),
    commands=("watch",),
    summary="A critic learns actions on one scale, and the actor asks it on another.",
    explanation="""
        The range of the actor's squashed actions, where they go into the critic, is compared with
        that of the stored ones: the environment's bounds, on the scale that the stored actions have
        against those it was given. They must differ by a factor of 1.4 or more. It is an error if
        the policy's own stored actions lie outside the actor's range, and otherwise a warning.
    """,
    bad="""
        buffer.add(obs, 2.0 * action, ...)
        actor_loss = -critic(obs, actor(obs)).mean()
    """,
    good="""
        buffer.add(obs, action, ...)
        actor_loss = -critic(obs, actor(obs)).mean()
    """,
    unchecked="no critic was seen to take both logged actions and an actor's squashed ones",
)

_APART = 1.4


class ActionScale(LearningRule):
    """Compares the two ranges, in the first number of the action."""

    checks = (SCALE,)

    def setup(self) -> None:
        self._stored: tuple[float, float, float] | None = None
        """Half the width of the stored actions' range, their scale against the environment's, and
        the largest that the policy chose."""
        self._asked: dict[str, tuple[float, Site]] = {}
        self._votes: Counter[bool] = Counter()

    @on(UpdateRead)
    def see_update(self, update: UpdateRead) -> None:
        rows, graph = update.rows, update.reading.graph
        if rows is None or self._votes[False] >= 8 or update.reading.choices:
            return
        for regression in update.reading.regressions[:1]:
            if given := rows.action_given_to(regression.prediction):
                keys = rows.row_keys(regression.prediction, given[0].shape[:-1].numel())
                self._see_stored(update, given[0], keys)
            self._see_asked(update, "target", regression.target)
        if not update.reading.regressions:
            self._see_asked(update, "actor", graph.update.loss)
        if self._stored and "actor" in self._asked:
            self._judge(update.blame())

    def _see_stored(self, update: UpdateRead, actions: torch.Tensor, keys: object) -> None:
        log, stored = update.log, numbers(actions[..., 0])
        if stored is None or not isinstance(keys, np.ndarray) or len(keys) != len(stored):
            return
        pairs = log.find(keys).states
        played = log.transitions["action"][:, 0]
        fit = alignment.affine_fit(alignment.logged(log, pairs, played.__getitem__), stored)
        if fit is None or not len(pairs.at):
            return
        bounds = log.streams[log.transitions["stream"][pairs.at[0]]].bounds
        largest = np.nanmax(np.abs(played))
        is_clipped = (np.abs(played) == largest).sum() > 2
        if bounds or is_clipped:
            half = (bounds[1] - bounds[0]) / 2 if bounds else largest
            chosen = np.abs(played[log.transitions["acted"]]).max(initial=0) * abs(fit[0])
            self._stored = half * abs(fit[0]), fit[0], chosen if not fit[1] else 0.0

    def _see_asked(self, update: UpdateRead, role: str, output: torch.Tensor) -> None:
        graph = update.reading.graph
        given = update.rows.action_given_to(output) if update.rows else None
        if given and (half := _half_range(graph, given[0])):
            layers = [
                e for e in graph.entries if e.index in graph.layers and e.index >= given[1].index
            ]
            site = (
                update.calls.caller_of(layers[0], given[1], graph.update.site)
                if layers
                else given[1].site
            )
            scaler = graph.maker(given[0], given[1])
            is_apart = scaler and scaler.op.name != "tanh" and scaler.site.module is None
            self._asked[role] = half, scaler.site if scaler and is_apart else site

    def _judge(self, blame: Blame) -> None:
        assert self._stored is not None
        half, scale, chosen = self._stored
        odd = {
            role: asked
            for role, asked in self._asked.items()
            if not 1 / _APART < asked[0] / half < _APART
        }
        self._votes[bool(odd)] += 1
        self.mark_checked()
        if not odd or self._votes[True] < 2:
            return
        role, (asked, site) = list(odd.items())[-1]
        message = (
            f"The critic learns actions within ±{half:.3g}, but the {role} asks it about actions "
            f"within ±{asked:.3g}. The stored actions are {scale:.3g} times those that the "
            "environment got."
        )
        fix = "Store the action on the actor's own scale, and rescale it only for the environment."
        fault = Fault(
            SCALE,
            "scale",
            message,
            fix,
            site,
            severity="error" if chosen > 1.2 * asked else "warning",
        )
        if len(odd) == len(self._asked) > 1 or (len(self._asked) == 1 and asked < half):
            fault.locate = lambda blame: Stores(blame).of("action")
        self.accuse(fault, blame)


def _half_range(graph: Graph, actions: torch.Tensor) -> float | None:
    """For actions that are a tanh, shifted and scaled."""
    squashed = raw_forms(graph, actions)[-1]
    maker: Entry | None = graph.tape.maker(squashed)
    if maker is None or maker.op.name != "tanh" or graph.tape.is_made_up(squashed):
        return None
    inner, outer = numbers(squashed.reshape(actions.shape)[..., 0]), numbers(actions[..., 0])
    if inner is None or outer is None or inner.std() < 1e-5:
        return None
    return abs(float(np.polyfit(inner, outer, 1)[0]))
