"""Says what kind of algorithm the script is, from the parts of its losses."""

from workbench.core.checks import Part
from workbench.watching.events import on
from workbench.watching.learning.bootstrap import take_apart
from workbench.watching.learning.graph import EXTREMES
from workbench.watching.learning.reader import UpdateRead
from workbench.watching.rule import Rule

_LOSSES: dict[Part, set[str]] = {
    "transitions": {"one-step", "distributional", "regression", "weights", "ratio"},
    "bootstrap": {"one-step", "distributional"},
    "returns": {"regression", "weights", "ratio"},
    "q-function": {"values", "distributional", "actor"},
    "policy": {"weights", "ratio", "actor"},
    "ratio": {"ratio"},
}
"""The parts of a script, each with the signs in its losses that show it."""


class Algorithm(Rule):
    """Makes no finding. It gives the first sentence of what the report understood."""

    def setup(self) -> None:
        self._parts: set[str] = set()
        self._updates = 0

    @on(UpdateRead)
    def see_update(self, update: UpdateRead) -> None:
        self._updates += 1
        if self._updates > 64:
            return
        reading, graph, parts = update.reading, update.reading.graph, self._parts
        for regression in reading.regressions[:2]:
            parts.add("one-step" if take_apart(graph, regression) else "regression")
        for weighting in reading.weightings[:1]:
            parts.add("ratio" if weighting.ratio else "weights")
            extremes = graph.paths(weighting.entry, lambda link: link.entry.op.name in EXTREMES)
            if weighting.ratio and any(extremes):
                parts.add("clip")
        for choice in reading.choices[:2]:
            parts.add("discrete" if choice.is_discrete else "continuous")
            if not choice.of_policy:
                parts.add(
                    "distributional"
                    if choice.output.dim() == 3 and not parts & {"one-step", "regression"}
                    else "values"
                )
        if not (reading.regressions or reading.weightings) and parts & {"one-step", "regression"}:
            fed = [
                e
                for e in graph.differentiated
                if e.op.name == "cat" and any(graph.from_network(r, e) for r in e.inputs)
            ]
            if fed and graph.update.loss.numel() == 1:
                parts |= {"actor", "continuous"} | ({"entropy"} if reading.densities else set())
        if (
            any(entry.op.name == "embedding" for entry in graph.differentiated)
            and not update.log.streams
        ):
            parts.add("tokens")
        name, words = _describe(parts, has_environment=bool(update.log.streams))
        self.understanding.say("algorithm", words, name=name)
        self.understanding.parts -= set(_LOSSES)
        self.understanding.parts |= _to_be_checked(parts) if name or update.log.streams else set()


def _to_be_checked(parts: set[str]) -> set[Part]:
    found = {part for part, signs in _LOSSES.items() if parts & signs}
    if "tokens" in parts:
        found.discard("transitions")
    if "bootstrap" in found:  # The policy's weights are then that critic's errors.
        found.discard("returns")
    return found


def _describe(parts: set[str], has_environment: bool) -> tuple[str | None, str]:
    has_critic = bool(parts & {"one-step", "regression"})
    actions = (
        " of tokens"
        if "tokens" in parts
        else next(
            (f", with {kind} actions" for kind in ("continuous", "discrete") if kind in parts), ""
        )
    )
    if "clip" in parts:
        name = "PPO" if has_critic or has_environment else "GRPO"
        what = f"a clipped policy gradient {'with' if has_critic else 'without'} a critic"
    elif parts & {"ratio", "weights"}:
        name = "A2C" if has_critic else "REINFORCE"
        what = f"a policy gradient {'with' if has_critic else 'without'} a critic"
    elif "actor" in parts:
        name = "SAC" if "entropy" in parts else "DDPG or TD3"
        what = "an actor that follows a critic's gradient" + ", and its entropy" * (
            "entropy" in parts
        )
    elif "values" in parts and has_critic:
        name, what = "DQN", "Q-learning"
    elif "distributional" in parts:
        name, what = "C51", "Q-learning of a categorical distribution"
    elif "one-step" in parts:
        name, what = "TD learning", "a critic of one-step targets"
    elif has_critic and has_environment:
        return None, "A network is fitted to targets, but no policy's loss was recognised."
    else:
        return (
            None,
            "No loss of reinforcement learning was recognised, so what the script learns "
            "from was not checked.",
        )
    return name, f"Like {name}: {what}{actions}."
