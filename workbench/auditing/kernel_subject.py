"""A plain CUDA kernel as the checks see it."""

from typing import Any

import numpy as np
import torch

from workbench.auditing import targets
from workbench.auditing.continuous import ContinuousSubject
from workbench.auditing.kernel_shapes import ShapeFinder
from workbench.auditing.statistics.sequential import Floats
from workbench.auditing.stream_causes import trace_stream_fault
from workbench.auditing.subjects import CategoricalSubject, Draw, Shape, Subject, whole_actions
from workbench.core.findings import Finding
from workbench.cuda.target import Target
from workbench.samplers.kernel import sizes
from workbench.samplers.kernel.sampler import KernelSampler
from workbench.samplers.kernel.session import Array, Session
from workbench.samplers.settings import DrawSettings


class KernelSubject(Subject):
    def __init__(self, settings: DrawSettings, target: Target) -> None:
        self.sampler = KernelSampler(settings, target)
        super().__init__(lambda _: None, settings, target, lambda: None)
        self._given: list[torch.Tensor] = []
        self._arrays: dict[str, Array] = {}
        self._roles: list[str] = []

    @property
    def hardware(self) -> str:
        return self.target.label + (", emulating CUDA" if self.target.kind == "cpu" else "")

    def prepare(self, shape: Shape) -> Session:
        """Builds it. From then on it is known what inputs it takes."""
        session = self.sampler.prepare(sizes.Shape(*shape))
        if not self._roles:
            roles = [argument.role for argument in session.plan.calls[0].arguments]
            self._roles = [
                role for role in ("probs", "logits", "mask", "mean", "log_std") if role in roles
            ]
            logits = self.settings.logits or "logits" in roles
            self.settings = self.settings.changed({"logits": logits, "mask": "mask" in roles})
        return session

    def arrays(self, given: list[torch.Tensor]) -> dict[str, Array]:
        """The same dictionary for the same list, so that it is not uploaded again."""
        if given is not self._given:
            values = (tensor.cpu().numpy() for tensor in given)
            self._given, self._arrays = given, dict(zip(self._roles, values, strict=True))
        return self._arrays

    def call(self, arguments: list[Any], shape: tuple[int, ...]) -> tuple[torch.Tensor, Any]:
        self.prepare(arguments[0].shape)
        actions, log_probs, _ = self.sampler.draw(self.arrays(arguments), 1)
        self.gives_log_probs = log_probs is not None
        return self._moved(actions[0]), None if log_probs is None else self._moved(log_probs[0])

    def explain(self, finding: Finding) -> Finding:
        return trace_stream_fault(finding, self.sampler.emulated)

    def remarks(self) -> list[Finding]:
        guessed = self.sampler.file.guessed
        options = " ".join(
            f"--{name.replace('_', '-')} {guessed[name]}"
            for name in ("args", "init", "init_args")
            if name in guessed
        )
        kernel = f"the kernel {guessed['kernel']}" if "kernel" in guessed else ""
        message = f"Guessed from names and types: {', with '.join(filter(None, [kernel, options]))}"
        note = Finding("kernel.guess", "note", message, evidence=dict(guessed))
        notes = [note] if guessed else []
        if missing := self.sampler.file.missing_headers:
            message = f"These headers were not found, and left out: {', '.join(missing)}."
            fix = "If the device code depends on them, name their folder with -I."
            notes.append(Finding("kernel.guess", "warning", message, fix))
        return [*notes, *self.sampler.warnings]

    def close(self) -> None:
        self.sampler.close()

    def _moved(self, values: Array) -> torch.Tensor:
        if values.dtype.kind == "u":  # torch can do little with these
            values = values.astype(np.int64)
        return torch.tensor(values, device=self.target.device)


class ContinuousKernel(KernelSubject, ContinuousSubject):
    pass


class CategoricalKernel(KernelSubject, CategoricalSubject):
    def __init__(self, settings: DrawSettings, target: Target) -> None:
        super().__init__(settings, target)
        self._shapes = ShapeFinder(self.sampler, self._try)

    def fit(self, shape: Shape, exact: bool) -> Shape:
        if not exact:
            return self._shapes.nearest(sizes.Shape(*shape))
        self._try(sizes.Shape(*shape))
        return shape

    def remarks(self) -> list[Finding]:
        return [*super().remarks(), *self._shapes.remarks]

    def bind(self, probs: Floats) -> Draw:
        self.prepare(probs.shape)
        inputs = self.arrays(self.inputs(probs))

        def draw(rounds: int) -> torch.Tensor:
            actions = self._moved(self.sampler.draw(inputs, rounds).actions)
            return whole_actions(actions, probs.shape[-1]).int()

        return draw

    def _try(self, shape: sizes.Shape) -> None:
        self.bind(targets.tile(targets.hard_rows(shape.k), shape.envs, shape.agents))(3)
