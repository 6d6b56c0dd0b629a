"""All of the watcher that needs torch. It is put together once the script has imported that."""

from typing import TYPE_CHECKING

from workbench.watching.births import Birth
from workbench.watching.compiler import Compiler
from workbench.watching.losses import LossSentinel
from workbench.watching.ranks.replicas import Replicas
from workbench.watching.recorder import Recorder
from workbench.watching.rules.all import Rules
from workbench.watching.sites import calling_frames
from workbench.watching.steps import StepSentinel
from workbench.watching.tracing.measure import unobserved
from workbench.watching.tracing.tracing import Tracing

if TYPE_CHECKING:
    from workbench.watching.session import Session


class Training:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self.tracing = Tracing(session)
        self.compiler = Compiler(session.patches, session.ledger, self.tracing.tracer)
        self.recorder = Recorder(session.writer, self.tracing.models)
        self.rules = Rules(session, self.tracing)
        self.losses = LossSentinel(session, self.tracing, self.rules, self.recorder)
        self.replicas = None
        if session.team and session.draws:
            self.replicas = Replicas(
                session, self.tracing, session.team.weights_path, session.draws
            )
        self.steps = StepSentinel(
            session,
            self.tracing,
            self.compiler,
            self.rules,
            self.recorder,
            self.losses,
            self.replicas,
        )
        session.incidents.on_first.append(self._save_fault)

    def _save_fault(self, birth: Birth) -> None:
        with self._session.ledger.guard("saving the flight recorder"), unobserved():
            frames = self._session.crash_frames or calling_frames()
            self.recorder.save_batch(birth, frames)
            known = list(self.steps.optimised.values())
            self._session.incidents.remark(self.recorder.save_weights(known))
