"""A sampler as the checks see it: give it a target table, and it writes rounds of actions."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from workbench.auditing.statistics.log_probs import check_log_probs
from workbench.auditing.statistics.sequential import ROUNDING, Floats
from workbench.core.errors import SettingError
from workbench.core.findings import Finding
from workbench.cuda.target import Target
from workbench.samplers.calling import Caller
from workbench.samplers.settings import DrawSettings

Shape = tuple[int, int, int]
"""Environments, agents and actions."""
Draw = Callable[[int], torch.Tensor]
"""That many rounds, as int32 [rounds, envs, agents]. What is no action at all becomes -1."""


class Subject(ABC):
    tolerance = ROUNDING
    """Differences in probability that are only the rounding of the input."""

    def __init__(
        self,
        function: Callable[..., Any],
        settings: DrawSettings,
        target: Target,
        late_errors: Callable[[], None],
    ) -> None:
        self.settings, self.target, self.late_errors = settings, target, late_errors
        self.caller = Caller(function, target.device, settings.numpy)
        self.gives_log_probs = False
        self.dtype: torch.dtype = getattr(torch, settings.dtype)
        if self.dtype.itemsize == 2:
            self.tolerance = torch.finfo(self.dtype).eps

    @abstractmethod
    def bind(self, probs: Floats) -> Draw:
        """`probs` is [envs, agents, K]."""

    @abstractmethod
    def check_log_probs(self, envs: int, agents: int, width: int) -> Finding | None: ...

    @property
    def hardware(self) -> str:
        return self.target.label

    def fit(self, shape: Shape, exact: bool) -> Shape:
        """The nearest shape that it takes; with `exact`, that one or a finding."""
        return shape

    def explain(self, finding: Finding) -> Finding:
        """Adds what the subject knows of the cause. Call it before drawing at another shape."""
        return finding

    def remarks(self) -> list[Finding]:
        """Warnings and notes that no check asked for."""
        return []

    def close(self) -> None:  # noqa: B027
        """Ends any process that it has started."""

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(np.asarray(values), dtype=self.dtype, device=self.target.device)

    def call(self, arguments: list[Any], shape: tuple[int, ...]) -> tuple[torch.Tensor, Any]:
        actions, log_probs = self.caller(arguments, shape)
        self.gives_log_probs |= log_probs is not None
        return actions, log_probs


class CategoricalSubject(Subject):
    def __init__(self, function: Callable[..., Any], settings: DrawSettings, *rest: Any) -> None:
        super().__init__(function, settings, *rest)
        if not settings.mask and _required_parameters(function) == 2:
            raise SettingError(
                "kind",
                "the function takes two arguments. For fn(mean, log_std), set kind to gaussian, "
                "tanh, softsign or ou; for fn(probs, mask), turn on mask.",
            )

    def inputs(self, probs: Floats) -> list[torch.Tensor]:
        """With a mask, forbidden actions get some probability, which only the mask takes away."""
        values, allowed = probs, probs != 0
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.settings.mask:
                forbidden = (~allowed).sum(-1, keepdims=True)
                values = np.where(allowed, probs / np.where(forbidden, 2, 1), 0.5 / forbidden)
            tensor = self.tensor(np.log(values) if self.settings.logits else values)
        mask = [torch.tensor(allowed, device=self.target.device)] if self.settings.mask else []
        return [tensor, *mask]

    def bind(self, probs: Floats) -> Draw:
        return self.bind_inputs(self.inputs(probs))

    def bind_inputs(self, given: list[torch.Tensor]) -> Draw:
        kept, arguments = [tensor.clone() for tensor in given], self.caller.arguments(given)
        envs, agents, width = given[0].shape

        def draw(rounds: int) -> torch.Tensor:
            drawn = given[0].new_empty((rounds, envs, agents), dtype=torch.int32)
            for out in drawn:
                out.copy_(whole_actions(self.call(arguments, (envs, agents))[0], width))
            self.caller.require_unchanged(given, kept)
            return drawn

        return draw

    def check_log_probs(self, envs: int, agents: int, width: int) -> Finding | None:
        probs = np.random.default_rng(3).random((envs, agents, width)) + 0.05
        probs[::2, ::2, 0] = 0
        probs /= probs.sum(-1, keepdims=True)
        given = self.inputs(probs)
        raw = given[0].double().cpu().numpy().copy()
        actions, returned = self.call(self.caller.arguments(given), (envs, agents))
        if returned is None:
            return None
        if returned.numel() != envs * agents:
            shape = list(returned.shape)
            raise self.caller.bad_output(f"log_probs of shape {shape}; expected {[envs, agents]}")
        chosen = whole_actions(actions, width).cpu().numpy().astype(int)[..., None]
        own, given_own = (
            np.take_along_axis(rows, chosen.clip(0, width - 1), -1)[..., 0] for rows in (probs, raw)
        )
        drawable = (own > 0) & (chosen[..., 0] >= 0) & (chosen[..., 0] < width)
        right = np.log(np.where(drawable, own, np.nan))
        mistakes = {
            "the probability itself, not its logarithm": own,
            "the sign is reversed": -right,
            "the logarithm is to base 2": right / np.log(2),
            "the likeliest action's, not the drawn one's": np.log(probs.max(-1)),
            "the mask is not applied to it": given_own
            if self.settings.logits
            else np.log(given_own + 1e-300),
            "softmax is applied twice": own - np.log(np.exp(probs).sum(-1)),
        }
        values = returned.double().cpu().numpy().reshape(envs, agents)
        precision = torch.finfo(returned.dtype).eps if returned.is_floating_point() else 0
        return check_log_probs(
            values, [right], mistakes.items(), 1e-3 + 16 * max(self.tolerance, precision)
        )


def whole_actions(actions: torch.Tensor, width: int) -> torch.Tensor:
    """So that casting to int32 cannot turn a wrong action into a right one."""
    if actions.dtype is torch.int32:
        return actions
    if actions.is_floating_point():
        actions = torch.where(actions == actions.round(), actions, -1).double()
        return actions.clamp(-1, width)
    return actions.long().clamp(-1, width)


def _required_parameters(function: Callable[..., Any]) -> int | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
