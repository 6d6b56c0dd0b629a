"""Probes that need only a call or two: strided views, invalid rows, graph replay."""

import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from workbench.auditing import targets
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.subjects import CategoricalSubject, Draw
from workbench.core.errors import RowError
from workbench.core.findings import Finding, Where
from workbench.samplers.calling import MisbehavedError

_PATIENCE_SECONDS = 5


def check_layout(subject: CategoricalSubject, probs: Floats) -> Finding | None:
    """`probs` is one-hot, so the right action is certain, and contiguous input gives it."""
    views: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "a transposed view": lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
        "every other column": lambda x: torch.stack([x, x.roll(1, -1)], -1).flatten(-2)[..., ::2],
        "a slice of wider rows": lambda x: torch.cat([x, x.roll(1, -1)], -1)[..., : x.shape[-1]],
    }
    for name, view in views.items():
        try:
            actions = subject.bind_inputs([view(x) for x in subject.inputs(probs)])(1)[0]
            subject.late_errors()
            wrong = int((actions.cpu().numpy() != probs.argmax(-1)).sum())
            outcome = f"{wrong:,} of {actions.numel():,} threads draw an impossible action"
        except (MisbehavedError, RowError) as error:
            # A refusal is fine; but our kernels refuse only rows that they have misread.
            if not isinstance(error.__cause__ or error, RowError):
                continue
            wrong, outcome = 1, "it finds invalid rows where there are none"
        if wrong:
            message = f"Given {name}, {outcome}; given a contiguous copy, all is well."
            fix = "Call .contiguous() before taking the pointer, or index by the strides."
            return Finding("sampler.layout", "error", message, fix, evidence={"view": name})
    return None


def invalid_probes(
    subject: CategoricalSubject, envs: int, agents: int, width: int
) -> Iterator[tuple[str, Floats]]:
    """Tables whose last row is no distribution."""
    negative = np.zeros(width)
    negative[:2] = -0.25, 1.25
    rows = {"NaN": np.full(width, np.nan), "negative": negative, "all-zero": np.zeros(width)}
    for name, row in rows.items():
        if name == "negative" and subject.settings.logits:
            continue
        probs = targets.tile(targets.uniform_row(width), envs, agents)
        probs[-1, -1] = row
        yield name, probs


def check_bad_input(subject: CategoricalSubject, *shape: int) -> Finding | None:
    accepted = []
    for name, probs in invalid_probes(subject, *shape):
        try:
            with _time_limit(), warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                subject.caller.function(*subject.caller.arguments(subject.inputs(probs)))
                subject.late_errors()
        except _TooSlow:
            return bad_input_finding(f"A {name} row makes it hang.")
        except (Exception, SystemExit):
            continue
        accepted.append(name)
    return accepts_invalid_rows(accepted)


def accepts_invalid_rows(accepted: list[str], in_kernel: bool = False) -> Finding | None:
    message = f"It silently accepts invalid rows: {', '.join(accepted)}."
    return bad_input_finding(message, in_kernel) if accepted else None


def bad_input_finding(message: str, in_kernel: bool = False, where: Where | None = None) -> Finding:
    refusal = "assert, or write the action -1" if in_kernel else "raise an error that names the row"
    fix = f"Check the rows, at least in a debug mode, and {refusal}."
    return Finding("sampler.bad-input", "warning", message, fix, where or Where())


def bind_replayed(subject: CategoricalSubject, probs: Floats) -> Draw:
    """Captures one call in a CUDA graph. Raises if the function cannot be captured."""
    arguments, shape = subject.inputs(probs), probs.shape[:2]
    subject.call(arguments, shape)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actions = subject.call(arguments, shape)[0]

    def draw(rounds: int) -> torch.Tensor:
        # Made through the input, which must stay alive: the graph reads it on each replay.
        drawn = arguments[0].new_empty((rounds, *shape), dtype=torch.int32)
        for out in drawn:
            graph.replay()
            out.copy_(actions)
        return drawn

    return draw


class _TooSlow(BaseException):
    pass


@contextmanager
def _time_limit() -> Iterator[None]:
    """A rejection loop never ends on a row of zeros, and may be running in the caller's process."""
    can_interrupt = (
        hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread()
    )
    if not can_interrupt or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return

    def interrupt(*_: object) -> None:
        raise _TooSlow

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, _PATIENCE_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
