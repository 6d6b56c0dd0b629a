"""What the Sampler and Randomness views share: choosing a sampler, and auditing it."""

from dataclasses import replace
from pathlib import PurePath
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.auditing.settings import AuditSettings
from workbench.core.findings import Report, by_severity
from workbench.core.settings import Settings
from workbench.engine.handle import JobHandle, Status
from workbench.engine.pool import Engine
from workbench.reporting.text import located_message
from workbench.runs.record import Record
from workbench.samplers.catalogue import GALLERY
from workbench.views.common.form import FULL_WIDTH
from workbench.views.common.job_view import JobView
from workbench.views.common.kernel_editor import KernelControls
from workbench.views.common.text import Text, Verdict
from workbench.views.common.validity import in_place_of_result, is_current
from workbench.views.export.buttons import job_record

_HEADLINES = {
    "pass": "Audit passed.",
    "fail": "Audit failed.",
    "inconclusive": "Audit inconclusive.",
}
"""They name the audit, since the verdict on the live draws stands beside them."""
_AUDIT = "Audit it fully"
_OWN_ROWS = [
    ("own",),
    ("kind", "dtype"),
    ("logits", "numpy"),
    ("mask", "timeout"),
    ("low", "high"),
    ("theta", "dt"),
]


class DrawingView(JobView):
    """A view of a sampler's live draws, with the controls that choose, edit and audit it."""

    def __init__(self, engine: Engine, settings: Settings | None = None) -> None:
        super().__init__(engine, settings)
        self._engine = engine
        self._audit: JobHandle | None = None
        self._audited: dict[str, Any] = {}
        self._difference, self._result = Text("code"), Text("verdict")
        self._replaced = Text("hint")
        self._button = pmui.Button(
            label=_AUDIT,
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
        return [self.form.widgets["sampler"], self._replaced, self._difference, *own, self._button]

    def banners(self) -> list[Any]:
        return [self._kernel.editor, self._result]

    def run(self) -> None:
        self._kernel.take_typed_text()
        super().run()

    def step(self) -> None:
        self._kernel.take_typed_text()
        super().step()

    def reset(self) -> None:
        self._stop_audit()
        self._kernel.take_typed_text()
        super().reset()

    def verdict(self, snapshot: Any) -> Verdict:
        tone, headline, detail = super().verdict(snapshot)
        audit = self._audit_report()
        if not snapshot.draws and not snapshot.report.findings:
            waiting = self.job.status.state == "paused"
            tone, headline, detail = "open", "Nothing is drawn yet.", "Press Run or Step." * waiting
        elif tone != "fail" and audit and audit.verdict == "fail":
            tone, headline = "warn", "These draws show no fault, but the audit found one."
        return tone, headline, f"{detail}\nSampler: `{snapshot.report.target}`"

    def verdict_now(self, status: Status) -> Verdict:
        if self._kernel.refusal and not status.changed_files:
            return "warn", "Not run.", "The reason is under the editor."
        return super().verdict_now(status)

    def record(self) -> Record | None:
        """The live draws' report and the audit's as one, which fails if either does."""
        live = job_record(self.job.status)
        audit = job_record(self._audit.status) if self._audit else None
        if not (live and audit and is_current(self.job.status)):
            return audit or live
        drawn, audited = live.report, audit.report
        report = replace(
            audited,
            target=drawn.target,
            findings=by_severity([*audited.findings, *drawn.findings]),
            checked=list(dict.fromkeys([*audited.checked, *drawn.checked])),
        )
        return replace(live, report=report)

    def refresh(self) -> None:
        if self._audit and (self.form.is_refused or self._chosen().values() != self._audited):
            self._stop_audit()
        super().refresh()
        live = self.job.status
        asked: Any = self.form.asked
        if asked.own:  # A link may have set it.
            self._more.value = True
        broken = None if asked.names_server_files else GALLERY.get(asked.sampler)
        self._difference.show(f"− {broken.right}\n+ {broken.wrong}" if broken else "")
        replaced = f"`{PurePath(asked.subject_name).name}` runs in its place."
        self._replaced.show(replaced if asked.names_server_files else "")
        # Only once the kernel has drawn, so that the two do not compete for the first result.
        if self._kernel.wants_an_audit and live.state in ("running", "finished", "failed"):
            self._kernel.wants_an_audit = False
            if is_current(live):
                self._start_audit()
        status = self._audit.status if self._audit else None
        snapshots = [each.snapshot for each in (status, live) if each and is_current(each)]
        self._kernel.refresh([f for shot in snapshots if shot for f in shot.report.findings])
        self._button.label = "Stop the audit" if self._is_auditing() else _AUDIT
        if status:
            self._result.show_verdict(*_describe(status))
        else:
            self._result.show("")

    def close(self) -> None:
        self._stop_audit()
        super().close()

    def _chosen(self) -> AuditSettings:
        """Returns the audit of the sampler on screen, even of one that cannot run live."""
        return AuditSettings.of_sampler(self.form.asked)

    def _audit_report(self) -> Report | None:
        status = self._audit.status if self._audit else None
        return status.snapshot.report if status and status.snapshot and is_current(status) else None

    def _is_auditing(self) -> bool:
        return bool(self._audit and self._audit.status.is_under_way)

    def _toggle(self, *_: object) -> None:
        if self._is_auditing():
            self._stop_audit()
        else:
            self._kernel.take_typed_text()
            self._start_audit()

    def _start_audit(self) -> None:
        self._stop_audit()
        if not self.form.is_refused:
            settings = self._chosen()
            self._audit, self._audited = self._engine.submit(settings), settings.values()
            self._audit.run()

    def _stop_audit(self) -> None:
        if self._audit:
            self._audit.close()
        self._audit = None

    def _show_own_controls(self, event: Any) -> None:
        """Builds the controls for your own sampler only now, so that the page opens sooner."""
        self._own.objects = [self.pair(*names) for names in _OWN_ROWS] if event.new else []
        if not event.new:
            self.form.fill({"own": ""})
            self.form.forget_errors(*(name for row in _OWN_ROWS for name in row))


def _describe(status: Status) -> Verdict:
    if withheld := in_place_of_result(status, _AUDIT):
        tone, headline, detail = withheld
        return tone, f"Audit {headline.lower()}", detail
    snapshot: Any = status.snapshot
    report = snapshot.report
    summary = report.summary()
    lines = [f"{f['code']}: {located_message(f)} {f['fix']}".strip() for f in summary.findings]
    if status.state != "finished":
        doing = f"{snapshot.progress:.0%}, {report.data['draws']:,} draws: {snapshot.summary}"
        return "open", "Auditing.", "\n".join([doing, *lines])
    lines = [summary.reason, f"`{report.target}`, on {snapshot.device}.", *lines]
    return summary.tone, _HEADLINES[summary.verdict], "\n".join(filter(None, lines))
