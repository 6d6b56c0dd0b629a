"""Wherever a mask is taken, an additive one is refused, and ones and zeros are obeyed."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import workbench
from workbench.envs.masks import MaskReader

ADDITIVE = [np.int64([0, 0, -(10**9)]), np.float32([0, 0, -np.inf]), np.float64([0, 0, 1e9])]
HEALTHY = [np.int8([1, 1, 0]), np.float32([1, 1, 0]), np.uint8([255, 255, 0])]


class Masked(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def __init__(self, mask):
        self.info = {"action_mask": mask}

    def reset(self, seed=None, options=None):
        return np.zeros(1, "f4"), self.info

    def step(self, action):
        return np.ones(1, "f4"), 0.0, True, False, self.info


def logged(mask):
    rows = {"observations": np.eye(4), "next_observations": np.eye(4)[::-1], "rewards": np.ones(4)}
    rows |= {"actions": np.arange(4) % 2, "terminated": np.ones(4, bool)}
    return rows | {"action_masks": np.tile(mask, (4, 1))}


def of_a_vector(masks):
    reader = MaskReader(object(), spaces.Discrete(3), (1,), strict=True)
    return reader.read(None, {"action_mask": masks}, np.zeros(1, bool))


READERS = [
    lambda mask: workbench.load_dataset(logged(mask)).masks,
    lambda mask: workbench.record_dataset(Masked(mask), episodes=2).masks,
    lambda mask: of_a_vector(mask[None]),
    lambda mask: of_a_vector([mask]),
]


@pytest.mark.parametrize("read", READERS)
def test_a_mask_is_never_read_upside_down(read):
    assert all((read(mask) == [True, True, False]).all() for mask in HEALTHY)
    for mask in ADDITIVE:
        with pytest.raises(workbench.WorkbenchError, match="added to the logits"):
            read(mask)


@pytest.mark.parametrize(("mask", "verdict"), [(HEALTHY[0], "pass"), (ADDITIVE[0], "inconclusive")])
def test_a_dataset_whose_mask_is_refused_does_not_pass(tmp_path, mask, verdict):
    np.savez(tmp_path / "log.npz", **logged(mask))
    assert workbench.inspect(tmp_path / "log.npz").verdict == verdict
