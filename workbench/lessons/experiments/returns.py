"""Plays CartPole under a short time limit, and checks the learner's advantages."""

import numpy as np
import torch

from workbench.core.snapshots import Array
from workbench.cuda.backend import Backend
from workbench.envs.registry import make_env
from workbench.inspecting.curves import rollout_picture
from workbench.inspecting.rollouts.check import judge_rollout
from workbench.lessons.experiments.outcome import Outcome
from workbench.lessons.experiments.settings import ReturnsSettings
from workbench.samplers.categorical import Sampler

GAMMA, LAMBDA = 0.99, 0.95
_NUM_ENVS, _STEPS, _TIME_LIMIT = 8, 96, 20


def run(settings: ReturnsSettings, backend: Backend) -> Outcome:
    rollout = _play(settings.seed, backend)
    theirs = _advantages(rollout, settings.at_a_fall, settings.at_the_limit)
    given = rollout | {"advantages": theirs, "gamma": GAMMA, "gae_lambda": LAMBDA}
    report, judgement = judge_rollout(given, "CartPole")
    gaps = theirs - _advantages(rollout, "stop", "bootstrap")
    measures = {"wrong": float((np.abs(gaps) > 1e-9).mean()), "bias": float(gaps.mean())}
    falls, limits = (rollout[name].sum(0) for name in ("terminated", "truncated"))
    summary = f"{falls.sum()} episodes ended in a fall, and {limits.sum()} at the time limit."
    shown = int(np.minimum(falls, limits).argmax())
    picture = rollout_picture(judgement, shown) if judgement else None
    return Outcome(report, summary, measures, rollout=picture)


def _value(obs: torch.Tensor) -> torch.Tensor:
    """A fixed critic: the more upright the pole, the more is to come."""
    return 15 * torch.exp(-((obs[:, 2] + 0.1 * obs[:, 3]) / 0.25).square())


def _play(seed: int, backend: Backend) -> dict[str, Array]:
    env = make_env("cartpole", _NUM_ENVS, seed, backend.name, max_episode_steps=_TIME_LIMIT)
    sampler, probs = Sampler(seed, backend.name), torch.ones(_NUM_ENVS, 2, device=backend.device)
    obs, steps = env.reset()[0], []
    for _ in range(_STEPS):
        values = _value(obs)
        obs, rewards, terminated, truncated, info = env.step(sampler.sample(probs))
        finals = _value(info["final_obs"])
        steps.append((values, rewards, terminated, truncated & ~terminated, finals))
    names = ("values", "rewards", "terminated", "truncated", "final_values")
    columns = zip(names, zip(*steps, strict=True), strict=True)
    rollout = {name: torch.stack(column).cpu().numpy() for name, column in columns}
    return rollout | {"last_values": _value(obs).cpu().numpy()}


def _advantages(rollout: dict[str, Array], at_a_fall: str, at_the_limit: str) -> Array:
    values = rollout["values"].astype(np.float64)
    following = np.vstack([values[1:], rollout["last_values"]])
    stops = np.zeros(values.shape, bool)
    for ends, choice in ((rollout["terminated"], at_a_fall), (rollout["truncated"], at_the_limit)):
        if choice != "carry":
            following[ends] = rollout["final_values"][ends] if choice == "bootstrap" else 0
            stops |= ends
    advantages: Array = rollout["rewards"] + GAMMA * following - values
    for step in reversed(range(_STEPS - 1)):
        advantages[step] += GAMMA * LAMBDA * ~stops[step] * advantages[step + 1]
    return advantages
