"""Tag, on a grid and on a continuous field."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from workbench.cuda.signature import KERNEL_FOLDER
from workbench.envs.kernel.base import KernelEnv
from workbench.envs.options import ContinuousOptions, GridOptions

MAX_DRAWN = 300  # agents in an animation
_CONTINUOUS_FEATURES = ("x", "y", "speed", "acceleration", "heading", "type", "active")


class TagGrid(KernelEnv):
    """Tag on a grid, in which several taggers chase one runner."""

    source = KERNEL_FOLDER / "tag_grid.cu"

    def __init__(
        self, num_envs: int, seed: int | None, device: Any, copy: bool = True, **values: Any
    ) -> None:
        self.options = options = GridOptions.from_options(values)
        agents = options.taggers + 1
        fields = ["x", "y", "opponent's x", "opponent's y", "type"]
        if options.full_view:
            fields = [f"{part}[{i}]" for part in ("x", "y", "type", "is me") for i in range(agents)]
        super().__init__(
            num_envs,
            seed,
            device,
            agents={"tagger": options.taggers, "runner": 1},
            observation_space=spaces.Box(0, 1, (len(fields) + 1,)),
            action_space=spaces.Discrete(5),
            fields=[*fields, "time"],
            state={"x": (int, agents), "y": (int, agents), "trail": (int, 2, agents)},
            constants=options.constants(),
            copy=copy,
        )

    def picture(self) -> list[list[int]]:
        """Where the first environment's last step led."""
        x, y = self.state["trail"][0].flip(1)[:, :MAX_DRAWN] / self.options.size
        return _picture(x, y, torch.arange(len(x)) > 0, torch.ones(len(x)))


class TagContinuous(KernelEnv):
    """Tag on a plane, in which taggers and runners accelerate and turn."""

    source = KERNEL_FOLDER / "tag_continuous.cu"

    def __init__(
        self, num_envs: int, seed: int | None, device: Any, copy: bool = True, **values: Any
    ) -> None:
        self.options = options = ContinuousOptions.from_options(values)
        agents = options.taggers + options.runners
        others = options.neighbours or agents - 1
        fields = [f"{part} of other {k}" for part in _CONTINUOUS_FEATURES for k in range(others)]
        floats = "x y heading speed acceleration active seen_active earned".split()  # noqa: SIM905
        super().__init__(
            num_envs,
            seed,
            device,
            agents={"tagger": options.taggers, "runner": options.runners},
            observation_space=spaces.Box(-np.inf, np.inf, (7 * others + 1,)),
            action_space=spaces.MultiDiscrete([options.levels + 1] * 2),
            fields=[*fields, "time"],
            state=dict.fromkeys(floats, (float, agents))
            | {"catcher": (int, options.runners), "trail": (float, 3, agents)},
            constants=options.constants("layout", "levels", "max_push", "max_turn")
            | _layout(options)
            | {
                "pushes": _levels(options.max_push, options.levels),
                "turns": _levels(options.max_turn, options.levels),
            },
            copy=copy,
        )

    def picture(self) -> list[list[int]]:
        """Where the first environment's last step led."""
        x, y, active = self.state["trail"][0, :, :MAX_DRAWN]
        tags = self.state["is_tagger"][:MAX_DRAWN]
        return _picture(x / self.options.size, y / self.options.size, tags, active)


def _layout(options: ContinuousOptions) -> dict[str, Any]:
    """Draws the roles and starts once for all episodes. NumPy never changes RandomState."""
    random, agents = np.random.RandomState(options.layout), options.taggers + options.runners
    tags = random.permutation(agents) < options.taggers
    places = random.uniform(0, options.size, (2, agents))
    return {
        "is_tagger": tags.astype(float),
        "tagger_ids": np.flatnonzero(tags),
        "runner_ids": np.flatnonzero(~tags),
        "slot": np.where(tags, tags.cumsum(), (~tags).cumsum()) - 1,
        "start": np.vstack([places, random.randint(4, size=agents) * math.pi / 2]),
    }


def _levels(limit: float, count: int) -> list[float]:
    return [0.0, *np.linspace(-limit, limit, count).tolist()]


def _picture(
    x: torch.Tensor, y: torch.Tensor, tags: torch.Tensor, active: torch.Tensor
) -> list[list[int]]:
    """x and y in thousandths of the side, and kinds: 0 if caught, 1 if running, 2 if tagging."""
    places = [(1000 * axis).nan_to_num().round().int().tolist() for axis in (x, y)]
    kinds = (active.cpu() * (1 + tags.cpu().float())).nan_to_num().int().tolist()
    return [*places, kinds]
