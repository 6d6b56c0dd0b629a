"""A continuous sampler, made to look like a categorical one.

Undoing the squash, the mean and the deviation must leave standard normal noise. Cutting that
into bins with a row's probabilities gives "actions", which every other check can judge.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
import torch

from workbench.auditing.evidence import Evidence
from workbench.auditing.log_probs import saturation
from workbench.auditing.log_probs.gaussian import GaussianDraws, squash
from workbench.auditing.log_probs.judging import log_prob_finding
from workbench.auditing.rows import TAIL_EDGES
from workbench.auditing.statistics.frequencies import Frequencies, Pooled
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.subjects.base import Call, Draw, MisbehavedError, Shape, Subject
from workbench.auditing.subjects.trials import Trials
from workbench.core.common_checks import CRASH
from workbench.core.findings import Finding, Where
from workbench.samplers.checks import BIAS, CORRELATED, DUPLICATE, OUT_OF_RANGE, SERIAL, TAIL

_SLIGHT = 0.004
_TRIAL_DRAWS = 1000
_NOISE_FIX = (
    "The second argument is log_std, not std, unless std is turned on. Use mean + σ × a float32 "
    "standard normal, and check kind, low and high."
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
        self._last_shape: tuple[int, ...] = ()
        self.has_repeated = False
        """Whether any thread returned the very same action throughout a batch."""

    @property
    def hardware(self) -> str:
        return self._inner.hardware

    @property
    def is_emulated(self) -> bool:
        return self._inner.is_emulated

    @property
    def definition(self) -> Where:
        return self._inner.definition

    def bind_call(self, inputs: list[torch.Tensor], shape: tuple[int, ...]) -> Call:
        self._last_shape = tuple(shape)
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
        actions = self._middle + self._half * squash(self.kind, u) if self.squashes else u
        return actions, noise, "action"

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
        given = self.noise_inputs(mean, np.resize([-5, 0, 1], shape))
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
                "they are not summed over the action's components, and over those alone.",
                cause="not-summed",
            )
        values, actions = _as_floats(returned).reshape(envs, agents), actions.double()
        noise = _as_floats(self._noise(torch.stack([before, actions]), *given)[-1])
        log_std = np.log(_as_floats(self._std(given[1])))
        log_std += math.log(self.settings.dt) / 2 if self.kind == "ou" else 0
        draws = GaussianDraws(
            self._unscaled(actions), noise, _as_floats(given[0]), log_std, self._middle, self._half
        )
        tolerance = 0.01 + 100 * self.tolerance
        if not self.squashes:
            return draws.check_plain(values, bool(self.bounds), tolerance)
        finding = draws.check_squashed(values, self.kind, tolerance)
        return finding or self._check_saturated(given[0].shape)

    def _check_saturated(self, shape: tuple[int, ...]) -> Finding | None:
        mean = saturation.saturating_means(shape)
        given = self.noise_inputs(mean, np.full(shape, saturation.LOG_STD))
        actions, returned = self.bind_call(given, shape)()
        if returned is None or returned.numel() != math.prod(shape[:2]):
            return None
        values, y = _as_floats(returned).reshape(shape[:2]), self._unscaled(actions)
        return saturation.check_saturated(values, y, mean, self.kind, self._half)

    def blame_the_second_argument(self, evidence: Evidence) -> None:
        """Restates a failure, if the draws are right once σ is given for log σ, or the reverse."""
        codes = [check.code for check in (CRASH, BIAS, OUT_OF_RANGE)]
        found = next((evidence.findings[code] for code in codes if code in evidence.findings), None)
        if not (found and self._last_shape and self._draws_well_otherwise()):
            return
        if self.settings.std:
            message = "It reads its second argument as log σ, but with --std it is given σ."
            fix = "If it is written as fn(mean, log_std), leave out --std."
        else:
            message = (
                "It reads its second argument as σ, but is given log σ. If it is written as "
                "fn(mean, std), it may well be right: audit it with --std."
            )
            fix = "Pass --std (std=True in Python). If it is meant to take log_std, exp is missing."
        for check in (SERIAL, CORRELATED):  # Noise of such a wrong size can look like either.
            evidence.findings.pop(check.code, None)
        cause = {"cause": "log-std-as-std" if not self.settings.std else "std-as-log-std"}
        evidence.findings[found.code] = replace(
            found, message=f"{message} {found.message}", fix=fix, evidence=found.evidence | cause
        )

    def _draws_well_otherwise(self) -> bool:
        """Whether the noise is standard, for small and large σ, with the other meaning of `std`."""
        declared, shape = self.settings, self._last_shape
        calls = -(-_TRIAL_DRAWS // math.prod(shape))
        self.settings = declared.changed({"std": not declared.std})
        try:
            given = self.parameters(shape)
            call = self.bind_call(given, shape)
            drawn = [call()[0].to(torch.float64, copy=True) for _ in range(calls + 1)]
            noise = self._noise(torch.stack(drawn), *given)
        except MisbehavedError:
            return False
        finally:
            self.settings = declared
        is_small = given[1] <= given[1].median()
        halves = (noise[:, half] for half in (is_small, ~is_small) if half.any())
        return all(abs(x.mean()) < 0.25 and abs(x.std() - 1) < 0.2 for x in halves)

    def parameters(self, shape: tuple[int, ...], wide: bool = False) -> list[torch.Tensor]:
        if self._same_for_all:
            return self.noise_inputs(*(np.full(shape, value) for value in self._same_for_all))
        random = np.random.default_rng(4)
        mean, deviation = random.uniform(-0.5, 0.5, shape), random.uniform(0.2, 0.6, shape)
        if self.bounds and not self.squashes:
            # Clipping is kept out of reach, except to check the log-probability.
            reach = self._half * (1 if wide else 0.2)
            mean, deviation = self._middle + reach * mean, reach * deviation
        return self.noise_inputs(mean, np.log(deviation))

    def _std(self, second: torch.Tensor) -> torch.Tensor:
        return second.double() if self.settings.std else second.double().exp()

    def _unscaled(self, actions: torch.Tensor) -> Floats:
        return (_as_floats(actions) - self._middle) / self._half

    def _components_among(self, threads: int) -> int:
        return self.components or (2 if threads % 2 == 0 else 1)

    def _noise(
        self, actions: torch.Tensor, mean: torch.Tensor, second: torch.Tensor
    ) -> torch.Tensor:
        """Recovers the standard noise from [rounds, ...]. Ornstein–Uhlenbeck has one round less."""
        u = actions
        if self.squashes:
            y = ((actions - self._middle) / self._half).clamp(-1, 1)
            u = y.atanh() if self.kind == "tanh" else y / (1 - y.abs())
        noise = (u - mean) / self._std(second)
        if self.kind != "ou":
            return noise
        keep = 1 - self.settings.theta * self.settings.dt
        return torch.as_tensor((noise[1:] - keep * noise[:-1]) / math.sqrt(self.settings.dt))

    def allowed(self, actions: torch.Tensor) -> torch.Tensor:
        if not self.bounds:
            return actions.isfinite()
        rounding = 4 * torch.finfo(torch.float32).eps * max(map(abs, self.bounds))
        return (actions - self._middle).abs() <= self._half + rounding


def _as_floats(tensor: torch.Tensor) -> Floats:
    return tensor.double().cpu().numpy()
