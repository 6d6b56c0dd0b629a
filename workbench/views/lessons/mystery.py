"""Mystery mode: a sampler or a script with a hidden fault, to be diagnosed from the plots alone.

The fault lives only in the job's settings, whose controls are never sent to the browser.
"""

import secrets
from typing import ClassVar, NamedTuple

import panel as pn
import panel_material_ui as pmui

from workbench.engine.pool import Engine
from workbench.lessons.experiments.settings import CorridorSettings
from workbench.samplers.catalogue import BROKEN, PLAIN
from workbench.samplers.settings import RandomnessSettings, SamplerSettings
from workbench.views.common.stack import Stack
from workbench.views.common.text import Text
from workbench.views.lessons.experiments import RunningExperiment
from workbench.views.lessons.session import BUTTON, UNDECIDED, choices_of, markdown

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

    introduction: ClassVar[str]
    views: ClassVar[tuple[str, ...]]
    """The sets of plots. A tell that starts with one's name and a colon is seen there."""
    labels: ClassVar[dict[str, str]]
    """By fault: the diagnosis that names it."""
    tells: ClassVar[dict[str, str]]
    """By fault: how it shows."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._experiments: dict[str, RunningExperiment] = {}
        self._solved = self._tried = 0
        self._outcome, introduction = Text("verdict"), Text("lesson")
        introduction.show_elements(markdown(self.introduction))
        self._choices = choices_of({label: at for at, label in enumerate(self.labels.values())})
        self._button = pmui.Button(on_click=self._go_on, **BUTTON)
        self._view = pmui.RadioButtonGroup(
            options=list(self.views), size="small", width=300, margin=(6, 8, 0, 8)
        )
        self._holder = Stack()
        parts = introduction, self._choices, self._outcome, self._button
        self.side = pn.Column(*parts, sizing_mode="stretch_width")
        switch = [self._view] if len(self.views) > 1 else []
        self.main = pn.Column(*switch, self._holder, sizing_mode="stretch_width")
        self._begin()

    def refresh(self) -> None:
        name = str(self._view.value)
        if name not in self._experiments:
            self._experiments[name] = self._open(name)
        experiment = self._experiments[name]
        experiment.shows_verdict = self._answered
        experiment.refresh()
        self._holder.show(experiment)
        self._button.disabled = self._choices.value == UNDECIDED

    def record(self) -> None:
        """Gives a download nothing, since the settings and findings would reveal the answer."""

    def close(self) -> None:
        while self._experiments:
            _, experiment = self._experiments.popitem()
            experiment.close()
            self._holder.forget(experiment)

    def _begin(self) -> None:
        self.close()
        # With a known seed, the plots could be matched against the Sampler view's.
        self._fault, self._seed = secrets.choice(list(self.labels)), secrets.randbits(63)
        self._answered = False
        self._choices.param.update(value=UNDECIDED, disabled=False)
        self._button.param.update(label="That is my diagnosis", disabled=True)
        self._outcome.show("")

    def _open(self, name: str) -> RunningExperiment:
        raise NotImplementedError

    def _go_on(self, _: object) -> None:
        if self._answered:
            self._begin()
        elif self._choices.value != UNDECIDED:
            right = list(self.labels)[self._choices.value] == self._fault
            self._answered, self._choices.disabled = True, True
            self._solved, self._tried = self._solved + right, self._tried + 1
            headline = f"{'Right' if right else 'No'}: {self.labels[self._fault].lower()}."
            detail = f"{self.tells[self._fault]} You have solved {self._solved} of {self._tried}."
            self._outcome.show_verdict("pass" if right else "warn", headline, detail)
            self._button.label = "Another mystery"
            # The other view would call this sampler healthy, right beside the answer.
            if (telling := self.tells[self._fault].partition(":")[0]) in self.views:
                self._view.value = telling


class SamplerMystery(Mystery):
    """A sampler, seen in the plots of the Sampler and Randomness views."""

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
