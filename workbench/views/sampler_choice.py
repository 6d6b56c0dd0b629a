"""What the Sampler and Randomness views share: choosing a sampler, and auditing it."""

from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.engine.handle import JobHandle, Status
from workbench.engine.pool import Engine
from workbench.settings.audit import AuditSettings
from workbench.settings.gallery import GALLERY
from workbench.settings.sampling import DrawSettings
from workbench.views.form import FULL_WIDTH
from workbench.views.job_view import JobView, Verdict
from workbench.views.kernel_controls import KernelControls
from workbench.views.text import Text, Tone

_HEADLINES: dict[str, tuple[Tone, str]] = {
    "pass": ("pass", "Audit passed."),
    "fail": ("fail", "Audit failed."),
    "inconclusive": ("open", "Audit inconclusive."),
}


class DrawingView(JobView):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._engine = engine
        self._audit: JobHandle | None = None
        self._audited: dict[str, Any] = {}
        self._difference, self._result = Text("code"), Text("verdict")
        self._button = pmui.Button(
            label="Audit it fully",
            variant="outlined",
            size="small",
            on_click=self._toggle,
            **FULL_WIDTH,
        )
        self._more = pmui.Switch(label="Your own sampler", size="small", margin=(2, 4))
        self._own = pn.Column(sizing_mode="stretch_width")
        self._more.param.watch(self._show_own_controls, "value")
        self._kernel = KernelControls(self.form, self.job)

    def sampler_controls(self) -> list[Any]:
        own = [self._more, self._own, self._kernel.switch, self._kernel.options]
        return [self.form.widgets["sampler"], self._difference, *own, self._button]

    def banners(self) -> list[Any]:
        return [self._kernel.editor, self._result]

    def verdict(self, snapshot: Any) -> Verdict:
        if self._kernel.refusal:
            return "warn", "Not run: see below.", "The plots still show the last sampler that ran."
        if not snapshot.draws and not snapshot.report.findings:
            waiting = self.job.status.state == "paused"
            return "open", "Nothing is drawn yet.", "Press Run or Step." * waiting
        return super().verdict(snapshot)

    def refresh(self) -> None:
        super().refresh()
        live = self.job.status
        if getattr(self.form.asked, "own", ""):  # A link may have set it.
            self._more.value = True
        settings = live.settings
        if not isinstance(settings, DrawSettings):
            return
        broken = None if settings.names_server_files else GALLERY.get(settings.sampler)
        self._difference.show(f"− {broken.right}\n+ {broken.wrong}" if broken else "")
        if self._audit and self._chosen().values() != self._audited:
            self._stop_audit()
        # Only once the kernel has drawn, so that the two do not compete for the first result.
        if self._kernel.wants_an_audit and live.state in ("running", "finished"):
            self._kernel.wants_an_audit = False
            if not live.problem:
                self._stop_audit()
                self._toggle()
        status = self._audit.status if self._audit else None
        snapshots = filter(None, [status.snapshot if status else None, live.snapshot])
        self._kernel.refresh([finding for shot in snapshots for finding in shot.report.findings])
        busy = status and status.state not in ("finished", "failed")
        self._button.label = "Stop the audit" if busy else "Audit it fully"
        if status:
            self._result.show_verdict(*_describe(status))
        else:
            self._result.show("")

    def close(self) -> None:
        self._stop_audit()
        super().close()

    def _chosen(self) -> AuditSettings:
        """What was last asked for, even if it cannot run live, as a file of draws cannot."""
        return AuditSettings.of_sampler(self.form.asked)

    def _toggle(self, *_: object) -> None:
        busy = self._audit and self._audit.status.state not in ("finished", "failed")
        self._stop_audit()
        if not busy:
            settings = self._chosen()
            self._audit, self._audited = self._engine.submit(settings), settings.values()
            self._audit.run()

    def _stop_audit(self) -> None:
        if self._audit:
            self._audit.close()
        self._audit = None

    def _show_own_controls(self, event: Any) -> None:
        """Built only when asked for, so that the page opens sooner."""
        rows = [
            ("own",),
            ("kind", "dtype"),
            ("logits", "numpy"),
            ("mask", "timeout"),
            ("low", "high"),
            ("theta", "dt"),
        ]
        self._own.objects = [self.pair(*names) for names in rows] if event.new else []
        if not event.new:
            self.form.fill({"own": ""})


def _describe(status: Status) -> Verdict:
    snapshot: Any = status.snapshot
    if status.problem:
        return "warn", "The audit could not run.", status.problem.message
    if snapshot is None:
        return "open", "Auditing.", "Starting."
    report = snapshot.report
    lines = [f"{f.code}: {f.located_message} {f.fix}".strip() for f in report.findings]
    if status.state != "finished":
        doing = f"{snapshot.progress:.0%}, {report.data['draws']:,} draws: {snapshot.summary}"
        return "open", "Auditing.", "\n".join([doing, *lines])
    return *_HEADLINES[report.verdict], "\n".join([f"On {snapshot.device}.", *lines])
