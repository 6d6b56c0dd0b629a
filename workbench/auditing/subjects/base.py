"""The interface between the probes and a sampler, whatever it is written in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.auditing.evidence import Evidence
from workbench.auditing.log_probs.categorical import check_categorical
from workbench.auditing.statistics.sequential import ROUNDING, Floats
from workbench.auditing.subjects.trials import Trials
from workbench.core.errors import InputError
from workbench.core.findings import Finding, Where
from workbench.cuda.backend import Backend
from workbench.samplers.checks import BAD_INPUT, BAD_OUTPUT
from workbench.samplers.settings import DrawSettings

Shape = tuple[int, int, int]
"""Environments, agents and actions."""
Call = Callable[[], tuple[torch.Tensor, torch.Tensor | None]]
"""Calls the sampler once. Returns its actions, and its log-probabilities if it gives any."""
Draw = Callable[[int], torch.Tensor]
"""Draws that many rounds, as int32 [rounds, envs, agents]. What is no action at all becomes -1."""


class Scored(NamedTuple):
    """One call's actions and log-probabilities, [envs, agents], and the latter's epsilon."""

    actions: NDArray[np.int_]
    log_probs: Floats
    precision: float


class MisbehavedError(InputError):
    """The sampler did something after which it cannot be judged further, such as crash."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.located_message)
        self.finding = finding


