"""`workbench inspect`: reads a file or a folder, and runs every check that applies to it."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.errors import InputError
from workbench.core.files import user_path
from workbench.core.findings import Finding, Report
from workbench.formats.blame import blaming
from workbench.formats.contents import NO_VALUES, Contents, Source, existing
from workbench.formats.datasets.budget import Budget
from workbench.formats.datasets.dataset import Dataset
from workbench.formats.datasets.flat import MisfitError, from_arrays
from workbench.formats.datasets.loading import in_own_layout
from workbench.formats.datasets.minari import OWN_FILES
from workbench.formats.datasets.names import is_dataset
from workbench.formats.datasets.records import EncodedError
from workbench.formats.datasets.unplugged import SHARD_NAME
from workbench.formats.log_folder import files_under
from workbench.formats.masks import AdditiveMaskError
from workbench.formats.readers import registry
from workbench.formats.readers.raw import read_raw
from workbench.formats.text import printable
from workbench.inspecting.arrays.check import CheckedArray, check_array
from workbench.inspecting.arrays.untyped import give_types
from workbench.inspecting.datasets.check import CODES as DATASET_CODES
from workbench.inspecting.datasets.check import check_dataset, describe_dataset, not_checked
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


class Inspection:
    """The arrays can be read until it is closed."""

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

    def judge(self, policy: str, estimate_behaviour: bool) -> None:
        """Adds what the dataset says of a policy to the report."""
        from workbench.learn.offline.evaluation import evaluate_offline  # It brings in torch.

        report, gamma = self.report, self._settings.gamma
        if self.dataset is None:
            why = report.not_checked.get("dataset.action", "it lacks the arrays of one")
            raise InputError(f"--policy needs a dataset, and {report.target} is none: {why}.")
        stated: dict[str, Any] = {} if gamma is None else {"gamma": gamma}
        judged = evaluate_offline(
            policy, self.dataset, estimate_behaviour=estimate_behaviour, **stated
        )
        doubts = [finding for finding in judged.findings if finding.code.startswith("ope.")]
        report.findings = ranked([*report.findings, *doubts])
        report.checked = list(dict.fromkeys([*report.checked, *judged.checked]))
        report.not_checked |= judged.not_checked
        report.data |= judged.data
        report.device, report.reason = judged.device, judged.reason

    def _read_dataset(self) -> Contents | None:
        path, limit = self._settings.path, self._settings.max_episode_steps
        try:
            found = in_own_layout(path, self.report.target, self._budget, limit)
        except EncodedError as error:
            if not user_path(path).is_file():
                raise
            self.report.not_checked |= dict.fromkeys(DATASET_CODES[2:], str(error).rstrip("."))
            return None  # Its records can still be counted.
        if found is None:
            return None
        self.dataset, facts = found
        contents = Contents(self.dataset.format, data=facts)
        folder = user_path(path)
        for file in files_under(folder, contents.unread) if folder.is_dir() else ():
            if not (
                file.name in OWN_FILES or (file.parent == folder and SHARD_NAME.match(file.name))
            ):
                contents.unread[file.relative_to(folder).as_posix()] = "beside a dataset"
        return contents

    def _read_file(self, path: Path) -> Contents:
        source = Source(path, self.resources)
        try:
            contents = registry.read_file(source)
        except InputError as error:
            # Raw bytes can pass for text, or for the start of another format.
            if not (self._settings.dtype and "not recognised" in str(error)):
                raise
            return read_raw(source, whatever_it_is=True)
        assert contents is not None
        return contents

    def _check(self) -> None:
        contents, report = self.contents, self.report
        guessed = give_types(contents, self._settings)
        report.data = {"format": contents.format, **contents.data}
        rollouts, series = rollouts_in(contents), contents.series or {}
        in_rollouts = {name for rollout in rollouts for name in rollout.arrays}
        is_one = "folder" not in contents.format and len(contents.arrays) == 1
        is_log = not (rollouts and is_one) and (contents.is_log or has_metrics(series))
        for name, array in contents.arrays.items():
            is_typed = name not in contents.untyped and contents.format != "gdb output"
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
            report.checked += ["value.nan", "value.inf"]
        for rollout in rollouts[:_MOST_ROLLOUTS]:
            self._check_rollout(rollout, named=len(rollouts) > 1)
        if more := [rollout.name for rollout in rollouts[_MOST_ROLLOUTS:]]:
            contents.unread |= dict.fromkeys(more, "a rollout whose formula was not checked")
            report.reason = (
                f"Only the first {_MOST_ROLLOUTS} of {len(rollouts):,} rollouts were checked."
            )
        if not rollouts and (self.dataset is not None or is_dataset(contents.arrays)):
            self._check_dataset()
        report.checked = list(dict.fromkeys(report.checked))
        self._admit_what_was_missed()
        report.findings = ranked([*report.findings, *contents.notes])

    def _admit_what_was_missed(self) -> None:
        contents, report = self.contents, self.report
        if contents.unread:
            report.data["unread"] = dict(contents.unread)
            report.not_checked["file.skipped"] = _listing(contents.unread)
        if damaged := [note.evidence["file"] for note in contents.notes if "file" in note.evidence]:
            more = f" and {len(damaged) - 1:,} more" * (len(damaged) > 1)
            report.reason = printable(f"{damaged[0]}{more} could not be read.")
        elif not report.checked and not report.reason:
            if contents.series is not None:
                report.reason = "The log has no metric with a value."
            else:
                report.reason = "It holds no numbers that could be read."
            if not (contents.series or contents.unread or contents.notes):
                contents.note("file.no-data", "The file is sound, but holds no numbers yet.")

    def _check_rollout(self, rollout: StoredRollout, named: bool) -> None:
        report, arrays = self.report, rollout.arrays
        own = [f for f in report.findings if f.evidence.get("array") in arrays]
        broken = [f for f in own if f.severity == "error"]
        label = f"{rollout.name or 'At the top'}: " * named
        if any(f.code.startswith("bytes.") for f in broken):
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
        # Its columns are copies, not features.
        dropped = [f for f in own if f.severity == "note" and not f.code.startswith("bytes.")]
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

    def _check_dataset(self) -> None:
        report, arrays = self.report, self.contents.arrays
        try:
            if any(f.code.startswith("bytes.") and f.severity == "error" for f in report.findings):
                raise InputError("its bytes are misread")
            limit, format = self._settings.max_episode_steps, self.contents.format
            self.dataset = self.dataset or from_arrays(
                arrays, report.target, format, self._budget, limit
            )
        except InputError as error:
            report.not_checked |= dict.fromkeys(DATASET_CODES[2:], str(error).rstrip("."))
            if isinstance(error, MisfitError):
                fix = "Log one row of each array for each step."
                report.findings.append(Finding("shape.mismatch", "warning", str(error), fix))
                report.reason = "The dataset was not checked: its arrays do not fit together."
            elif isinstance(error, AdditiveMaskError):
                report.reason = f"The dataset was not checked: {error}"
            return
        # The arrays' own findings already name each NaN.
        found = check_dataset(self.dataset)
        report.findings += [f for f in found if not (arrays and f.code.startswith("value."))]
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
        report.findings.append(Finding("file.no-data", "note", "The log has no points yet."))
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
        return [finding for finding in findings if finding.code != "value.nan"]
    if not is_logged:
        return findings
    undefined = is_statistic(name.rpartition("/")[2])
    return [
        replace(finding, severity="note") if undefined and finding.code == "value.nan" else finding
        for finding in findings
        if not finding.code.startswith("column.")  # No network reads these.
    ]


def ranked(findings: list[Finding]) -> list[Finding]:
    """Causes before their effects, and a checkpoint's hundred broken tensors as a few."""
    severities = ("error", "warning", "note")
    kinds: dict[tuple[str, str], list[Finding]] = {}
    for finding in sorted(
        findings, key=lambda f: (severities.index(f.severity), f.code[:5] != "bytes")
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
