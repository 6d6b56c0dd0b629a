"""A training run that no job of this server has, in the form of a job."""

import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.core.locks import may_be_held
from workbench.engine.handle import JobHandle, State, Status
from workbench.engine.quota import Account
from workbench.learn.offline.settings import HISTORY, OfflineSettings, OfflineSnapshot
from workbench.learn.settings import RunSettings, TrainingSnapshot
from workbench.runs.folder import LOCK, latest_start
from workbench.runs.follower import RunFollower
from workbench.runs.record import record_of

_STATES: dict[str, State] = {
    "running": "elsewhere",
    "paused": "paused",
    "stopped": "stopped",
    "finished": "finished",
    "failed": "finished",  # As its job was. The verdict gives the fault.
}


class SavedRun(JobHandle):
    """Gives a status from the run's folder. It is in no worker, so none of the run's code loads."""

    def __init__(self, folder: Path, settings: RunSettings) -> None:
        super().__init__(-1, threading.Condition(), Account(), exclusive=False)
        self._run, self._settings = RunFollower(folder), settings
        self._stored: dict[str, Any] | None = None
        self._saved = Status("interrupted", None, settings, None, "")
        self.refresh()

    @property
    def status(self) -> Status:
        return super().status if self._objection else self._saved

    def refresh(self) -> None:
        """Reads what has changed. Raises InputError if the run is damaged."""
        stored = self._run.status
        # Without a status, it is before its first checkpoint, and only the lock can tell.
        is_written = not stored and may_be_held(self._run.folder / LOCK)
        state = "elsewhere" if is_written else _STATES.get(str(stored.get("state")), "interrupted")
        if stored is not self._stored or state != self._saved.state:
            self._stored = stored
            self._saved = Status(state, self._snapshot(stored), self._settings, None, "")

    def _snapshot(self, stored: dict[str, Any]) -> TrainingSnapshot:
        run, settings = self._run, self._settings
        run.poll_findings()
        step = stored["step"] if type(stored.get("step")) is int else 0
        plain = TrainingSnapshot(
            device=str(latest_start(run.manifest).get("device")),
            why_not_gpu="",
            report=replace(record_of(run).report, target=settings.subject),
            summary=f"{step:,} of {settings.total_steps:,} steps",
            run=run.folder,
            step=step,
            total_steps=settings.total_steps,
            mean_return=None,
        )
        if not (isinstance(settings, OfflineSettings) and "dataset" in stored):
            return plain
        history = _with_numbers(run.document(HISTORY).get("history", []))
        last = history[-1].get("return") if history else _with_numbers(stored.get("final_return"))
        values = vars(plain) | {"mean_return": last}
        return OfflineSnapshot(**values, results=_with_numbers(stored), history=history)


def _with_numbers(value: Any) -> Any:
    """Undoes what `strict_json` does to non-finite numbers."""
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    return float(value) if value in ("nan", "inf", "-inf") else value
