"""Environments as a user would write them, unlike the built-in ones and the template."""

import numpy as np
from gymnasium import spaces

import workbench

# Each of several ants must pick the door that is lit. Locked doors are masked.
DOORS = """
__device__ void deal(wb::Random& random, int& lit, int& locked) {
    lit = random.below(DOORS);
    locked = (lit + 1 + random.below(DOORS - 1)) % DOORS;
}
__device__ void reset(int agent, wb::Random& random, int* lit, int* locked, float* fuel) {
    deal(random, lit[agent], locked[agent]);
    fuel[agent] = 1.0f;
}
/* void step(not this one) { */
__device__ void step(int agent, wb::Random& random, const int* __restrict__ actions, int* lit,
                     int* locked, float* fuel, float reward[]) {
    reward[agent] += actions[agent] == lit[agent];
    deal(random, lit[agent], locked[agent]);
    // AFTER_STEP
}
__device__ void observe(int agent, const int* lit, const int* locked, const float* fuel,
                        float* obs, bool* mask) {
    for (int k = 0; k < DOORS; ++k) {
        obs[agent * (DOORS + 1) + k] = k == lit[agent];
        mask[agent * DOORS + k] = k != locked[agent];
    }
    obs[agent * (DOORS + 1) + DOORS] = sqrtf(fuel[agent]);
}
"""


def doors(folder, *edit, ants=3):
    """The class of an environment whose source has `edit` made to it."""
    path = folder / "doors.cu"
    assert not edit or DOORS.count(edit[0]) == 1
    path.write_text(DOORS.replace(*edit) if edit else DOORS)

    class Doors(workbench.KernelEnv):
        source = path

        def __init__(self, num_envs=4, seed=0, device="cpu", **options):
            declared = {
                "agents": ants,
                "observation_space": spaces.Box(0, 1, (5,), np.float32),
                "fields": ["a", "b", "c", "d", "range"],
                "action_space": spaces.Discrete(4),
                "state": {"lit": (int, ants), "locked": (int, ants), "fuel": (float, ants)},
                "constants": {"DOORS": 4},
                "max_episode_steps": 5,
            }
            super().__init__(num_envs, seed, device, **declared | options)

    return Doors
