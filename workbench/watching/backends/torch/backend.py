"""All of the watcher that needs torch. It is put together once the script has imported that."""

from typing import TYPE_CHECKING

from workbench.watching.origins import Origin
from workbench.watching.backends.torch.compiler import Compiler
from workbench.watching.backends.torch.losses import BackwardHook
from workbench.watching.ranks.replicas import Replicas
from workbench.watching.backends.torch.recorder import Recorder
from workbench.watching.rules.all import Rules
from workbench.watching.sites import calling_frames
from workbench.watching.backends.torch.steps import StepHooks
from workbench.watching.backends.torch.tensors import unobserved
from workbench.watching.backends.torch.tracing import Tracing

if TYPE_CHECKING:
    from workbench.watching.session import Session


class Training:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self.tracing = Tracing(session)
        self.compiler = Compiler(session.patches, session.findings, self.tracing.tracer)
        self.recorder = Recorder(session.writer, self.tracing.models)
        self.rules = Rules(session, self.tracing)
        self.losses = BackwardHook(session, self.tracing, self.rules, self.recorder)
        self.replicas = None
        if session.group and session.draws:
            self.replicas = Replicas(
                session, self.tracing, session.group.weights_path, session.draws
            )
        self.steps = StepHooks(
            session,
            self.tracing,
            self.compiler,
            self.rules,
            self.recorder,
            self.losses,
            self.replicas,
        )
        session.incidents.on_first.append(self._save_fault)

    def _save_fault(self, origin: Origin) -> None:
        with self._session.findings.guard("saving the flight recorder"), unobserved():
            frames = self._session.crash_frames or calling_frames()
            self.recorder.save_batch(origin, frames)
            known = list(self.steps.optimised.values())
            self._session.incidents.remark(self.recorder.save_weights(known))
