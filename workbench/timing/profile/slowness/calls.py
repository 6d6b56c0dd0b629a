"""Says what each call of torch does on a GPU: read from it, upload to it, or launch a kernel."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from workbench.core.frames import FRAME_KINDS, RELAYS, FrameKind
from workbench.timing.profile.slowness import advice, operators
from workbench.timing.profile.slowness.counts import (
    ONLY_WEIGHTS,
    OPERATION,
    READ,
    UPLOAD,
    Counts,
    Tally,
)
from workbench.timing.profile.slowness.exchanges import Exchanges, fingerprint
from workbench.timing.profile.slowness.operators import is_mask, tensors_among
from workbench.timing.profile.slowness.places import LOOSE, Mark, Place, Places, Source
from workbench.timing.profile.slowness.source import spells_cpu
from workbench.timing.profile.slowness.timers import Timers
from workbench.watching.backends.torch import private
from workbench.watching.sites import Site, site_of

TINY = 1 << 16
"""A GPU is done with so few elements in about the time that the launch takes."""

_BATCH = 16
"""An upload of so many rows, just before an optimiser's step, is taken to be for that."""
_GENERATED = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch.fx", "torch.autograd")

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Calls:
    """Keeps each tensor's place up to date, and counts what crosses between host and device."""

    def __init__(self) -> None:
        self._places, self._counts = Places(), Counts()
        self.timers = Timers(self._counts)
        self._exchanges = Exchanges(self._places)
        self._names_devices = False
        """Whether the script says where its tensors go. If not, all would be on the device."""
        self._copy: tuple[torch.Tensor, Mark, Site] | None = None
        """On a CPU: the tensor that the last call took to the host, and its mark before that."""
        self._calls = 0
        # Of the call that is being looked at:
        self._frame: Any = None
        self._is_operator = False
        self._site, self._seconds, self._caller = Site(), 0.0, ""
        self._handlers: dict[str, Callable[[str, Arguments, Keywords, Any], None]] = {
            **dict.fromkeys([*operators.VALUE_READS, *operators.OTHER_READS], self._see_read),
            **dict.fromkeys(operators.MOVES, self._see_move),
            **dict.fromkeys(operators.FACTORIES | operators.INDEX_FACTORIES, self._see_factory),
            **dict.fromkeys(["__getitem__", "index"], self._see_selection),
            **dict.fromkeys(["__setitem__", "index_put_", "index_put"], self._see_assignment),
            "copy_": lambda name, args, kwargs, _: self._see_copy(".copy_()", args, kwargs),
            "lift_fresh": self._see_data,
        }

    def see(
        self, name: str, args: Arguments, kwargs: Keywords, result: Any, frame: Any, seconds: float
    ) -> None:
        """`name` is a function's, or an operator's with a dot and its overload."""
        self._calls += 1
        name, dot, _ = name.partition(".")
        self._is_operator = bool(dot)
        while frame.f_code.co_name in RELAYS and frame.f_back:
            frame = frame.f_back
        self._caller = caller = frame.f_globals.get("__name__") or ""
        if not self._places.device:
            self._look_for_accelerator(result, *args[:1])
        if caller.startswith("torch.optim") or (dot and _is_generated(frame, caller)):
            # An optimiser's counters stay on the host, and on a GPU it joins its operations.
            is_work = operators.writes(name) or isinstance(result, torch.Tensor)
            if is_work and operators.launches(name):
                self.timers.see_launch(None)
            return
        self._frame, self._site, self._seconds = frame, site_of(frame), seconds
        copy, self._copy = self._copy, None
        self._handlers.get(name, self._see_operation)(name, args, kwargs, result)
        self._frame = None
        if copy and self._site.key == copy[2].key and any(each is copy[0] for each in args):
            if result is copy[0]:
                self._copy = copy
            else:  # As in `x.cpu().numpy()`: the copy is gone, so the tensor is the original again.
                self._places.mark(copy[0], copy[1])

    def see_hidden_work(self) -> None:
        """Compiled code or a CUDA graph runs, and may return any tensor that has no mark."""
        self.timers.see_launch(None)
        self._places.unknown = Mark(Place.UNKNOWN, self._counts.segment)

    def see_synchronize(self, frame: FrameType) -> None:
        self._counts.add(READ, site_of(frame), "synchronize()", "wait", -1, 0.0)
        self.timers.see_wait()

    def see_env_step(self, action: Any, result: Any) -> None:
        self._counts.see_env_step(is_on_host=self._exchanges.see_step(action, result))

    def see_optimiser_step(self, optimiser: Any) -> None:
        self._counts.see_optimiser_step(optimiser)
        for state in list(getattr(optimiser, "state", {}).values()):
            for value in tensors_among(state.values() if isinstance(state, dict) else ()):
                if not value.dim() and not self._places.device:
                    self._places.mark(value, LOOSE)

    def open_window(self, training_began: float) -> None:
        self._counts.open_window()
        self.timers.open_window(training_began)

    def forget(self) -> None:
        """Lets go of the script's tensors at the end of a window."""
        self._copy = None
        self._places.forget()
        self._exchanges.forget()

    def result(self) -> dict[str, Any]:
        seen = {"calls": self._calls, "accelerator": self._places.device}
        return seen | self._counts.result() | self.timers.result()

    def _look_for_accelerator(self, *values: Any) -> None:
        for value in values:
            if isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta):
                self._places.device, self.timers.on_accelerator = value.device.type, True
                self._names_devices = False
                self._places.forget()
                self._counts.tallies.clear()  # Those were guesses.

    # What is counted

    def _cause(self) -> str:
        if self._caller.startswith("torch.distributions"):
            return "distribution"
        return "torch" if self._caller.startswith(("torch.nn", "torch.amp")) else ""

    def _read(self, what: str, mark: Mark, cause: str = "") -> Tally:
        self.timers.see_wait()
        cause = cause or self._cause()
        tally = self._counts.add(READ, self._site, what, cause, mark.segment, self._seconds)
        tally.guesses += self._names_devices and mark == Mark(Place.UNKNOWN)
        return tally

    def _upload(self, what: str, data: Any, site: Site, cause: str = "") -> Mark:
        """Returns the result's mark. A blocking upload waits for the device as a read does."""
        if cause != "non_blocking":
            self.timers.see_wait()
        rows = len(data) if isinstance(data, list | tuple) or getattr(data, "ndim", None) else 1
        segment = self._counts.segment if rows >= _BATCH else -1
        tally = self._counts.add(UPLOAD, site, what, cause or self._cause(), segment, self._seconds)
        self._exchanges.see_upload(tally, data)
        if len(tally.values) < 2:
            tally.values.add(fingerprint(data))
        return Mark(Place.UPLOADED, segment)

    def _launch(self, tensors: list[torch.Tensor], mark: Mark) -> None:
        self.timers.see_launch(self._site.own)
        if all(tensor.numel() <= TINY for tensor in tensors):
            self._counts.add(OPERATION, self._site, "", "", mark.segment, self._seconds)

    # The kinds of call

    def _see_operation(self, name: str, args: Arguments, kwargs: Keywords, result: Any) -> None:
        operands, results = tensors_among((*args, *kwargs.values())), tensors_among([result])
        mark = self._join(operands)
        if kwargs.get("device") is not None and self._goes_to_device(args, kwargs, result):
            mark = Mark(Place.DEVICE, mark.segment)
        is_same = bool(args) and result is args[0] and not operators.writes(name)
        for each in () if is_same else results:
            self._places.mark(each, mark)
        if not mark.on_device or is_same:
            return
        what, waits = operators.SOMETIMES.get(name, ("", None))
        if name in operators.SIZED_BY_VALUES:
            self._read(operators.SIZED_BY_VALUES[name], mark)
        elif name in operators.CHECKED or (waits and waits(args, kwargs)):
            self._read(what or f"{name}, which checks its result", mark, "torch")
        if (results or name == "backward" or "foreach" in name) and operators.launches(name):
            self._launch(operands + results, mark)

    def _join(self, operands: list[torch.Tensor]) -> Mark:
        """Gives the mark of a result, and counts the uploads that a GPU would need for it."""
        marks = [self._places.of(each) for each in operands]
        if len(marks) < 2:
            return marks[0] if marks else LOOSE
        place, segment = max(each.place for each in marks), max(each.segment for each in marks)
        if any(each.segment == ONLY_WEIGHTS for each in marks):
            has_data = any(each.segment != ONLY_WEIGHTS for each in marks)
            segment = self._counts.segment if has_data else ONLY_WEIGHTS
        hosts = [pair for pair in zip(operands, marks, strict=True) if pair[1].place is Place.HOST]
        source = hosts[0][1].source if hosts else None
        if place is Place.HOST and not self._names_devices and not (source and source.is_copy):
            place = Place.UPLOADED if any(each.on_device for each in marks) else place
        if place is Place.HOST:
            return Mark(place, segment, source)
        for tensor, mark in hosts:
            self._take_to_device(tensor, mark)
        for tensor, mark in zip(operands, marks, strict=True):
            if place is Place.DEVICE and mark.place is Place.UNKNOWN and tensor.dim():
                self._places.mark(tensor, Mark(place, mark.segment))
        return Mark(place, segment)

    def _take_to_device(self, tensor: torch.Tensor, mark: Mark) -> None:
        """On a CPU a tensor of the host's meets one of the device's with no `.to(device)`."""
        source = mark.source
        if source and not source.is_copy and not source.is_counted:
            source.is_counted, self._seconds = True, 0.0
            self._upload(source.what, tensor, source.site)
        place = Place.DEVICE if source and source.is_copy else Place.UPLOADED
        self._places.mark(tensor, Mark(place, mark.segment))

    def _see_read(self, name: str, args: Arguments, kwargs: Keywords, result: Any) -> None:
        if not (mark := self._join(tensors_among(args))).on_device:
            return
        if self._cause() == "distribution" and name not in ("item", "tolist"):
            self._read("a distribution's validation", mark, "validation")
        elif name in operators.VALUE_READS:
            self._exchanges.see_read(self._read(operators.VALUE_READS[name], mark), result)
        else:
            self._read(operators.OTHER_READS[name], mark)

    def _see_data(self, name: str, args: Arguments, kwargs: Keywords, result: Any) -> None:
        source = Source(self._site, "a tensor made of the host's data")
        self._places.mark(result, Mark(Place.HOST, -1, source) if result.dim() else LOOSE)

    def _see_factory(self, name: str, args: Arguments, kwargs: Keywords, result: Any) -> None:
        for mark in map(self._places.of, tensors_among(args)):
            if mark.on_device:
                self._read(f"a tensor as a number in torch.{name}", mark)
        if not isinstance(result, torch.Tensor):
            return
        goes_to_device = self._goes_to_device(args, kwargs, result, is_new=True)
        mark = Mark(Place.DEVICE) if goes_to_device else LOOSE
        is_batch = name in operators.FACTORIES and result.numel() > 1
        if goes_to_device is None and is_batch and not self._names_devices:
            mark = Mark(Place.UNKNOWN)
        self._places.mark(result, mark)
        if mark.on_device and operators.launches(name):
            self._launch([result], mark)

    def _goes_to_device(
        self, args: Arguments, kwargs: Keywords, result: Any, is_new: bool = False
    ) -> bool | None:
        """None if the call names no device, on a CPU."""
        if self._places.device:
            return isinstance(result, torch.Tensor) and not result.is_cpu
        if self._is_operator:  # It always has a device, so that says nothing.
            return True if is_new else None
        positional = any(isinstance(each, str | torch.device) for each in args[1:])
        if not positional and kwargs.get("device") is None:
            return True if is_new and private.has_default_device() else None
        if FRAME_KINDS[self._frame.f_code.co_filename] is FrameKind.TORCH:
            return True
        self._names_devices = True
        return not spells_cpu(self._frame)

    def _see_move(self, name: str, args: Arguments, kwargs: Keywords, result: Any) -> None:
        like = args[0] if name == "new_tensor" else None
        args = args[1:] if name == "new_tensor" else args
        data: Any = args[0] if args else kwargs.get("data", kwargs.get("obj"))
        like = next(iter(tensors_among(args[1:])), like)
        is_tensor = isinstance(data, torch.Tensor)
        to_device = self._goes_to_device(args, kwargs, result, is_new=not is_tensor)
        if to_device is None and (like is not None or name == "cpu"):
            to_device = like is not None and self._places.of(like).on_device
        is_method = name in ("to", "cpu", "cuda", "type_as", "new_tensor")
        what = f".{name}()" if is_method else f"torch.{name}()"
        blocks = not (kwargs.get("non_blocking") or any(each is True for each in args[1:]))
        mark = self._places.of(data) if is_tensor else Mark(Place.HOST)
        for inner in map(self._places.of, () if is_tensor else tensors_among([data])):
            if inner.on_device:
                self._read(f"a list of tensors in {what}", inner)
        if to_device and not mark.on_device:
            mark = self._upload(what, data, self._site, "" if blocks else "non_blocking")
        elif to_device is False and (mark.on_device or self._is_copied_again(mark)):
            if blocks:
                self._exchanges.see_read(self._read(what, mark), result)
            self._copy = (result, mark, self._site) if result is data else None
            mark = Mark(Place.HOST, mark.segment, Source(self._site, what, self._counts.segment))
        elif not is_tensor:
            mark = Mark(Place.HOST, -1, Source(self._site, what)) if result.dim() else LOOSE
        elif mark.on_device and result is not data:
            self._launch([result], mark)
        self._places.mark(result, mark)

    def _is_copied_again(self, mark: Mark) -> bool:
        """A tensor that outlives a step has the mark of its copy from the last one."""
        if (source := mark.source) is None or source.copied_in in (None, self._counts.segment):
            return False
        return source.site.key == self._site.key

    def _see_selection(self, name: str, args: Arguments, kwargs: Keywords, result: Any) -> None:
        mark, gathers = self._see_indices(name, args[0], args[1], fills=False)
        if isinstance(result, torch.Tensor):
            self._places.mark(result, mark)
            if gathers:
                self._launch([result], mark)

    def _see_assignment(self, name: str, args: Arguments, kwargs: Keywords, result: Any) -> None:
        target, index, value = args[0], args[1], args[2] if len(args) > 2 else kwargs["values"]
        is_number = not isinstance(value, torch.Tensor) or (
            not value.dim() and not self._places.of(value).on_device
        )
        mark, gathers = self._see_indices(name, target, index, fills=is_number)
        parts = index if isinstance(index, tuple) else (index,)
        if not is_number:
            self._see_copy("an assignment", (target, value), {})
        elif mark.on_device:
            is_element = len(parts) == target.dim() and all(type(each) is int for each in parts)
            if is_element or (gathers and not any(map(is_mask, tensors_among(parts)))):
                self._upload(advice.NUMBER, value, self._site, "torch")
            self._launch([], mark)

    def _see_indices(
        self, name: str, target: torch.Tensor, index: Any, fills: bool
    ) -> tuple[Mark, bool]:
        """Returns the selection's mark, and whether a kernel gathers it. One number `fills` the
        places of one mask without a wait.
        """
        mark = self._places.of(target)
        parts = index if isinstance(index, tuple) or not name.startswith("__") else (index,)
        arrays = []
        for part in parts:
            is_slice = isinstance(part, slice)
            for each in (part.start, part.stop) if is_slice else (part,):
                if isinstance(each, torch.Tensor) and (is_slice or not each.dim()):
                    if (own := self._places.of(each)).on_device:
                        self._read(advice.INTEGER, own)
                elif isinstance(each, list | range) or getattr(each, "ndim", None):
                    arrays.append(each)
        if not mark.on_device:
            return mark, False
        for each in arrays:
            own = self._places.of(each) if isinstance(each, torch.Tensor) else Mark(Place.HOST)
            if own.on_device:
                mark = Mark(max(mark.place, own.place), max(mark.segment, own.segment))
                if is_mask(each) and not (fills and len(arrays) == 1):
                    self._read(advice.MASK, mark)
            elif own.place is Place.HOST or self._names_devices or self._places.device:
                self._upload(advice.INDICES, each, self._site)
        return mark, bool(arrays)

    def _see_copy(self, what: str, args: Arguments, kwargs: Keywords) -> None:
        target, value = args[0], args[1] if len(args) > 1 else next(iter(kwargs.values()))
        if not isinstance(value, torch.Tensor):
            return
        to, mark = self._places.of(target), self._places.of(value)
        blocks = not (kwargs.get("non_blocking") or any(each is True for each in args[2:]))
        if not to.on_device:
            if mark.on_device and blocks:
                self._exchanges.see_read(self._read(what, mark), target)
        elif mark.on_device:
            self._places.mark(target, Mark(max(to.place, mark.place), mark.segment))
            self._launch([value], mark)
        elif mark.source and mark.source.is_copy:
            if to.place is Place.UNKNOWN and mark.source.site.key == self._site.key:
                self._places.mark(target, mark)  # As in `buffer[t] = x.cpu()`.
        elif to.place is not Place.UNKNOWN or not self._names_devices:  # Else it may be the host's.
            self._upload(what, value, self._site, "" if blocks else "non_blocking")


def _is_generated(frame: FrameType, module: str) -> bool:
    """Whether an operator is part of a compiled graph, or of a backward pass."""
    return (
        module.startswith(_GENERATED) or FRAME_KINDS[frame.f_code.co_filename] is FrameKind.INTERNAL
    )
