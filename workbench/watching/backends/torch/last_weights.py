"""Puts together state dictionaries that hold the last finite weights and buffers, and that load."""

import copy
import math
import weakref
from collections import OrderedDict
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.models import Models
from workbench.watching.backends.torch.optimisers import OptimiserRecord
from workbench.watching.backends.torch.tensors import dense, is_distributed, measurable, values_of

MAX_BUFFER_VALUES = 262_144
"""The most that are copied at each step, smallest buffers first."""
_LOOSE = "other parameters"
_LOST = object()


class LastWeights:
    """Keeps copies of buffers, and joins them with the optimisers' backups of the weights."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._searches = 0
        self._slots: list[tuple[weakref.ref[nn.Module], str]] = []
        """Where the buffers are: a module may replace one at each update."""
        self._kept: dict[Any, tuple[list[Any], torch.Tensor]] = {}
        """By device and type: the slots and their shapes, and a flat copy of their values."""

    def keep_buffers(self) -> None:
        """Call it after each sound step: BatchNorm's statistics are spoiled before any loss is."""
        if self._searches != self._models.searches:
            self._find_buffers()
        for key, (layout, buffers) in self._groups().items():
            flat = private.flatten(buffers)  # a view, if there is only one
            known = self._kept.get(key)
            earlier = known[1] if known and known[0] == layout else flat
            # Chosen on the device, without a wait for it.
            self._kept[key] = layout, torch.where(flat.abs() < math.inf, flat, earlier)

    def restore_buffers(self) -> None:
        kept = self._kept_buffers()
        for _, buffers in self._groups().values():
            for buffer in buffers:
                if id(buffer) in kept and _is_spoiled(buffer, kept[id(buffer)]):
                    buffer.copy_(kept[id(buffer)])

    def state_dicts(self, known: list[OptimiserRecord]) -> tuple[dict[str, Any], str]:
        """Gives one for each network, by its name, and a remark on what is missing from them."""
        self._models.search()
        backups = {key: kept for record in known for key, kept in record.last_finite().items()}
        networks = self._models.networks
        states = {name: _state_of(network) for name, network in networks.items()}
        housed = {id(value) for state in states.values() for value in state.values()}
        loose = [w for record in known for w in record.weights if id(w) not in housed]
        states[_LOOSE] = {str(self._models.name(weight)): weight for weight in loose}
        copier = _Copier(backups | self._kept_buffers(), list(networks.values()))
        saved = {name: copier.state(name, state) for name, state in states.items() if state}
        return {name: state for name, state in saved.items() if state}, copier.remark

    def _find_buffers(self) -> None:
        self._searches = self._models.searches
        found = {
            (module, name): buffer.numel()
            for root in self._models.roots
            for module in root.modules()
            for name, buffer in private.own_buffers(module).items()
            if measurable(buffer) and name not in private.unsaved_buffers(module)
        }
        slots = sorted(found, key=found.__getitem__)
        totals = accumulate(map(found.__getitem__, slots))
        pairs = zip(slots, totals, strict=True)
        self._slots = [(weakref.ref(m), name) for (m, name), n in pairs if n <= MAX_BUFFER_VALUES]

    def _groups(self) -> dict[Any, tuple[list[Any], list[torch.Tensor]]]:
        groups: dict[Any, tuple[list[Any], list[torch.Tensor]]] = {}
        for slot in self._slots:
            if type(buffer := _buffer_in(slot)) is torch.Tensor and not buffer.is_meta:
                layout, buffers = groups.setdefault((buffer.device, buffer.dtype), ([], []))
                layout.append((slot, buffer.shape))
                buffers.append(buffer)
        return groups

    def _kept_buffers(self) -> dict[int, torch.Tensor]:
        """By the id of the buffer that is now in each slot."""
        kept = {}
        for layout, flat in self._kept.values():
            parts = flat.split([shape.numel() for _, shape in layout])
            for (slot, shape), part in zip(layout, parts, strict=True):
                if (buffer := _buffer_in(slot)) is not None and buffer.shape == shape:
                    kept[id(buffer)] = part.view(shape).to(buffer)
        return kept


