"""The flight recorder: recent statistics, health by layer, and what is saved at a fault."""

import io
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from types import FrameType
from typing import Any

import torch

from workbench.runs.folder import BATCH, HEALTH, RECORDER, WEIGHTS
from workbench.runs.writer import RunWriter
from workbench.watching.arrays import is_array, members
from workbench.watching.backends.torch.last_weights import LastWeights
from workbench.watching.backends.torch.models import Models
from workbench.watching.backends.torch.optimisers import OptimiserRecord
from workbench.watching.backends.torch.tensors import dense, sizes
from workbench.watching.origins import Origin
from workbench.watching.sites import Site

RECENT_STEPS = 200
MAX_COLUMNS, MAX_LAYERS = 100, 120
MAX_BATCH_BYTES = 256_000_000


class Recorder:
    """Keeps the latest steps' statistics, and saves them with the batch and weights at a fault."""

    def __init__(self, writer: RunWriter, models: Models) -> None:
        self._writer, self._models = writer, models
        self.recent: deque[tuple[int, float, float | None, Site, int]] = deque(maxlen=RECENT_STEPS)
        """Each has its step, loss, gradient's norm and line, and the environments' step."""
        self._columns: list[tuple[int, dict[str, tuple[float, float]]]] = []
        self._stride, self._column_at = 1, -1
        self._latest: dict[str, tuple[float, float]] = {}
        self._sampled: set[OptimiserRecord] = set()
        self.weights = LastWeights(models)
        self.saved: dict[str, str] = {}

    def see_layers(self, record: OptimiserRecord, step: int, urgent: bool) -> None:
        """Each optimiser once per column. Columns get wider as the run gets longer."""
        if step - self._column_at >= self._stride or urgent:
            if len(self._columns) >= MAX_COLUMNS:
                self._columns, self._stride = self._columns[::2], 2 * self._stride
            self._latest, self._sampled, self._column_at = dict(self._latest), set(), step
            self._columns.append((step, self._latest))
        if record in self._sampled:
            return
        self._sampled.add(record)
        layers: dict[str, tuple[float, float]] = {}
        rows = zip(record.weights, record.gradient_sizes(), sizes(record.values), strict=True)
        for weight, gradient, size in rows:
            name = str(self._models.name(weight))
            layer = name.rpartition(".")[0] if name.endswith((".weight", ".bias")) else name
            before = layers.get(layer, (0.0, 0.0))
            layers[layer] = _joined(before[0], gradient or 0.0), _joined(before[1], size)
        for layer, pair in layers.items():
            if layer in self._latest or len(self._latest) < MAX_LAYERS:
                self._latest[layer] = float(f"{pair[0]:.3g}"), float(f"{pair[1]:.3g}")

    def write(self) -> None:
        if not self._columns:
            return
        layers = list(self._latest)

        def table(which: int) -> list[list[Any]]:
            return [[c[n][which] if n in c else None for _, c in self._columns] for n in layers]

        steps = [step for step, _ in self._columns]
        health = {"steps": steps, "layers": layers, "gradient": table(0), "weight": table(1)}
        self._writer.write_document(HEALTH, health, passing=True)

    def write_recent(self) -> None:
        steps = [
            {"step": step, "loss": loss, "at": site.label}
            | ({} if norm is None else {"grad_norm": norm, "env_steps": env_steps})
            for step, loss, norm, site, env_steps in list(self.recent)
        ]
        self._writer.write_document(RECORDER, {"steps": steps}, passing=True)
        self.saved["statistics"] = str(self._writer.folder / RECORDER)

    def save_batch(self, origin: Origin, frames: list[FrameType]) -> None:
        self.write_recent()
        operation = {name: _on_cpu(value) for name, value in origin.tensors.items()}
        self._save("batch", BATCH, {"variables": _batch(frames), "operation": operation})

    def save_weights(self, known: list[OptimiserRecord]) -> str:
        """Returns what the user must be told about them, if anything."""
        states, remark = self.weights.state_dicts(known)
        self._save("weights", WEIGHTS, states)
        return remark

    def _save(self, key: str, name: str, content: dict[str, Any]) -> None:
        buffer = io.BytesIO()
        torch.save(content, buffer)
        self._writer.write_file(name, buffer.getvalue())
        self.saved[key] = str(self._writer.folder / name)


def _joined(one: float, other: float) -> float:
    return float((one * one + other * other) ** 0.5)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_cpu(item) for item in value]
    return value.detach().to("cpu", copy=True) if dense(value) else None


def _batch(frames: list[FrameType]) -> dict[str, torch.Tensor]:
    """The arrays that the script's variables hold. Past the limit, the largest are left out."""
    found: dict[str, Any] = {}
    for frame in reversed(frames):
        for name, value in list(frame.f_locals.items()):
            found |= dict(_arrays(name, value, 2))
    batch, room = {}, MAX_BATCH_BYTES
    for name, array in sorted(found.items(), key=lambda item: item[1].nbytes):
        room -= array.nbytes
        if room < 0:
            break
        batch[name] = _on_cpu(array if dense(array) else torch.from_numpy(array.copy()))
    return batch


def _arrays(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if is_array(value):
        numeric = type(value) is sys.modules["numpy"].ndarray and value.dtype.kind in "bif"
        if (numeric and value.dtype.isnative and value.itemsize <= 8) or (
            dense(value) and not isinstance(value, torch.nn.Parameter)
        ):
            yield name, value
    elif depth and not name.startswith("__"):
        parts = members(value)
        if is_dataclass(value) and not isinstance(value, type):
            parts = ((field.name, getattr(value, field.name, None)) for field in fields(value))
        for key, item in parts:
            yield from _arrays(f"{name}.{key}", item, depth - 1)
