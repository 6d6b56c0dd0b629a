"""The data of the page's SAC plots, from new episodes in which the agent explores."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.envs.wall import optimal_actions, stress_ratio
from workbench.learn.sac.environments import SacEnvs
from workbench.learn.sac.noise import Noise
from workbench.learn.sac.update import Update

BINS, POINTS, MOST_STEPS, MOST_AGENTS = 40, 400, 1000, 256
MARGIN = 0.01
"""A squashed action this near to ±1 counts as saturated."""
MOST_BOOTSTRAPPED = 0.25
"""Past a time limit only the critic knows the return. Steps that lean more on it are left out."""


class Episodes(NamedTuple):
    """Exploring episodes [steps, agents, ...]. `playing` is true in an agent's first episode."""

    states: Tensor
    squashed: Tensor
    log_probs: Tensor
    values: Tensor
    rewards: Tensor
    terminated: Tensor
    playing: Tensor
    next_values: Tensor


def at_bounds(squashed: Tensor) -> Tensor:
    return (squashed.abs() >= 1 - MARGIN).float().mean()


@torch.no_grad()
def plot_data(update: Update, envs: SacEnvs, noise: Noise, on_wall: bool) -> dict[str, Any]:
    play, actor = _play(update, envs, noise), update.networks.actor
    squashed = play.squashed[play.playing]
    realised, bootstrapped = realised_returns(update, play)
    shown = play.playing & (bootstrapped <= bootstrapped[0].clamp(min=MOST_BOOTSTRAPPED))
    counts = torch.histc(squashed.nan_to_num().cpu(), BINS, -1, 1)
    same_bounds = len(actor.low.unique()) == len(actor.high.unique()) == 1
    document: dict[str, Any] = {
        "bounds": _listed(torch.stack([actor.low[0], actor.high[0]])) if same_bounds else None,
        "shares": _listed(counts / counts.sum()),
        "q": _listed(play.values[shown]),
        "realised": _listed(realised[shown]),
    }
    if on_wall:
        states = play.states[0]
        document["policy"] = {
            "z": _listed(stress_ratio(states)),
            "learned": _listed(actor(states)[:, 0]),
            "optimal": _listed(optimal_actions(states)[:, 0]),
        }
    return document


def realised_returns(update: Update, play: Episodes) -> tuple[Tensor, Tensor]:
    """Returns the soft return that each Q predicts, and the weight of the bootstrap in it."""
    settings, alpha = update.settings, update.alpha
    discounts = sum(settings.gamma**k for k in range(settings.nstep))
    divisors = {"sum": 1, "mean": settings.nstep, "weighted_mean": discounts}
    rewards = update.networks.standardise_rewards(play.rewards)
    rewards = rewards / divisors[settings.nstep_reward_reduction]
    realised, bootstrapped = torch.zeros_like(rewards), torch.zeros_like(rewards)
    for t in reversed(range(len(rewards))):
        future, weight = play.next_values[t], torch.ones_like(rewards[t])
        if t + 1 < len(rewards):
            goes_on = play.playing[t + 1]
            future = torch.where(goes_on, realised[t + 1] - alpha * play.log_probs[t + 1], future)
            weight = torch.where(goes_on, bootstrapped[t + 1], weight)
        discount = settings.gamma * ~play.terminated[t]
        realised[t], bootstrapped[t] = rewards[t] + discount * future, discount * weight
    return realised, bootstrapped


def _play(update: Update, envs: SacEnvs, noise: Noise) -> Episodes:
    actor, critics = update.networks.actor, update.networks.critics
    shape = torch.Size([envs.agents, len(actor.low)])
    playing = torch.ones(shape[0], dtype=torch.bool, device=actor.low.device)
    steps: list[tuple[Tensor, ...]] = []
    while playing.any() and len(steps) < MOST_STEPS:
        states, draws = envs.states, noise.normal(shape)
        next_states, rewards, terminated, truncated = envs.step(
            actor.explore(states, draws).nan_to_num()
        )
        step = states, draws, rewards, terminated, playing, next_states
        steps.append(tuple(part[:MOST_AGENTS].clone() for part in step))
        playing = playing & ~(terminated | truncated)
    states, draws, rewards, terminated, playing, next_states = map(
        torch.stack, zip(*steps, strict=True)
    )

    def evaluate(states: Tensor, draws: Tensor) -> list[Tensor]:
        standardised = actor.standardise(states.flatten(0, 1))
        squashed, log_probs = actor.draw(standardised, draws.flatten(0, 1))
        results = squashed, log_probs, critics(standardised, squashed)[0]
        return [result.unflatten(0, rewards.shape) for result in results]

    _, next_log_probs, next_values = evaluate(next_states, noise.normal(draws.shape))
    next_values = next_values - update.alpha * next_log_probs
    squashed, log_probs, values = evaluate(states, draws)
    return Episodes(states, squashed, log_probs, values, rewards, terminated, playing, next_values)


def _listed(values: Tensor) -> list[float]:
    """Rounds at most POINTS of the values, evenly spread."""
    return [float(f"{x:.5g}") for x in values[:: -(-len(values) // POINTS)].tolist()]
