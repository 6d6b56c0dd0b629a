"""The Offline view: a dataset, a policy learned from it, and what the data can say of that."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import panel_material_ui as pmui
import param
from bokeh.models import Line, VBar

from workbench.core.errors import InputError
from workbench.core.settings import Settings
from workbench.engine.handle import Status
from workbench.engine.messages import Problem
from workbench.engine.pool import Engine
from workbench.formats.limits import MAX_PAGE_DATASET_MB
from workbench.inspecting.datasets import TRIES
from workbench.learn.offline.checks import FEW_EPISODES, NO_PROBABILITIES, OVERESTIMATE, SUPPORT
from workbench.learn.offline.settings import (
    CatchSettings,
    OfflineSettings,
    OfflineSnapshot,
    UnpluggedSettings,
)
from workbench.learn.settings import RunSettings, TrainingSnapshot
from workbench.reporting.html import finding_cards, listed
from workbench.reporting.results import (
    ODD_DATA,
    coverage_summary,
    dataset_summary,
    dataset_tables,
    interval_text,
    support_summary,
)
from workbench.reporting.run_keys import run_key
from workbench.reporting.words import figure
from workbench.views.common.estimate_plots import EstimatePlot
from workbench.views.common.file_choice import FileChoice
from workbench.views.common.form import CONTROL, SettingsForm, more_settings
from workbench.views.common.job_view import STATES, verdict_of_failure
from workbench.views.common.linked import Linked
from workbench.views.common.plots import (
    BLUE,
    GREEN,
    ORANGE,
    add_glyph,
    add_hover,
    add_legend,
    empty_source,
    new_plot,
    plot_row,
    whole_ticks,
)
from workbench.views.common.run_view import RunView
from workbench.views.common.text import Text, Verdict
from workbench.views.common.uploads import give_again
from workbench.views.visitors import may_run_code

_YOURS = "Your dataset"
_CHOICES: dict[str, tuple[type[OfflineSettings], dict[str, Any]]] = {
    "Catch, random play": (CatchSettings, {}),
    "Catch, good play": (CatchSettings, {"epsilon": 0.3}),
    "Catch, perfect play": (CatchSettings, {"epsilon": 0.0}),
    "Catch, the notebook's DQN": (UnpluggedSettings, {}),
    _YOURS: (OfflineSettings, {}),
}
_NOT_IN_THE_FORM = ("seed", "device", "dataset", "max_megabytes")
_LINES = {
    "predicted_q": ("predicted Q", BLUE, "solid"),
    "realised_return": ("realised", ORANGE, "solid"),
    "weighted_dr": ("weighted DR", GREEN, "dashed"),
}
_MOST_BARS = 200


class OfflineView(RunView):
    """Learns a policy from a dataset, and shows its estimates beside the true value."""

    question = "What can these logs say of a new policy?"
    settings_type = CatchSettings

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._path: Path | None = None
        self._why_no_dataset = "Upload a dataset." if engine.guest else "Upload or name a dataset."
        self._megabytes = None if may_run_code() else MAX_PAGE_DATASET_MB
        self._choice = pmui.Select(label="Data", options=list(_CHOICES), **CONTROL)
        self._choice.value = self._choice.options[0]
        self._choice.param.watch(self._choose, "value")
        self._file = FileChoice("dataset", self._open, self._withdraw)
        run = Linked(lambda: run_key(self.folder) if self.folder else "", self.open_by_key)
        self.linked = {"data": self._choice, "run": run}
        self._estimates = [EstimatePlot(per, 215) for per in ("episode", "step")]
        self._history = empty_source("step", *_LINES)
        self._q = new_plot(
            "Predicted Q beside realised return",
            "updates",
            "discounted",
            230,
            "What Q promises at an episode's start, beside what the policy earns; a gap that "
            "lasts means that Q extrapolates.",
        )
        self._q.x_range.start = 0
        lines = {
            label: add_glyph(
                self._q, Line, self._history, x="step", y=name, color=c, line_dash=d, line_width=2
            )
            for name, (label, c, d) in _LINES.items()
        }
        add_legend(self._q, lines)
        self._actions = _Bars(
            "Logged actions",
            "action",
            "transitions",
            "Nothing can be learned of an action that the logs never take.",
        )
        self._returns = _Bars(
            "Logged returns", "sum of rewards", "episodes", "What each logged episode earned."
        )
        self._tries = _Bars(
            "Coverage",
            "times tried",
            "state–action pairs",
            "The values of actions that were never tried in a state can only be guessed.",
        )
        self._tries.plot.xaxis.ticker = list(range(len(TRIES)))
        self._tries.plot.xaxis.major_label_overrides = dict(enumerate(map(str, TRIES)))
        whole_ticks(self._actions.plot.xaxis)
        self._findings, self._table = Text("findings"), Text("contents")
        self._shown: object = None

    def controls(self) -> list[Any]:
        settings = self.form.asked
        assert isinstance(settings, OfflineSettings)
        names = [name for name in settings.fields() if name not in _NOT_IN_THE_FORM]
        featured = [name for name in settings.featured if name in names]
        folded = [name for name in names if name not in featured]
        more = more_settings(lambda: self._rows(folded))
        hint = "It reads .npz, D4RL or Minari HDF5, and RL Unplugged shards."
        return [self._choice, *self._rows(featured), more, self._file, Text("hint", hint)]

    def figures(self) -> list[Any]:
        return [
            plot_row(*(each.plot for each in self._estimates)),
            plot_row(self._q),
            plot_row(self._actions.plot, self._tries.plot, self._returns.plot),
            self._findings,
            self._table,
        ]

    def refresh(self) -> None:
        super().refresh()
        # A run names its own dataset.
        names_a_file = self._choice.value == _YOURS and not self.folder
        self.linked = {"data": self._choice, "run": self.linked["run"]}
        self.linked |= self._file.linked if names_a_file else {}

    def progress(self, snapshot: TrainingSnapshot) -> str:
        return f"{snapshot.step:,} of {snapshot.total_steps:,} updates"

    def draw(self, snapshot: TrainingSnapshot) -> None:
        if not isinstance(snapshot, OfflineSnapshot):
            return
        results, history = snapshot.results, snapshot.history
        self._findings.show_elements(*finding_cards(snapshot.report.summary(), fold=True))
        if (shown := (results["dataset"], results.get("estimates"), history)) == self._shown:
            return
        self._shown = shown
        for plot in self._estimates:
            plot.display(results)
        self._history.data = {
            name: np.array([point.get(name, np.nan) for point in history], float)
            for name in self._history.data
        }
        counts = results["dataset"]["action_counts"][:_MOST_BARS]
        self._actions.display(counts, np.arange(len(counts) + 1) - 0.5)
        tries = results["dataset"].get("coverage", {}).get("tries", [])
        self._tries.display(tries, np.arange(len(tries) + 1) - 0.5)
        self._tries.plot.title.text = "Coverage" if tries else "States do not repeat"
        returns = results["dataset"]["returns"]
        self._returns.display(**returns["histogram"] if returns else {"counts": [], "edges": [0]})
        self._table.show_elements(*listed(dataset_tables(results, False)))

    def verdict(self, snapshot: TrainingSnapshot) -> Verdict:
        if not isinstance(snapshot, OfflineSnapshot):
            return "open", "This run has no estimates yet.", self._advice(self.job.status)
        results, findings = snapshot.results, snapshot.report.findings
        facts = results["dataset"]
        data = f"{Path(snapshot.report.target).name}: {dataset_summary(facts)}"
        data += f" {coverage_summary(facts['coverage'])}." if "coverage" in facts else ""
        if snapshot.report.verdict == "fail":
            tone, headline, error = verdict_of_failure(snapshot.report)
            return tone, headline, f"{error}\n{data}"
        if snapshot.run is None:
            return (
                "open",
                "Press Run to learn from these logs.",
                f"So far the policy is untrained.\n{data}",
            )
        detail = f"{_outcome(results, snapshot.mean_return)}\n{data} {support_summary(results)}"
        if not snapshot.report.conclusive:
            if advice := self._advice(status := self.job.status):
                return (
                    "open",
                    f"{STATES[status.state]}. The estimates are rough.",
                    f"{advice}\n{detail}",
                )
            return "open", "Learning; the estimates are rough.", detail
        doubts = {finding.code for finding in findings if finding.severity == "warning"}
        for code, headline in _HEADLINES.items():
            if code in doubts:
                return "warn", headline, detail
        if doubts:
            return "warn", f"Finished, with a warning ({', '.join(sorted(doubts))}).", detail
        bounded = any(not each.get("no_interval") for each in results.get("estimates", {}).values())
        return "pass", "The data supports these estimates." if bounded else "Done.", detail

    def _rows(self, names: Sequence[str]) -> list[Any]:
        """Lays out numbers two to a row, before the controls that need the whole width."""
        fields = self.form.asked.fields()
        numbers = [name for name in names if isinstance(fields[name], param.Number)]
        pairs = [self.pair(*numbers[i : i + 2]) for i in range(0, len(numbers), 2)]
        return [*pairs, *(self.pair(name) for name in names if name not in numbers)]

    def show_settings(self, settings: RunSettings) -> None:
        dataset = getattr(settings, "dataset", "")
        fitting = [
            name
            for name, (kind, _) in _CHOICES.items()
            if type(settings) is kind and bool(dataset) == (name == _YOURS)
        ]
        if not fitting:
            raise InputError("That run has none of this view's data. It is in the Training tab.")
        self._choice.value = self._choice.value if self._choice.value in fitting else fitting[0]
        self._path = Path(dataset) if dataset and Path(dataset).parent.is_dir() else None
        if dataset and not self._path:
            self._why_no_dataset = give_again(Path(dataset).name)
        self._file.show(self._path)
        self.form.fill(settings.values() | {"dataset": "", "max_megabytes": None})

    def open_by_key(self, key: str) -> None:
        super().open_by_key(key)
        try:
            self.refresh()
        except ODD_DATA:
            self.reset()
            raise InputError("That run's results are damaged.") from None

    def hold(self, objection: Problem | None) -> None:
        if not (objection or self._path or self.folder) and self._choice.value == _YOURS:
            objection = Problem(self._why_no_dataset, refused=True)
        super().hold(objection)

    def _advice(self, status: Status) -> str:
        again = " Give that file again, and then press Resume." * bool(self.missing_files)
        return (advice := self.how_to_go_on(status)) and advice + again

    def _open(self, path: Path | None, title: str) -> None:
        """Switches to the dataset at `path`. Without a path, `title` says why there is none."""
        is_awaited = path and path.name in [lost.name for lost in self.missing_files]
        if self.folder and is_awaited and self.job.status.state != "finished":
            self.open_run(self.folder, {"dataset": str(path)})
            return
        self._path, self._why_no_dataset = path, "" if path else title
        if self._choice.value == _YOURS:
            self.form.submit()
        self._choice.value = _YOURS

    def _withdraw(self, why: str) -> None:
        self._open(None, why)

    def _choose(self, event: Any) -> None:
        kind, changes = _CHOICES[event.new]
        kept = {name: getattr(self.form.asked, name) for name in ("seed", "device")}
        self.form = SettingsForm(kind.from_values(kept | changes), self._configure, self.hold)
        self.form.submit()
        self._lay_out_side()

    def _configure(self, settings: Settings) -> None:
        """Configures the job. The path comes from `FileChoice`, which knows whom to trust."""
        if self._choice.value == _YOURS and self._path:
            settings = settings.changed(
                {"dataset": str(self._path), "max_megabytes": self._megabytes}
            )
        self.configure(settings)


_HEADLINES = {
    SUPPORT.code: "The data cannot support this policy.",
    OVERESTIMATE.code: "Q promises more than the policy earns.",
    NO_PROBABILITIES.code: "Without action probabilities, nothing tests the models.",
    FEW_EPISODES.code: "Too few logged episodes follow this policy to test it.",
}


def _outcome(results: dict[str, Any], greedy: float | None) -> str:
    estimates, words = results.get("estimates", {}), []
    if each := estimates.get("weighted_dr"):
        interval = interval_text("weighted_dr", each, 3)
        words.append(f"Weighted DR says {figure(each['value'])} ({interval}).")
    words.append(f"Q predicts {figure(results['q']['predicted'])}.")
    if true := results.get("true"):
        value = figure(true["episode"]["value"])
        words.append(f"The true value is {value}; greedy play returns {figure(greedy)}.")
    else:
        words.append("Name an environment to see the true value.")
    return " ".join(words)


class _Bars:
    def __init__(self, title: str, x: str, y: str, explain: str) -> None:
        self.plot = new_plot(title, x, y, 230, explain)
        self.plot.y_range.start = 0
        self.plot.xaxis.ticker.desired_num_ticks = 4
        self._source = empty_source("x", "width", "count")
        bars = add_glyph(
            self.plot,
            VBar,
            self._source,
            x="x",
            width="width",
            top="count",
            color=BLUE,
            line_alpha=0,
        )
        add_hover(self.plot, [bars], at="@x", count="@count{0,0}")

    def display(self, counts: Any, edges: Any) -> None:
        widths = np.diff(edges)
        self._source.data = {"x": edges[:-1] + widths / 2, "width": 0.85 * widths, "count": counts}
