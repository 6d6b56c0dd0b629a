"""The Timing tab's section on profiles: what `workbench profile` measures, live and afterwards."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.core.errors import InputError
from workbench.core.findings import Report
from workbench.engine.pool import Engine
from workbench.reporting.html import cards, unchecked
from workbench.reporting.profiled import Profile, rate_in_words, read_profile
from workbench.reporting.results import ODD_DATA
from workbench.reporting.run_keys import run_key
from workbench.reporting.text import place_of
from workbench.runs.entry import RunEntry
from workbench.views.common.linked import Linked
from workbench.views.common.plot_data import Series, saves_as, table_series
from workbench.views.common.report_pane import without_source
from workbench.views.common.run_choice import RunMenu, follow, labels_of, why_missing
from workbench.views.common.scripts.run import ScriptRun
from workbench.views.common.scripts.section import ScriptSection
from workbench.views.common.scripts.since import Since
from workbench.views.common.scripts.source_pane import Label
from workbench.views.common.scripts.tools import PROFILE
from workbench.views.common.stack import Stack
from workbench.views.common.text import Text, Verdict
from workbench.views.export.html_report import device_of_report
from workbench.views.export.saving import File, Making, Saver
from workbench.views.timing.profile_pair import ProfilePair, Side, answer
from workbench.views.timing.profile_plots import Drawn, ProfilePlots
from workbench.views.timing.profile_tables import ProfileTables

_HOW = (
    "Choose your training script under Script, and press Start. It runs unchanged, and its time is "
    "split into environment, policy, update and other, and among its lines.\n"
    "A profile that you make in a terminal, with `workbench profile train.py`, appears here too."
)
_WARMING_UP = "The figures follow the first iteration, which is warm-up."
_SO_FAR = "These are the figures so far. The trace is saved when it ends, or is stopped."
_NEXT = "To try a change, edit the script or its arguments and run it again. Then compare the two."
_NOTHING = " "
_LEAST_MARKED_SHARE = 0.02
_BUTTON: dict[str, Any] = {"margin": (4, 8), "visible": False}


class ProfileSection(ScriptSection):
    """Draws one profile, or that one beside the one that `against` names."""

    tool = PROFILE
    question = "Where does my training's time go?"
    invitation = "open", "No profile yet.", _HOW

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._guest, self._against = engine.guest, ""
        self.linked["against"] = Linked(lambda: self._against, self._set_against)
        self._profile: Profile | None = None
        self._since: Since | None = None
        self._key_before = ""
        self._other: ScriptRun | None = None
        self._compared: object = None
        self._menu = RunMenu("Compare with", self._set_against)
        self._compare = pmui.Button(
            label="Compare with the profile before",
            icon="compare_arrows",
            size="small",
            on_click=lambda _: self._set_against(self._key_before),
            **_BUTTON,
        )
        self._leave = pmui.Button(
            label="Stop comparing",
            variant="outlined",
            size="small",
            on_click=lambda _: self._set_against(""),
            **_BUTTON,
        )
        self._saver = None if engine.guest else Saver()
        self._save = self._saver and self._saver.button(
            "Save the trace, for Perfetto", self._capture_trace, **_BUTTON
        )
        self._answer, self._heading = Text("verdict"), Text("question")
        self._findings, self._unchecked = Text("findings"), Text("findings")
        self._tables, self._plots_place = ProfileTables(), Stack()
        saves_as(self._verdict, self._verdict_series)

    @cached_property
    def _plots(self) -> ProfilePlots:
        return ProfilePlots()

    @cached_property
    def _pair(self) -> ProfilePair:
        return ProfilePair()

    def verdict(self, report: Report) -> Verdict:
        summary, profile = report.summary(), _profile_in(report)
        rate = rate_in_words(profile, device_of_report(report))
        if report.data.get("state") == "running":
            headline = f"Profiling: {rate}" if rate else "Profiling."
            return "open", headline, _SO_FAR if rate else _WARMING_UP
        if report.verdict == "fail":
            place = place_of(summary.findings[0])
            said = [f"Start at {place}." * bool(place), f"Until then: {rate}" * bool(rate)]
            return summary.tone, summary.headline, " ".join(filter(None, said))
        if report.verdict != "pass":
            said = [summary.reason, f"What was measured: {rate}" * bool(rate), *profile.notes]
            return summary.tone, summary.headline, "\n".join(filter(None, said))
        phase = max(profile.phases, key=profile.phases.__getitem__)
        share = f"The largest phase is {phase}, with {profile.phases[phase] / profile.seconds:.0%}."
        warned = summary.headline * (summary.tone == "warn")
        said = [f"{share} {warned} {summary.reason}".strip(), *profile.notes]
        return summary.tone, rate, "\n".join(said + [_NEXT] * (not self._guest))

    def labels(self) -> list[Label]:
        whole = self._profile.seconds if self._profile else 0
        return [
            Label(line.file, line.line, f"{line.seconds / whole:.0%} of the time, as {line.phase}")
            for line in (self._profile.lines if self._profile and whole else ())
            if line.seconds >= _LEAST_MARKED_SHARE * whole
        ]

    def draw(self, run: ScriptRun | None, report: Report | None, is_new: bool) -> None:
        if is_new:
            self._draw_report(run, report)
        if not self._guest:
            known, self._since = self._since, Since.of(run, self._choice.listed, self._since)
            if self._since is not known:
                self._key_before = _last_with_figures(self._since.earlier if self._since else [])
        is_compared = self._draw_comparison(run, report)
        is_steady = self._profile and self._profile.seconds
        self._plots_place.show(*[self._pair] if is_compared else [self._plots] if is_steady else [])
        label = self._choice.entry.label if self._choice.entry else ""
        self._heading.show(f"The rest is of {label}" * is_compared)
        self._compare.visible = self._key_before not in ("", self._against)
        self._leave.visible = bool(self._against)
        if self._save:
            self._save.visible = bool(self._trace())

    def _draw_report(self, run: ScriptRun | None, report: Report | None) -> None:
        self._profile = profile = _profile_in(report) if report else None
        summary = report.summary() if report else None
        self._findings.show_elements(
            *cards(summary, fold=True, to_source=not self._guest) if summary else ()
        )
        is_over = report and report.data.get("state") != "running"
        self._unchecked.show_elements(*unchecked(summary) if summary and is_over else ())
        if not (run and report and profile):
            self._tables.clear()
            return
        self._tables.display(report, profile, run.sources)
        if profile.seconds:
            self._plots.display(Drawn(run.follower.label, device_of_report(report), profile))

    def _verdict_series(self) -> list[Series]:
        """A CSV file must also say that its numbers are outdated or inconclusive."""
        rows = [(self._run.follower.label, *self._said[1:])] if self._run else []
        return table_series("Verdict", ["verdict", "detail"], rows)

    # The comparison

    def _set_against(self, key: str) -> None:
        self._against, self._choice.is_due = key.strip(), True

    def _draw_comparison(self, run: ScriptRun | None, report: Report | None) -> bool:
        """Brings the menu and the comparison up to date, and says whether there is one."""
        own, key = self._choice.entry, self._against
        entry = self._choice.runs.find(key) if key else None
        self._against = key = entry.key if entry else key
        others = [each for each in self._choice.listed if not own or each.key != own.key]
        labels = {_NOTHING: "No other profile"} | labels_of(others, [entry])
        labels.setdefault(key or _NOTHING, "Not found")
        self._menu.show(labels, key or _NOTHING)
        self._menu.control.visible = len(labels) > 1
        if not (key and own and run and report):
            self._answer.show("")
            self._compared = None
            return False
        try:
            if entry is None:
                raise InputError(why_missing(key, self._guest))
            other, theirs = self._follow_other(entry, own)
        except InputError as error:
            self._answer.show_verdict("warn", "Not compared.", str(error))
            self._compared = None
            return False
        if (compared := (own, report, entry, theirs)) != self._compared:
            theirs = without_source(theirs) if self._guest else theirs
            sides = self._side(entry, other, theirs), self._side(own, run, report)
            before, after = sorted(sides, key=lambda s: (s.entry.started, s.entry.last_start))
            self._pair.display(before, after)
            self._answer.show_verdict(*answer(before, after))
            self._compared = compared
        return True

    def _follow_other(self, entry: RunEntry, own: RunEntry) -> tuple[ScriptRun, Report]:
        """Raises an InputError that says why that run cannot be set beside the shown one."""
        if entry.key == own.key:
            raise InputError("That is the shown profile. Choose another under Compare with.")
        if entry.command not in ("", PROFILE.name):
            raise InputError(f"{entry.label} is no profile.")
        if not (self._other and self._other.folder == entry.folder):
            self._other = ScriptRun(PROFILE, follow(entry))
        with suppress(*ODD_DATA):
            if (report := self._other.report()) and read_profile(report.data):
                return self._other, report
        raise InputError(f"{entry.label} has no figures: it is {entry.state}.")

    def _side(self, entry: RunEntry, run: ScriptRun, report: Report) -> Side:
        return Side(entry, report, _profile_in(report), {} if self._guest else run.sources)

    # The trace

    def _trace(self) -> Path | None:
        """It is looked for in the run's folder, which may have moved since it was written."""
        if not (self._run and self._profile and self._profile.trace):
            return None
        file = self._run.folder / PurePath(self._profile.trace).name
        return file if file.is_file() else None

    def _capture_trace(self, _: bool) -> Making:
        file = self._trace()

        def read() -> File:
            with suppress(OSError):
                if file:
                    return f"{file.parent.name}-{file.name}", file.read_bytes()
            return "no-trace.txt", b"This profile's trace is gone, or cannot be read.\n"

        return read

    def __panel__(self) -> pn.viewable.Viewable:
        tables = self._tables
        buttons: list[Any] = [*filter(None, [self._compare, self._leave, self._save])]
        lines = tables.lines, self._findings, self._output_place, tables.reads, tables.uploads
        split = pn.Row(tables.phases, tables.apart, sizing_mode="stretch_width")
        main: list[Any] = [self._plots_place, self._heading, split, tables.workers]
        main += [self.beside_the_source(*lines), self._unchecked, *filter(None, [self._saver])]
        top = self._answer, pn.Row(*buttons, sizing_mode="stretch_width")
        return self.lay_out([self._menu.control], main, *top)


def _last_with_figures(earlier: list[ScriptRun]) -> str:
    """Gives the key of the first that has a steady state, so a crash in between is passed over."""
    for run in earlier:
        if (report := run.report()) and (profile := read_profile(report.data)) and profile.seconds:
            return run_key(run.folder)
    return ""


def _profile_in(report: Report) -> Profile:
    if not (profile := read_profile(report.data)):
        raise InputError("its report has no figures that can be read.")
    return profile
