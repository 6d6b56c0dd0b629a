"""Auditing the sampler on the very actions that one role learns from."""

from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.auditing.statistics.policy_draws import BANDS, PAIRINGS, DrawSums, Judgement
from workbench.core.findings import Finding, Where
from workbench.learn.on_policy.heads import Heads

CODES = (
    *("sampler.impossible-action", "sampler.out-of-range", "sampler.log-prob"),
    *("sampler.bias", "sampler.tail"),
    *("stream.duplicate", "stream.correlated", "stream.shifted", "stream.frozen", "stream.serial"),
)
_MOST_PROBABILITIES = 2**19  # counted in a rollout; with more, the copies take turns
_NORMAL_BINS = 16


class Measured(NamedTuple):
    """What one rollout adds: sums for each group of heads, and faults that one draw proves."""

    sums: list[DrawSums]
    found: list[Finding]


class DrawAudit:
    """Tensors are [steps, copies, agents, ...]. `shares` counts the run's groups of heads."""

    def __init__(self, role: str, heads: Heads, shares: int) -> None:
        self._role, self._heads, self._shares = role, heads, shares
        sizes = [group.size for group in heads.groups] or [_NORMAL_BINS]
        self._sums = [
            DrawSums(np.zeros((2, len(BANDS), size)), np.zeros((2, len(PAIRINGS))))
            for size in sizes
        ]
        self._found: dict[str, Finding] = {}
        self._rollouts = 0

    def measure(self, tables: list[torch.Tensor], actions: torch.Tensor) -> Measured:
        """`tables` are the log-probabilities of each group of heads."""
        sums, found = [], []
        for group, table in zip(self._heads.groups, tables, strict=True):
            drawn = actions[..., group.heads, None]
            impossible = table.gather(-1, drawn) < -1e29
            if impossible.any():
                found.append(self._impossible(impossible, drawn, group.heads.start))
            copies = self._turn(table)
            sums.append(_sums(table[:, copies].exp().flatten(2, 3), drawn[:, copies].flatten(2, 3)))
        return Measured(sums, found)

    def measure_normal(self, scores: torch.Tensor) -> Measured:
        """Standard normal numbers are binned into equally likely actions."""
        ranks = torch.special.ndtr(scores[:, self._turn(scores, _NORMAL_BINS)].flatten(2))
        drawn = (ranks * _NORMAL_BINS).long().clamp(0, _NORMAL_BINS - 1)[..., None]
        probs = ranks.new_full((*ranks.shape, _NORMAL_BINS), 1 / _NORMAL_BINS)
        return Measured([_sums(probs, drawn)], [])

    def compare_log_probs(self, claimed: torch.Tensor, true: torch.Tensor) -> list[Finding]:
        wrong = ~((claimed - true).abs() <= 1e-3 + 1e-3 * true.abs()) & (true > -80)
        if not wrong.any():
            return []
        at = tuple(wrong.nonzero()[0].tolist())
        message = (
            f"For {self._agent(at)}, the sampler returned the log-probability {claimed[at]:.4g}; "
            f"the policy's is {true[at]:.4g}. PPO's ratio starts from the wrong one."
        )
        fix = (
            "Draw from the probabilities given, and return the natural logarithm of the drawn one."
        )
        return [Finding("sampler.log-prob", "error", message, fix, Where(index=at[1:]))]

    def add(self, measured: list[Measured]) -> float:
        """Takes every rank's measurements. Returns the evidence so far; 1 is the alarm."""
        self._rollouts += 1
        for sums, found in measured:
            for total, part in zip(self._sums, sums, strict=True):
                total.counts[...] += part.counts
                total.pairs[...] += part.pairs
            for finding in found:
                self._found.setdefault(finding.code, finding)
        judgements = [Judgement(sums, self._shares) for sums in self._sums]
        number = int(np.argmax([judgement.alarm for judgement in judgements]))
        explained = self._found.keys() - {"sampler.log-prob"}  # A bias may be behind that one.
        if not explained and (fault := judgements[number].finding(self._subject(number))):
            self._found[fault.code] = fault
        return judgements[number].alarm

    @property
    def findings(self) -> list[Finding]:
        return list(self._found.values())

    @property
    def draws(self) -> int:
        return int(sum(sums.counts[0, 0].sum() for sums in self._sums))

    def state_dict(self) -> dict[str, Any]:
        sums = [[torch.tensor(part) for part in sums] for sums in self._sums]
        return {"sums": sums, "rollouts": self._rollouts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = [DrawSums(*(part.numpy() for part in sums)) for sums in state["sums"]]
        self._rollouts = state["rollouts"]

    def _turn(self, values: torch.Tensor, weight: int = 1) -> slice:
        copies = values.shape[1]
        count = min(copies, max(2, _MOST_PROBABILITIES * copies // (values.numel() * weight)))
        first = self._rollouts * count % (copies - count + 1)
        return slice(first, first + count)

    def _subject(self, number: int) -> str:
        subject = f"the {self._role} role" if self._role else "this run"
        if len(self._heads.groups) < 2:
            return subject
        heads = self._heads.groups[number].heads
        more = f"s {heads.start} to {heads.stop - 1}"
        return f"{subject}'s head{more if heads.stop > heads.start + 1 else f' {heads.start}'}"

    def _agent(self, at: tuple[int, ...]) -> str:
        return f"{self._role or 'agent'} {at[2]} of copy {at[1]}"

    def _impossible(self, impossible: torch.Tensor, drawn: torch.Tensor, first: int) -> Finding:
        at = tuple(impossible.nonzero()[0].tolist())
        head = f" of head {first + at[3]}" * (self._heads.count > 1)
        return Finding(
            "sampler.impossible-action",
            "error",
            f"The sampler drew action {int(drawn[at])}{head} for {self._agent(at)}, although it "
            f"was masked. That happened {int(impossible.sum()):,} times in one rollout.",
            "An action with probability 0 must never be drawn: skip those in the search.",
            Where(index=at[1:3]),
        )


def _sums(probs: torch.Tensor, drawn: torch.Tensor) -> DrawSums:
    """Of probabilities [steps, copies, threads, actions] and draws [steps, copies, threads, 1]."""
    _, copies, threads, size = probs.shape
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
        apart = max(1, (pairing.steps * copies + pairing.envs) * threads + pairing.threads)
        pairs += [ranks[apart:] @ ranks[:-apart], variances[apart:] @ squares[:-apart]]
    return DrawSums(
        torch.stack(counts, 1).double().cpu().numpy(),
        torch.stack(pairs).view(-1, 2).T.double().cpu().numpy(),
    )
