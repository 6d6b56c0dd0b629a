"""Calls of the user's function in which one random number is replaced, in Python or in a kernel."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.auditing.subjects.base import MisbehavedError, Subject
from workbench.auditing.subjects.generators import Generators
from workbench.auditing.subjects.hosted.host import Host
from workbench.auditing.subjects.numbers import Chosen, RandomNumbers
from workbench.auditing.subjects.time_limit import TooSlow, time_limit
from workbench.auditing.subjects.trials import Outputs, Trial, Trials
from workbench.core.common_checks import CRASH, HANG
from workbench.core.findings import Finding
from workbench.cuda.seeds import seeded
from workbench.samplers.loading import describe, users_line

_HANG_SECONDS, _HANG_TIMES = 2, 20  # beyond an ordinary call, and in ordinary calls
_OTHER_STREAM = 0x5EED5EED


@contextlib.contextmanager
def function_trials(
    subject: Subject, late_errors: Callable[[], None], host: Host | None = None
) -> Iterator[Trials]:
    """Yields the trials, and leaves the global generators as they were."""
    numbers = host.numbers if host else RandomNumbers()
    generators = Generators(numbers, for_card=bool(host and host.poses))
    # With the same seed, a sampler that keeps a stock of numbers would get them all again later.
    seed = subject.settings.seed ^ _OTHER_STREAM
    with seeded(seed), generators.installed(), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield _FunctionTrials(subject, late_errors, generators, bool(host and host.launched))


class _FunctionTrials(Trials):
    why_none = (
        "it draws no number that can be chosen: only the uniforms and exponentials that Python "
        "code asks torch, NumPy or random for, and an emulated kernel's."
    )

    def __init__(
        self,
        subject: Subject,
        late_errors: Callable[[], None],
        generators: Generators,
        emulates_kernels: bool,
    ) -> None:
        self._subject, self._late_errors, self._generators = subject, late_errors, generators
        self.calls_are_slow = emulates_kernels
        self._ordinary_seconds = 0.0

    def load(self, inputs: list[torch.Tensor], shape: tuple[int, ...]) -> None:
        self._given, self._kept = inputs, [tensor.clone() for tensor in inputs]
        self._call = self._subject.bind_call(inputs, shape)

    def call(self, chosen: Chosen | None = None) -> Trial:
        numbers, start = self._generators.numbers, time.perf_counter()
        # An emulator has its own limit, and may not be left in the middle of a launch.
        limited = chosen and not self.calls_are_slow
        seconds = _HANG_SECONDS + _HANG_TIMES * self._ordinary_seconds
        try:
            with (
                time_limit(seconds) if limited else contextlib.nullcontext(),
                self._generators.choosing(chosen),
            ):
                returned = self._call()
            result: Outputs | Finding = self._read(*returned)
        except MisbehavedError as error:
            result = error.finding
        except TooSlow as error:
            result = HANG.error("The call does not end.", "", users_line(error))
        if not chosen:
            self._ordinary_seconds = time.perf_counter() - start
            if isinstance(result, Outputs):  # A changed row would be blamed on a number.
                self._subject.require_unchanged(self._given, self._kept)
        return Trial(result, numbers.drawn, numbers.replaced)

    def _read(self, actions: torch.Tensor, log_probs: torch.Tensor | None) -> Outputs | Finding:
        try:
            self._late_errors()
        except RuntimeError as error:
            return CRASH.error(f"The GPU reports {describe(error)}", "")
        return Outputs(_as_array(actions), None if log_probs is None else _as_array(log_probs))


def _as_array(tensor: torch.Tensor) -> NDArray[np.generic]:
    return (tensor.double() if tensor.is_floating_point() else tensor).cpu().numpy()
