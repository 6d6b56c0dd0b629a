"""Keeps track of what each weight's gradient is made of, from samples of its values.

Values show a gradient being cleared or replaced in whatever way, even through `.data`.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from workbench.watching.backends.torch.graph import Graph
from workbench.watching.backends.torch.optimisers import OptimiserRecord
from workbench.watching.backends.torch.tape import memory_of
from workbench.watching.backends.torch.tensors import samples_of
from workbench.watching.sites import Site

# With fewer values, a gradient that is replaced may seem rescaled by chance.
_ENOUGH_VALUES = 8


@dataclass(eq=False)
class Pass:
    """One backward pass."""

    site: Site
    graph: Graph
    moment: tuple[int, bytes]
    """The environment's steps so far, and a sample of the weights' values."""
    used_by: set[OptimiserRecord] = field(default_factory=set)
    """The optimisers that have stepped on any part of it."""


@dataclass(eq=False)
class Part:
    """What one backward pass added to one weight's gradient."""

    source: Pass
    size: float
    used_by: set[OptimiserRecord] = field(default_factory=set)
    cleared_at: Site | None = None


@dataclass(eq=False)
class Account:
    """One weight's gradient."""

    weight: weakref.ref[torch.Tensor]
    values: Any = None
    """A sample; None if the gradient is missing, 0 or unreadable."""
    memory: int = 0
    parts: list[Part] = field(default_factory=list)
    lost: list[Part] = field(default_factory=list)
    """Those cleared since the weight's last step, with no step having used them."""
    by_hand: bool = False
    """Whether the script has set it since that step."""
    clipped_at: set[Any] = field(default_factory=set)
    """The lines that have clipped it while it was new."""
    is_clipped: bool = False
    """Whether clipping may have changed it since the last sample."""

    @property
    def is_new(self) -> bool:
        return self.by_hand or any(not part.used_by for part in self.parts)


class Accounts:
    """The gradients' accounts, by the id of their weights."""

    def __init__(self) -> None:
        self.by_id: dict[int, Account] = {}

    def of(self, weights: Iterable[torch.Tensor]) -> list[Account]:
        """Opens those that are missing."""
        found = []
        for weight in weights:
            account = self.by_id.get(id(weight))
            if account is None or account.weight() is not weight:
                account = self.by_id[id(weight)] = Account(weakref.ref(weight))
            found.append(account)
        return found

    def add(self, source: Pass) -> None:
        """Books all changes to the backward pass that has just ended."""
        for account, before, now in self._changes():
            if now is None:
                account.parts = []
            else:
                added = now if before is None else now - before
                account.parts.append(Part(source, float(np.linalg.norm(added))))

    def look(self, site: Site | None = None) -> None:
        """Books all changes to the script, which made them at `site` if that is known."""
        for account, before, now in self._changes():
            if now is None:
                unused = [part for part in account.parts if not part.used_by]
                for part in unused:
                    part.cleared_at = site
                account.lost += unused
                account.parts, account.by_hand, account.clipped_at = [], False, set()
            elif not _is_rescaled(account, before, now):
                account.parts, account.by_hand = [], True
        for account in list(self.by_id.values()):
            account.is_clipped = False

    def accept(self) -> None:
        """Takes changes as leaving each gradient what it was: a step made them."""
        for account, _, now in self._changes():
            if now is None:
                account.parts = []

    def _changes(self) -> list[tuple[Account, Any, Any]]:
        alive = {
            key: (a, w) for key, a in list(self.by_id.items()) if (w := a.weight()) is not None
        }
        self.by_id = {key: account for key, (account, _) in alive.items()}
        gradients = [weight.grad for _, weight in alive.values()]
        changes = []
        rows = zip(alive.values(), gradients, samples_of(gradients), strict=True)
        for (account, _), gradient, sample in rows:
            if gradient is not None and sample is not None:
                account.memory = memory_of(gradient)
            before = account.values
            now: Any = sample if sample is not None and sample.any() else None
            if now is not None and not np.isfinite(now).all():  # Such a step is rightly skipped.
                account.parts, account.by_hand, account.values = [], True, np.ones(1)
            elif before is not now and not np.array_equal(before, now):
                if before is not None and now is not None and before.shape != now.shape:
                    before = None
                changes.append((account, before, now))
                account.values = now
        return changes


def _is_rescaled(account: Account, before: Any, now: Any) -> bool:
    """Whether it was scaled or clamped, and not replaced.

    To scale a gradient that has been used is a momentum written by hand.
    """
    if before is None or not np.array_equal(np.sign(before), np.sign(now)):
        return False
    if account.is_clipped:
        return True
    if not account.is_new or np.count_nonzero(now) < _ENOUGH_VALUES:
        return False
    limit, factor = abs(now).max(), (now[now != 0] / before[now != 0]).max()
    return np.allclose(now, np.clip(factor * before, -limit, limit), rtol=0.02, atol=0)
