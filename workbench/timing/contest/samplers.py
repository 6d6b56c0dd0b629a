"""A sampler in a contest: its quick audit, its bare call, and its rivals."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.distributions import Normal

from workbench.auditing.evidence import POWER
from workbench.auditing.job import probes_for
from workbench.auditing.subjects.base import whole_actions
from workbench.auditing.subjects.hosted.host import Host
from workbench.auditing.subjects.opening import open_subject
from workbench.cuda.backend import Backend
from workbench.cuda.devices import Choice
from workbench.samplers.catalogue import GALLERY
from workbench.samplers.checks import BAD_INPUT, OUT_OF_RANGE
from workbench.samplers.gallery import built_in
from workbench.samplers.settings import MAX_ACTIONS
from workbench.timing.cases import READING, Contender, categorical_samplers, random_table
from workbench.timing.contest.entrant import Entrant, UntimedError
from workbench.timing.contest.standing import SWEPT_ROWS, SWEPT_WIDTH, Size, Standing
from workbench.timing.settings import (
    NORMAL,
    OURS,
    TORCH_RANDN,
    UNVALIDATED_NORMAL,
    TimingSettings,
)

_WIDTHS = (2, 18, 64, 256)
_VOCABULARIES = [(4, 8, 4096), (4, 8, MAX_ACTIONS)]
_SQUASHES = {"tanh": torch.tanh, "softsign": torch.nn.functional.softsign}
_EMULATED = "without a GPU it is only emulated, and that says nothing of its speed"


class SamplerEntrant(Entrant):
    """A function or a kernel. The audit's adapter checks its calls, but is never on the clock."""

    def __init__(
        self,
        settings: TimingSettings,
        choice: Choice,
        function: Callable[..., Any] | None,
        host: Host | None,
    ) -> None:
        self._settings, self._backend = settings, choice.backend
        self._subject = open_subject(settings, choice, function, host)
        self._check: Callable[[], None] = lambda: None
        self.sizes = _sizes(settings)

    def qualify(self, standing: Standing) -> Iterator[None]:
        probes = probes_for(self._subject, self._settings.quick_audit, isolated=True)
        steps, evidence = probes.run(), probes.evidence
        # Its last probe gives invalid rows, which could spoil the sampler or this process.
        while not probes.if_killed:
            with probes.effort.working():
                if next(steps, "end") == "end":
                    break
            yield
        evidence.draws, evidence.remarks = probes.effort.drawn, self._subject.remarks()
        report = evidence.report(standing.target, standing.device, True, {})
        standing.add(*(f for f in report.findings if f.code not in (POWER.code, BAD_INPUT.code)))
        standing.checked += [code for code in report.checked if code != BAD_INPUT.code]
        if errors := [found.code for found in report.findings if found.severity == "error"]:
            standing.fault = f"is wrong ({', '.join(errors)})"
        elif broken := GALLERY.get(self._settings.subject_name):
            standing.fault = f"is wrong ({broken.label}, which a quick audit misses)"
        elif report.conclusive:
            standing.remarks.append(f"A quick audit of {evidence.draws:,} draws found no fault.")
        else:
            standing.remarks.append(f"A quick audit was inconclusive: {report.reason}")
        standing.remarks += self._unlike_its_rivals()

    def enter(self, size: Size, name: str) -> tuple[Contender, float]:
        subject, (envs, agents, width) = self._subject, size
        if subject.is_emulated:
            raise UntimedError(_EMULATED)
        if (self._settings.top_k or 0) > width and not self._settings.shape:
            raise UntimedError("its top-k is more than the row has")
        if subject.fit((envs, agents, width), exact=False) != size and not self._settings.shape:
            raise UntimedError("it does not take this shape")
        is_categorical = self._settings.sampler_kind == "categorical"
        if is_categorical:
            given = subject.inputs(random_table(size, self._settings.seed))
        else:
            given = subject.noise_inputs(*_mean_and_log_std(size, self._settings.seed))
        kept = [tensor.clone() for tensor in given]
        checked_call = subject.bind_call(given, size[:2] if is_categorical else size)

        def check() -> None:
            actions = checked_call()[0]
            subject.require_unchanged(given, kept)
            if is_categorical:
                _require_range(whole_actions(actions, width), size, subject.definition)

        began = time.perf_counter()
        self._check = check
        self._check()
        first_call = time.perf_counter() - began
        return _waited_for(name, self._backend, subject.bare_call(given)), first_call

    def leave(self) -> None:
        check, self._check = self._check, lambda: None
        check()

    def close(self) -> None:
        self._subject.close()

    def _unlike_its_rivals(self) -> list[str]:
        settings, is_categorical = self._settings, self._settings.sampler_kind == "categorical"
        differences = {
            "It also returns log-probabilities, which torch's samplers here do not.": (
                self._subject.gives_log_probs
            ),
            "It also applies its temperature and filters, which the others here do not.": (
                settings.samples_tokens
            ),
            f"It is given {settings.dtype}, and the others float32.": settings.dtype != "float32",
            "Its time includes our launch of it.": (
                settings.is_plain_cuda and self._backend.kind == "cuda"
            ),
            "torch's samplers here draw plain Gaussian noise.": (
                not is_categorical and settings.sampler_kind == "ou"
            ),
        }
        return [words for words, applies in differences.items() if applies]


