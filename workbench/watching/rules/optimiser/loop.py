"""Finds steps that use the wrong gradients: old ones, none, another loss's, or unclipped ones."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench.core.common_checks import GROWTH
from workbench.core.findings import Severity
from workbench.watching.backends.torch.models import Models
from workbench.watching.backends.torch.optimisers import OptimiserRecord
from workbench.watching.backends.torch.tape import memory_of
from workbench.watching.backends.torch.tensors import samples_of
from workbench.watching.backends.torch.update import is_weight
from workbench.watching.events import (
    AfterPass,
    AfterStep,
    BeforePass,
    BeforeStep,
    Cleared,
    Clipping,
    LoopLeft,
    NeverCleared,
    Operations,
    OptimiserDropped,
    TorchLoaded,
    on,
)
from workbench.watching.rule import Rule
from workbench.watching.rules.gradients import MISSING
from workbench.watching.rules.optimiser.accounts import Account, Accounts, Part, Pass
from workbench.watching.rules.optimiser.checks import LOOP, listed
from workbench.watching.sites import Site, here

TIMES = 5
# Clipping to this much, or more, is a way to read the norm.
_NO_LIMIT = 1e4
_CLAMPS = ("clamp", "clamp_min", "clamp_max")
_IN_ORDER = "Call zero_grad(), backward() and step() in that order, for each optimiser."


class _Slip(NamedTuple):
    """What was wrong with one step."""

    kind: str
    severity: Severity
    accounts: list[Account]
    words: str
    """With `{}` for the weights' names."""
    fix: str = _IN_ORDER
    site: Site | None = None
    """Unless it is the step's."""


@dataclass
class _History:
    """What one optimiser's steps have shown."""

    slips: Counter[str] = field(default_factory=Counter)
    reported: _Slip | None = None
    stepped_first: bool = False
    """Whether its first step came before any backward pass had reached it."""
    start: dict[Account, Any] = field(default_factory=dict)
    """Samples of the weights whose gradients were lost."""


@dataclass
class _Clip:
    """One line that clips."""

    site: Site
    accounts: set[Account] = field(default_factory=set)
    """Those that it was given since their last step."""
    works: bool = False


