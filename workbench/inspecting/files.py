"""`workbench inspect`: reads a file or a folder, and runs every check that applies to it."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from workbench.core.checks import Check
from workbench.core.common_checks import INF, MISMATCH, NAN, SKIPPED
from workbench.core.errors import InputError
from workbench.core.files import user_path
from workbench.core.findings import Finding, Report
from workbench.formats.blame import blaming
from workbench.formats.contents import NO_VALUES, Contents, ForeignError, Source, existing
from workbench.formats.datasets import minari
from workbench.formats.datasets.dataset import Budget, Dataset
from workbench.formats.datasets.flat import MisfitError, from_arrays, is_dataset, transitions_in
from workbench.formats.datasets.loading import in_own_layout
from workbench.formats.datasets.unplugged import SHARD_NAME, EncodedError
from workbench.formats.log_folder import files_under
from workbench.formats.masks import AdditiveMaskError
from workbench.formats.readers import gdb, registry
from workbench.formats.readers.raw import read_raw
from workbench.formats.stored import Stored
from workbench.formats.text import printable
from workbench.inspecting.arrays.check import DTYPE, MISREAD_CODES, CheckedArray, check_array
from workbench.inspecting.arrays.untyped import give_types
from workbench.inspecting.arrays.values import CONSTANT, SCALE
from workbench.inspecting.datasets import CODES as DATASET_CODES
from workbench.inspecting.datasets import ROW_CODES, check_dataset, describe_dataset, not_checked
from workbench.inspecting.folders import read_folder
from workbench.inspecting.logs.metrics import (
    check_metrics,
    codes_checked,
    describe_series,
    has_metrics,
    is_statistic,
)
from workbench.inspecting.rollouts.arrays import role_of
from workbench.inspecting.rollouts.check import CODES as ROLLOUT_CODES
from workbench.inspecting.rollouts.check import judge_rollout
from workbench.inspecting.rollouts.discovery import StoredRollout, rollouts_in
from workbench.inspecting.rollouts.judgement import Judgement
from workbench.inspecting.settings import InspectSettings

_MOST_ROLLOUTS, _MOST_NAMES = 100, 20
_MOST_OF_A_KIND = 5

NO_DATA = Check(
    code="file.no-data",
    severities=("note",),
    commands=("inspect",),
    summary="The file is sound, but empty so far.",
    explanation="""
        It has a header and no rows, or no array, as a run's log has before its first flush. Nothing
        was judged, so the verdict is `inconclusive`.
    """,
    language="text",
    bad="step,loss",
    good="""
        step,loss
        1,0.52
    """,
)


class Inspection:
    """An inspection reads one file or folder, checks it, and holds the `report`.

    Its arrays can be read until its `resources` are closed.
    """

    @np.errstate(all="ignore")  # A file may hold any number, and a sum of them may overflow.
    def __init__(
        self,
        settings: InspectSettings,
        name: str | None = None,
        max_dataset_bytes: int | None = None,
    ) -> None:
        self._settings = settings
        self.resources = ExitStack()
        self.report = Report("inspect", name or settings.path, "cpu")
        self.checked: dict[str, CheckedArray] = {}
        self.rollout: Judgement | None = None
        self.dataset: Dataset | None = None
        self._budget = Budget(max_dataset_bytes)
        with blaming(self.report.target):
            own = self._read_dataset()
        path = Path(settings.path) if own else existing(settings.path)
        with self.resources as resources, blaming(self.report.target):
            self.contents = own or (
                read_folder(path, resources) if path.is_dir() else self._read_file(path)
            )
            self._check()
            self.resources = resources.pop_all()

    def _read_dataset(self) -> Contents | None:
        path, limit = self._settings.path, self._settings.max_episode_steps
        try:
            found = in_own_layout(path, self.report.target, self._budget, limit)
        except EncodedError as error:
            if not user_path(path).is_file():
                raise
            self.report.not_checked |= dict.fromkeys(ROW_CODES, str(error).rstrip("."))
            return None  # Its records can still be counted.
        if found is None:
            return None
        self.dataset, facts = found
        contents = Contents(self.dataset.format, data=facts)
        folder = user_path(path)
        for file in files_under(folder, contents.unread) if folder.is_dir() else ():
            if not (
                minari.is_own_file(file) or (file.parent == folder and SHARD_NAME.match(file.name))
            ):
                contents.unread[file.relative_to(folder).as_posix()] = "beside a dataset"
        if self.dataset.format == minari.FORMAT:
            contents.unread.pop("data", None)
        return contents

    def _read_file(self, path: Path) -> Contents:
        source = Source(path, self.resources)
        try:
            contents = registry.read_file(source)
        except ForeignError:
            # Raw bytes can pass for text, or for the start of another format.
            if not self._settings.dtype:
                raise
            return read_raw(source, whatever_it_is=True)
        assert contents is not None
        return contents

    def _check(self) -> None:
        contents, report = self.contents, self.report
        guessed = give_types(contents, self._settings)
        report.data = {"format": contents.format, **contents.data}
        if contents.read_as:
            report.data["read_as"] = ", ".join(contents.read_as)
        rollouts, series = rollouts_in(contents), contents.series or {}
        in_rollouts = {name for rollout in rollouts for name in rollout.arrays}
        is_one = not contents.is_folder and len(contents.arrays) == 1
        transitions = {} if rollouts else transitions_in(contents.arrays)
        has_dataset = self.dataset is not None or is_dataset(transitions)
        is_log = not ((rollouts or has_dataset) and is_one) and (
            contents.is_log or has_metrics(series)
        )
        for name, array in contents.arrays.items():
            is_typed = name not in contents.untyped and contents.format != gdb.FORMAT
            checked = self.checked[name] = check_array(name, array, name not in guessed, is_typed)
            if not array.element.is_numeric:
                contents.unread[name] = f"of type {array.element.name}"
            elif name in in_rollouts or not (is_log and array.columns) or "files" in contents.data:
                is_logged = is_log and array.from_text and name not in in_rollouts
                report.findings += _relevant(name, checked.findings, is_logged)
                report.checked += checked.codes
        if contents.arrays or (contents.series is None and self.dataset is None):
            report.data["arrays"] = {name: checked.facts for name, checked in self.checked.items()}
        if contents.series is not None:
            add_series(report, contents, is_log)
        features = contents.data.get("features", {}).values()
        if any(feature["type"] != "bytes_list" for feature in features):
            report.checked += [NAN.code, INF.code]
        for rollout in rollouts[:_MOST_ROLLOUTS]:
            self._check_rollout(rollout, named=len(rollouts) > 1)
        if more := [rollout.name for rollout in rollouts[_MOST_ROLLOUTS:]]:
            contents.unread |= dict.fromkeys(more, "a rollout whose formula was not checked")
            report.reason = (
                f"Only the first {_MOST_ROLLOUTS} of {len(rollouts):,} rollouts were checked."
            )
        if has_dataset:
            self._check_dataset(transitions)
        report.checked = list(dict.fromkeys(report.checked))
        self._list_unread()
        report.findings = ranked([*report.findings, *contents.notes])

    def _list_unread(self) -> None:
        contents, report = self.contents, self.report
        if contents.unread:
            report.data["unread"] = dict(contents.unread)
            report.not_checked[SKIPPED.code] = _listing(contents.unread)
        if damaged := [note.evidence["file"] for note in contents.notes if "file" in note.evidence]:
            more = f" and {len(damaged) - 1:,} more" * (len(damaged) > 1)
            report.reason = printable(f"{damaged[0]}{more} could not be read.")
        elif not report.checked and not report.reason:
            if contents.series is not None:
                report.reason = "The log has no metric with a value."
            else:
                report.reason = "It holds no numbers that could be read."
            if not (contents.series or contents.unread or contents.notes):
                contents.notes.append(NO_DATA.note("The file is sound, but holds no numbers yet."))

    def _check_rollout(self, rollout: StoredRollout, named: bool) -> None:
        report, arrays = self.report, rollout.arrays
        own = [f for f in report.findings if f.evidence.get("array") in arrays]
        broken = [f for f in own if f.severity == "error"]
        label = f"{rollout.name or 'At the top'}: " * named
        if any(f.code in MISREAD_CODES for f in broken):
            self._skip_rollout(f"{label}its bytes are misread")
            return
        stated = {"gamma": self._settings.gamma, "gae_lambda": self._settings.gae_lambda}
        given = None
        try:
            judged, judgement = judge_rollout(given := rollout.read(), report.target, stated)
        except InputError as error:
            is_sure = {"values", "advantages"} <= set(map(role_of, given or ()))
            if is_sure and not (broken or named or self.contents.is_log):
                raise
            self._skip_rollout(f"{label}{error}")
            if is_sure or given is None:
                report.reason = f"The rollout was not checked. {label}{error}"
            return
        # Its columns are environments, not features.
        dropped = [f for f in own if f.severity == "note" and f.code not in MISREAD_CODES]
        found = [replace(f, message=label + f.message) for f in judged.findings]
        if judgement is None and found:  # The source of a NaN, which the other arrays inherit.
            source = found[0].evidence["array"]
            later = {"advantages", "returns"} - {source}
            dropped += [f for f in broken if role_of(f.evidence["array"]) in later]
            found = [] if broken else found
        report.findings = [*found, *(f for f in report.findings if f not in dropped)]
        report.checked += judged.checked
        report.not_checked |= {code: label + why for code, why in judged.not_checked.items()}
        report.reason = report.reason or (judged.reason and label + judged.reason)
        # The page draws one rollout: the first that is wrong, or else the first.
        if judgement and not (self.rollout and (self.rollout.errors or not judgement.errors)):
            self.rollout = judgement
            report.data |= judged.data

    def _check_dataset(self, arrays: Mapping[str, Stored]) -> None:
        report = self.report
        try:
            if any(f.code in MISREAD_CODES and f.severity == "error" for f in report.findings):
                raise InputError("its bytes are misread")
            limit, format = self._settings.max_episode_steps, self.contents.format
            self.dataset = self.dataset or from_arrays(
                arrays, report.target, format, self._budget, limit
            )
        except InputError as error:
            report.not_checked |= dict.fromkeys(ROW_CODES, str(error).rstrip("."))
            if isinstance(error, MisfitError):
                fix = "Log one row of each array for each step."
                report.findings.append(MISMATCH.warning(str(error), fix))
                report.reason = "The dataset was not checked: its arrays do not fit together."
            elif isinstance(error, AdditiveMaskError):
                report.reason = f"The dataset was not checked: {error}"
            return
        # The arrays' own findings already name each NaN.
        found = check_dataset(self.dataset)
        report.findings += [f for f in found if not (arrays and f.code in (NAN.code, INF.code))]
        skipped = not_checked(self.dataset, found)
        report.checked += [code for code in DATASET_CODES if code not in skipped]
        report.not_checked |= skipped
        report.data["dataset"] = describe_dataset(self.dataset)

    def _skip_rollout(self, why: str) -> None:
        self.report.not_checked |= dict.fromkeys(ROLLOUT_CODES, why.rstrip("."))


def add_series(report: Report, contents: Contents, is_log: bool) -> None:
    """Judges the series, and then moves those without a point among what was not read."""
    series = contents.series or {}
    filled = {name: points for name, points in series.items() if len(points.values)}
    report.data["series"] = {name: describe_series(points) for name, points in filled.items()}
    empty = {name: points for name, points in series.items() if name not in filled}
    contents.series = filled
    contents.unread |= dict.fromkeys(empty, NO_VALUES)
    # A table that is no log is judged as an array, which lacks its empty columns.
    report.findings += check_metrics(series if is_log else empty)
    report.checked += codes_checked(series) if is_log else []
    if not series and not contents.arrays:
        report.findings.append(NO_DATA.note("The log has no points yet."))
        report.reason = "The log has no points yet."


def _listing(unread: dict[str, str]) -> str:
    """Returns the names that were not read, grouped by their reason."""
    groups: dict[str, list[str]] = {}
    files: dict[str, str] = {}
    for name, why in unread.items():
        file, _, key = name.rpartition(": ")  # A file is named once for its keys.
        groups.setdefault(why, []).append((key if files.get(why) == file else name)[:200])
        files[why] = file
    parts = [
        ", ".join(names[:_MOST_NAMES])
        + f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)
        + f" ({why})"
        for why, names in groups.items()
    ]
    return printable("; ".join(parts))


def _relevant(name: str, findings: list[Finding], is_logged: bool) -> list[Finding]:
    """Returns an array's findings. `is_logged`: it is a list or a single value beside a log."""
    if role_of(name) == "final_values":  # Often NaN wherever no episode was cut short.
        return [finding for finding in findings if finding.code != NAN.code]
    if not is_logged:
        return findings
    undefined = is_statistic(name.rpartition("/")[2])
    return [
        replace(finding, severity="note") if undefined and finding.code == NAN.code else finding
        for finding in findings
        if finding.code not in (CONSTANT.code, SCALE.code)  # No network reads these.
    ]


def ranked(findings: list[Finding]) -> list[Finding]:
    """Sorts findings by severity, misread bytes first, and folds many of one kind into a few."""
    severities = ("error", "warning", "note")
    kinds: dict[tuple[str, str], list[Finding]] = {}
    for finding in sorted(
        findings,
        key=lambda f: (severities.index(f.severity), f.code.partition(".")[0] != DTYPE.area),
    ):
        kinds.setdefault((finding.code, finding.severity), []).append(finding)
    kept = []
    for same in kinds.values():
        kept += same[:_MOST_OF_A_KIND]
        if more := same[_MOST_OF_A_KIND:]:
            names = [finding.evidence.get("array", finding.message) for finding in more]
            message = f"{kept[-1].message} Likewise {len(more):,} more."
            kept[-1] = replace(
                kept[-1], message=message, evidence=kept[-1].evidence | {"also": names}
            )
    return [replace(finding, message=printable(finding.message)) for finding in kept]