def sampler_rivals(size: Size, settings: TimingSettings, backend: Backend) -> list[Contender]:
    if settings.sampler_kind == "categorical":
        plain = categorical_samplers(size, settings, backend, settings.logits, settings.mask)
    else:
        plain = _gaussians(size, settings, backend)
    return [_waited_for(c.name, c.backend, c.call) for c in plain if c.name != READING]


def _sizes(settings: TimingSettings) -> list[Size]:
    if shape := settings.quick_audit.fixed_shape:
        return [shape]
    if settings.samples_tokens:
        sizes = [(SWEPT_ROWS // 100, 100, width) for width in _WIDTHS[2:]] + _VOCABULARIES
        return [size for size in sizes if np.prod(size) <= settings.max_elements] or [(1, 1, 16)]
    rows = itertools.takewhile(
        lambda count: count * SWEPT_WIDTH <= settings.max_elements,
        (10**n for n in itertools.count(3)),
    )
    sizes = [(10, 10, SWEPT_WIDTH), *((count // 100, 100, SWEPT_WIDTH) for count in rows)]
    sizes += [(SWEPT_ROWS // 100, 100, width) for width in _WIDTHS]
    fitting = [size for size in sizes if np.prod(size) <= settings.max_elements]
    return [(2, 5, SWEPT_WIDTH), *fitting]


def _require_range(actions: torch.Tensor, size: Size, where: Any) -> None:
    if int(actions.min()) < 0 or int(actions.max()) >= size[2]:
        message = f"Given shape {list(size)}, it returned actions outside 0 to {size[2] - 1}."
        finding = OUT_OF_RANGE.error(message, "Clamp the action to the last possible one.", where)
        raise UntimedError("it returned an action that does not exist", finding)


def _waited_for(name: str, backend: Backend, call: Callable[[], object]) -> Contender:
    return Contender(name, backend, call, functools.partial(_wall_seconds, backend))


def _wall_seconds(backend: Backend, work: Callable[[], object]) -> float:
    """Waits for the whole device, since a subject may launch on a stream of its own."""
    backend.synchronize()
    began = time.perf_counter()
    work()
    backend.synchronize()
    return time.perf_counter() - began


def _mean_and_log_std(size: Size, seed: int) -> Any:
    random = np.random.default_rng(seed)
    return random.uniform(-0.5, 0.5, size), random.uniform(-1.5, -0.5, size)


def _gaussians(size: Size, settings: TimingSettings, backend: Backend) -> list[Contender]:
    mean, log_std = (
        torch.tensor(each, dtype=torch.float32, device=backend.device)
        for each in _mean_and_log_std(size, settings.seed)
    )
    kind = settings.sampler_kind
    ours = built_in(settings.changed({"sampler": kind}), backend)[0]
    squash = _SQUASHES.get(kind, lambda action: action)
    calls: dict[str, Callable[[], object]] = {
        OURS: lambda: ours(mean, log_std),
        NORMAL: lambda: squash(Normal(mean, log_std.exp(), validate_args=True).sample()),
        UNVALIDATED_NORMAL: lambda: squash(
            Normal(mean, log_std.exp(), validate_args=False).sample()
        ),
        TORCH_RANDN: lambda: squash(mean + log_std.exp() * torch.randn_like(mean)),
    }
    return [Contender(name, backend, call) for name, call in calls.items()]
