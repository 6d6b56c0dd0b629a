"""Mystery mode: a sampler or a script with a hidden fault, to be diagnosed from the plots alone.

Until the diagnosis, the fault stays on the server: the job's controls are never sent.
"""

import secrets
from typing import Any, ClassVar, NamedTuple

import panel as pn
import panel_material_ui as pmui

from workbench.engine.pool import Engine
from workbench.lessons.experiments.settings import CorridorSettings
from workbench.lessons.parser import MYSTERY, SCRIPT_MYSTERY
from workbench.lessons.progress import UNDECIDED
from workbench.samplers.catalogue import BROKEN, PLAIN
from workbench.samplers.settings import RandomnessSettings, SamplerSettings
from workbench.views.common.stack import Stack
from workbench.views.common.text import Text
from workbench.views.lessons.controls import Action, Actions, Bookmark, choices_of
from workbench.views.lessons.experiments import RunningExperiment
from workbench.views.lessons.session import markdown

TELLS = {
    "shared-stream": "Streams: rows of the raster repeat, in stripes of full correlation.",
    "shifted-stream": "Streams: the raster runs in diagonals, each thread ahead of the last.",
    "related-streams": "Streams: beside the diagonal, pairs of threads correlate negatively.",
    "frozen-stream": "Streams: each row of the raster keeps one colour for ever.",
    "stale-stream": "Streams: the autocorrelation leaves its band at lag 1 alone.",
    "softmax-twice": "Frequencies: the bars are far flatter than the target.",
    "coarse-noise": "Frequencies: the rarest action is never drawn, and at last leaves its band.",
    PLAIN: "In both views everything stays within its band.",
}
_TABLE = "(.6, .3, .0981, .0019)"
_NOTHING = "Nothing is wrong"
_MOST_ROUNDS = 5000
_rounds: dict[tuple[str, str], tuple[str, int]] = {}
"""The fault and the seed of the latest rounds, by mystery and name, for a tab that reloads."""


class ScriptFault(NamedTuple):
    """A fault of the corridor's script: its name, how it shows, and the settings that plant it."""

    label: str
    tell: str
    settings: dict[str, str]


SCRIPT_FAULTS = {
    "unmasked": ScriptFault(
        "The target has no end mask",
        "Only the targets of terminated rows leave the line, and the values run away.",
        {"target": "unmasked"},
    ),
    "inverted": ScriptFault(
        "The end mask is inverted",
        "Rows that go on have targets of 0, and terminated ones bootstrap.",
        {"target": "inverted"},
    ),
    "timed-out": ScriptFault(
        "A time limit counts as an end",
        "Only the targets at a time limit leave the line, for 0, and the values sag.",
        {"target": "timed-out"},
    ),
    "present": ScriptFault(
        "The target bootstraps from the present state",
        "The buffer and the ends are right, yet no value leaves the cell that earns it.",
        {"target": "present"},
    ),
    "moved-first": ScriptFault(
        "The stored state is a step ahead",
        "Each row of the buffer starts in the cell that its step reached.",
        {"order": "moved-first"},
    ),
    "chosen-first": ScriptFault(
        "The stored action is a step ahead",
        "Each row of the buffer has the next step's action, so left and right are worth the same.",
        {"order": "chosen-first"},
    ),
    "healthy": ScriptFault(_NOTHING, "The buffer is right, and all dots lie on their lines.", {}),
}


