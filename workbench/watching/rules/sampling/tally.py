"""Counts the draws of one line against their own probabilities, and against each other."""

import math
from typing import Any

import numpy as np
import torch

from workbench.auditing.statistics.draw_sums import sum_draws
from workbench.auditing.statistics.policy_draws import BANDS, PAIRINGS, DrawSums, Judgement
from workbench.auditing.statistics.sequential import ALPHA, sum_limit
from workbench.watching.sites import Site

MOST_ROWS, MOST_BARS, LAGS, BURST = 16, 32, 8, 32
"""The environments that are followed, the bars that actions are grouped in, the steps over which
draws are compared, and the consecutive draws that are counted together."""
MOST_TALLIES = 8
_FIRST_DRAWS, _DRAWS_APART = 256, 1024


class Tally:
    """It takes a line's first draws, and then a burst now and then, whatever their outcomes."""

    def __init__(self, site: Site, rows: int, actions: int | None, is_exact: bool) -> None:
        """`actions` is None for a Gaussian, whose noise is counted in equally likely bars."""
        self.site, self.all_rows, self.actions, self.is_exact = site, rows, actions, is_exact
        self.rows = rows = min(rows, MOST_ROWS)
        self.per_bar = -(-(actions or 1) // MOST_BARS)
        self.bars = -(-actions // self.per_bar) if actions else MOST_BARS
        self.acts = False
        """Whether an environment has stepped just after it drew."""
        self.steps = self.explored = self.expected_to_explore = self._offered = 0
        self._waiting: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._sums = DrawSums(np.zeros((2, len(BANDS), self.bars)), np.zeros((2, len(PAIRINGS))))
        self._products, self._lags = np.zeros((rows, rows)), np.zeros((2, LAGS, rows))
        self._latest = np.zeros((0, rows), int)
        self._random = np.random.default_rng(0x5EED)

    @property
    def is_due(self) -> bool:
        """Whether a burst is complete."""
        return len(self._waiting) >= BURST

    def wants_next(self) -> bool:
        """For draws that are found on the tape. The others are thinned where they are made."""
        self._offered += 1
        return self._offered <= _FIRST_DRAWS or (self._offered - 1) % _DRAWS_APART < BURST

    def add_discrete(self, probs: torch.Tensor, actions: torch.Tensor) -> None:
        """Takes [rows, actions] and [rows], and does not wait for their device."""
        probs = probs[: self.rows].to(torch.float32, copy=True)
        if self.per_bar > 1:
            padded = torch.nn.functional.pad(probs, (0, -probs.shape[1] % self.per_bar))
            probs = padded.reshape(self.rows, self.bars, -1).sum(-1)
        self._waiting.append((probs, actions[: self.rows] // self.per_bar))

    def add_noise(self, noise: torch.Tensor) -> None:
        """Takes a number for each row that should be standard normal."""
        bars = (torch.special.ndtr(noise[: self.rows].float()) * self.bars).nan_to_num(-1).long()
        self._waiting.append((noise.new_ones(self.rows, self.bars), bars.clamp(max=self.bars - 1)))

    def take_waiting(self) -> torch.Tensor | None:
        """[draws, rows, bars + 1], on their device: the probabilities, and last the bar drawn."""
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return None
        probs, drawn = (torch.stack(part).float() for part in zip(*waiting, strict=True))
        return torch.cat([probs, drawn[..., None]], -1)

    def count(self, draws: Any) -> None:
        """Adds what `take_waiting` gave, as a NumPy array, to the sums."""
        table = torch.from_numpy(draws).float()
        probs, drawn = table[..., :-1], table[..., -1].long()
        probs = probs / probs.sum(-1, keepdim=True)
        if not ((probs >= 0).all() and drawn.min() >= 0 and drawn.max() < self.bars):
            return
        sums = sum_draws(probs[:, :, None], drawn[:, :, None, None])
        self._sums.counts[...] += sums.counts
        has_neighbours = [self.rows > 1 or not (each.envs or each.threads) for each in PAIRINGS]
        self._sums.pairs[...] += sums.pairs * has_neighbours
        own, top = probs.gather(2, drawn[..., None])[..., 0], probs.amax(-1)
        self.explored += int((own < top).sum())
        self.expected_to_explore += round(float((1 - top).sum()))
        # A random point within the drawn action's share of its own row is uniform.
        above = probs.cumsum(-1).gather(2, drawn[..., None])[..., 0].numpy()
        scores = (above - own.numpy() * self._random.random(own.shape) - 0.5) * math.sqrt(12)
        self._products += scores.T @ scores
        for lag in range(1, LAGS + 1):
            self._lags[0, lag - 1] += (scores[lag:] * scores[:-lag]).sum(0)
            self._lags[1, lag - 1] += (scores[:-lag] ** 2).sum(0)
        self.steps += len(draws)
        self._latest = np.concatenate([self._latest, drawn.numpy()])[-BURST:]

    def judge(self) -> Judgement:
        return Judgement(self._sums, MOST_TALLIES)

    def figures(self) -> dict[str, Any]:
        """What the page draws. Correlations come with the most that chance allows."""
        correlations = self._products / self.steps
        np.fill_diagonal(correlations, 0)
        squares = float(self._products.diagonal().max())
        pairs = max(1, math.comb(self.rows, 2))
        lags = self._lags[0] / self.steps
        worst = lags[np.arange(LAGS), np.abs(lags).argmax(1)]
        return {
            "gaussian": self.actions is None,
            "actions_per_bar": self.per_bar,
            "counts": self._sums.counts[0, 0].astype(int).tolist(),
            "expected": self._sums.counts[1, 0].round(2).tolist(),
            "latest": self._latest.T.tolist(),
            "correlations": correlations.round(3).tolist(),
            "correlation_bound": sum_limit(squares, ALPHA / pairs) / self.steps,
            "worst_lags": worst.round(3).tolist(),
            "mean_lags": lags.mean(1).round(3).tolist(),
            "lag_bound": sum_limit(float(self._lags[1].max()), ALPHA / lags.size) / self.steps,
        }
