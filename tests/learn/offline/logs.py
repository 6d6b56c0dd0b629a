"""Small datasets, and a policy on Catch whose value is known exactly."""

import functools

import numpy as np
import torch

import workbench
from workbench.envs.catch import optimal_actions

NOISE, GAMMA = 0.2, 0.99


def catch_logs(episodes=300, epsilon=0.5, noise=NOISE, seed=0):
    env = workbench.make_env("catch", min(episodes, 4096), 0, "cpu", noise=noise)
    return workbench.record_dataset(
        env, optimal_actions, episodes=episodes, epsilon=epsilon, seed=seed
    )


def mostly_optimal(boards, epsilon=0.3):
    return (1 - epsilon) * torch.eye(3)[optimal_actions(boards)] + epsilon / 3


@functools.cache
def exact_values(epsilon=0.3, logged_epsilon=0.5, noise=NOISE):
    """Of `mostly_optimal`: its discounted return, and its reward at the states that are logged."""

    def moves(ball, share):
        wild, matrix = 1 - (1 - share) * (1 - noise), np.zeros((5, 5))
        for paddle, move in np.ndindex(5, 3):
            chance = wild / 3 + (1 - wild) * (move - 1 == np.sign(ball - paddle))
            matrix[paddle, np.clip(paddle + move - 1, 0, 4)] += chance
        return matrix

    def final_reward(share):
        ends = [np.linalg.matrix_power(moves(b, share), 8) @ moves(b, epsilon) for b in range(5)]
        return 2 * np.mean([end[2, ball] for ball, end in enumerate(ends)]) - 1

    return {"episode": GAMMA**8 * final_reward(epsilon), "step": final_reward(logged_epsilon) / 9}


def walk(lengths=(4, 6, 5, 9, 7) * 4, seed=0):
    """Arrays with continuous observations. Every other episode ends at a time limit."""
    random, ends = np.random.default_rng(seed), np.cumsum(lengths)
    states = [random.normal(size=(length + 1, 3)).astype(np.float32) for length in lengths]
    rows = np.arange(1, ends[-1] + 1)
    return {
        "observations": np.concatenate([each[:-1] for each in states]),
        "next_observations": np.concatenate([each[1:] for each in states]),
        "actions": random.integers(3, size=len(rows)),
        "rewards": random.normal(size=len(rows)).astype(np.float32),
        "terminals": np.isin(rows, ends[1::2]),
        "timeouts": np.isin(rows, ends[::2]),
        "action_probs": np.full(len(rows), 1 / 3),
    }


def codes(report, least="warning"):
    kept = ("error", "warning", "note")[: 2 + (least == "note")]
    return [finding.code for finding in report.findings if finding.severity in kept]
