"""Settings of the Sampler and Randomness views."""

from typing import Any

import param

from workbench.settings.base import Settings
from workbench.settings.gallery import OURS, SAMPLERS

DEFAULT_TABLE = """\
(.333,.333,.333) (.2,.5,.3) (.95,.02,.03) (.02,.95,.03) (.02,.03,.95) /
(.1,.7,.2) (.7,.2,.1) (.5,.5,0) (0,.5,.5) (.5,0,.5)"""


def _row(weights: list[float]) -> str:
    return "(" + ", ".join(f"{weight:.3g}" for weight in weights) + ")"


def _preset(table: str, envs: int | None = None, agents: int | None = None) -> dict[str, Any]:
    return {"table": table, "envs": envs, "agents": agents}


TARGET_PRESETS = {
    "Mixed, 2×5×3": _preset(DEFAULT_TABLE),
    "A fair die, 8×8×6": _preset("(1,1,1,1,1,1)", 8, 8),
    "Zeros first, middle and last": _preset("(0,.4,.6) (.4,0,.6) (.4,.6,0) (0,1,0)", 4),
    "One rare action": _preset("(.999,.001) (.9999,.0001) (.99999,.00001)", 4),
    "A long tail, 4×4×32": _preset(_row([1 / rank**2 for rank in range(1, 33)]), 4, 4),
    "Many agents, 16×2048×4": _preset("(.1,.2,.3,.4) (.4,.3,.2,.1)", 16, 2048),
}


class DrawSettings(Settings):
    sampler: param.Selector[str] = param.Selector(
        default=OURS,
        objects={label: name for name, label in SAMPLERS.items()},
        label="Sampler",
        doc="The kernel under test.",
    )


class SamplerSettings(DrawSettings):
    table = param.String(
        DEFAULT_TABLE,
        label="Target",
        doc="One row of probabilities per agent, in brackets or on its own line. "
        "A slash or a blank line starts the next environment.",
    )
    envs = param.Integer(
        None, bounds=(1, 10**9), label="Envs", doc="Repeats the table. Empty: as typed."
    )
    agents = param.Integer(
        None, bounds=(1, 10**9), label="Agents", doc="Repeats the table. Empty: as typed."
    )


class RandomnessSettings(DrawSettings):
    envs = param.Integer(8, bounds=(1, 10**9), label="Environments", doc="Copies of the world.")
    agents = param.Integer(8, bounds=(1, 10**9), label="Agents", doc="One thread each.")
    actions = param.Integer(4, bounds=(2, 256), label="Actions", doc="All equally likely.")
