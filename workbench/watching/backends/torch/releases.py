"""Evens out what older releases of torch do differently under a dispatch mode.

The rules then read the same tape on every release. Each difference is found by trying it.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.tape import Entry, Tape, op_of
from workbench.watching.patches import Patches

_INDEXING = {"select", "slice", "unsqueeze", "index", "index_put", "copy", "fill"}


class _Counter(private.DispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


def _operations_in(act: Callable[[torch.Tensor], object]) -> int:
    """How many operations a mode sees when this is done to a tensor."""
    with torch.inference_mode(False):
        tensor, counter = torch.empty(1, device="cpu"), _Counter()
        private.push_mode(counter)
        try:
            act(tensor)
        finally:
            private.pop_mode()
    return counter.count


class OldViews:
    """Older releases show a slice for each `:` in an index, and a `detach` in two halves.

    The second half arrives as if it were of a tensor subclass, and makes the script's result.
    """

    def __init__(self) -> None:
        self._detaches_twice = _operations_in(torch.Tensor.detach) > 1
        self.apply = self._detaches_twice or _operations_in(lambda tensor: tensor[:, None]) > 1
        """Whether this release does either."""
        self._alias = op_of(torch.ops.aten.alias.default)
        self._half_done = -1

    def respell(self, entry: Entry, tape: Tape) -> None:
        """Is given each entry before it goes on the tape."""
        last = tape.entries[-1] if entry.op.name in _INDEXING and tape.entries else None
        if last and last.op is self._alias and last.outputs[0] is entry.args[0]:
            entry.args = (last.args[0], *entry.args[1:])  # The rest of an index reads past it.
        if entry.op.name == "detach" and self._detaches_twice:
            self._half_done = entry.index
        elif entry.op.name == "slice" and tuple(entry.args[2:]) == (0, sys.maxsize):
            entry.op, entry.args = self._alias, entry.args[:1]

    def finish_detach(self, args: Any, result: Any, tape: Tape) -> None:
        """Is given each operation that the tape leaves out."""
        last = tape.entries[-1] if tape.entries else None
        if last and last.index == self._half_done and args and args[0] is last.outputs[0]:
            self._half_done = -1
            tape.replace_last_result(result)


def mend_subclassing(patches: Patches) -> None:
    """Under a mode, `Subclass(tensor)` raises. In older releases so does `as_subclass`, and with
    it all work on a subclass.
    """

    def see_subclass(owner: Any, /, **options: Any) -> None:
        super(torch.Tensor, owner).__init_subclass__(**options)
        mend(owner)

    def mend(owner: type) -> None:
        if not owner.__module__.startswith("torch.") and "__new__" not in vars(torch.Tensor):
            patches.replace(torch.Tensor, "__new__", staticmethod(partial(_new, Tensor.__new__)))

    for known in Tensor.__subclasses__():
        mend(known)
    patches.replace(torch.Tensor, "__init_subclass__", classmethod(see_subclass))
    try:
        _operations_in(lambda tensor: tensor.as_subclass(torch.Tensor))
    except RuntimeError:
        patches.replace(torch.Tensor, "as_subclass", torch.Tensor.as_subclass)
        patches.wrap(torch.Tensor, "as_subclass", _without_modes)


def _new(original: Callable[..., Any], owner: type, /, *args: Any, **kwargs: Any) -> Any:
    if owner is torch.Tensor:
        return original(owner, *args, **kwargs)
    return _without_modes(original, owner, *args, **kwargs)


def _without_modes(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    modes = [private.pop_mode() for _ in range(private.count_modes())]
    try:
        return original(*args, **kwargs)
    finally:
        for mode in reversed(modes):
            private.push_mode(mode)
