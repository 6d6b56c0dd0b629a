"""Launches of an emulated kernel in which one word from cuRAND is replaced."""

from collections.abc import Callable

import numpy as np
import torch

from workbench.auditing.subjects.kernel.faults import KernelFaultError
from workbench.auditing.subjects.kernel.sampler import KernelSampler
from workbench.auditing.subjects.kernel.session import Array, Session
from workbench.auditing.subjects.numbers import Chosen, Replaced
from workbench.auditing.subjects.trials import Judge, Outputs, Trial, Trials

_MOST_SUSPECTS = 4
_DRAWS_PER_SCREEN, _LEAST_SCREENED = 2**20, 5


class KernelTrials(Trials):
    """These launches never reach a GPU. `by_role` turns tensors into the kernel's inputs."""

    why_none = "only cuRAND's uniforms and words can be chosen."

    def __init__(
        self, sampler: KernelSampler, by_role: Callable[[list[torch.Tensor]], dict[str, Array]]
    ) -> None:
        self._sampler, self._by_role = sampler, by_role
        self._inputs: list[torch.Tensor] = []

    def load(self, inputs: list[torch.Tensor], shape: tuple[int, ...]) -> None:
        self._inputs = inputs

    def call(self, chosen: Chosen | None = None) -> Trial:
        session = self._session()
        try:
            actions, log_probs, outcome = session.draw(1, [chosen] if chosen else [])
        except KernelFaultError as error:
            return Trial(error.finding, 0, _replaced(session, chosen))
        outputs = Outputs(actions[0], None if log_probs is None else log_probs[0])
        return Trial(outputs, outcome.numbers_drawn, _replaced(session, chosen))

    def screen(self, cases: list[Chosen], wrong: Judge) -> list[Chosen]:
        """Makes all launches in one request, since each request crosses to another process."""
        cases = cases[: max(_LEAST_SCREENED, _DRAWS_PER_SCREEN // self._inputs[0].numel())]
        try:
            drawn = self._session().draw(len(cases), cases)
        except KernelFaultError as error:
            return [cases[error.launch]]
        suspects = np.flatnonzero(wrong(Outputs(drawn.actions, drawn.log_probs)).any((1, 2)))
        if len(suspects):
            self._sampler.close()  # Its state may now hold a NaN.
        return [cases[launch] for launch in suspects[:_MOST_SUSPECTS]]

    def _session(self) -> Session:
        return self._sampler.experiment(self._by_role(self._inputs))


def _replaced(session: Session, chosen: Chosen | None) -> Replaced | None:
    return session.reporters[0].replaced(session.last_events, chosen.word) if chosen else None
