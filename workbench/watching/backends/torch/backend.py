"""Puts together all of the watcher that needs torch, once the script has imported it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch.distributions import Categorical, Normal

from workbench.runs.writer import RunWriter
from workbench.watching.backends.numpy_warnings import NumpyWarnings
from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.addresses import AddressHooks
from workbench.watching.backends.torch.compiler import Compiler
from workbench.watching.backends.torch.cuda_graphs import CudaGraphs
from workbench.watching.backends.torch.glances import Glances
from workbench.watching.backends.torch.hidden import HiddenCode
from workbench.watching.backends.torch.loop import LoopHooks
from workbench.watching.backends.torch.losses import BackwardHook
from workbench.watching.backends.torch.models import Models
from workbench.watching.backends.torch.networks import NetworkScan
from workbench.watching.backends.torch.private import Feature
from workbench.watching.backends.torch.recorder import Recorder
from workbench.watching.backends.torch.steps import StepHooks
from workbench.watching.backends.torch.tensors import unobserved
from workbench.watching.backends.torch.tracing import Tracing
from workbench.watching.context import Context
from workbench.watching.events import Draw, FirstNonFinite, Review, TorchLoaded, on
from workbench.watching.incidents import Incidents
from workbench.watching.sites import calling_frames
from workbench.watching.stopping import Stopper

# The first draws all have an event. Then a row of them has, now and then, and single ones between.
_FIRST_DRAWS, _DRAWS_APART, _DRAWS_IN_A_ROW, _LONE_DRAWS_APART = 1024, 4096, 32, 61


class TorchBackend:
    """The tracer, the hooks at each draw, backward pass and optimiser step, and the recorder."""

    def __init__(
        self,
        context: Context,
        writer: RunWriter,
        incidents: Incidents,
        warnings: NumpyWarnings,
        stopper: Stopper,
    ) -> None:
        events = context.events
        self._emit, self._incidents, self._deferred = events.emit, incidents, context.deferred
        self._draws = 0
        self.models = Models()
        self.tracing = tracing = Tracing(context, self.models, incidents, warnings)
        self.recorder = recorder = Recorder(writer, self.models)
        self._networks = NetworkScan(context, incidents, tracing)
        glances = Glances(context, tracing, recorder)
        losses = BackwardHook(context, incidents, warnings, tracing, recorder, glances)
        self.devices = losses.devices
        """The kinds of device that a loss was on."""
        self._steps = StepHooks(
            context, incidents, stopper, tracing, recorder, losses, self._networks, glances
        )
        hidden = HiddenCode(context, tracing, self._steps)
        self.compiler = Compiler(context, tracing, hidden)
        CudaGraphs(context, tracing, hidden, self._steps, glances)
        LoopHooks(context, tracing)
        AddressHooks(context, tracing.tracer.tape)
        if events.wanted(Draw):
            for owner, name in ((Categorical, "sample"), (Normal, "sample"), (Normal, "rsample")):
                context.patches.wrap(owner, name, self._draw, packed=True)
        events.subscribe(self)
        events.emit(TorchLoaded(tracing))

    def _draw(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        sample = original(*args, **kwargs) if kwargs or len(args) != 1 else original(args[0])
        number = self._draws = self._draws + 1
        in_a_row = number <= _FIRST_DRAWS or number % _DRAWS_APART < _DRAWS_IN_A_ROW
        if in_a_row or not number % _LONE_DRAWS_APART:
            with unobserved():
                self._emit(Draw(args[0], sample, number, in_a_row))
        return sample

    @on(FirstNonFinite)
    def _save_flight_recorder(self, event: FirstNonFinite) -> None:
        with unobserved():
            self.recorder.save_batch(event.origin, self.models.crash_frames or calling_frames())
            self._incidents.remark(self.recorder.save_weights(self._steps.records))

    @contextmanager
    def after_crash(self, frames: list[FrameType]) -> Iterator[None]:
        """Pauses the trace, and looks for variables in frames that have left the stack."""
        self.models.crash_frames = frames
        self._pause()
        try:
            yield
        finally:
            self.models.crash_frames = []

    def lacks(self) -> list[str]:
        """Says which private parts this run needed, and this release of torch does not have."""
        needed = [Feature.BACKWARD, Feature.TRACING] + [Feature.COMPILER] * self.compiler.ran
        return [lack for feature in needed if (lack := private.lacks(feature))]

    @on(Review)
    def _foresee(self, event: Review) -> None:
        self._steps.foresee()
        self._networks.foresee()

    def catch_up(self) -> None:
        """Reads all that is yet to be read, and the networks once more. The trace goes on."""
        self._deferred.flush()
        self._networks.look_now()

    def _pause(self) -> None:
        with unobserved():
            self._deferred.flush()
        self.tracing.pause()

    def finish(self) -> None:
        self._pause()
        self._steps.finish()
        if not self._incidents:
            self.recorder.write_recent()
        self._networks.finish()
