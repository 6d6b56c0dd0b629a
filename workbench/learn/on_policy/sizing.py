"""Refusing a training run that would not fit in memory."""

from workbench.cuda.memory import require_memory
from workbench.cuda.target import Target
from workbench.envs.adapter import width
from workbench.envs.roles import Role
from workbench.learn.on_policy.heads import Heads
from workbench.learn.on_policy.settings import OnPolicySettings


def require_room(
    target: Target, settings: OnPolicySettings, roles: list[Role], copies: int
) -> None:
    weights, samples = 0, settings.rollout_steps * 6000 * len(roles)
    for role in roles:
        inputs, outputs = width(role), Heads(role.action_space).outputs
        # Two networks, with gradients, Adam's moments and a checkpoint's copy.
        weights += 2 * settings.hidden * (inputs + settings.hidden + outputs) * 4 * 8
        # The rollout, as steps and stacked, and the activations with their gradients.
        hidden = settings.hidden * max(2, 8 // settings.minibatches)
        per_sample = 100 + 4 * (4 * inputs + 8 * outputs + hidden)
        samples += copies * settings.rollout_steps * (role.agents or 1) * per_sample
    largest = "num_envs" if copies >= settings.rollout_steps else "rollout_steps"
    agents = sum(role.agents or 1 for role in roles)
    require_memory(
        target,
        weights + samples,
        f"{copies:,} copies{f' of {agents:,} agents' * (agents > 1)} × "
        f"{settings.rollout_steps:,} steps with {settings.hidden:,} hidden units",
        "hidden" if weights > samples else largest,
    )
