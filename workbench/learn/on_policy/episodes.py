"""Playing fresh episodes with the policies, apart from their training."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from workbench.learn.learner import UnsoundError
from workbench.learn.on_policy.stepping import Step, Stepper

_MOST_COPIES, _MOST_AGENTS = 1000, 20_000  # at a time
_MOST_FRAMES = 1000
_CHUNK = 10  # steps between looks at whether all have ended


def mean_returns(
    fresh: Callable[[int], Stepper], episodes: int, most_steps: int
) -> dict[str, tuple[float, float]]:
    """By role, the mean and its standard error."""
    stepper = fresh(1)
    agents = sum(role.agents or 1 for role in stepper.adapter.roles)
    stepper.adapter.close()
    rounds = math.ceil(episodes / min(_MOST_COPIES, max(1, _MOST_AGENTS // agents)))
    stepper = fresh(math.ceil(episodes / rounds))
    try:
        played = []
        for number in range(math.ceil(episodes / stepper.adapter.num_envs)):
            stepper.restart(number)
            played.append(_one_each(stepper, most_steps))
    except UnsoundError as error:
        message = (
            f"{error.finding.message} That was in a fresh episode, played to measure the return."
        )
        raise UnsoundError(replace(error.finding, message=message)) from error
    finally:
        stepper.adapter.close()
    returns = {name: torch.cat([part[name] for part in played])[:episodes] for name in played[0]}
    return {
        name: (float(each.mean()), float(each.std(correction=0)) / math.sqrt(max(episodes - 1, 1)))
        for name, each in returns.items()
    }


def _one_each(stepper: Stepper, most_steps: int) -> dict[str, torch.Tensor]:
    """Each copy plays exactly one episode, so short ones are not counted more often."""
    totals = {name: obs.new_zeros(len(obs)).double() for name, obs in stepper.sight.obs.items()}
    playing = torch.ones_like(next(iter(totals.values())), dtype=torch.bool)
    for first in range(0, most_steps, _CHUNK):
        steps = list(stepper.each(min(_CHUNK, most_steps - first), first))
        for step in steps:
            for name, rewards in step.outcome.rewards.items():
                totals[name] += rewards.mean(1).where(playing, 0)
            playing &= ~(step.outcome.terminated | step.outcome.truncated)
        if not all(total.isfinite().all() for total in totals.values()):
            stepper.require_sound(steps, first)
        if not playing.any():
            break
    return totals


def _pole(stepper: Stepper, step: Step) -> Any:
    assert step.outcome.final_obs
    return step.outcome.final_obs[""][0, 0].double().round(decimals=4).tolist()


def _tag(stepper: Stepper, step: Step) -> Any:
    return stepper.adapter.env.picture()


_PICTURES = {"cartpole": _pole, "tag-grid": _tag, "tag-continuous": _tag}


def record_episode(environment: str, fresh: Callable[[int], Stepper]) -> list[Any]:
    """A frame for each step of one episode, if the page can draw that environment."""
    frames: list[Any] = []
    stepper = fresh(1) if environment in _PICTURES else None
    while stepper and len(frames) < _MOST_FRAMES:
        (step,) = stepper.each(1, len(frames))
        frames.append(_PICTURES[environment](stepper, step))
        if step.outcome.terminated[0] or step.outcome.truncated[0]:
            break
    return frames
