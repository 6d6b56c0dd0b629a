"""Options that depend on the launch's shape: `{envs}`, `{agents}`, `{threads}` and `{k}`."""

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import NamedTuple

from workbench.core.errors import SettingError
from workbench.cuda.machine import MAX_BLOCK, Geometry, Triple
from workbench.samplers.settings import DrawSettings

_MAX_LAUNCHED = 2**28
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}


class Shape(NamedTuple):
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


def geometry_for(settings: DrawSettings, shape: Shape) -> Geometry:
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


def _triple(text: str, shape: Shape, setting: str) -> Triple:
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
