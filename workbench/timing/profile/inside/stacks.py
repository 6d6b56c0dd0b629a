"""Numbers the call stacks that are seen, so that each is written down only once."""

import dis
import os
import threading
import traceback
from types import CodeType, FrameType
from typing import Any

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.timing.profile.records import Place, Role

# By module or package, and then by function, where "" stands for all.
_ROLES: dict[str, dict[str, Role]] = {
    "torch.nn.modules.module": {
        "_call_impl": Role.NETWORK,
        **dict.fromkeys(("parameters", "named_parameters", "load_state_dict"), Role.WEIGHTS),
    },
    "torch.distributions": {"": Role.NETWORK},
    "torch._dynamo.convert_frame": {"_compile": Role.COMPILES},
    "torch._inductor.compile_fx": {"compile_fx_inner": Role.COMPILES},
    "torch.jit._script": {"script": Role.COMPILES},
    "torch.jit._trace": {"trace": Role.COMPILES},
    "triton.compiler.compiler": {"compile": Role.COMPILES},
    "numba.core.dispatcher": {"_compile_for_args": Role.COMPILES},
    "importlib._bootstrap": {"_find_and_load": Role.IMPORTS},
    "torch.serialization": {"save": Role.ASIDE},
    "threading": {"wait": Role.ASIDE, "join": Role.ASIDE},
    "multiprocessing.queues": {"get": Role.ASIDE, "put": Role.ASIDE},
    "multiprocessing.connection": {"recv": Role.ASIDE, "wait": Role.ASIDE},
    **{
        name: {"": Role.ASIDE}
        for name in ("logging", "torch.utils.tensorboard", "tensorboardX", "wandb", "matplotlib")
    },
}
_KEPT = (FrameKind.USER, FrameKind.LIBRARY)
_OPAQUE = (Role.COMPILES, Role.IMPORTS)
"""There are thousands of stacks beneath these, which all mean the same."""
_LEFT_OUT = -1
_DEEPEST = 200


def role_of(frame: FrameType) -> Role | None:
    module = str(frame.f_globals.get("__name__"))
    while module and module not in _ROLES:
        module = module.rpartition(".")[0]
    roles = _ROLES.get(module, {})
    return roles.get(frame.f_code.co_name) or roles.get("")


def line_of(frame: FrameType) -> int:
    """Python gives no line to some jumps back to a loop's head, so those get the head's."""
    if frame.f_lineno:
        return frame.f_lineno
    code = frame.f_code
    jumps = {i.offset: i.argval for i in dis.get_instructions(code) if "JUMP" in i.opname}
    at = jumps.get(frame.f_lasti, frame.f_lasti)
    lines = (line for _, end, line in code.co_lines() if line and at < end)
    return next(lines, code.co_firstlineno)


class Stacks:
    """Gives each stack a number, and keeps the new ones until they are written."""

    def __init__(self) -> None:
        self._places: dict[Place, int] = {}
        self._known: list[Place] = []
        self._by_instruction: dict[tuple[int, int], int] = {}
        self._codes: list[CodeType] = []  # kept alive, so that their ids stay theirs
        self._numbers: dict[tuple[int, ...], int] = {}
        self._unwritten: dict[str, list[Any]] = {"places": [], "stacks": []}
        self._lock = threading.RLock()
        self._callers: set[int] = set()
        self.calling_codes: set[int] = set()
        """The ids of the functions that step an environment or update, or call one that does."""

    def number(self, frame: FrameType | None) -> int:
        """Gives the number of the stack that ends in this frame."""
        inner_first: list[int] = []
        while frame is not None:
            place = self._by_instruction.get((id(frame.f_code), frame.f_lasti))
            if place is None:
                place = self._place(frame)
            if place != _LEFT_OUT:
                if self._known[place].role in _OPAQUE and not self._has_users(inner_first):
                    inner_first.clear()
                inner_first.append(place)
            frame = frame.f_back
        stack = tuple(inner_first[::-1][:_DEEPEST])
        if stack not in self._numbers:
            with self._lock:
                self._add(stack, self._numbers, "stacks")
        return self._numbers[stack]

    def _has_users(self, places: list[int]) -> bool:
        return any(self._known[place].is_users for place in places)

    def number_caller(self, frame: FrameType) -> int:
        """The same, for the stack of a hook."""
        if (number := self.number(frame)) not in self._callers:
            self._callers.add(number)
            codes = (caller.f_code for caller, _ in traceback.walk_stack(frame))
            self.calling_codes |= {id(c) for c in codes if FRAME_KINDS[c.co_filename] in _KEPT}
        return number

    def _place(self, frame: FrameType) -> int:
        code, role = frame.f_code, role_of(frame)
        file, kind = code.co_filename, FRAME_KINDS[code.co_filename]
        if kind in _KEPT:
            file = file if file.startswith("<") else os.path.abspath(file)  # noqa: PTH100
            is_users = kind is FrameKind.USER
            place = Place(file, line_of(frame), is_users, None if is_users else role)
        else:
            place = Place("", 0, False, role)
        with self._lock:
            if (place.file or role) and place not in self._places:
                self._known.append(place)
                self._add(place, self._places, "places")
            self._codes.append(code)
            self._by_instruction[id(code), frame.f_lasti] = self._places.get(place, _LEFT_OUT)
        return self._places.get(place, _LEFT_OUT)

    def _add(self, item: Any, numbers: dict[Any, int], kind: str) -> None:
        if item not in numbers:
            numbers[item] = len(numbers)
            self._unwritten[kind].append(item)

    def take_new(self) -> dict[str, list[Any]]:
        """Gives the places and stacks that have been numbered since the last call."""
        with self._lock:
            new, self._unwritten = self._unwritten, {"places": [], "stacks": []}
        return new
