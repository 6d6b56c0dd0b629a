"""A watched run's curves, over those of its script's run before."""

import panel as pn

from workbench.runs.follower import RunFollower
from workbench.views.common.curves import NO_CURVE, CurveChoice, CurvePlot, name_in
from workbench.views.common.plots import plot_panes
from workbench.views.common.text import Text

_UNASKED = 4


class LiveCurves:
    """Draws the likeliest curves, or the chosen ones. A plot is built when it is first needed."""

    def __init__(self) -> None:
        self.choice = CurveChoice()
        self._plots: list[CurvePlot] = []
        self._row = pn.Row(sizing_mode="stretch_width")
        self._hint = Text("hint")
        self._drawn: object = None

    def display(self, run: RunFollower, before: RunFollower | None) -> None:
        grew = [each.poll() for each in (run, before) if each]
        # Its crosses for NaN would be taken for this run's.
        is_finite = before and not any(each.nonfinite for each in before.series.values())
        earlier = [before] if before and is_finite else []
        curves = [curve for curve in self.choice.curves(run, ()) if curve != NO_CURVE]
        curves = curves if self.choice.control.value else curves[:_UNASKED]
        for curve in curves[len(self._plots) :]:
            self._plots.append(CurvePlot(curve, height=150))
            self._row.extend(plot_panes(self._plots[-1].plot))
        if any(grew) or (run, before, curves) != self._drawn:
            self._drawn = run, before, curves
            for plot, curve in zip(self._plots, curves, strict=False):
                if curve != plot.curve:
                    plot.switch_to(curve)
                plot.display(run, earlier)
            for position, plot in enumerate(self._plots):
                plot.plot.visible = position < len(curves)
        is_overlaid = any(name_in(each, curve, run.series) for each in earlier for curve in curves)
        hints = ["Blue is this run, and orange the run before."] * is_overlaid
        hints += [f"Curves offers all {len(run.series)}."] * (len(run.series) > len(curves))
        self._hint.show(" ".join(hints) if curves else "")

    def __panel__(self) -> pn.viewable.Viewable:
        return pn.Column(self._row, self._hint, sizing_mode="stretch_width")
