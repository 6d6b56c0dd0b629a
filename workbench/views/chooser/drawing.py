"""What the Sampler and Randomness views share: the audit, and what live draws cannot show."""

from dataclasses import replace
from typing import Any, ClassVar

import panel_material_ui as pmui

from workbench.auditing.settings import AuditSettings
from workbench.core.findings import Report, by_severity
from workbench.core.settings import Settings
from workbench.engine.handle import JobHandle, Status
from workbench.engine.pool import Engine
from workbench.reporting.text import located_message
from workbench.runs.record import Record
from workbench.samplers.catalogue import GALLERY, SHOWN_LIVE
from workbench.samplers.checks import NOT_EMULATED
from workbench.views.chooser.view import SubjectView
from workbench.views.common.form import FULL_WIDTH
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


class DrawingView(SubjectView):
    """A view of a sampler's live draws, with a button that audits it."""

    uncovered: ClassVar[str]
    """What these draws cannot show, whatever their number."""

    def __init__(self, engine: Engine, settings: Settings | None = None) -> None:
        super().__init__(engine, settings)
        self._engine = engine
        self._audit: JobHandle | None = None
        self._audited: dict[str, Any] = {}
        self._awaited: dict[str, Any] | None = None
        """The sampler to audit once it has drawn, so that the two do not compete at first."""
        self._result = Text("verdict")
        self._button = pmui.Button(
            label=_AUDIT,
            variant="outlined",
            size="small",
            on_click=self._toggle,
            **FULL_WIDTH,
        )

    def sampler_controls(self) -> list[Any]:
        self.chooser.buttons.objects = [self._button]
        return [self.chooser]

    def banners(self) -> list[Any]:
        return [*super().banners(), self._result]

    def statuses(self) -> list[Status]:
        return [*([self._audit.status] if self._audit else []), self.job.status]

    def reset(self) -> None:
        self._stop_audit()
        super().reset()

    def compile_and_run(self) -> None:
        super().compile_and_run()
        self._awaited = self._chosen().values()

    def run_saved_code(self) -> None:
        """Also repeats the audit, if the code before the save had one."""
        awaited = self._audited if self._audit else self._awaited
        super().run_saved_code()
        self._awaited = awaited

    def verdict(self, snapshot: Any) -> Verdict:
        tone, headline, detail = super().verdict(snapshot)
        audit = self._audit_report()
        refusals = [f for f in snapshot.report.findings if f.code == NOT_EMULATED.code]
        if refusals:
            tone, headline = "warn", "Inconclusive."
            detail = f"{refusals[0].located_message} {refusals[0].fix}"
        elif not snapshot.draws and not snapshot.report.findings:
            waiting = self.job.status.state == "paused"
            tone, headline, detail = "open", "Nothing is drawn yet.", "Press Run or Step." * waiting
        elif tone != "fail" and audit and _has_fault(audit):
            tone, headline = "warn", "These draws show no fault, but the audit found one."
        return tone, headline, f"{detail}\nSampler: `{snapshot.report.target}`"

    def verdict_now(self, status: Status) -> Verdict:
        """Adds what the draws leave open. Lessons, which have no audit, do without that."""
        tone, headline, detail = super().verdict_now(status)
        snapshot: Any = status.snapshot
        if not (is_current(status) and snapshot.draws) or tone in ("fail", "warn"):
            return tone, headline, detail
        if unseen := unseen_fault(snapshot.report):
            return "warn", unseen[0], f"{unseen[1]}\n{detail}"
        if status.settings and status.settings.names_server_files and not self._audit:
            detail = f"{detail}\nNot covered: {self.uncovered}. For those, press {_AUDIT}."
        return tone, headline, detail

    def result(self) -> Record | None:
        """The live draws' report and the audit's as one, which fails if either does."""
        live = job_record(self.job.status)
        audit = job_record(self._audit.status) if self._audit else None
        if live and not audit and (unseen := unseen_fault(live.report)):
            return replace(live, report=replace(live.report, reason=" ".join(unseen)))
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

    def follow_the_choice(self) -> None:
        super().follow_the_choice()
        if self._audit and (self.form.is_refused or self._chosen().values() != self._audited):
            self._stop_audit()

    def refresh(self) -> None:
        super().refresh()
        live = self.job.status
        has_tried = is_current(live) and live.state in ("running", "finished")
        if self._awaited and has_tried:
            awaited, self._awaited = self._awaited, None
            if awaited == self._chosen().values():
                self._start_audit()
        status = self._audit.status if self._audit else None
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
            self.take_what_is_on_screen()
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
        self._audit = self._awaited = None


def unseen_fault(live: Report) -> tuple[str, str] | None:
    """Returns a headline and advice for a sampler of the gallery whose draws have not failed."""
    if live.target not in GALLERY or live.verdict == "fail":
        return None
    views = [view for view, shown in SHOWN_LIVE.items() if live.target in shown]
    fault = f"Its fault: {GALLERY[live.target].label}."
    if live.command in views:
        advice = f"Let it run with the usual settings, or press {_AUDIT}."
        return "Broken, but these draws have not shown it yet.", f"{fault} {advice}"
    if views:
        advice = f"Open the {views[0].title()} tab, or press {_AUDIT}."
        return "Broken, but this view does not show it.", f"{fault} {advice}"
    advice = f"With their usual settings, the live plots miss it. Press {_AUDIT}."
    return "Broken, but only the full audit reveals it.", f"{fault} {advice}"


def _has_fault(audit: Report) -> bool:
    """Whether it failed, or warned of the very fault of a sampler of the gallery."""
    planted = GALLERY[audit.target].code if audit.target in GALLERY else None
    return audit.verdict == "fail" or any(found.code == planted for found in audit.findings)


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
