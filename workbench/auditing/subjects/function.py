"""A Python function as a subject of the audit. Whatever goes wrong in a call becomes a finding."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from workbench.auditing.evidence import Evidence
from workbench.auditing.rows import invalid_tables
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.subjects.base import (
    Call,
    Draw,
    MisbehavedError,
    Shape,
    Subject,
    silently_accepted,
)
from workbench.auditing.subjects.function_trials import function_trials
from workbench.auditing.subjects.time_limit import TooSlow, time_limit
from workbench.auditing.subjects.trials import Trials
from workbench.core.arrays import as_array, is_device_array
from workbench.core.common_checks import CRASH
from workbench.core.errors import RowError, SettingError
from workbench.core.findings import Finding, Where
from workbench.cuda.backend import Backend
from workbench.samplers.checks import BAD_INPUT, CHANGES_INPUT, GRAPH_REPLAY, LAYOUT
from workbench.samplers.loading import definition_of, describe, innermost_own_line, users_line
from workbench.samplers.settings import DrawSettings

_INVALID_ROW_SECONDS = 5  # A rejection loop never ends on a row of zeros.
_VIEWS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "a transposed view": lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "every other column": lambda x: torch.stack([x, x.roll(1, -1)], -1).flatten(-2)[..., ::2],
    "a slice of wider rows": lambda x: torch.cat([x, x.roll(1, -1)], -1)[..., : x.shape[-1]],
}


class FunctionSubject(Subject):
    """A function of tensors or NumPy arrays: the user's own, or a built-in sampler's method.

    `late_errors` waits for the device, and raises the errors that a GPU reports after a call.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        settings: DrawSettings,
        backend: Backend,
        late_errors: Callable[[], None],
    ) -> None:
        super().__init__(settings, backend)
        self._function, self._late_errors = function, late_errors
        takes_one = settings.sampler_kind == "categorical" and not settings.mask
        if takes_one and _required_parameters(function) == 2:
            raise SettingError(
                "kind",
                "The function takes two arguments. For fn(mean, log_std), set kind to gaussian, "
                "tanh, softsign or ou; for fn(probs, mask), turn on mask.",
            )
        if not takes_one and _takes_only_one(function):
            if settings.sampler_kind == "categorical":
                raise SettingError("mask", "The function takes one argument, so turn off mask.")
            raise SettingError(
                "kind",
                f"The function takes one argument, but {settings.sampler_kind} is "
                "fn(mean, log_std). For fn(probs), set kind to categorical.",
            )

    @property
    def definition(self) -> Where:
        return definition_of(self._function)

    def bind_call(self, inputs: list[torch.Tensor], shape: tuple[int, ...]) -> Call:
        arguments = self._arguments(inputs)

        def call() -> tuple[torch.Tensor, torch.Tensor | None]:
            try:
                result = self.invoke(*arguments)
            except MisbehavedError:
                raise
            except (Exception, SystemExit) as error:
                raise MisbehavedError(self._crash(error, arguments)) from error
            if not isinstance(result, tuple):
                return self._as_actions(result, shape), None
            if len(result) != 2:
                what = f"a tuple of {len(result)}, not actions or (actions, log_probs)"
                raise self.bad_output(what)
            actions = self._as_actions(result[0], shape)
            return actions, None if result[1] is None else self._as_tensor(result[1])

        return call

    def invoke(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def bare_call(self, inputs: list[torch.Tensor]) -> Callable[[], object]:
        call = functools.partial(self._function, *self._arguments(inputs))
        result = call()
        if not hasattr(result[0] if isinstance(result, tuple) else result, "block_until_ready"):
            return call
        return lambda: sys.modules["jax"].block_until_ready(
            call()
        )  # JAX returns before it is done.

    def require_unchanged(
        self, given: Sequence[torch.Tensor], kept: Sequence[torch.Tensor]
    ) -> None:
        if not _same(given, kept):
            message = "It changes its input, so the caller's own values are wrong afterwards."
            where = self._line_that_changes(kept) or self.definition
            fix = "Work on a copy, or use the operation that is not in place."
            raise MisbehavedError(CHANGES_INPUT.error(message, fix, where))

    def trials(self) -> contextlib.AbstractContextManager[Trials | None]:
        if not self.settings.own:  # Ours have a generator of their own.
            return super().trials()
        return function_trials(self, self._late_errors)

    def bind_replayed(self, probs: Floats, evidence: Evidence) -> Draw | None:
        if self.backend.device.type != "cuda" or self.settings.numpy:
            evidence.skip("replay in a CUDA graph needs a GPU.", GRAPH_REPLAY)
            return None
        try:
            inputs, shape = self.inputs(probs), probs.shape[:2]
            call = self.bind_call(inputs, shape)
            call()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                actions = call()[0]
        except (MisbehavedError, RuntimeError):
            evidence.skip("it cannot be captured in a CUDA graph.", GRAPH_REPLAY)
            return None

        def draw(rounds: int) -> torch.Tensor:
            # Made through the input, which must stay alive: the graph reads it on each replay.
            drawn = inputs[0].new_empty((rounds, *shape), dtype=torch.int32)
            for out in drawn:
                graph.replay()
                out.copy_(actions)
            return drawn

        return draw

    def check_layout(self, one_hot: Floats, evidence: Evidence) -> None:
        evidence.add([LAYOUT], self._find_misread_view(one_hot))

    def check_bad_input(self, shape: Shape, evidence: Evidence) -> None:
        accepted = []
        fix = "Check the rows, at least in a debug mode, and raise an error that names the row."
        for name, probs in invalid_tables(*shape, self.settings.logits):
            try:
                with (
                    time_limit(_INVALID_ROW_SECONDS),
                    warnings.catch_warnings(),
                    np.errstate(all="ignore"),
                ):
                    warnings.simplefilter("ignore")
                    self.invoke(*self._arguments(self.inputs(probs)))
                    self._late_errors()
            except TooSlow:
                evidence.add([], BAD_INPUT.warning(f"A {name} row makes it hang.", fix))
                break
            except (Exception, SystemExit) as error:
                if harm := self._harm(error):
                    message = f"Given an invalid row ({name}): {harm.message}"
                    evidence.add([], BAD_INPUT.warning(message, fix, harm.where))
                    break
                continue
            accepted.append(name)
        evidence.add([BAD_INPUT], silently_accepted(accepted, fix))

    def _harm(self, error: BaseException) -> Finding | None:
        """Returns the fault behind an error on an invalid row, if that is no refusal of it."""
        return None

    def _find_misread_view(self, one_hot: Floats) -> Finding | None:
        for name, view in _VIEWS.items():
            try:
                actions = self.bind_inputs([view(x) for x in self.inputs(one_hot)])(1)[0]
                self._late_errors()
                wrong = int((actions.cpu().numpy() != one_hot.argmax(-1)).sum())
                outcome = f"{wrong:,} of {actions.numel():,} threads draw an impossible action"
            except (MisbehavedError, RowError) as error:
                wrong, outcome = 1, self._misreading(error)
                if not outcome:
                    continue
            if wrong:
                message = f"Given {name}, {outcome}; given a contiguous copy, all is well."
                fix = "Call .contiguous() before taking the pointer, or index by the strides."
                return LAYOUT.error(message, fix, evidence={"view": name})
        return None

    def _misreading(self, error: MisbehavedError | RowError) -> str:
        """Says how this error shows that a view was misread. A refusal is fine, and gives ""."""
        # Our kernels refuse only rows that they have misread.
        is_misread = isinstance(error.__cause__ or error, RowError)
        return "it finds invalid rows where there are none" * is_misread

    def _arguments(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """NumPy's arrays share the tensors' memory, so that a change to them can be seen."""
        return [tensor.numpy() for tensor in tensors] if self.settings.numpy else list(tensors)

    def _as_actions(self, result: Any, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = self._as_tensor(result)
        if tensor.shape == shape:
            return tensor
        if tensor.shape == (*shape, 1):
            return tensor[..., 0]
        raise self.bad_output(f"actions of shape {list(tensor.shape)}; expected {list(shape)}")

    def _as_tensor(self, result: Any) -> torch.Tensor:
        try:
            if isinstance(result, np.ndarray | list):
                result = torch.from_numpy(np.array(result))
            elif self.backend.kind == "cpu" and is_device_array(result):
                result = torch.from_numpy(np.array(as_array(result)))
            elif hasattr(result, "__dlpack__") and not isinstance(result, torch.Tensor):
                result = from_dlpack(result)
            elif is_device_array(result):
                result = torch.as_tensor(result, device="cuda")
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            raise self.bad_output(f"an array that cannot be read ({describe(error)})") from error
        if not isinstance(result, torch.Tensor) or result.is_complex():
            raise self.bad_output(f"{type(result).__name__}, not an array of real numbers")
        tensor = result.detach() if result.requires_grad else result
        device = self.backend.device
        return tensor if tensor.device == device else tensor.to(device)

    def _crash(self, error: BaseException, arguments: Sequence[Any]) -> Finding:
        shape = list(arguments[0].shape)
        where = users_line(error)
        return CRASH.error(
            f"Given {arguments[0].dtype} of shape {shape}, it raised {describe(error)}",
            "It is given [envs, agents, K]; reshape inside it if need be. If it is written for "
            "other input, say so with --shape, --numpy, --logits, --mask, --dtype or --kind "
            "(keywords in Python).",
            where if where.file else self.definition,
            {"shape": shape, "exception": type(error).__name__},
        )

    def _line_that_changes(self, kept: Sequence[torch.Tensor]) -> Where | None:
        """Calls the function again, comparing the input after each of the user's lines."""
        given = [tensor.clone() for tensor in kept]
        last: list[Where] = []

        def trace(frame: FrameType, event: str, _: object) -> Any:
            where = innermost_own_line([(frame.f_code.co_filename, frame.f_lineno)])
            if where.file and event == "line" and _same(given, kept):
                last[:] = [where]
            return trace if where.file else None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            with contextlib.suppress(Exception):
                self.invoke(*self._arguments(given))
        finally:
            sys.settrace(before)
        return last[0] if last and not _same(given, kept) else None


def _same(given: Sequence[torch.Tensor], kept: Sequence[torch.Tensor]) -> bool:
    """Compares up to rounding: rescaling a row that already sums to 1 is harmless."""
    return all(
        a.shape == b.shape
        and (torch.equal(a, b) or torch.allclose(a.double(), b.double(), 2e-3, 0))
        for a, b in zip(given, kept, strict=True)
    )


def _required_parameters(function: Callable[..., Any]) -> int | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)


def _takes_only_one(function: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return False
    positional = [p for p in parameters if p.kind <= p.VAR_POSITIONAL]
    return len(positional) == 1 and positional[0].kind != inspect.Parameter.VAR_POSITIONAL
