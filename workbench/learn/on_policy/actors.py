"""Drawing one role's actions, with our sampler, one of the gallery's or the user's own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from workbench.core.errors import InputError, SettingError, WorkbenchError
from workbench.core.findings import Finding, Where
from workbench.cuda.target import Target
from workbench.learn.learner import UnsoundError
from workbench.learn.on_policy.heads import Heads
from workbench.learn.seeds import derived_seed
from workbench.samplers.catalogue import OURS
from workbench.samplers.categorical import Sampler
from workbench.samplers.gallery import GallerySampler
from workbench.samplers.gaussian import GaussianSampler
from workbench.samplers.loading import describe_with_line


class Draw(NamedTuple):
    actions: torch.Tensor
    """[copies, agents, heads]"""
    claimed_log_probs: torch.Tensor | None = None
    """[copies, agents], if the sampler returns any."""


class Actor:
    """Each group of heads has a sampler, whose counter is thus the step."""

    def __init__(
        self, heads: Heads, target: Target, seed: int, chosen: str | Callable[..., Any] = OURS
    ) -> None:
        self._heads, self._chosen = heads, chosen
        seeds = [derived_seed(seed, number) for number in range(len(heads.groups))]
        self._samplers: list[Any] = []
        if heads.continuous:
            if chosen != OURS:
                raise SettingError("sampler", "only discrete actions can have another sampler.")
            self._samplers = [GaussianSampler(seed, target.name)]
        elif chosen == OURS:
            self._samplers = [Sampler(seed, target.name) for seed in seeds]
        elif isinstance(chosen, str):
            self._samplers = [GallerySampler(chosen, target, seed) for seed in seeds]

    def draw(
        self, outputs: torch.Tensor, log_std: torch.Tensor | None, mask: torch.Tensor | None
    ) -> Draw:
        if log_std is not None:
            return Draw(self._samplers[0].sample(outputs, log_std)[0])
        if self._chosen != OURS:
            return self._draw_untrusted(outputs, mask)
        parts = [
            sampler.sample(logits=group.of(outputs), mask=None if mask is None else group.of(mask))
            for group, sampler in zip(self._heads.groups, self._samplers, strict=True)
        ]
        return Draw(torch.cat(parts, -1) if len(parts) > 1 else parts[0])

    def check(self) -> None:
        for sampler in self._samplers:
            sampler.check()

    def state_dict(self) -> list[dict[str, int]]:
        return [sampler.state_dict() for sampler in self._samplers]

    def load_state_dict(self, states: list[dict[str, int]]) -> None:
        for sampler, state in zip(self._samplers, states, strict=True):
            sampler.load_state_dict(state)

    def _draw_untrusted(self, logits: torch.Tensor, mask: torch.Tensor | None) -> Draw:
        """These take probabilities [copies, agents, actions], and may return anything."""
        masked = logits if mask is None else logits.masked_fill(~mask, -torch.inf)
        actions, claims = [], []
        for number, group in enumerate(self._heads.groups):
            probs = group.of(masked).softmax(-1).flatten(1, 2)
            if not probs.isfinite().all():
                raise UnusableOutputError
            drawn, claimed = self._call(number, probs)
            outside = (drawn < 0) | (drawn >= group.size)
            if outside.any():
                raise UnsoundError(_out_of_range(drawn, outside, group.size))
            actions.append(drawn.view(*logits.shape[:2], -1))
            claims += [] if claimed is None else [claimed.view_as(actions[-1])]
        return Draw(torch.cat(actions, -1), torch.cat(claims, -1).sum(-1) if claims else None)

    def _call(self, number: int, probs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        sample = self._chosen if callable(self._chosen) else self._samplers[number].sample
        try:
            result = sample(probs)
        except WorkbenchError:
            raise
        except Exception as error:
            raise InputError(
                f"Given probabilities {list(probs.shape)}, your sampler must return actions "
                f"{list(probs.shape[:2])}. That raised {describe_with_line(error)}."
            ) from error
        first, *rest = result if isinstance(result, tuple) and result else (result,)
        drawn = _for_each_row(first, probs, "actions")
        if drawn.is_floating_point() and len(odd := drawn[drawn != drawn.round()]):
            raise InputError(f"Your sampler returned the action {odd[0]:g}, not a whole number.")
        what = "as its second result the log-probabilities of its actions,"
        return drawn.int(), _for_each_row(rest[0], probs, what).float() if rest else None


def _for_each_row(returned: Any, probs: torch.Tensor, what: str) -> torch.Tensor:
    try:
        return torch.as_tensor(returned, device=probs.device).reshape(probs.shape[:2]).contiguous()
    except (RuntimeError, TypeError, ValueError):
        found = list(returned.shape) if hasattr(returned, "shape") else type(returned).__name__
        raise InputError(
            f"Given probabilities {list(probs.shape)}, your sampler must return {what} "
            f"{list(probs.shape[:2])}, not {found}."
        ) from None


class UnusableOutputError(Exception):
    """A row is no distribution. The trainer finds out why."""


def _out_of_range(drawn: torch.Tensor, outside: torch.Tensor, size: int) -> Finding:
    copy, thread = outside.nonzero()[0].tolist()
    return Finding(
        "sampler.out-of-range",
        "error",
        f"The sampler drew action {int(drawn[copy, thread])} for thread {thread} of copy {copy}; "
        f"the actions are 0 to {size - 1}.",
        "Stop the search at the last action whose probability is above 0.",
        Where(index=(copy, thread)),
    )
