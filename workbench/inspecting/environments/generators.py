"""Finds the random generators that an environment may draw from, to save and restore them."""

import gc
import random
import sys
from collections import deque
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from workbench.core.frames import FRAME_KINDS, FrameKind

_MOST_OBJECTS = 50_000
_KINDS = (np.random.Generator, np.random.RandomState, torch.Generator, random.Random)


class Generators:
    """Python's, NumPy's and torch's global generators, and those that `env` refers to.

    One in native code or in another process is not found.
    """

    def __init__(self, env: Any) -> None:
        devices = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._found: list[Any] = [random, np.random, torch.default_generator, *devices]
        waiting, seen = deque([env]), {id(each) for each in (env, *self._found)}
        while waiting and len(seen) < _MOST_OBJECTS:
            thing = waiting.popleft()
            if isinstance(thing, _KINDS) and not isinstance(thing, random.SystemRandom):
                self._found.append(thing)
                continue
            for part in _parts_of(thing):
                if id(part) not in seen and not isinstance(part, int | float | str):
                    seen.add(id(part))
                    waiting.append(part)

    def __len__(self) -> int:
        return len(self._found)

    def states(self) -> list[Any]:
        """They can be compared with `==`."""
        return [_state_of(each) for each in self._found]

    def restore(self, states: list[Any]) -> None:
        """Takes the states of this environment, or of a twin of it."""
        for generator, state in zip(self._found, states, strict=True):
            if isinstance(generator, torch.Generator):
                generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif hasattr(generator, "setstate"):
                generator.setstate(state)
            else:
                generator.set_state(state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _in_lists(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return _in_lists(generator.get_state(legacy=False))


def _in_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _in_lists(part) for key, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _parts_of(thing: Any) -> list[Any]:
    """Code is entered only for the variables of the user's own modules and closures."""
    if isinstance(thing, FunctionType):
        return list(thing.__closure__ or ())
    if isinstance(thing, type):
        module = sys.modules.get(thing.__module__)
        if FRAME_KINDS[getattr(module, "__file__", None) or "<none>"] is not FrameKind.USER:
            return []
        variables = (*vars(thing).values(), *vars(module).values())
        return [value for value in variables if isinstance(value, _KINDS)]
    if isinstance(thing, ModuleType | torch.Tensor | random.SystemRandom):
        return []
    if isinstance(own := getattr(thing, "__dict__", None), dict):
        return [type(thing), *own.values()]
    return gc.get_referents(thing)
