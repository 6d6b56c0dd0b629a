"""Makes every copy of a sampler, an environment or an agent independent of its original."""

import copy
import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from typing_extensions import Self


class Independent:
    """A base for objects whose tensors change in place, so that no copy may share them.

    A shallow copy would share them, and so would multiprocessing, whose pickler moves tensors into
    shared memory. Here both copy by value.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, _by_value)

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        state: Any = self.__getstate__()
        with torch.inference_mode(False):  # Tensors made in that mode cannot change outside it.
            twin.__setstate__(copy.deepcopy(state, memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:  # Before Python 3.11, objects have none.
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _by_value(value: Independent) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
    """Pickles as multiprocessing does, which a subclass's pipes need, but shares no tensor."""
    pickler = ForkingPickler(content := io.BytesIO())
    pickler.dispatch_table = {
        kind: reducer
        for kind, reducer in pickler.dispatch_table.items()
        if reducer is not _by_value and reducer.__module__ != "torch.multiprocessing.reductions"
    }
    pickler.dump(value)
    return pickle.loads, (content.getvalue(),)
