"""The plots for a command's report. A view draws them, as it would in the page."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from workbench.auditing.settings import AuditSettings
from workbench.core.findings import Report
from workbench.engine.pool import Engine
from workbench.formats.contents import Contents
from workbench.inspecting.curves import thinned
from workbench.inspecting.snapshots import RolloutPicture, SlicePicture
from workbench.samplers.settings import DrawSettings
from workbench.timing.results import TimingSnapshot
from workbench.views.job_view import JobView
from workbench.views.randomness import RandomnessView
from workbench.views.rollout_plot import RolloutPlot
from workbench.views.sampler import SamplerView
from workbench.views.sharing.pages import MAX_CURVES, curve_rows
from workbench.views.slice_plots import SlicePlots
from workbench.views.text import Text
from workbench.views.timing import TimingView

_SLICES = 22
_FATAL = ("kernel.", "sampler.bad-output")


def of_audit(settings: AuditSettings, report: Report) -> Iterator[Any]:
    """An audit keeps no draws, so the sampler is run again, briefly."""
    if settings.names_a_recording or any(f.code.startswith(_FATAL) for f in report.findings):
        return
    values = {name: getattr(settings, name) for name in DrawSettings.fields()}
    with closing(Engine(workers=1)) as engine:
        for kind in (SamplerView, RandomnessView):
            view = kind(engine)
            view.job.configure(view.settings_type.from_values(values))
            yield from _after_some_draws(view)
            view.close()


def _after_some_draws(view: JobView) -> Iterator[Any]:
    seen: list[object] = [None]
    view.job.step()
    while len(seen) <= _SLICES:
        status = view.job.status
        if status.problem:
            yield Text("hint", f"{view.question} No plots: {status.problem.message}")
            return
        if status.state == "finished":
            break
        if status.state == "paused" and status.snapshot is not seen[-1]:
            seen.append(status.snapshot)
            view.job.step()
        time.sleep(0.002)
    snapshot = view.job.status.snapshot
    view.draw(snapshot)
    yield Text("question", view.question)
    yield Text("hint", f"Drawn afresh for these plots: {view.progress(snapshot)}.")
    yield from view.figures()


def of_timing(snapshot: TimingSnapshot) -> list[Any]:
    with closing(Engine(workers=1)) as engine:
        view = TimingView(engine)
        view.job.exclusive = True  # The command had the machine to itself.
        view.draw(snapshot)
        return view.figures()


def of_inspection(
    contents: Contents, part: SlicePicture | None, rollout: RolloutPicture | None
) -> Iterator[Any]:
    if rollout:
        yield (plot := RolloutPlot())
        plot.display(rollout)
    if part:
        yield (plots := SlicePlots())
        plots.display(part)
    series = list((contents.series or {}).items())[:MAX_CURVES]
    yield from curve_rows({name: thinned(points) for name, points in series if len(points.values)})
