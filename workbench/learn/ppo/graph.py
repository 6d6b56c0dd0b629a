"""A whole rollout as one CUDA graph, which costs the host one launch in place of hundreds.

A replay runs no Python, and uses the addresses that the capture saw. That suits the weights, the
environments' state and the random counters, which all change in place on the device. What is
replaced between rollouts, the observation and a curriculum's masks, is copied in before each.
"""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from workbench.cuda.backend import Backend
from workbench.envs.adapter import ByRole, KernelAdapter, Observation
from workbench.envs.kernel.base import KernelEnv
from workbench.learn.ppo.rollout import Runner, Step
from workbench.learn.ppo.settings import PPOSettings
from workbench.samplers.catalogue import OURS
from workbench.watching import session

MOST_STEPS = 2048
"""Of a captured rollout. The driver keeps every launch of every step in the host's memory."""


class _Captured(NamedTuple):
    """A graph, with the tensors that each replay reads and those that it overwrites."""

    graph: "torch.cuda.CUDAGraph"
    inputs: list[ByRole]
    steps: list[Step]


class RolloutGraph:
    """Plays a runner's rollouts, by replaying a graph where that gives the same steps."""

    def __init__(self, runner: Runner, settings: PPOSettings, backend: Backend) -> None:
        self._runner, self._count, self._device = runner, settings.rollout_steps, backend.device
        self._on_gpu = backend.kind == "cuda"
        self.why_not = _obstacle(runner, settings) if self._on_gpu else ""
        """Why a GPU's rollouts are played step by step, if they are."""
        self.replays = 0
        self._shapes: list[dict[str, torch.Size]] = []
        self._captured: _Captured | None = None

    def steps(self) -> Iterable[Step]:
        """Gives the next rollout's steps, unchecked. The rollout after it may overwrite them."""
        runner = self._runner
        if self._on_gpu and not self.why_not:
            inputs = [*runner.observation, runner.extra_masks]
            shapes = [{role: x.shape for role, x in part.items()} for part in inputs]
            if session.current:
                self.why_not = "`watch` cannot look into a graph of kernels"
            elif shapes != self._shapes:
                # Other masks mean other kernels. A plain rollout loads them, as no capture may.
                self._shapes, self._captured = shapes, None
            elif captured := self._captured or self._capture(inputs):
                return self._replay(captured, inputs)
        return runner.unchecked_steps(self._count)

    def _replay(self, captured: _Captured, inputs: list[ByRole]) -> list[Step]:
        for kept, given in zip(captured.inputs, inputs, strict=True):
            for role, tensor in given.items():
                kept[role].copy_(tensor)
        captured.graph.replay()
        self.replays += 1
        self._runner.observation = captured.steps[-1].outcome.observation
        return captured.steps

    def _capture(self, inputs: list[ByRole]) -> _Captured | None:
        """Nothing runs during a capture, so the run is where it was, whether or not it succeeds."""
        runner = self._runner
        before = runner.observation, runner.extra_masks
        try:
            obs, masks, extra_masks = kept = [
                {role: tensor.clone() for role, tensor in part.items()} for part in inputs
            ]
            runner.observation, runner.extra_masks = Observation(obs, masks), extra_masks
            with _capturing(self._device) as graph:
                steps = list(runner.unchecked_steps(self._count))
            self._captured = _Captured(graph, kept, steps)
        except Exception as error:  # If the capture is not to blame, the plain rollout raises it.
            # Ending a spoilt capture raises too, but only to point at the first error.
            cause = str(error.__context__ or error).partition("\n")[0].rstrip(".")
            self.why_not = f"its capture failed ({cause})"
        finally:
            runner.observation, runner.extra_masks = before
        return self._captured


def _obstacle(runner: Runner, settings: PPOSettings) -> str:
    """Says what keeps a run's rollouts out of a graph, if anything does."""
    env = runner.adapter.env
    if not settings.cuda_graph:
        return "cuda_graph is off"
    if not isinstance(runner.adapter, KernelAdapter):
        return "the environment is stepped through the host"
    if isinstance(env, KernelEnv) and getattr(env.step, "__func__", None) is not KernelEnv.step:
        return "the environment has a step() of its own, whose Python a replay would skip"
    if settings.own_sampler or settings.sampler != OURS:
        return "the host checks each draw of a sampler other than the built-in one"
    if settings.rollout_steps > MOST_STEPS:
        return f"a rollout has more than {MOST_STEPS:,} steps"
    return ""


@contextmanager
def _capturing(device: torch.device) -> Iterator["torch.cuda.CUDAGraph"]:
    """Captures the block, and leaves torch on its former stream even if that fails."""
    # cuBLAS keeps a workspace for each stream, which graphs of different runs must not share.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    collects = gc.isenabled()
    gc.disable()  # Freeing another run's graph in the midst of a capture would spoil it.
    try:
        # With "thread_local", NCCL's own thread may go on asking the driver about its events.
        capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        with torch.cuda.stream(stream), capture:
            yield graph
    finally:
        if collects:
            gc.enable()
