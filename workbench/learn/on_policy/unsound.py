"""Finding the first thing in a rollout that training cannot go on with."""

from collections.abc import Mapping

import torch

from workbench.core.findings import Finding, Where
from workbench.envs.adapter import EnvAdapter, Observation, Outcome
from workbench.envs.roles import Role
from workbench.learn.on_policy.role import RoleLearner

_FIX = (
    "Look for a division by 0, a root or logarithm of a negative number, or an overflow in the "
    "environment. Its actions were valid."
)


def first_unsound(
    adapter: EnvAdapter,
    learners: Mapping[str, RoleLearner],
    sights: list[Observation],
    outcomes: list[Outcome],
    first_step: int,
) -> Finding | None:
    """Each sight comes before its outcome. Steps count those of one copy."""
    for number, sight in enumerate(sights):
        outcome, step = outcomes[number - 1] if number else None, first_step + number
        for role in adapter.roles:
            values = {"observation": sight.obs[role.name]}
            if outcome and outcome.final_obs:
                final = outcome.final_obs[role.name]
                values["final observation"] = final.where(outcome.truncated[:, None, None], 0)
            if outcome:
                values["reward"] = outcome.rewards[role.name][..., None]
            for what, rows in values.items():
                if not rows.isfinite().all():
                    return _nonfinite(adapter, role, what, rows, step)
        for role in adapter.roles:
            mask, heads = sight.masks.get(role.name), learners[role.name].heads
            for group in heads.groups if mask is not None else ():
                if mask is not None and len(empty := (~group.of(mask).any(-1)).nonzero()):
                    copy, agent, head = empty[0].tolist()
                    which = f" of head {group.heads.start + head}" * (heads.count > 1)
                    return Finding(
                        "env.mask",
                        "error",
                        f"At step {step:,}, the mask of {_who(role, copy, agent)} forbids every "
                        f"action{which}.",
                        "Always allow one action, such as doing nothing. True means allowed.",
                        Where(step=step, index=(copy, agent)),
                    )
    return None


def _nonfinite(
    adapter: EnvAdapter, role: Role, what: str, rows: torch.Tensor, step: int
) -> Finding:
    copy, agent, column = (~rows.isfinite()).nonzero()[0].tolist()
    value = rows[copy, agent, column]
    field = role.fields[column] if role.fields else f"obs[{column}]"
    field = "reward" if what == "reward" else field
    part = "" if what == "reward" else f" in the field '{field}'"
    state, who = adapter.nonfinite_state(copy), _who(role, copy, agent)
    hidden = f" In that copy's state, {state} is not finite now." if state else ""
    return Finding(
        "value.nan" if value.isnan() else "value.inf",
        "error",
        f"At step {step:,}, the {what} of {who} is {float(value)}{part}.{hidden}",
        _FIX,
        Where(step=step, index=(copy, agent, column)),
        {"stage": "env", "copy": copy, "role": role.name, "agent": agent, "field": field},
    )


def _who(role: Role, copy: int, agent: int) -> str:
    return f"{role.name or 'agent'} {agent} in " * (role.agents is not None) + f"copy {copy}"
