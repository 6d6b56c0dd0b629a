"""A continuous sampler, made to look like a categorical one.

Undoing the squash, the mean and the deviation must leave standard normal noise. Cutting that
into bins with a row's probabilities gives "actions", which every other check can judge.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
import scipy
import torch

from workbench.auditing.evidence import Evidence
from workbench.auditing.rows import TAIL_EDGES
from workbench.auditing.statistics.frequencies import (
    Frequencies,
    Pooled,
    check_log_probs,
    log_prob_finding,
)
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.subjects.base import Call, Draw, Shape, Subject
from workbench.auditing.subjects.trials import Trials
from workbench.core.findings import Finding
from workbench.samplers.checks import BIAS, DUPLICATE, OUT_OF_RANGE, SERIAL, TAIL

_SLIGHT = 0.004
_NOISE_FIX = (
    "The second argument is log_std, not std. Use mean + exp(log_std) × a float32 standard normal, "
    "and check kind, low and high."
)


class ContinuousSubject(Subject):
    """Wraps a subject that is fn(mean, log_std), and presents its binned noise as actions."""

    tolerance = 1e-5  # a float32 action pins its noise down only so far

    def __init__(self, inner: Subject) -> None:
        super().__init__(inner.settings, inner.backend)
        self._inner, settings = inner, inner.settings
        self.kind: str = settings.sampler_kind
        self.squashes = self.kind in ("tanh", "softsign")
        self.bounds: tuple[float, float] | None = settings.bounds or (
            (-1, 1) if self.squashes else None
        )
        low, high = self.bounds or (-1, 1)
        self._middle, self._half = (low + high) / 2, (high - low) / 2
        self._same_for_all: tuple[float, float] | None = None
        self.components: int | None = None
        """If set, each thread is an agent with this many; else pairs of threads are one agent."""
        self._sums, self._farthest = np.zeros(3), 0.0
        self.has_repeated = False
        """Whether any thread returned the very same action throughout a batch."""

    @property
    def hardware(self) -> str:
        return self._inner.hardware

    @property
    def is_emulated(self) -> bool:
        return self._inner.is_emulated

    def bind_call(self, inputs: list[torch.Tensor], shape: tuple[int, ...]) -> Call:
        return self._inner.bind_call(inputs, shape)

    def bare_call(self, inputs: list[torch.Tensor]) -> Callable[[], object]:
        return self._inner.bare_call(inputs)

    def require_unchanged(
        self, given: Sequence[torch.Tensor], kept: Sequence[torch.Tensor]
    ) -> None:
        self._inner.require_unchanged(given, kept)

    def fit(self, shape: Shape, exact: bool) -> Shape:
        envs, threads, bins = shape
        components = self._components_among(threads)
        envs, agents, _ = self._inner.fit((envs, threads // components, components), exact)
        return envs, agents * components, bins

    def explain(self, finding: Finding) -> Finding:
        return self._inner.explain(finding)

    def remarks(self) -> list[Finding]:
        return self._inner.remarks()

    def list_coverage(self, evidence: Evidence, stopped: bool) -> None:
        self._inner.list_coverage(evidence, stopped)

    def trials(self) -> AbstractContextManager[Trials | None]:
        return self._inner.trials()

    def close(self) -> None:
        self._inner.close()

    def use_everywhere(
        self, mean: float, log_std: float, noise: Floats
    ) -> tuple[Floats, Floats, str]:
        """Gives every thread one component, with this mean and log_std in place of its own.

        Returns the values that `noise` leads to, `noise` again, and what those values are.
        """
        self._same_for_all, self.components = (mean, log_std), 1
        if self.kind == "ou":
            return math.exp(log_std) * math.sqrt(self.settings.dt) * noise, noise, "new noise"
        u = mean + math.exp(log_std) * noise
        squashed = np.tanh(u) if self.kind == "tanh" else u / (1 + np.abs(u))
        return self._middle + self._half * squashed if self.squashes else u, noise, "action"

    def bind(self, probs: Floats) -> Draw:
        envs, threads, _ = probs.shape
        components = self._components_among(threads)
        given = self.parameters((envs, threads // components, components))
        kept, call = [tensor.clone() for tensor in given], self.bind_call(given, given[0].shape)
        ends = torch.tensor(probs[0, 0].cumsum()[:-1], device=self.backend.device)
        edges = torch.special.ndtri(ends)
        previous: list[torch.Tensor] = []

        def draw(rounds: int) -> torch.Tensor:
            # The first draw of Ornstein–Uhlenbeck noise only says where the next starts from.
            calls = rounds + (self.kind == "ou" and not previous)
            actions = [call()[0].to(torch.float64, copy=True) for _ in range(calls)]
            self._inner.require_unchanged(given, kept)
            drawn = torch.stack(previous + actions)
            self.has_repeated |= len(drawn) > 4 and bool((drawn == drawn[0]).all(0).any())
            previous[:] = actions[-1:] if self.kind == "ou" else []
            noise = self._noise(drawn, *kept)
            finite = noise[noise.isfinite()]
            self._sums += (len(finite), float(finite.sum()), float(finite.square().sum()))
            self._farthest = max(self._farthest, float(noise.nan_to_num(0, 0, 0).abs().max()))
            bins = torch.bucketize(noise, edges, out_int32=True)
            return torch.where(self.allowed(drawn[-rounds:]), bins, -1).view(rounds, envs, threads)

        return draw

    def check_noise(self, seen: Frequencies, pooled: Pooled) -> Finding | None:
        """Judges the noise's counts in the bins between BODY_EDGES and TAIL_EDGES."""
        if not (pooled.finding(name_cause=False) or seen.bias()):
            return None
        off, errors = pooled.deviations[0] >= 1, np.abs(pooled.seen - pooled.expected_probs)[0]
        body = slice(len(TAIL_EDGES) // 2, -len(TAIL_EDGES) // 2)
        # What cut tails lose, the body gains; so a slight excess there is still the tails' doing.
        tails_only = off.sum() > off[body].sum() and (errors * off).max() <= _SLIGHT
        return (TAIL if tails_only else BIAS).error(
            self._not_gaussian("tails are" if tails_only else "noise is"),
            _NOISE_FIX,
            evidence={
                "largest": float(errors.max()),
                "seen": pooled.seen[0].tolist(),
                "target": pooled.expected_probs[0].tolist(),
            },
        )

    def _not_gaussian(self, what: str) -> str:
        count, total, squares = self._sums
        mean = total / max(count, 1)
        deviation = math.sqrt(max(0, squares / max(count, 1) - mean**2))
        return (
            f"The {what} not Gaussian as asked. Less the mean and over the deviation, the noise "
            f"has mean {mean:.3g} and deviation {deviation:.3g}; a standard normal has 0 and 1. "
            f"The farthest of {int(count):,} draws is {self._farthest:.3g}."
        )

    def without_bins(self, finding: Finding) -> Finding:
        """Restates a finding about the bins' counts, which would call each bin an action."""
        if finding.code == OUT_OF_RANGE.code:
            return self._out_of_range()
        if finding.code == BIAS.code:
            finding = BIAS.error(self._not_gaussian("noise is"), _NOISE_FIX)
        return self.reword(finding)

    def reword(self, finding: Finding) -> Finding:
        """Adds what the statistics cannot know: about components and Ornstein–Uhlenbeck noise."""
        if finding.code == DUPLICATE.code:
            note = "Here each component of an action counts as an agent, and needs its own noise."
            return replace(finding, message=f"{finding.message} {note}")
        if self.kind == "ou" and finding.code in (SERIAL.code, BIAS.code):
            fix = (
                f"The audit expects Ornstein–Uhlenbeck noise with theta {self.settings.theta:g} "
                f"and dt {self.settings.dt:g}. Set those to yours; keep the noise between calls."
            )
            return replace(finding, fix=fix)
        return finding

    def check_range(self, seen: Frequencies, envs: int, agents: int) -> Finding | None:
        """Judges the range of the actions seen, and of those for means far beyond the bounds."""
        shape = (envs, agents, self.components or 2)
        mean = self._middle + np.resize([-50, 50, 9, -9, 0], shape) * max(1, self._half)
        given = [self.tensor(mean), self.tensor(np.resize([-5, 0, 1], shape))]
        extreme, _ = self.bind_call(given, shape)()
        if self.allowed(extreme.double()).all() and not seen.strays.any():
            return None
        return self._out_of_range()

    def _out_of_range(self) -> Finding:
        outside = f", or outside {list(self.bounds)}" if self.bounds else ""
        fix = "Squash or clip after adding the noise, and keep logarithms away from 0."
        return OUT_OF_RANGE.error(f"Some actions are not finite{outside}.", fix)

    def check_log_probs(self, envs: int, agents: int, width: int) -> Finding | None:
        given = self.parameters((envs, agents, self.components or 3), wide=True)
        call = self.bind_call(given, given[0].shape)
        before = call()[0].to(torch.float64, copy=True)
        actions, returned = call()
        self.gives_log_probs = returned is not None
        if returned is None:
            return None
        if returned.numel() != envs * agents:
            return log_prob_finding(
                f"The log-probabilities have shape {list(returned.shape)}, not {[envs, agents]}: "
                "they are not summed over the action's components, and over those alone."
            )
        noise = self._noise(torch.stack([before, actions.double()]), *given)[-1].cpu().numpy()
        mean, log_std = (tensor.double().cpu().numpy() for tensor in given)
        values = returned.double().cpu().numpy().reshape(envs, agents)
        return self._judge(values, actions.double().cpu().numpy(), noise, mean, log_std)

    def _judge(
        self, returned: Floats, actions: Floats, noise: Floats, mean: Floats, log_std: Floats
    ) -> Finding | None:
        log_scale = log_std + (math.log(self.settings.dt) / 2 if self.kind == "ou" else 0)
        normal = -0.5 * noise**2 - log_scale - 0.5 * math.log(2 * math.pi)
        y = (actions - self._middle) / self._half
        tolerance = 0.01 + 100 * self.tolerance
        if not self.squashes:
            # A clipped action has the whole tail's probability, not a density.
            clipped = np.abs(y) >= 1 - 1e-6 if self.bounds else np.zeros(y.shape, bool)
            tail = scipy.special.log_ndtr(-np.sign(y) * noise)
            right = np.where(clipped, tail, normal).sum(-1)
            mistakes = [("it is averaged over components, not summed", right / y.shape[-1])]
            finding = check_log_probs(returned, [right], mistakes, tolerance)
            if finding and (np.abs(returned - right)[~clipped.any(-1)] <= tolerance).all():
                message = "Clipped actions are returned with the density of the unclipped Gaussian."
                fix = "Return the unclipped action, and clip only what the environment is given."
                return replace(finding, message=message, fix=fix)
            return finding
        with np.errstate(divide="ignore", invalid="ignore"):
            slope = np.log(1 - y**2) if self.kind == "tanh" else 2 * np.log(1 - np.abs(y))
            # Near the bounds a float32 action, or the usual epsilon, hides too much.
            normal = np.where(np.abs(y) < 0.99, normal, np.nan)
        scale = math.log(self._half) * y.shape[-1]

        def total(times: int) -> Floats:
            return np.asarray((normal - times * slope).sum(-1))

        names = {0: "is missing", 2: "is doubled", -1: "has the wrong sign"}
        mistakes = [
            (f"the squashing term {name}", total(times) - extra)
            for times, name in names.items()
            for extra in (0, scale)
        ]
        # The scaling to [low, high] is a constant, which many leave out on purpose.
        return check_log_probs(returned, [total(1) - scale, total(1)], mistakes, tolerance)

    def parameters(self, shape: tuple[int, ...], wide: bool = False) -> list[torch.Tensor]:
        if self._same_for_all:
            return [self.tensor(np.full(shape, value)) for value in self._same_for_all]
        random = np.random.default_rng(4)
        mean, deviation = random.uniform(-0.5, 0.5, shape), random.uniform(0.2, 0.6, shape)
        if self.bounds and not self.squashes:
            # Clipping is kept out of reach, except to check the log-probability.
            reach = self._half * (1 if wide else 0.2)
            mean, deviation = self._middle + reach * mean, reach * deviation
        return [self.tensor(mean), self.tensor(np.log(deviation))]

    def _components_among(self, threads: int) -> int:
        return self.components or (2 if threads % 2 == 0 else 1)

    def _noise(
        self, actions: torch.Tensor, mean: torch.Tensor, log_std: torch.Tensor
    ) -> torch.Tensor:
        """Recovers the standard noise from [rounds, ...]. Ornstein–Uhlenbeck has one round less."""
        u = actions
        if self.squashes:
            y = ((actions - self._middle) / self._half).clamp(-1, 1)
            u = y.atanh() if self.kind == "tanh" else y / (1 - y.abs())
        noise = (u - mean) / log_std.double().exp()
        if self.kind != "ou":
            return noise
        keep = 1 - self.settings.theta * self.settings.dt
        return torch.as_tensor((noise[1:] - keep * noise[:-1]) / math.sqrt(self.settings.dt))

    def allowed(self, actions: torch.Tensor) -> torch.Tensor:
        if not self.bounds:
            return actions.isfinite()
        rounding = 4 * torch.finfo(torch.float32).eps * max(map(abs, self.bounds))
        return (actions - self._middle).abs() <= self._half + rounding
