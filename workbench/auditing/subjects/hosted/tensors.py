"""Keeps the tensors that host code sends to "cuda" on the CPU, and tells it that they are there.

Host code asserts `is_cuda`, or takes another path without it, and would then be audited without
its kernel. Only host code is told so: torch and the workbench see CPU tensors.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workbench.auditing.subjects.hosted.memory import Memory, as_numpy
from workbench.core.arrays import is_device_array
from workbench.core.frames import RELAYS
from workbench.cuda.machine import UNWRITTEN

_Tensor: Any = torch.Tensor
_CARD = torch.device("cuda", 0)
_ANSWERS = {
    _Tensor.is_cuda.__get__: True,
    _Tensor.is_cpu.__get__: False,
    _Tensor.device.__get__: _CARD,
    _Tensor.get_device: 0,
}
_UNINITIALISED = (torch.empty, torch.empty_like, torch.empty_strided, _Tensor.new_empty)
_INTERFACE = _Tensor.__cuda_array_interface__.__get__
_CUDA_KEY = torch.DispatchKeySet(torch.DispatchKey.CUDA)


class CardTensors(TorchFunctionMode):
    """Moves every call on "cuda" to the CPU, and lists its results in the card's `memory`.

    `is_host_code` says whether a frame is to be told that they are on the card. `on_use` is called
    whenever a tensor is sent there.
    """

    def __init__(
        self, memory: Memory, is_host_code: Callable[[FrameType], bool], on_use: Callable[[], None]
    ) -> None:
        super().__init__()
        self._memory, self._is_host_code, self._on_use = memory, is_host_code, on_use
        self._is_default = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ANSWERS:
            return (
                _ANSWERS[func] if self._is_asked_by_host() and self._on_card(args) else func(*args)
            )
        if func is _Tensor.data_ptr and self._is_asked_by_host() and _is_plain(args[0]):
            self._memory.expose_tensor(args[0])
            return func(*args)
        if func == _INTERFACE:
            self._memory.expose_tensor(args[0])
            return args[0].detach().numpy().__array_interface__ | {"version": 2}
        if func is _Tensor.pin_memory:
            return args[0].clone()
        if (operator := _written_in_python(func)) and self._on_card(args):
            with self:  # Its body is host code, and may be registered for CUDA alone.
                return operator.redispatch(_CUDA_KEY, *args, **kwargs)
        if func in (_Tensor.to, _Tensor.cuda, _Tensor.cpu):
            return self._move(func, args, kwargs)
        return self._call(func, args, kwargs)

    def stand_ins(self, of_cuda: Iterable[tuple[Any, str, Any]]) -> Iterator[tuple[Any, str, Any]]:
        """Yields what to replace in torch, as the owner, the name and the new value.

        `of_cuda` has the same form. Its values then serve host code, and the real ones all others.
        """
        real_generator = torch.Generator

        def generator(device: Any = "cpu") -> torch.Generator:
            return real_generator("cpu" if self._sends(device) else device)

        for owner, name, stand_in in (*of_cuda, (torch, "Generator", generator)):
            real = getattr(owner, name)
            choose = self._class_for_host_code if isinstance(real, type) else self._for_host_code
            yield owner, name, choose(real, stand_in)

    def default_device(self) -> tuple[Any, str, Any]:
        """Returns one more, which is needed from the start: its effect would outlast host code."""
        real = torch.set_default_device

        def set_default_device(device: Any) -> None:
            self._is_default = self._sends(device)
            real(None if self._is_default else device)

        return torch, "set_default_device", self._for_host_code(real, set_default_device)

    def _is_asked_by_host(self) -> bool:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name in RELAYS:
            frame = frame.f_back
        return self._is_host_code(frame)

    def _move(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A tensor that crosses to the card or back is a copy, as on a GPU."""
        tensor, rest, kwargs = args[0], list(args[1:]), dict(kwargs)
        device = kwargs.pop("device", None)
        if func is not _Tensor.to:
            device, rest = "cuda" if func is _Tensor.cuda else "cpu", []
        elif rest and isinstance(rest[0], torch.Tensor):
            device, rest[0] = "cuda" if self._on_card(rest[:1]) else "cpu", rest[0].dtype
        elif rest and not isinstance(rest[0], torch.dtype):
            device = rest.pop(0)
        if device is None:
            return self._call(func, (tensor, *rest), kwargs)
        sent = self._sends(device)
        moved = tensor.to("cpu" if sent else device, *rest, **kwargs)
        if moved is tensor and sent != self._on_card([tensor]):
            moved = tensor.clone()
        return self._placed(moved) if sent else moved

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        device = kwargs.get("device")
        if func is torch.device:
            return func(*args, **kwargs)
        if func in (torch.as_tensor, torch.asarray, torch.tensor) and any(
            map(is_device_array, args[:1])
        ):
            args = (self._placed(torch.from_numpy(as_numpy(args[0]))), *args[1:])
        if device is None:
            made_anew = self._is_default and not any(isinstance(a, torch.Tensor) for a in args)
            sent = made_anew or self._on_card(args)
        elif sent := self._sends(device):
            kwargs = kwargs | {"device": "cpu"}
            if func in (torch.as_tensor, torch.asarray) and not self._on_card(args):
                return self._placed(func(*args, **kwargs).clone())
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        result = func(*args, **kwargs)
        if not sent or (args and result is args[0]):
            return result
        if func in _UNINITIALISED and result.dtype is not torch.bool:
            result.untyped_storage().fill_(UNWRITTEN)
        for part in result if isinstance(result, tuple | list) else [result]:
            if _is_plain(part):
                self._placed(part)
        return result

    def _sends(self, device: Any) -> bool:
        is_card = device is not None and (
            isinstance(device, int) or torch.device(device).type == "cuda"
        )
        if is_card:
            self._on_use()
        return is_card

    def _on_card(self, values: Any) -> bool:
        return any(
            self._on_card(value[:1])
            if isinstance(value, list | tuple)
            else _is_plain(value) and self._memory.holds(value)
            for value in values
        )

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        self._memory.add(tensor)
        return tensor

    def _for_host_code(self, real: Any, stand_in: Any) -> Callable[..., Any]:
        @functools.wraps(real)
        def call(*args: Any, **kwargs: Any) -> Any:
            return (stand_in if self._is_host_code(sys._getframe(1)) else real)(*args, **kwargs)

        return call

    def _class_for_host_code(self, real: type, stand_in: Any) -> type:
        """A class must stay one, for annotations and `isinstance`."""
        is_host_code = self._is_host_code

        class Posing(type):
            def __call__(cls, *args: Any, **kwargs: Any) -> Any:
                return (stand_in if is_host_code(sys._getframe(1)) else real)(*args, **kwargs)

            def __instancecheck__(cls, instance: Any) -> bool:
                return isinstance(instance, real)

            def __getattr__(cls, name: str) -> Any:
                return getattr(real, name)

        return Posing(real.__name__, (), {"__module__": real.__module__})


def _written_in_python(func: Any) -> Any:
    """Returns the operator, if this is one that `torch.library` has made of a function."""
    operator = getattr(func, "default", func)
    return operator if getattr(operator, "_defined_in_python", False) else None


def _is_plain(value: Any) -> bool:
    """Whether it is a tensor with memory: not sparse, nor traced by torch.compile or vmap."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    try:
        return bool(value.untyped_storage().data_ptr())
    except RuntimeError:
        return False
