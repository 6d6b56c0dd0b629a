"""Mystery mode: a sampler with a hidden fault, to be diagnosed from the plots alone.

The fault lives only in the job's settings, whose controls are never sent to the browser.
"""

import secrets

import panel as pn
import panel_material_ui as pmui

from workbench.engine.pool import Engine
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
_INTRODUCTION = """\
This sampler may have one wrong line. The checks keep quiet until you have answered, so read both \
sets of plots, and let them run: some faults show only after thousands of draws."""
_VIEWS = ("Frequencies", "Streams")


def _label(fault: str) -> str:
    return BROKEN[fault].label.capitalize() if fault in BROKEN else "Nothing is wrong"


class Mystery:
    """A sampler with one hidden fault, or none, which the learner diagnoses from its plots."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._experiments: dict[str, RunningExperiment] = {}
        self._solved = self._tried = 0
        self._outcome, introduction = Text("verdict"), Text("lesson")
        introduction.show_elements(markdown(_INTRODUCTION))
        self._choices = choices_of({_label(fault): at for at, fault in enumerate(TELLS)})
        self._button = pmui.Button(on_click=self._go_on, **BUTTON)
        self._view = pmui.RadioButtonGroup(
            options=list(_VIEWS), size="small", width=300, margin=(6, 8, 0, 8)
        )
        self._holder = Stack()
        parts = introduction, self._choices, self._outcome, self._button
        self.side = pn.Column(*parts, sizing_mode="stretch_width")
        self.main = pn.Column(self._view, self._holder, sizing_mode="stretch_width")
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
        self._fault, self._seed = secrets.choice(list(TELLS)), secrets.randbits(63)
        self._answered = False
        self._choices.param.update(value=UNDECIDED, disabled=False)
        self._button.param.update(label="That is my diagnosis", disabled=True)
        self._outcome.show("")

    def _open(self, name: str) -> RunningExperiment:
        hidden = {"sampler": self._fault, "seed": self._seed}
        if name == _VIEWS[0]:
            settings = SamplerSettings.from_values(
                {"table": _TABLE, "envs": 4, "agents": 4, **hidden}
            )
            return RunningExperiment(
                self._engine, settings, {"envs": [], "agents": []}, self._answered
            )
        controls: dict[str, list[str]] = {"envs": [], "agents": [], "actions": []}
        streams = RandomnessSettings.from_values({"envs": 4, "agents": 6, **hidden})
        return RunningExperiment(self._engine, streams, controls, self._answered)

    def _go_on(self, _: object) -> None:
        if self._answered:
            self._begin()
        elif self._choices.value != UNDECIDED:
            right = list(TELLS)[self._choices.value] == self._fault
            self._answered, self._choices.disabled = True, True
            self._solved, self._tried = self._solved + right, self._tried + 1
            headline = f"{'Right' if right else 'No'}: {_label(self._fault).lower()}."
            detail = f"{TELLS[self._fault]} You have solved {self._solved} of {self._tried}."
            self._outcome.show_verdict("pass" if right else "warn", headline, detail)
            self._button.label = "Another mystery"
            # The other view would call this sampler healthy, right beside the answer.
            if (telling := TELLS[self._fault].partition(":")[0]) in _VIEWS:
                self._view.value = telling
