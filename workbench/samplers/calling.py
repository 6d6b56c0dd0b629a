"""Calling somebody's function, and turning whatever goes wrong into a finding."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from workbench.core.errors import InputError
from workbench.core.findings import Finding, Where
from workbench.samplers.loading import definition_of, describe, innermost_own_line, users_line


class MisbehavedError(InputError):
    """The function cannot be judged further."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.located_message)
        self.finding = finding


class Caller:
    def __init__(self, function: Callable[..., Any], device: torch.device, numpy: bool) -> None:
        self.function, self._device, self._numpy = function, device, numpy

    def arguments(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Sharing the tensors' memory, so that a change to them can be seen."""
        return [tensor.numpy() for tensor in tensors] if self._numpy else list(tensors)

    def __call__(
        self, arguments: Sequence[Any], shape: tuple[int, ...]
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Actions of the given shape, and log-probabilities if there are any."""
        try:
            result = self.function(*arguments)
        except (Exception, SystemExit) as error:
            raise MisbehavedError(self._crash(error, arguments)) from error
        if not isinstance(result, tuple):
            return self._fit("actions", result, shape), None
        if len(result) != 2:
            raise self.bad_output(f"a tuple of {len(result)}, not actions or (actions, log_probs)")
        actions, log_probs = result
        return self._fit("actions", actions, shape), None if log_probs is None else self._tensor(
            log_probs
        )

    def bad_output(self, what: str) -> MisbehavedError:
        fix = "Return one action per agent, as a torch tensor, a NumPy array or a DLPack array."
        where = definition_of(self.function)
        return MisbehavedError(
            Finding("sampler.bad-output", "error", f"It returned {what}.", fix, where)
        )

    def require_unchanged(
        self, given: Sequence[torch.Tensor], kept: Sequence[torch.Tensor]
    ) -> None:
        if not _same(given, kept):
            message = "It changes its input, so the caller's own values are wrong afterwards."
            where = self._line_that_changes(kept) or definition_of(self.function)
            fix = "Work on a copy, or use the operation that is not in place."
            raise MisbehavedError(Finding("sampler.changes-input", "error", message, fix, where))

    def _fit(self, name: str, result: Any, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = self._tensor(result)
        if tensor.shape == shape:
            return tensor
        if tensor.shape == (*shape, 1):
            return tensor[..., 0]
        raise self.bad_output(f"{name} of shape {list(tensor.shape)}; expected {list(shape)}")

    def _tensor(self, result: Any) -> torch.Tensor:
        try:
            if isinstance(result, np.ndarray | list):
                result = torch.from_numpy(np.array(result))
            elif hasattr(result, "__dlpack__") and not isinstance(result, torch.Tensor):
                result = from_dlpack(result)
            elif not isinstance(result, torch.Tensor) and hasattr(
                result, "__cuda_array_interface__"
            ):
                result = torch.as_tensor(result, device="cuda")
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            raise self.bad_output(f"an array that cannot be read ({describe(error)})") from error
        if not isinstance(result, torch.Tensor) or result.is_complex():
            raise self.bad_output(f"{type(result).__name__}, not an array of real numbers")
        tensor = result.detach() if result.requires_grad else result
        return tensor if tensor.device == self._device else tensor.to(self._device)

    def _crash(self, error: BaseException, arguments: Sequence[Any]) -> Finding:
        shape = list(arguments[0].shape)
        where = users_line(error)
        return Finding(
            "kernel.crash",
            "error",
            f"Given {arguments[0].dtype} of shape {shape}, it raised {describe(error)}",
            "It is given [envs, agents, K]; reshape inside it if need be. If it is written for "
            "other input, say so with --shape, --numpy, --logits, --mask, --dtype or --kind "
            "(keywords in Python).",
            where if where.file else definition_of(self.function),
            {"shape": shape, "exception": type(error).__name__},
        )

    def _line_that_changes(self, kept: Sequence[torch.Tensor]) -> Where | None:
        """Calls it once more, comparing the input after each of the user's lines."""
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
                self.function(*self.arguments(given))
        finally:
            sys.settrace(before)
        return last[0] if last and not _same(given, kept) else None


def _same(given: Sequence[torch.Tensor], kept: Sequence[torch.Tensor]) -> bool:
    """Up to rounding: rescaling a row that already sums to 1 in place harms nobody."""
    return all(
        a.shape == b.shape
        and (torch.equal(a, b) or torch.allclose(a.double(), b.double(), 2e-3, 0))
        for a, b in zip(given, kept, strict=True)
    )
