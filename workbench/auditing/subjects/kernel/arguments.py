"""How a kernel is launched: the launch's shape, and each parameter's role, given or guessed."""

import ast
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.core.errors import SettingError, suggest
from workbench.cuda.machine import MAX_BLOCK, CType, Geometry, Triple, Use
from workbench.cuda.source.program import Definition, Outline
from workbench.samplers.settings import DrawSettings

_MAX_LAUNCHED = 2**28
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}

ARRAYS: dict[str, Use] = {
    **dict.fromkeys(("probs", "logits", "mask", "mean", "log_std"), "input"),
    **dict.fromkeys(("actions", "log_probs"), "output"),
    **dict.fromkeys(("state", "scratch"), "kept"),
}
NUMBERS = ("envs", "agents", "threads", "k", "seed", "step", "offset")
REAL_INPUTS = ("probs", "logits", "mean", "log_std")

# The first that fits wins. Names are in lower case, with _ between their words.
_ARRAY_NAMES = {
    "state": r"state|rng|seed|generator|(^|_)(gens?|keys?|ctrs?|counters?)$",
    "mask": r"mask|legal|valid|allowed|avail",
    "scratch": r"scratch|cum|cdf|tmp|temp|work|buf|prefix",
    "log_std": r"log_?(std|sigma)",
    "mean": r"mean|(^|_)mu$",
    "log_probs": r"log_?p(rob)?s?($|_)",
    "logits": r"logit|score",
    "probs": r"prob|distr?|weight|policy|pmf|pdf|(^|_)(p|pi|w)$",
    "actions": r"act|out|sample|result|choice|chosen|ind(ex|ices)|idx|pick|(^|_)a$",
}
_NUMBER_NAMES = {
    "seed": r"seed|(^|_)key$",
    "offset": r"offset",
    "step": r"step|iter|counter|tick|round|call|epoch|frame|launch|^(t|it|ctr)$",
    "1": r"temp|^tau$|^beta$",
    "0": r"argmax|greedy|determin",
    "threads": r"total|thread|row|batch|sample",
    "k": r"act|class|categor|choice|vocab|col|width|bin|dim|option|outcome|(^|_)(k|na|v|d)$|^[ac]$",
    "agents": r"agent|per_env",
    "envs": r"env|world",
    "threads ": r"count|size|len|num|^(n|b|m)$",
}
_NOISE_NAMES = r"(?i)rand|uniform|noise|gumbel|^us?$"


class LaunchShape(NamedTuple):
    """The sizes of a launch. They fill `{envs}`, `{agents}`, `{threads}` and `{k}` in options."""

    envs: int
    agents: int
    k: int

    @property
    def threads(self) -> int:
        return self.envs * self.agents

    def fill(self, text: str) -> str:
        return re.sub(
            r"(?i)\{(envs|agents|threads|k)\}", lambda at: str(getattr(self, at[1].lower())), text
        )

    def whole_number(self, text: str, setting: str) -> int:
        try:
            return _evaluate(ast.parse(self.fill(text)[:200].strip(), mode="eval").body)
        except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
            problem = f"{text!r} is not a whole number, or a sum like 4*{{agents}}*{{k}}."
            raise SettingError(setting, problem) from None

    def __str__(self) -> str:
        return f"{self.envs:,} environments × {self.agents:,} agents × {self.k:,} actions"