class _Copier:
    """Copies each tensor to the CPU once, so that one which networks share is saved once."""

    def __init__(self, backups: dict[int, torch.Tensor], networks: list[nn.Module]) -> None:
        self._backups = backups
        self._copies: dict[int, Any] = {}
        self._reset: list[str] = []
        self._lost: list[str] = []
        modules = [module for network in networks for module in network.modules()]
        self._buffers = {
            id(buffer) for module in modules for buffer in private.own_buffers(module).values()
        }
        norms = [m for m in modules if isinstance(m, private.NormLayer)]
        self._variances = {id(norm.running_var) for norm in norms}

    @property
    def remark(self) -> str:
        reset = f"No finite copy was kept of {_few(self._reset)}: weights.pt has fresh statistics."
        lost = f"weights.pt lacks what has no finite, loadable copy: {_few(self._lost)}."
        said = [reset] * bool(self._reset) + [lost] * bool(self._lost)
        return " ".join(said)

    def state(self, owner: str, state: dict[str, Any]) -> dict[str, Any]:
        """Empty if a weight has no finite values, since the rest would not load without it."""
        saved: Any = OrderedDict()
        versions = getattr(state, private.STATE_VERSIONS, None)
        setattr(saved, private.STATE_VERSIONS, versions)
        for key, value in state.items():
            name = key if owner == _LOOSE else f"{owner}.{key}"
            if id(value) not in self._copies:
                self._copies[id(value)] = self._copy(name, value)
            saved[key] = self._copies[id(value)]
            if saved[key] is _LOST:
                self._lost.append(name)
                del saved[key]
                if isinstance(value, torch.Tensor) and owner != _LOOSE:
                    return {}
        return dict(saved) if versions is None else saved

    def _copy(self, name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return copy.deepcopy(value) if _is_plain_data(value) else _LOST
        values = values_of(value)
        if values is None:  # whole numbers, flags, a sparse table
            usual = type(value) in (torch.Tensor, nn.Parameter) and not value.is_meta
            return value.detach().to("cpu", copy=True) if usual else _LOST
        backup = self._backups.get(id(value))
        if _is_spoiled(values, backup):
            values = values if backup is None else backup
            if backup is None or backup.isnan().any():
                if id(value) not in self._buffers:
                    return _LOST
                self._reset.append(name)
                values = values.masked_fill(~values.isfinite(), id(value) in self._variances)
        values = values.detach().to("cpu", copy=True)
        values = torch.view_as_complex(values) if value.is_complex() else values
        return private.sharded_like(value, values) if is_distributed(value) else values


def _state_of(network: nn.Module) -> dict[str, Any]:
    """FSDP's own `state_dict` reshards or gathers, which one rank must not do alone.

    TorchRL's environments are modules too, whose `state_dict` may ask other processes.
    """
    modules = list(network.modules())
    if not any(
        private.is_fully_sharded(m) or hasattr(type(m), "step_and_maybe_reset") for m in modules
    ):
        return network.state_dict(keep_vars=True)
    state: dict[str, Any] = dict(network.named_parameters(remove_duplicate=False))
    for prefix, module in network.named_modules(remove_duplicate=False):
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in private.unsaved_buffers(module):
                state[name] = buffer
    return state


def _buffer_in(slot: tuple[weakref.ref[nn.Module], str]) -> torch.Tensor | None:
    module = slot[0]()
    buffers = {} if module is None else private.own_buffers(module)
    return buffers[slot[1]] if slot[1] in buffers else None  # noqa: SIM401 (a ScriptModule's has no `get`)


def _is_spoiled(values: torch.Tensor, backup: torch.Tensor | None) -> bool:
    """An infinity is a mask or a bound, unless the backup was finite there."""
    fresh = backup is not None and bool((values.isinf() & backup.isfinite()).any())
    return fresh or bool(values.isnan().any())


def _is_plain_data(value: Any) -> bool:
    """Whether `torch.load` reads it back without running code."""
    if type(value) in (dict, OrderedDict):
        return all(map(_is_plain_data, (*value, *value.values())))
    if type(value) in (list, tuple):
        return all(map(_is_plain_data, value))
    plain = type(value) in (type(None), bool, int, float, str, bytes)
    return plain or (dense(value) and value.grad_fn is None)


def _few(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")
