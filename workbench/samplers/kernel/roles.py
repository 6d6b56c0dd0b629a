"""What each parameter of a kernel is for, checked against its type."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench.core.errors import SettingError, suggest
from workbench.cuda.machine import CType, Use
from workbench.samplers.kernel.sizes import Shape

ARRAYS: dict[str, Use] = {
    **dict.fromkeys(("probs", "logits", "mask", "mean", "log_std"), "input"),
    **dict.fromkeys(("actions", "log_probs"), "output"),
    **dict.fromkeys(("state", "scratch"), "kept"),
}
NUMBERS = ("envs", "agents", "threads", "k", "seed", "step", "offset")
REAL_INPUTS = ("probs", "logits", "mean", "log_std")


@dataclass(frozen=True)
class Argument:
    name: str
    type: CType
    role: str
    """One of ARRAYS or NUMBERS, or else a literal."""
    key: str
    """Arrays with the same key, in either kernel, are the same array."""

    def word(self, shape: Shape, seed: int, setting: str) -> int:
        """A number's bits, as the kernel's parameter holds them."""
        if self.type.is_pointer:
            return 0
        sizes = {**shape._asdict(), "threads": shape.threads, "step": 0, "offset": 0}
        dtype = self.type.dtype
        if self.role == "seed" and dtype.kind in "iu":
            return seed
        value = sizes.get(self.role, _real(self.role))
        if value is None or (dtype.kind != "f" and re.fullmatch(r"-?\d+", self.role)):
            value = shape.whole_number(self.role, setting)
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
        if dtype.kind != "f" and not (low <= value <= high and value == int(value)):
            raise SettingError(setting, f"'{self.name}' is {self.type}, which cannot hold {value}.")
        return int.from_bytes(np.array(value).astype(dtype).tobytes(), "little")


def split_roles(text: str) -> list[str]:
    parts = re.split(r"\s*,\s*" if "," in text else r"\s+", text.strip().strip(",").lower())
    aliases = {"true": "1", "false": "0", "null": "0", "log-probs": "log_probs"}
    return [aliases.get(part, part) for part in parts if part]


def bind_roles(
    kernel: str, names: Sequence[str], types: Sequence[CType], roles: Sequence[str], setting: str
) -> list[Argument]:
    if len(roles) != len(types):
        listed = ", ".join(f"{type} {name}" for type, name in zip(types, names, strict=False))
        problem = f"{len(roles)} roles are given, but {kernel} takes {len(types)}: ({listed})."
        raise SettingError(setting, problem)
    arguments = []
    for at, (name, type, role) in enumerate(zip(names, types, roles, strict=False)):
        if mismatch := _mismatch(role, type):
            raise SettingError(setting, f"parameter {at + 1} of {kernel}, '{name}', {mismatch}")
        earlier = roles[:at].count(role)
        if earlier and ARRAYS.get(role) in ("input", "output"):
            raise SettingError(setting, f"{role} is given twice.")
        arguments.append(Argument(name, type, role, f"{role} {earlier}" if earlier else role))
    return arguments


def require_inputs(arguments: Sequence[Argument], dtype: str, kind: str) -> None:
    roles = {argument.role for argument in arguments}
    if kind == "categorical" and roles & {"mean", "log_std"}:
        raise SettingError(
            "kind", "for mean and log_std, set it to gaussian, tanh, softsign or ou."
        )
    if kind != "categorical" and not roles >= {"mean", "log_std"}:
        raise SettingError("args", f"a {kind} sampler needs the roles mean and log_std.")
    if kind == "categorical" and len(roles & {"probs", "logits"}) != 1:
        raise SettingError("args", "exactly one parameter must be probs or logits.")
    if "actions" not in roles:
        raise SettingError("args", "one parameter must be actions, where the kernel writes them.")
    for argument in arguments:
        if argument.role in REAL_INPUTS and argument.type.dtype.name != dtype:
            raise SettingError(
                "dtype",
                f"{argument.role} would be a {dtype} tensor, but '{argument.name}' is a "
                f"{argument.type}, which would misread its bytes. Use --dtype "
                f"{argument.type.dtype.name}, or change the parameter's type.",
            )


def _mismatch(role: str, type: CType) -> str | None:
    is_literal = _real(role) is not None or bool(re.search(r"^[\d(-]|\{", role))
    if role not in (*ARRAYS, *NUMBERS) and not is_literal:
        return f"is given the unknown role {role!r}. {suggest(role, [*ARRAYS, *NUMBERS])}"
    if not type.is_pointer and type.kind == "V":
        return "is a struct, a reference or an enum; only pointers and numbers can be passed."
    if role not in ARRAYS:
        if type.is_pointer and role != "0":
            return f"is a {type}, but {role} is a number. Are the roles in the right order?"
        whole = role in ("seed", "step", "offset")
        return (
            f"is {type}, but {role} is a whole number." if whole and type.kind not in "iu" else None
        )
    if not type.is_pointer:
        return f"is {type}, but {role} is an array. Are the roles in the right order?"
    if not type.pointee_bytes:
        return f"is a void*, so the size of {role} cannot be known."
    if role in (*REAL_INPUTS, "log_probs") and type.kind != "f":
        return f"is a {type}, but {role} is a tensor of floats. Are the roles in the right order?"
    if role in ("actions", "mask") and type.kind in "VO":
        return f"is a {type}, but {role} is a tensor of numbers. Are the roles in the right order?"
    return None


def _real(text: str) -> float | None:
    try:
        return float(text if text.endswith("inf") else text.removesuffix("f"))
    except ValueError:
        return None
