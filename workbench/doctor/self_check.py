"""A short run of every kind of kernel: against known answers, and the GPU against the CPU."""

from collections.abc import Callable

import numpy as np
import torch

from workbench.auditing.counting import ActionCounts
from workbench.auditing.opening import open_subject
from workbench.auditing.statistics.frequencies import Frequencies
from workbench.cuda.devices import KNOWN_WORDS, Choice, random_words
from workbench.cuda.target import Target
from workbench.envs.registry import make_env
from workbench.learn.returns import advantages
from workbench.samplers.categorical import Sampler
from workbench.samplers.settings import DrawSettings

_ROWS = 1500  # more than one block, and no multiple of a block or a tile


def check_alone(target: Target) -> dict[str, bool]:
    return {
        f"Philox's known answers on {target.label}": random_words(target, 4) == KNOWN_WORDS,
        f"Sampled frequencies on {target.label}": _frequencies_fit(target),
    }


def check_against(target: Target, reference: Target) -> dict[str, bool]:
    """Results must be identical, bit for bit."""
    scenarios: dict[str, Callable[[Target], torch.Tensor]] = {
        "Actions": _actions,
        "CartPole episodes": _episodes,
        "Advantages": _advantages,
    }
    return {
        f"{name} on {target.label} equal the CPU's": torch.equal(run(target).cpu(), run(reference))
        for name, run in scenarios.items()
    }


def _frequencies_fit(target: Target) -> bool:
    probs = np.tile([0.125, 0.0, 0.5, 0.375], (4, 4, 1))
    counts = ActionCounts(target, *probs.shape)
    counts.add(open_subject(DrawSettings.from_values({}), Choice(target)).bind(probs)(2000))
    return not Frequencies(*counts.read(), probs, counts.draws).findings()


def _uniform(target: Target, *shape: int) -> torch.Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(target.device)


def _actions(target: Target) -> torch.Tensor:
    sampler = Sampler(1, target.name)
    narrow, wide = _uniform(target, _ROWS, 4), _uniform(target, _ROWS, 100)
    return torch.stack([sampler.sample(narrow), sampler.sample(logits=wide, mask=wide > 0.5)])


def _episodes(target: Target) -> torch.Tensor:
    env = make_env("cartpole", _ROWS, 2, target.name)
    env.reset()
    return torch.stack([env.step((noise > 0.5).int())[0] for noise in _uniform(target, 50, _ROWS)])


def _advantages(target: Target) -> torch.Tensor:
    rewards, values, following, ends = _uniform(target, 4, 16, _ROWS)
    return advantages(target, rewards, values, following, ends < 0.1, ends > 0.9, 0.99, 0.95)