class Mystery:
    """One hidden fault, or none, which the learner diagnoses from plots."""

    name: ClassVar[str]
    introduction: ClassVar[str]
    views: ClassVar[tuple[str, ...]]
    """The sets of plots. A tell that starts with one's name and a colon is seen there."""
    labels: ClassVar[dict[str, str]]
    """By fault: the diagnosis that names it."""
    tells: ClassVar[dict[str, str]]
    """By fault: how it shows."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._bookmark = engine, Bookmark(self.name)
        self._experiments: dict[str, RunningExperiment] = {}
        self._solved = self._tried = 0
        self._outcome, self.footer, introduction = Text("verdict"), Text("hint"), Text("lesson")
        introduction.show_elements(markdown(self.introduction))
        self._choices = choices_of(list(self.labels.values()))
        self._view = pmui.RadioButtonGroup(
            options=list(self.views), size="small", width=300, margin=(6, 8, 0, 8)
        )
        self._holder = Stack()
        parts = introduction, self._choices, self._outcome
        self.side = pn.Column(*parts, sizing_mode="stretch_width")
        switch = [self._view] if len(self.views) > 1 else []
        self.main = pn.Column(*switch, self._holder, sizing_mode="stretch_width")
        self._begin()

    def actions(self) -> Actions:
        onward = Action("That is my diagnosis", self._diagnose, self._choices.value != UNDECIDED)
        return {
            "onward": Action("Another mystery", self._begin) if self._answered else onward,
            "anew": Action("Clear the score", self._clear_score, self._tried > 0),
        }

    def refresh(self) -> None:
        if (stored := self._bookmark.news()) is not None:
            self._resume(stored)
        name = str(self._view.value)
        if name not in self._experiments:
            self._experiments[name] = self._open(name)
        experiment = self._experiments[name]
        experiment.shows_verdict = self._answered
        experiment.refresh()
        self._holder.show(experiment)
        if self._answered:  # A slow browser may have sent another choice after the diagnosis.
            self._choices.value = self._diagnosis
        self._choices.disabled = self._answered
        self.footer.show(f"You have solved {self._solved} of {self._tried}." * bool(self._tried))
        self._keep()

    def record(self) -> None:
        """Gives a download nothing, since the settings and findings would reveal the answer."""

    def close(self) -> None:
        while self._experiments:
            _, experiment = self._experiments.popitem()
            experiment.close()
            self._holder.forget(experiment)

    @property
    def _answered(self) -> bool:
        return self._diagnosis != UNDECIDED

    def _begin(self) -> None:
        # With a known seed, the plots could be matched against the Sampler view's.
        self._enter(secrets.token_hex(8), secrets.choice(list(self.labels)), secrets.randbits(63))
        _rounds[self.name, self._round] = self._fault, self._seed
        if len(_rounds) > _MOST_ROUNDS:
            del _rounds[next(iter(_rounds))]

    def _enter(self, name: str, fault: str, seed: int) -> None:
        self.close()
        self._round, self._fault, self._seed = name, fault, seed
        self._diagnosis = self._choices.value = UNDECIDED
        self._outcome.show("")

    def _open(self, name: str) -> RunningExperiment:
        raise NotImplementedError

    def _diagnose(self) -> None:
        self._solved, self._tried = self._solved + self._reveal(), self._tried + 1

    def _reveal(self) -> bool:
        """Takes the choice as the diagnosis, shows the answer, and says whether it was right."""
        self._diagnosis = self._choices.value
        right: bool = list(self.labels)[self._diagnosis] == self._fault
        headline = f"{'Right' if right else 'No'}: {self.labels[self._fault].lower()}."
        self._outcome.show_verdict("pass" if right else "warn", headline, self.tells[self._fault])
        # The other view would call this sampler healthy, right beside the answer.
        if (telling := self.tells[self._fault].partition(":")[0]) in self.views:
            self._view.value = telling
        return right

    def _clear_score(self) -> None:
        self._solved = self._tried = 0

    def _keep(self) -> None:
        """The browser gets the round's name, and its fault and seed only once they are revealed."""
        answer = [self._fault, self._seed] if self._answered else None
        state = {"score": [self._solved, self._tried], "round": self._round, "answer": answer}
        self._bookmark.keep(state | {"choice": self._choices.value})

    def _resume(self, stored: Any) -> None:
        match stored:
            case {"score": [int(solved), int(tried)]} if 0 <= solved <= tried < 10**6:
                self._solved, self._tried = solved, tried
        match stored:
            case {"round": str(name), "choice": int(choice), "answer": answer}:
                self._resume_round(name[:16], choice, answer)

    def _resume_round(self, name: str, choice: int, answer: Any) -> None:
        """Goes back to that round, unless it is unanswered and this server has forgotten it."""
        match answer or _rounds.get((self.name, name)):
            case [str(fault), int(seed)] if (
                fault in self.labels and 0 <= seed < 2**63 and choice in self._choices.values
            ):
                if name != self._round:
                    self._enter(name, fault, seed)
                self._choices.value = choice
                if answer and choice != UNDECIDED:
                    self._reveal()


class SamplerMystery(Mystery):
    """A sampler, seen in the plots of the Sampler and Randomness views."""

    name = MYSTERY
    introduction = """\
This sampler may have one wrong line. The checks keep quiet until you have answered, so read both \
sets of plots, and let them run: some faults show only after thousands of draws."""
    views = ("Frequencies", "Streams")
    labels: ClassVar = {
        fault: BROKEN[fault].label.capitalize() if fault in BROKEN else _NOTHING for fault in TELLS
    }
    tells = TELLS

    def _open(self, name: str) -> RunningExperiment:
        hidden = {"sampler": self._fault, "seed": self._seed}
        if name == self.views[0]:
            settings = SamplerSettings.from_values(
                {"table": _TABLE, "envs": 4, "agents": 4, **hidden}
            )
            return RunningExperiment(
                self._engine, settings, {"envs": [], "agents": []}, self._answered
            )
        controls: dict[str, list[str]] = {"envs": [], "agents": [], "actions": []}
        streams = RandomnessSettings.from_values({"envs": 4, "agents": 6, **hidden})
        return RunningExperiment(self._engine, streams, controls, self._answered)


class ScriptMystery(Mystery):
    """A Q-learning script, seen in its values, its targets and its buffer."""

    name = SCRIPT_MYSTERY
    introduction = """\
This script learns the values of a corridor of five cells, where only the exit on the right pays. \
It may have one wrong line, which stays hidden until you have answered.

Work back from the symptom. Are the learnt values true? Does the buffer hold what happened? Which \
rows' targets leave the line?"""
    views = ("Script",)
    labels: ClassVar = {name: fault.label for name, fault in SCRIPT_FAULTS.items()}
    tells: ClassVar = {name: fault.tell for name, fault in SCRIPT_FAULTS.items()}

    def _open(self, name: str) -> RunningExperiment:
        hidden = {"seed": self._seed, "show_buffer": True, **SCRIPT_FAULTS[self._fault].settings}
        settings = CorridorSettings.from_values(hidden)
        return RunningExperiment(self._engine, settings, {}, self._answered)