def geometry_for(settings: DrawSettings, shape: LaunchShape) -> Geometry:
    block = _triple(settings.block or "{agents}", shape, "block")
    size = math.prod(block)
    if size > MAX_BLOCK or block[2] > 64:
        advice = "" if settings.block else " For more agents, flatten the launch: --block 256."
        problem = f"a block has at most {MAX_BLOCK:,} threads, and 64 in z; not {block}.{advice}"
        raise SettingError("block", problem)
    blocks = -(-shape.threads // size) if settings.block else shape.envs
    grid = _triple(settings.grid or str(blocks), shape, "grid")
    if math.prod(grid) * size > _MAX_LAUNCHED:
        raise SettingError("grid", f"a launch has at most {_MAX_LAUNCHED:,} threads.")
    shared = shape.whole_number(settings.shared, "shared") if settings.shared.strip() else None
    if shared is not None and not 0 <= shared < 2**40:
        raise SettingError("shared", f"must be a number of bytes, not {shared}.")
    # With a grid of the user's own, any thread may be one that has no work.
    return Geometry(grid, block, shared, 0 if settings.grid else shape.threads)


def _triple(text: str, shape: LaunchShape, setting: str) -> Triple:
    sizes = [shape.whole_number(part, setting) for part in re.split("[,x×]", text)]
    if len(sizes) > 3 or min(sizes) < 1:
        raise SettingError(setting, f"must be one to three positive sizes, not {text!r}.")
    x, y, z, *_ = *sizes, 1, 1
    return x, y, z


def _evaluate(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub(), inner):
            return -_evaluate(inner)
        case ast.BinOp(left, operation, right):
            return _OPERATORS[type(operation)](_evaluate(left), _evaluate(right))
    raise ValueError


@dataclass(frozen=True)
class Argument:
    """A kernel's parameter, and the role that decides what it is given."""

    name: str
    type: CType
    role: str
    """One of ARRAYS or NUMBERS, or else a literal."""
    key: str
    """Arrays with the same key, in either kernel, are the same array."""

    def word(self, shape: LaunchShape, seed: int, setting: str) -> int:
        """A number's bits, as the kernel's parameter holds them."""
        if self.type.is_pointer:
            return 0
        sizes = {**shape._asdict(), "threads": shape.threads, "step": 0, "offset": 0}
        dtype = self.type.dtype
        if self.role == "seed" and self.type.kind in "iu":
            return seed
        value = sizes.get(self.role, _real(self.role))
        if value is None or (not self.type.is_float and re.fullmatch(r"-?\d+", self.role)):
            value = shape.whole_number(self.role, setting)
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
        if not self.type.is_float and not (low <= value <= high and value == int(value)):
            raise SettingError(setting, f"'{self.name}' is {self.type}, which cannot hold {value}.")
        return int.from_bytes(self.type.encode(value).tobytes(), "little")


def split_roles(text: str) -> list[str]:
    parts = re.split(r"\s*,\s*" if "," in text else r"\s+", text.strip().strip(",").lower())
    aliases = {"true": "1", "false": "0", "null": "0", "log-probs": "log_probs"}
    return [aliases.get(part, part) for part in parts if part]


def bind_roles(
    kernel: str, names: Sequence[str], types: Sequence[CType], roles: Sequence[str], setting: str
) -> list[Argument]:
    """Pairs parameters with roles, and refuses a role that does not fit its parameter's type."""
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
        if argument.role in REAL_INPUTS and argument.type.dtype_name != dtype:
            raise SettingError(
                "dtype",
                f"{argument.role} would be a {dtype} tensor, but '{argument.name}' is a "
                f"{argument.type}, which would misread its bytes. Use --dtype "
                f"{argument.type.dtype_name}, or change the parameter's type.",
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
    if role in (*REAL_INPUTS, "log_probs") and not type.is_float:
        return f"is a {type}, but {role} is a tensor of floats. Are the roles in the right order?"
    if role in ("actions", "mask") and type.kind in "VO":
        return f"is a {type}, but {role} is a tensor of numbers. Are the roles in the right order?"
    return None


def _real(text: str) -> float | None:
    try:
        return float(text if text.endswith("inf") else text.removesuffix("f"))
    except ValueError:
        return None


def guess_roles(
    kernel: str, names: Sequence[str], types: Sequence[CType], setting: str
) -> list[str]:
    """Guesses each parameter's role from its name and type. The user is always shown the guess."""
    roles = [_by_name(name, type) for name, type in zip(names, types, strict=False)]
    if "log_probs" in roles and not {"probs", "logits", "mean"} & set(roles):
        roles[roles.index("log_probs")] = "logits"
    for kinds, wanted in (("fE", ["probs", "logits", "mean"]), ("iu", ["actions"])):
        open_ = [
            n for n, t in enumerate(types) if not roles[n] and t.is_pointer and t.kind in kinds
        ]
        if len(open_) == 1 and setting == "args" and not set(wanted) & set(roles):
            roles[open_[0]] = wanted[0]
    if roles.count("threads") == 2 and "k" not in roles and setting == "args":
        # Two plain sizes are rows and columns. A vague name, or else the later, is the columns.
        both = [at for at, role in enumerate(roles) if role == "threads"]
        vague = [at for at in both if not re.search(_NUMBER_NAMES["threads"], names[at].lower())]
        roles[(vague or both)[-1]] = "k"
    for at, (name, type) in enumerate(zip(names, types, strict=False)):
        # As scratch it would hold zeros, and a correct kernel would look frozen.
        if type.is_pointer and roles[at] in ("", "scratch") and re.search(_NOISE_NAMES, name):
            roles[at] = ""
            raise SettingError(
                setting,
                f"'{name}' of {kernel} looks like random numbers from the host, which no role "
                "supplies. Audit a kernel that draws them and calls this code, or the Python "
                f"function that launches it. If it is something else: {_option(setting, roles)}",
            )
    if unknown := [name for name, role in zip(names, roles, strict=False) if not role]:
        raise SettingError(
            setting,
            f"cannot guess what '{unknown[0]}' of {kernel} is for. Name each parameter's role, or "
            f"give a number: {_option(setting, roles)}. An array that the audit can ignore is "
            "scratch.",
        )
    return roles


def guess_dtype(arguments: Sequence[Argument]) -> str:
    """Returns the type of a kernel's rows if they are 16-bit floats, or else an empty string."""
    rows = [argument.type for argument in arguments if argument.role in REAL_INPUTS]
    return next((type.dtype_name for type in rows if type.number_bytes == 2), "")


def lone_size(roles: Sequence[str]) -> str:
    """Returns `envs` or `agents` if that is a kernel's only size, which may then count all rows."""
    sizes = {"envs", "agents", "threads"} & set(roles)
    return sizes.pop() if len(sizes) == 1 and "threads" not in sizes else ""


def guess_kernel(outline: Outline) -> str:
    """Returns the name of the only kernel that is not for setting up, or else an empty string."""
    kernels = outline.kernels
    others = [kernel for kernel in kernels if not _sets_up(kernel, outline)] or kernels
    return others[0].name if len(others) == 1 else ""


def guess_init(outline: Outline, kernel: Definition) -> str:
    if _reaches(kernel, outline, "curand_init"):
        return ""
    found = [k for k in outline.kernels if k is not kernel and _sets_up(k, outline)]
    return found[0].name if len(found) == 1 else ""


def _option(setting: str, roles: Sequence[str]) -> str:
    return f"--{setting.replace('_', '-')} {','.join(role or '?' for role in roles)}"


def _sets_up(kernel: Definition, outline: Outline) -> bool:
    draws = _reaches(kernel, outline, r"curand4?|curand_(uniform|normal)\w*")
    named = re.search(r"(?i)init|set_?up|seed", kernel.name)
    return not draws and bool(named or _reaches(kernel, outline, "curand_init"))


def _reaches(kernel: Definition, outline: Outline, pattern: str) -> bool:
    words = {word for found in outline.needed_by([kernel]) for word in found.words}
    return any(re.fullmatch(pattern, word) for word in words)


def _by_name(name: str, type: CType) -> str:
    if type.is_pointer and type.kind in "VOb":
        return "mask" if type.kind == "b" else "state"
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")
    for role, pattern in (_ARRAY_NAMES if type.is_pointer else _NUMBER_NAMES).items():
        needs_floats = role in ("log_std", "mean", "log_probs", "logits", "probs", "1")
        allows_floats = needs_floats or role in ("mask", "scratch", "actions")
        if re.search(pattern, words) and (allows_floats if type.is_float else not needs_floats):
            return role.strip()
    return ""
