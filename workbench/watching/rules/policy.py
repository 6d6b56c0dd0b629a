"""policy.collapse and policy.saturated, from the distributions that actions are drawn from."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.distributions import Categorical, Normal

from workbench.core.findings import Finding
from workbench.inspecting.logs.thresholds import ENTROPY_OF_UNIFORM
from workbench.watching.arrays import as_numpy, shape_text
from workbench.watching.ledger import Ledger
from workbench.watching.metrics import Metrics
from workbench.watching.patches import Patches
from workbench.watching.rules.progress import Progress
from workbench.watching.rules.saturation import Saturation
from workbench.watching.rules.update import Update
from workbench.watching.sites import Site, here
from workbench.watching.tracing.measure import capturing, measurable, unobserved
from workbench.watching.tracing.tape import Entry

DEVIATION_SHARE, DEVIATION_FLOOR = 0.01, 1e-4
LOOKS = 8
SUMMED_TERMS = 1000
_MAX_DRAWS_APART = 499
_NOISE = ("normal", "randn", "randn_like")
_MAX_SITES = 100


@dataclass
class _Spread:
    widest: float = 0.0
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=LOOKS))


class _Collapse(NamedTuple):
    step: int
    site: Site
    words: str
    evidence: dict[str, Any]


class Policy:
    def __init__(
        self, patches: Patches, ledger: Ledger, metrics: Metrics, saturation: Saturation
    ) -> None:
        self._ledger, self._metrics, self._saturation = ledger, metrics, saturation
        self._guard = ledger.guard("measuring the policy's entropy")
        self._draws = self._look_at = 0
        self._spreads: dict[Any, _Spread] = {}
        self._collapse: _Collapse | None = None
        self.progress = Progress(ledger)
        patches.wrap(Categorical, "sample", self._draw)
        patches.wrap(Normal, "sample", self._draw)
        patches.wrap(Normal, "rsample", self._draw)

    def _draw(self, original: Callable[..., Any], law: Any, /, *args: Any, **kwargs: Any) -> Any:
        drawn = original(law, *args, **kwargs)
        self._draws += 1
        if self._draws >= self._look_at:
            self._look_at = self._draws + min(1 + self._draws // 32, _MAX_DRAWS_APART)
            with self._guard, unobserved():
                if isinstance(law, Categorical):
                    self._see_probabilities(law.probs, here())
                elif measurable(law.scale) and not capturing():
                    self._see_deviation(float(law.scale.float().log().mean().exp()), here())
        return drawn

    def see(self, update: Update) -> None:
        if self._spreads:
            self.progress.see(update)
        for entry in update.entries:
            if entry.op.name == "sum" and entry.outputs[0].requires_grad:
                self._see_sum(update, entry)
            elif (bounds := _bounds(entry)) and _is_noisy(update, entry.inputs[0], 2):
                actions = entry.outputs[0]
                if measurable(actions) and actions.dim():
                    rows = as_numpy(actions.reshape(-1, actions.shape[-1]))
                    self._saturation.count(entry.site.key, rows, *bounds, entry.site)

    def see_entries(self, entries: list[Entry]) -> None:
        """Draws that use no distribution object."""
        bare = [e for e in entries if e.op.name == "multinomial" and e.site.through is None]
        for entry in bare[-LOOKS:]:
            if entry.inputs[0].requires_grad or entry.args[1] == 1:  # not prioritised replay
                self._see_probabilities(entry.inputs[0], entry.site)

    def _see_probabilities(self, probs: torch.Tensor, site: Site) -> None:
        if not measurable(probs) or probs.shape[-1] < 2 or capturing():
            return
        probs = probs.float() / probs.sum(-1, keepdim=True)
        entropy = torch.special.entr(probs).sum(-1).mean()
        entropy, legal = torch.stack([entropy, (probs > 0).sum(-1).float().log().mean()]).tolist()
        if not math.isfinite(entropy):
            return
        spread = self._note(site, "entropy", entropy)
        # Probabilities that underflow to 0 look masked, so the most that were ever legal count.
        spread.widest = max(spread.widest, legal, math.log(2))
        mean = sum(spread.recent) / LOOKS
        if len(spread.recent) == LOOKS and mean < ENTROPY_OF_UNIFORM * spread.widest:
            words = f"entropy is {mean:.2g} nats, of at most {spread.widest:.2g}"
            self._collapsed(site, words, {"entropy": mean, "uniform_entropy": spread.widest})

    def _see_deviation(self, deviation: float, site: Site) -> None:
        if math.isfinite(deviation):
            spread = self._note(site, "deviation", deviation)
            spread.widest = max(spread.widest, deviation)
            limit = max(DEVIATION_FLOOR, DEVIATION_SHARE * spread.widest)
            if len(spread.recent) == LOOKS and max(spread.recent) < limit:
                words = f"standard deviation is {deviation:.2g}, and was {spread.widest:.2g}"
                self._collapsed(site, words, {"deviation": deviation, "widest": spread.widest})

    def _note(self, site: Site, what: str, value: float) -> _Spread:
        key = what, site.key if len(self._spreads) < _MAX_SITES else None
        spread = self._spreads.setdefault(key, _Spread())
        spread.recent.append(value)
        if len(spread.recent) == LOOKS:
            self._ledger.checked.add("policy.collapse")
        self._metrics.sample(f"{what}@{site.label}", self._ledger.step, value)
        return spread

    def _collapsed(self, site: Site, words: str, evidence: dict[str, Any]) -> None:
        if self._collapse is None:
            self._collapse = _Collapse(self._ledger.step, site, words, evidence)
            self.judge()

    def judge(self) -> None:
        """A policy may stop exploring once its task is solved, which later returns can change."""
        if self._collapse is None:
            return
        step, site, words, evidence = self._collapse
        standing = self.progress.standing(step)
        if standing.solved:
            self._ledger.withdraw("policy.collapse", None)
            return
        message = (
            f"The policy has stopped exploring: at optimiser step {step:,} its {words}. "
            f"{standing.words}"
        )
        fix = (
            "Unless the task is solved: add an entropy bonus, lower the learning rate, "
            "normalise the advantages, or bound the logits or the log-deviation."
        )
        evidence = evidence | site.describe()
        finding = Finding("policy.collapse", "warning", message, fix, site.where(step), evidence)
        self._ledger.put(None, finding)

    def _see_sum(self, update: Update, entry: Entry) -> None:
        summed, total = entry.inputs[0], entry.outputs[0]
        terms = summed.numel() // max(1, total.numel())
        if terms < SUMMED_TERMS or not _is_log_probability(update, summed, 4):
            return
        readers = [reader.op.name for reader in update.readers(entry)]
        # A sum that ends the loss is a sum over the batch, not one joint action.
        if total.numel() == 1 and not any(
            not t.requires_grad for r in update.readers(entry) for t in r.inputs
        ):
            return
        if readers and not self._ledger.get("policy.saturated", "summed"):
            message = (
                f"The log-probability is summed over {terms:,} terms, from "
                f"{shape_text(summed.shape)}. That treats all agents as one action: it swamps "
                "the reward in an entropy term, and overflows in a ratio."
            )
            fix = "Make each agent a row of the batch, and sum only over one agent's components."
            evidence = {"terms": terms, **entry.site.describe()}
            where = entry.site.where(self._ledger.step)
            finding = Finding("policy.saturated", "warning", message, fix, where, evidence)
            self._ledger.put("summed", finding)


def _bounds(entry: Entry) -> tuple[float, float] | None:
    limits = [value for value in entry.args[1:3] if isinstance(value, int | float)]
    if entry.op.name == "clamp" and len(limits) == 2:
        return limits[0], limits[1]
    return (-1.0, 1.0) if entry.op.name == "tanh" else None


def _is_noisy(update: Update, tensor: torch.Tensor, depth: int) -> bool:
    """Whether it is a Gaussian draw: a mean plus scaled noise."""
    for entry in update.tape.writers(tensor) or filter(None, [update.computed_by(tensor)]):
        if entry.op.name in _NOISE:
            return depth < 2 or bool(entry.inputs)
        if depth and entry.op.name in ("add", "mul", "addcmul"):
            return any(_is_noisy(update, read, depth - 1) for read in entry.inputs)
    return False


def _is_log_probability(update: Update, tensor: torch.Tensor, depth: int) -> bool:
    entry = update.computed_by(tensor)
    if entry is None:
        return False
    through = entry.site.through
    if through and "distributions" in through.co_filename:
        return through.co_name == "log_prob"
    if entry.op.name == "gather":
        return getattr(update.computed_by(entry.inputs[0]), "op", entry.op).name == "_log_softmax"
    if entry.op.name in ("add", "sub") and any(_is_half_log_tau(value) for value in entry.args):
        return True
    passes = entry.op.name in ("add", "sub", "sum") and depth > 0
    return passes and any(_is_log_probability(update, read, depth - 1) for read in entry.inputs)


def _is_half_log_tau(value: Any) -> bool:
    """The constant of a Gaussian's log-density, as written out by hand."""
    return isinstance(value, float) and abs(abs(value) - 0.5 * math.log(math.tau)) < 1e-3