class Subject(ABC):
    """A sampler under audit: given a table of probabilities, it draws an action from each row.

    A new kind of subject implements `bind_call`, and gets every statistical probe. It may also
    implement the optional probes at the end, and says in `list_coverage` why it leaves any out.
    """

    tolerance = ROUNDING
    """Differences in probability that are only the rounding of the input."""
    shares_process = True
    """Whether invalid rows could crash or hang the process that runs the audit."""

    def __init__(self, settings: DrawSettings, backend: Backend) -> None:
        self.settings, self.backend = settings, backend
        self.gives_log_probs = False
        """Known once `check_log_probs` has run."""
        self.dtype: torch.dtype = getattr(torch, settings.dtype)
        if self.dtype.itemsize == 2:
            self.tolerance = torch.finfo(self.dtype).eps

    @abstractmethod
    def bind_call(self, inputs: list[torch.Tensor], shape: tuple[int, ...]) -> Call:
        """Prepares calls with these inputs, whose actions must have this shape.

        The inputs are probabilities or logits and perhaps a mask, or else a mean and a log_std.
        A call that goes wrong raises MisbehavedError.
        """

    def bare_call(self, inputs: list[torch.Tensor]) -> Callable[[], object]:
        """Prepares calls with nothing of ours around them, to be timed. Check one first."""
        raise NotImplementedError

    @property
    def hardware(self) -> str:
        return self.backend.label

    @property
    def is_emulated(self) -> bool:
        """Whether it is written for a GPU and runs without one, so that its time means nothing."""
        return False

    @property
    def definition(self) -> Where:
        """Where the user wrote the sampler, if that is known."""
        return Where()

    def prepare(self, shape: tuple[int, ...]) -> None:  # noqa: B027
        """Gets ready for this shape, without a call. Only then are `settings` and `dtype` sure."""

    def fit(self, shape: Shape, exact: bool) -> Shape:
        """Returns the nearest shape that the sampler takes. With `exact`, no other will do."""
        return shape

    def require_unchanged(  # noqa: B027
        self, given: Sequence[torch.Tensor], kept: Sequence[torch.Tensor]
    ) -> None:
        """Raises MisbehavedError if calls have changed their inputs, of which `kept` are clones."""

    def explain(self, finding: Finding) -> Finding:
        """Adds what the subject knows of the cause. Call it before drawing at another shape."""
        return finding

    def remarks(self) -> list[Finding]:
        """Returns the warnings and notes that no probe asked for."""
        return []

    def close(self) -> None:  # noqa: B027
        """Ends any process that the subject has started."""

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(np.asarray(values), dtype=self.dtype, device=self.backend.device)

    def inputs(self, probs: Floats) -> list[torch.Tensor]:
        """Returns the inputs that ask for `probs`, in the form that the sampler takes.

        With a mask, forbidden actions get some probability, which only the mask takes away.
        """
        values, allowed = probs, probs != 0
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.settings.mask:
                forbidden = (~allowed).sum(-1, keepdims=True)
                values = np.where(allowed, probs / np.where(forbidden, 2, 1), 0.5 / forbidden)
            tensor = self.tensor(np.log(values) if self.settings.logits else values)
        mask = [torch.tensor(allowed, device=self.backend.device)] if self.settings.mask else []
        return [tensor, *mask]

    def noise_inputs(self, mean: Floats, log_std: Floats) -> list[torch.Tensor]:
        """Returns a continuous sampler's inputs, in the form that it takes."""
        return [self.tensor(mean), self.tensor(np.exp(log_std) if self.settings.std else log_std)]

    def bind(self, probs: Floats) -> Draw:
        """Prepares draws from `probs`, which is [envs, agents, K]."""
        return self.bind_inputs(self.inputs(probs))

    def bind_inputs(self, given: list[torch.Tensor]) -> Draw:
        envs, agents, width = given[0].shape
        kept, call = [tensor.clone() for tensor in given], self.bind_call(given, (envs, agents))

        def draw(rounds: int) -> torch.Tensor:
            drawn = given[0].new_empty((rounds, envs, agents), dtype=torch.int32)
            for out in drawn:
                out.copy_(whole_actions(call()[0], width))
            self.require_unchanged(given, kept)
            return drawn

        return draw

    def check_log_probs(self, envs: int, agents: int, width: int) -> Finding | None:
        """Compares one call's log-probabilities with the exact ones, and with usual mistakes."""
        probs = np.random.default_rng(3).random((envs, agents, width)) + 0.05
        probs[::2, ::2, 0] = 0
        probs /= probs.sum(-1, keepdims=True)
        given = self.inputs(probs)
        raw = given[0].double().cpu().numpy()
        unmasked = np.exp(raw) if self.settings.logits else raw.copy()
        if not (scored := self.score(given)):
            return None
        tolerance = 1e-3 + 16 * max(self.tolerance, scored.precision)
        return check_categorical(scored.log_probs, scored.actions, probs, unmasked, tolerance)

    def score(self, given: list[torch.Tensor]) -> Scored | None:
        """Calls a categorical sampler once. Returns None if it gives no log-probabilities."""
        envs, agents, width = given[0].shape
        actions, returned = self.bind_call(given, (envs, agents))()
        self.gives_log_probs = returned is not None
        if returned is None:
            return None
        if returned.numel() != envs * agents:
            shape = list(returned.shape)
            raise self.bad_output(f"log_probs of shape {shape}; expected {[envs, agents]}")
        chosen = whole_actions(actions, width).cpu().numpy().astype(int)
        values = returned.double().cpu().numpy().reshape(envs, agents)
        precision = torch.finfo(returned.dtype).eps if returned.is_floating_point() else 0
        return Scored(chosen, values, precision)

    def bad_output(self, what: str) -> MisbehavedError:
        fix = "Return one action per agent, as a torch tensor, a NumPy array or a DLPack array."
        return MisbehavedError(BAD_OUTPUT.error(f"It returned {what}.", fix, self.definition))

    # The optional probes, which depend on how the sampler is run. Each records its own outcome.

    def trials(self) -> AbstractContextManager[Trials | None]:
        """Prepares calls in which a random number is chosen. An ordinary call must come first."""
        return nullcontext()

    def bind_replayed(self, probs: Floats, evidence: Evidence) -> Draw | None:
        """Prepares draws that replay a CUDA graph, if the sampler can be captured in one."""
        return None

    def check_layout(self, one_hot: Floats, evidence: Evidence) -> None:  # noqa: B027
        """Gives the sampler strided views of rows from which it has already drawn correctly."""

    def check_bad_input(self, shape: Shape, evidence: Evidence) -> None:  # noqa: B027
        """Gives the sampler rows that are no distribution, which it should refuse."""

    def list_coverage(self, evidence: Evidence, stopped: bool) -> None:  # noqa: B027
        """Records what else was or was not checked. `stopped` says that the audit ended early."""


def silently_accepted(rows: list[str], fix: str) -> Finding | None:
    """Returns the warning for the named kinds of invalid row, if there are any."""
    message = f"It silently accepts invalid rows: {', '.join(rows)}."
    return BAD_INPUT.warning(message, fix) if rows else None


def whole_actions(actions: torch.Tensor, width: int) -> torch.Tensor:
    """Limits actions to -1..width, so that a cast to int32 cannot make a wrong one right."""
    if actions.dtype is torch.int32:
        return actions
    if actions.is_floating_point():
        actions = torch.where(actions == actions.round(), actions, -1).double()
        return actions.clamp(-1, width)
    return actions.long().clamp(-1, width)