class TrainingLoop(Rule):
    """Asks at each step what its gradients are made of, while the loop is followed."""

    checks = (LOOP,)
    _models: Models

    def setup(self) -> None:
        self._accounts: Accounts | None = None
        self._histories: dict[OptimiserRecord, _History] = {}
        self._clips: dict[Any, _Clip] = {}
        self._zeroed: dict[int, Site] = {}
        """By the memory of a gradient: the line that wrote zeros into it."""
        self._passes = 0
        self._under_way: dict[OptimiserRecord, tuple[int, _Slip | None]] = {}
        """For each step that has begun: the passes before it, and what seemed wrong with it."""

    @on(TorchLoaded)
    def see_torch(self, event: TorchLoaded) -> None:
        self._models = event.tracing.models

    @on(BeforePass)
    def before_pass(self, event: BeforePass) -> None:
        self._accounts = self._accounts or Accounts()
        self._accounts.look()

    @on(AfterPass)
    def after_pass(self, event: AfterPass) -> None:
        if self._accounts:
            weights = [w for w in event.leaves if is_weight(w) or w in self._models.stepped]
            self._accounts.of(weights)
            values = b"".join(s.tobytes() for s in samples_of(weights[:4]) if s is not None)
            self._accounts.add(Pass(event.site, event.graph, (self.clock.env_steps, values)))
            self._passes += 1

    @on(Cleared)
    def see_clearing(self, event: Cleared) -> None:
        if self._accounts:
            self._accounts.look(event.site)

    @on(LoopLeft)
    def leave(self, event: LoopLeft) -> None:
        self._accounts, self._zeroed, self._under_way = None, {}, {}

    @on(NeverCleared)
    def see_replays(self, event: NeverCleared) -> None:
        names = [self._models.name(weight) for weight in event.weights]
        message = (
            f"The gradients of {listed(names)} are cleared neither in this step's CUDA graph nor "
            "between its replays, so each replay adds to those of all the earlier ones."
        )
        fix = "Call zero_grad() just before the capture, or inside it."
        evidence, site = {"slip": "reused", "parameters": names[:100]}, event.site
        self.report(LOOP, "error", message, fix, site, evidence, site.key, None, (GROWTH,))

    @on(OptimiserDropped)
    def forget(self, event: OptimiserDropped) -> None:
        self._histories.pop(event.record, None)
        if self._accounts:  # They refer to the record, which would keep its weights alive.
            for weight in event.record.weights:
                self._accounts.by_id.pop(id(weight), None)

    @on(Clipping)
    def see_clipping(self, event: Clipping) -> None:
        if self._accounts and not self._under_way and event.limit < _NO_LIMIT:
            accounts = self._accounts.of(event.weights)
            self._accounts.look()
            self._clip(event.site, accounts)

    @on(Operations)
    def see_writes(self, event: Operations) -> None:
        """Finds clearing and clamping that are written by hand."""
        names = (*_CLAMPS, "zero", "fill")
        writes = [e for e in event.entries if e.op.writes and e.op.name in names]
        if not (writes and self._accounts):
            return
        by_memory = {account.memory: account for account in list(self._accounts.by_id.values())}
        for entry in writes:
            memories = by_memory.keys() & map(memory_of, entry.outputs)
            if entry.op.name not in _CLAMPS:
                self._zeroed.update(dict.fromkeys(memories, entry.site._replace(module=None)))
            elif memories and not entry.site.through:
                self._clip(entry.site, [by_memory[memory] for memory in memories])

    def _clip(self, site: Site, accounts: list[Account]) -> None:
        self._clips.setdefault(site.key, _Clip(Site(*site.key))).accounts.update(accounts)
        for account in accounts:
            account.is_clipped = True
            if account.is_new:
                account.clipped_at.add(site.key)

    @on(BeforeStep)
    def before_step(self, event: BeforeStep) -> None:
        record = event.record
        history = self._histories.get(record)
        if history and history.reported and history.reported.kind == "cleared":
            self._withdraw_if_learning(record, history, history.reported.accounts)
        if not self._accounts:
            self._histories.setdefault(record, _History(stepped_first=not self._passes))
            return
        accounts = self._accounts.of(record.weights)
        self._accounts.look()
        if history is None:
            reached = any(account.values is not None or account.lost for account in accounts)
            history = self._histories[record] = _History(stepped_first=not reached)
        slip = (
            _reused(record, accounts)
            or self._cleared(history, accounts)
            or self._leaked(record, accounts)
            or _only_the_last(accounts)
            or self._unclipped(record, accounts)
        )
        self._under_way[record] = self._passes, slip
        _use(record, accounts)

    @on(AfterStep)
    def after_step(self, event: AfterStep) -> None:
        record = event.record
        if not self._accounts or record not in self._under_way:
            return
        passes, slip = self._under_way.pop(record)
        if passes != self._passes:  # A closure made its gradients.
            accounts = self._accounts.of(record.weights)
            slip = _reused(record, accounts)
            _use(record, accounts)
        self._accounts.accept()
        if record.steps >= TIMES:
            self.mark_checked()
        history = self._histories[record]
        if not slip:  # An early stop drops a pass now and then; accumulation does at every step.
            history.slips.pop("dropped", None)
        else:
            history.slips[slip.kind] += 1
            if history.slips[slip.kind] == TIMES:
                self._report(record, history, slip)

    def _report(self, record: OptimiserRecord, history: _History, slip: _Slip) -> None:
        site = slip.site or here()
        for earlier in (history.reported, self.findings.get(LOOP, site.key)):
            if earlier and (earlier.severity == "error" or slip.severity != "error"):
                return
        names = [self._models.name(account.weight()) for account in slip.accounts]
        message = f"{slip.words.replace('{}', listed(names))} That happened at {TIMES} steps"
        message += f" of the optimiser's first {record.steps:,}."
        follows = {"cleared": (MISSING,), "reused": (GROWTH,)}.get(slip.kind, ())
        evidence = {"slip": slip.kind, "parameters": names[:100]}
        self.report(LOOP, slip.severity, message, slip.fix, site, evidence, site.key, None, follows)
        history.reported = slip._replace(site=site)

    def _withdraw_if_learning(
        self, record: OptimiserRecord, history: _History, accounts: list[Account]
    ) -> None:
        """A script may drop a layer's gradients for a while, to keep it frozen."""
        weight = accounts[0].weight()
        if weight is not None and weight in self._models.learning and history.reported:
            self.findings.withdraw(LOOP, (history.reported.site or record.site).key)
            history.reported = None

    def _cleared(self, history: _History, accounts: list[Account]) -> _Slip | None:
        """Weights that have never had a gradient at a step, and have just lost one."""
        empty = [a for a in accounts if a.values is None and a.lost]
        empty = [a for a in empty if a.weight() not in self._models.learning]
        empty = [a for a in empty if not _only_passed_through(a, a.lost[-1].source)]
        if empty and any(account.values is not None for account in accounts):
            # The rest of the optimiser learns, so these may be updated by hand, as in TRPO.
            now = zip(empty, samples_of([account.weight() for account in empty]), strict=True)
            empty = [
                a for a, values in now if (history.start.setdefault(a, values) == values).all()
            ]
        if not empty:
            return None
        last = empty[0].lost[-1]
        made, site = last.source.site.label, last.cleared_at or self._zeroed.get(empty[0].memory)
        if history.stepped_first:
            words = f"This step comes before the backward pass at {made}, and the gradients of {{}}"
            return _Slip("cleared", "error", empty, f"{words} are cleared before the next one.")
        words = (
            f"The gradients of {{}} are cleared between the backward pass at {made} and the step "
            f"at {here().label}, which is left with nothing to learn from."
        )
        return _Slip("cleared", "error", empty, words, site=site)

    def _leaked(self, record: OptimiserRecord, accounts: list[Account]) -> _Slip | None:
        """A gradient that has both its own loss in it, and one that serves other weights."""
        mixed = [account for account in accounts if len(account.parts) > 1]
        if not mixed:
            return None
        others = {id(w) for other in list(self._histories) for w in other.weights}
        others -= set(map(id, record.weights))
        sources = {part.source: None for account in mixed for part in account.parts}
        kinds = {frozenset(source.graph.bits): source for source in sources}.values()
        for stray, own in ((a, b) for a in kinds for b in kinds if a is not b):
            both = [a for a in mixed if {stray, own} <= {part.source for part in a.parts}]
            graph = stray.graph
            theirs = graph.among(others - own.graph.bits.keys())
            mine = graph.among(id(account.weight()) for account in both)
            if not (theirs and mine):
                continue
            used, through = bool(stray.used_by - {record}), graph.feeds(theirs, mine)
            fits = any(term.fits and term.leaves & mine for term in graph.terms)
            if graph.feeds(mine, theirs) and not through:
                continue  # a trunk, which serves both losses
            if used or (through and not fits and stray.site.key != own.site.key):
                share = _size(both, lambda p, s=stray: p.source is s)
                share /= _size(both, lambda p, s=own: p.source is s)
                words = (
                    f"This step's gradients of {{}} hold the loss at {stray.site.label}, which "
                    f"trains other weights, beside their own at {own.site.label}. It is "
                    f"{share:.2g} times as large."
                )
                fix = "Clear them just before their own backward pass, and step straight after it."
                sure = used and through and not fits
                return _Slip("leaked", "error" if sure else "warning", both, words, fix)
        return None

    def _unclipped(self, record: OptimiserRecord, accounts: list[Account]) -> _Slip | None:
        new = {account for account in accounts if account.is_new}
        clipped_at = set().union(*(account.clipped_at for account in new))
        slip = None
        for key, clip in self._clips.items():
            clip.works |= key in clipped_at
            missed = [
                account for account in accounts if account in clip.accounts and account in new
            ]
            clip.accounts.difference_update(accounts)
            if missed and not (clip.works or clipped_at):
                words = (
                    "This line clips when {} have no new gradient: after the step, or before the "
                    f"backward pass. The step at {here().label} used them unclipped, with a norm "
                    f"of {record.gradient_norm:.3g}."
                )
                fix = "Clip between backward() and step()."
                slip = _Slip("unclipped", "error", missed, words, fix, clip.site)
        return slip


