"""The real-business-cycle economy: consumers, firms and a government."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces

from workbench.cuda.signature import KERNEL_FOLDER
from workbench.envs.kernel.base import KernelEnv
from workbench.envs.options import (
    FIRM_ACTIONS,
    GOVERNMENT_ACTIONS,
    HOUR_LEVELS,
    ORDER_LEVELS,
    EconomyOptions,
    SmallEconomyOptions,
)

_OF_FIRMS = (
    *("prices", "wages", "stocks", "shortages", "firm_budgets", "capital"),
    *("rations", "labour", "exports", "firm_taxes", "firm_debts"),
)


class Economy(KernelEnv):
    """`state["dials"]` holds κ, and the no-Ponzi multipliers of consumers and firms."""

    source = KERNEL_FOLDER / "economy.cu"
    options_type: ClassVar[type[EconomyOptions]] = EconomyOptions

    def __init__(
        self, num_envs: int, seed: int | None, device: Any, copy: bool = True, **values: Any
    ) -> None:
        self.options = options = self.options_type.from_options(values)
        consumers, firms = options.consumers, options.firms
        fields = field_names(firms, options.digits)
        super().__init__(
            num_envs,
            seed,
            device,
            agents={"consumer": consumers, "firm": firms, "government": 1},
            observation_space={
                role: spaces.Box(-np.inf, np.inf, (len(names),)) for role, names in fields.items()
            },
            action_space={
                "consumer": spaces.MultiDiscrete([ORDER_LEVELS] * firms + [HOUR_LEVELS, firms]),
                "firm": spaces.Discrete(len(FIRM_ACTIONS)),
                "government": spaces.Discrete(len(GOVERNMENT_ACTIONS)),
            },
            fields=fields,
            state=dict.fromkeys(_OF_FIRMS, (float, firms))
            | dict.fromkeys(("budgets", "debts"), (float, consumers))
            | dict.fromkeys(("demand", "consumption", "joys"), (float, consumers, firms))
            | {"taxes": (float, 2), "transfer": float, "demanded": (torch.float64, firms)},
            constants=options.constants("exponents")
            | {
                "exponents": options.labour_exponents,
                "aversions": 0.01 * (1 - np.arange(consumers) / consumers) ** 0.25,
                "powers": 10.0 ** torch.arange(1, options.digits + 1, dtype=torch.float64),
                "dials": [1.0, 0.0, 0.0],
            },
            copy=copy,
        )


class SmallEconomy(Economy):
    options_type = SmallEconomyOptions


def field_names(firms: int, digits: int) -> dict[str, list[str]]:
    def each(name: str) -> list[str]:
        return [f"{name} of firm {j}" for j in range(firms)]

    def expanded(*names: str) -> list[str]:
        return [f"{name} (digit {k + 1})" for name in names for k in range(digits)]

    public = [*each("price"), *each("wage"), *expanded(*each("stock")), *each("shortage")]
    public += ["income tax", "corporate tax", "time"]
    return {
        "consumer": [*public, *expanded("budget"), "work aversion"],
        "firm": [*public, *expanded("budget"), "capital", "labour exponent", *each("identity")],
        "government": public,
    }


def raw_states(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """By role, [num_envs, agents, width]: the fields of an observation, before any scaling."""
    parts = ("prices", "wages", "stocks", "shortages", "taxes")
    public = torch.cat([*(state[name] for name in parts), state["time"][:, None]], 1)[:, None]
    identity = torch.eye(len(state["exponents"]), device=public.device)
    own = {
        "consumer": [state["budgets"], state["dials"][0] * state["aversions"]],
        "firm": [state["firm_budgets"], state["capital"], state["exponents"], *identity],
    }
    states = {"government": public}
    for role, columns in own.items():
        private = torch.stack([column.expand(len(public), -1) for column in columns], -1)
        states[role] = torch.cat([public.expand(-1, private.shape[1], -1), private], -1)
    return states
