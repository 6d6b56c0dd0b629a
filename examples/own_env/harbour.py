"""workbench check-env harbour.py:Harbour, and then workbench train harbour.py:Harbour"""

import numpy as np
from gymnasium import spaces

import workbench


class Harbour(workbench.KernelEnv):
    source = "harbour.cu"

    def __init__(self, num_envs=1, seed=None, device="auto"):
        super().__init__(
            num_envs,
            seed,
            device,
            observation_space=spaces.Box(-np.inf, np.inf, (2,)),
            fields=["position", "speed"],
            action_space=spaces.Discrete(3),
            state={"position": float, "speed": float},
            constants={"OAR": 0.01, "CURRENT": 0.003, "WIND": 0.002},
            max_episode_steps=100,
        )