def _use(record: OptimiserRecord, accounts: list[Account]) -> None:
    for account in accounts:
        account.lost, account.by_hand, account.clipped_at = [], False, set()
        for part in account.parts:
            part.used_by.add(record)
            part.source.used_by.add(record)


def _size(accounts: list[Account], chosen: Any) -> float:
    """Of the chosen parts, as if they were independent."""
    parts = (part for account in accounts for part in account.parts if chosen(part))
    return math.hypot(*(part.size for part in parts)) or math.ulp(0)


def _reused(record: OptimiserRecord, accounts: list[Account]) -> _Slip | None:
    def is_old(part: Part) -> bool:
        return record in part.used_by

    stale = [account for account in accounts if any(map(is_old, account.parts))]
    if not stale:
        return None
    if all(is_old(part) for account in stale for part in account.parts):
        words = "This step uses the last one's gradients of {} again, and no new ones."
        return _Slip("repeated", "warning", stale, words)
    count = max(sum(map(is_old, account.parts)) for account in stale)
    share = _size(stale, is_old) / _size(stale, lambda part: not is_old(part))
    words = (
        "The gradients of {} were not cleared after the last step, so this one uses them again: "
        f"those of {count:,} earlier backward pass{'es' * (count > 1)}, about {share:.2g} times as "
        "large as the new ones."
    )
    return _Slip("reused", "error", stale, words)


def _only_passed_through(account: Account, source: Pass) -> bool:
    """Whether the pass went through this weight to reach others, whose optimiser has used it."""
    graph = source.graph
    theirs = graph.among(id(weight) for user in source.used_by for weight in user.weights)
    return graph.feeds(theirs, graph.among([id(account.weight())]))


def _only_the_last(accounts: list[Account]) -> _Slip | None:
    """Accumulation that clears at each batch. A sharpness-aware step moves the weights between."""

    def dropped(account: Account) -> list[Part]:
        kept = account.parts[-1].source
        return [
            part
            for part in account.lost
            if not part.source.used_by and part.source.site.key == kept.site.key
            if part.source.moment == kept.moment and part.size != account.parts[-1].size
            if part.source.graph.size == kept.graph.size
            if part.source.graph.bits.keys() == kept.graph.bits.keys()
        ]

    losing = [a for a in accounts if len(a.parts) == 1 and not a.by_hand and dropped(a)]
    if not losing:
        return None
    lost = dropped(losing[0])
    words = (
        f"Of {len(lost) + 1:,} backward passes at {lost[0].source.site.label}, only the last "
        "reaches the step: the others' gradients of {} are cleared unused."
    )
    fix = "To accumulate gradients, clear them once for each step, and not for each batch."
    return _Slip("dropped", "warning", losing, words, fix, lost[-1].cleared_at)
