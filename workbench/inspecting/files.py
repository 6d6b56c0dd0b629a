"""`workbench inspect`: reads a file or a folder, and runs every check that applies to it."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.checks.arrays.check import CheckedArray, check_array
from workbench.checks.metrics import check_metrics, describe_series, has_metrics
from workbench.checks.offline.dataset import CODES as DATASET_CODES
from workbench.checks.offline.dataset import check_dataset, describe_dataset, not_checked
from workbench.checks.rollout.arrays import role_of
from workbench.checks.rollout.check import CODES as ROLLOUT_CODES
from workbench.checks.rollout.check import judge_rollout
from workbench.checks.rollout.judgement import Judgement
from workbench.errors import InputError
from workbench.files import user_path
from workbench.findings import Finding, Report
from workbench.formats.array_folder import read_array_folder
from workbench.formats.blame import blaming
from workbench.formats.contents import Contents, Source, existing
from workbench.formats.datasets.budget import Budget
from workbench.formats.datasets.dataset import Dataset
from workbench.formats.datasets.flat import MisfitError, from_arrays
from workbench.formats.datasets.loading import in_own_layout
from workbench.formats.datasets.names import is_dataset
from workbench.formats.datasets.records import EncodedError
from workbench.formats.log_folder import LogFolder
from workbench.formats.masks import AdditiveMaskError
from workbench.formats.readers import registry
from workbench.formats.readers.raw import read_raw
from workbench.formats.text import printable
from workbench.inspecting.rollouts import rollout_in
from workbench.inspecting.untyped import give_types
from workbench.settings.inspection import InspectSettings

_ARRAY_CODES = ["value.nan", "value.inf", "bytes.dtype", "bytes.order", "bytes.layout"]
_LOG_CODES = ["value.nan", "value.inf", "value.growth", "policy.collapse", "policy.kl-spike"]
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
            read = self._read_folder if path.is_dir() else self._read_file
            self.contents = own or read(path)
            self._check()
            self.resources = resources.pop_all()

    def judge(self, policy: str, estimate_behaviour: bool) -> None:
        """Adds what the dataset says of a policy to the report."""
        from workbench.learn.offline.judging import evaluate_offline  # It brings in torch.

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
        return Contents(self.dataset.format, data=facts)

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

    def _read_folder(self, folder: Path) -> Contents:
        logs = LogFolder(folder)
        logs.catch_up()
        return logs.contents() or read_array_folder(folder, self.resources)

    def _check(self) -> None:
        contents, report = self.contents, self.report
        guessed = give_types(contents, self._settings)
        report.data = {"format": contents.format, **contents.data}
        rollout, problem = None, None
        try:
            rollout = rollout_in(contents)
        except InputError as error:
            problem = error
        is_log = rollout is None and (contents.is_log or has_metrics(contents.series or {}))
        for name, array in contents.arrays.items():
            self.checked[name] = check_array(name, array, judge_bytes=name not in guessed)
            if not (is_log and array.columns):
                report.findings += _unless_placeholders(name, self.checked[name].findings)
        if contents.arrays or (contents.series is None and self.dataset is None):
            report.data["arrays"] = {name: checked.facts for name, checked in self.checked.items()}
            report.checked += [] if is_log else _ARRAY_CODES
        if contents.series is not None:
            add_series(report, contents, is_log)
        elif not contents.arrays and "records" not in contents.data and self.dataset is None:
            contents.note("file.no-data", "The file is sound, but holds no arrays.")
            report.reason = "The file holds no arrays."
        if rollout is not None:
            self._check_rollout(rollout)
        elif problem:
            self._skip_rollout(str(problem))
            report.reason = f"The rollout was not checked. {problem}"
        elif self.dataset is not None or is_dataset(contents.arrays):
            self._check_dataset()
        report.checked = list(dict.fromkeys(report.checked))
        report.findings = ranked([*report.findings, *contents.notes])

    def _check_rollout(self, arrays: dict[str, Any]) -> None:
        report = self.report
        broken = [f for f in report.findings if f.severity == "error"]
        if any(f.code.startswith("bytes.") and f.evidence["array"] in arrays for f in broken):
            report.not_checked |= dict.fromkeys(ROLLOUT_CODES, "its bytes are misread")
            return
        stated = {"gamma": self._settings.gamma, "gae_lambda": self._settings.gae_lambda}
        try:
            judged, self.rollout = judge_rollout(arrays | stated, report.target)
        except InputError as error:
            if not broken and {"values", "advantages"} <= set(map(role_of, arrays)):
                raise
            self._skip_rollout(str(error))
            return
        # Its columns are copies, not features.
        report.findings = [
            f for f in report.findings if f.severity != "note" or f.evidence["array"] not in arrays
        ]
        if self.rollout is None:  # It names the source of a NaN, and the other arrays inherit it.
            inherits = ("advantages", "returns", judged.findings[0].evidence["array"])
            source = [f for f in broken if role_of(f.evidence["array"]) == inherits[-1]]
            spread = [f for f in broken if role_of(f.evidence["array"]) in inherits]
            rest = [f for f in report.findings if f not in spread]
            report.findings = [*(source or ([] if broken else judged.findings)), *rest]
        else:
            report.findings[:0] = judged.findings
        report.checked += judged.checked
        report.not_checked |= judged.not_checked
        report.data |= judged.data
        report.reason = judged.reason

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
    series = contents.series or {}
    report.data["series"] = {name: describe_series(points) for name, points in series.items()}
    if is_log:
        report.findings += check_metrics(series)
        report.checked += _LOG_CODES
    if not series:
        report.findings.append(Finding("file.no-data", "note", "The log has no points yet."))
        report.reason = "The log has no points yet."


def _unless_placeholders(name: str, findings: list[Finding]) -> list[Finding]:
    """`final_values` is often NaN wherever no episode was cut short."""
    return [f for f in findings if not (role_of(name) == "final_values" and f.code == "value.nan")]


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
