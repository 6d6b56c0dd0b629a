"""Sums up a policy's draws for `policy_draws`, on the device that holds them."""

import torch

from workbench.auditing.statistics.policy_draws import BANDS, PAIRINGS, DrawSums


def sum_draws(probs: torch.Tensor, drawn: torch.Tensor) -> DrawSums:
    """Sums up probabilities [steps, envs, threads, actions] and draws [steps, envs, threads, 1]."""
    _, num_envs, threads, size = probs.shape
    # With the long axis last, every sum vectorises.
    columns, drawn = probs.movedim(-1, 0).reshape(size, -1), drawn.flatten()
    choices = torch.arange(size, device=probs.device)[:, None]
    hits = (choices == drawn).float()
    both = torch.stack([hits, columns])
    counts = [both.sum(-1), *((both * (columns <= band)).sum(-1) for band in BANDS[1:])]
    # The middle of the drawn action's part of [0, 1], less a half: its mean is exactly 0.
    ranks = (columns * ((choices < drawn) + hits / 2)).sum(0) - 0.5
    variances, squares = (1 - (columns**3).sum(0)).clamp(min=0) / 12 + 1e-7, ranks**2
    pairs = []
    for pairing in PAIRINGS:
        apart = max(1, (pairing.steps * num_envs + pairing.envs) * threads + pairing.threads)
        pairs += [ranks[apart:] @ ranks[:-apart], variances[apart:] @ squares[:-apart]]
    # One read, since each waits for a GPU.
    sums = torch.cat([torch.stack(pairs), torch.stack(counts, 1).flatten()]).cpu().double().numpy()
    return DrawSums(sums[len(pairs) :].reshape(2, -1, size), sums[: len(pairs)].reshape(-1, 2).T)
