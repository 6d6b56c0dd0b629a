"""What is kept of an episode in the economy: its means, and the dense log."""

import io

import numpy as np
import torch

from workbench.envs.economy import Economy, raw_states
from workbench.envs.economy_rules import (
    FIRM_ACTIONS,
    GOVERNMENT_ACTIONS,
    HOURS,
    ORDER_LEVELS,
    ROLES,
)
from workbench.learn.on_policy.stepping import Step

Played = list[tuple[Step, dict[str, torch.Tensor]]]

_BEFORE_A_STEP = (
    *("prices", "wages", "stocks", "shortages", "taxes", "time"),
    *("budgets", "firm_budgets", "capital", "dials", "aversions", "exponents"),
)


def snapshot_of(env: Economy) -> dict[str, torch.Tensor]:
    return {name: env.state[name].clone() for name in _BEFORE_A_STEP}


def episode_means(played: Played) -> dict[str, torch.Tensor]:
    """Each is [steps]: the mean over copies, and over firms or consumers."""

    def over_steps(name: str) -> torch.Tensor:
        return torch.stack([state[name] for _, state in played])

    work = torch.stack([step.draws["consumer"].actions[..., -2] for step, _ in played])
    income_tax, corporate_tax = over_steps("taxes").mean(1).T
    return {
        "price": over_steps("prices").mean((1, 2)),
        "wage": over_steps("wages").mean((1, 2)),
        "income_tax": income_tax,
        "corporate_tax": corporate_tax,
        "consumption": over_steps("consumption").sum(-1).mean((1, 2)),
        "hours": HOURS[1] * work.float().mean((1, 2)),
    }


def dense_log(played: Played) -> bytes:
    """An .npz whose arrays are [copies, steps, agents, ...]. docs/economy.md lists them."""
    states = [raw_states(state) for _, state in played]
    parts = {name: [state[name] for _, state in played] for name in ("consumption", "exports")}
    for role in ROLES:
        parts[f"{role}_states"] = [state[role] for state in states]
        parts[f"{role}_actions"] = [step.draws[role].actions for step, _ in played]
        parts[f"{role}_rewards"] = [step.outcome.rewards[role] for step, _ in played]
    arrays = {name: torch.stack(steps, 1).cpu().numpy() for name, steps in parts.items()}
    arrays |= {
        "consumer_order_table": np.arange(ORDER_LEVELS),
        "consumer_hours_table": np.array(HOURS),
        "firm_action_table": np.array(FIRM_ACTIONS),
        "government_action_table": np.array(GOVERNMENT_ACTIONS),
    }
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()
