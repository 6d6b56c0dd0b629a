"""The hooks on `data_ptr()` and `stride()`, and on the `ctypes` of an array that views a tensor.

Each line that takes an address is followed once for each type and layout. All later calls cost a
look-up, and a script that makes very many loses the hooks until its next traced update.
"""

import sys
import weakref
from collections.abc import Callable
from inspect import CO_VARARGS
from threading import get_ident
from types import FrameType, ModuleType
from typing import Any

import torch

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.watching.backends.native.following import Address, Following, Reading, bridge_of
from workbench.watching.backends.torch.tape import Tape, memory_of
from workbench.watching.backends.torch.tensors import dense
from workbench.watching.context import Context
from workbench.watching.events import AddressPassed, Finishing, TracedUpdate, on
from workbench.watching.sites import Site, site_of

FIRST_CALLS, CALLS_PER_UPDATE = 30_000, 1000
_MAX_FOLLOWED, _MAX_ADDRESSES, _CALLERS = 128, 256, 3
_SCRIPT = (FrameKind.USER, FrameKind.LIBRARY)
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
# Between a hook and the script lies the wrapper that calls the hook.
_CALLER = 2


class AddressHooks:
    """Emits `AddressPassed` for each address that is seen to reach native code."""

    def __init__(self, context: Context, tape: Tape) -> None:
        self._patches, self._emit, self._tape = context.patches, context.events.emit, tape
        self._guard = context.findings.guard("following an address into native code")
        self._followed: set[Any] = set()
        self._following: Following | None = None
        self._strides_read: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._hooks: list[tuple[Any, str, Callable[..., Any]]] = []
        self._calls_left = FIRST_CALLS
        self._patches.later(lambda: self._following.end() if self._following else None)
        self._hook(torch.Tensor, "data_ptr", self._data_ptr)
        self._hook(torch.Tensor, "stride", self._stride)
        self._patches.when_imported("numpy", self._on_numpy)
        context.events.subscribe(self)

    def _on_numpy(self, numpy: ModuleType) -> None:
        self._hook(type(numpy.empty(0).ctypes), "__init__", self._array_ctypes)

    def _hook(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        if name not in vars(owner):  # It is inherited from a class in C.
            self._patches.replace(owner, name, getattr(owner, name))
        self._patches.wrap(owner, name, around)
        self._hooks.append((owner, name, around))

    def _unhook(self) -> None:
        for owner, name, _ in self._hooks:
            if name in vars(owner):
                self._patches.suspend(owner, name)

    @on(TracedUpdate)
    def _hook_again(self, event: TracedUpdate) -> None:
        if self._following and self._following.thread is None:
            self._deliver()
        self._calls_left = max(self._calls_left, CALLS_PER_UPDATE)
        for hook in self._hooks:
            self._patches.wrap(*hook)

    @on(Finishing)
    def _finish(self, event: Finishing) -> None:
        self._deliver()

    def _script_frame(self) -> FrameType | None:
        """The caller of a hook, unless it is torch or the watcher."""
        self._calls_left -= 1
        if self._calls_left < 0:
            self._unhook()
            self._deliver(judged=False)  # It would miss a later `stride()`.
            return None
        frame = sys._getframe(_CALLER + 1)
        return frame if FRAME_KINDS[frame.f_code.co_filename] in _SCRIPT else None

    def _stride(
        self, original: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._guard:
            if self._script_frame() and dense(tensor):
                self._strides_read.add(memory := tensor.untyped_storage())
                for address in self._following.addresses if self._following else ():
                    address.strides_read |= bool(address.memory) and address.memory() is memory
        return original(tensor, *args, **kwargs)

    def _data_ptr(self, original: Callable[[Any], int], tensor: Any) -> int:
        value = original(tensor)
        with self._guard:
            frame = self._script_frame() if value else None
            if (
                frame
                and dense(tensor)
                and self._follows(frame, tensor.dtype, tensor.is_contiguous())
            ):
                self._add(frame, value, tensor, tensor)
        return value

    def _array_ctypes(
        self, original: Callable[..., None], made: Any, array: Any, *args: Any
    ) -> None:
        original(made, array, *args)
        with self._guard:
            frame, tensor = self._script_frame(), _base_of(array)
            if (
                frame
                and dense(tensor)
                and self._follows(frame, array.dtype, array.flags.c_contiguous)
            ):
                self._add(frame, made.data, tensor, array)

    def _follows(self, frame: FrameType, *layout: Any) -> bool:
        """Starts to follow the script, if the line or the layout is new."""
        key = (*layout, *[(id(each.f_code), each.f_lasti) for each in _callers(frame)])
        following = self._following
        is_on = following is not None and following.thread == get_ident()
        if key not in self._followed and len(self._followed) < _MAX_FOLLOWED:
            if not is_on:
                self._deliver()
                if sys.getprofile() is not None:
                    return False
                following = self._following = Following(self._guard, self._deliver)
            assert following
            self._followed.add(key)
            following.prolong()
            return True
        return is_on

    def _add(self, frame: FrameType, value: int, tensor: torch.Tensor, given: Any) -> None:
        """`given` is the tensor, or an array on its memory."""
        following, memory = self._following, tensor.untyped_storage()
        if following is None or len(following.addresses) >= _MAX_ADDRESSES:
            return
        if given is tensor:
            size, strides = tensor.element_size(), torch.Tensor.stride(tensor)
        else:
            size, strides = given.itemsize, tuple(s // given.itemsize for s in given.strides)
        makers = [entry for entry in self._tape.behind_views(tensor) if entry.site.own]
        strided = [e.site for e in makers if e.op.view and not _is_packed(e.outputs[0])]
        converted = [e.site for e in makers if e.op.name == "_to_copy" and e.kwargs.get("dtype")]
        address = Address(
            value=value,
            shape=tuple(given.shape),
            strides=strides,
            dtype=str(given.dtype).removeprefix("torch."),
            itemsize=size,
            is_packed=_is_packed(given) if given is tensor else given.flags.c_contiguous,
            strided_at=Site(*strided[-1].key) if strided else None,
            converted_at=Site(*converted[0].key) if converted else None,
            passed_at=_where_passed(frame, tensor),
            callers=[(each.f_code, each.f_lasti) for each in _callers(frame)],
            memory=weakref.ref(memory) if given is tensor else None,
            strides_read=memory in self._strides_read,
        )
        if bridge := next(filter(None, map(bridge_of, _callers(frame)[:2])), None):
            address.readings.append(Reading(bridge, None, []))  # It has asked for it itself.
        following.add(address)

    def _deliver(self, judged: bool = True) -> None:
        following, self._following = self._following, None
        if following:
            ran_out = following.thread is None
            following.end()
            for address in following.passed() if judged or ran_out else ():
                self._emit(AddressPassed(address))


def _callers(frame: FrameType | None) -> list[FrameType]:
    frames: list[FrameType] = []
    while frame is not None and len(frames) < _CALLERS:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _base_of(array: Any) -> Any:
    while type(array).__module__ == "numpy":
        array = array.base
    return array


def _is_packed(tensor: torch.Tensor) -> bool:
    form = _FORMATS.get(tensor.dim(), torch.contiguous_format)
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=form)


def _where_passed(frame: FrameType, tensor: torch.Tensor) -> Site:
    """The line that gave the tensor's memory to the functions which handed it down to here."""
    site = site_of(frame)
    each: FrameType | None = frame
    while each is not None:
        code = each.f_code
        if FRAME_KINDS[code.co_filename] is FrameKind.USER and not code.co_name.endswith("comp>"):
            variables = each.f_locals
            count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)
            arguments: list[Any] = [variables.get(name) for name in code.co_varnames[:count]]
            arguments += [item for value in arguments if type(value) is tuple for item in value]
            if memory_of(tensor) not in map(memory_of, filter(dense, arguments)):
                break
            if (outer := site_of(each.f_back)).own:
                site = outer
        each = each.f_back
    return Site(*site.key)
