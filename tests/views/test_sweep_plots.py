"""The plots of the Timing view, without a browser."""

from workbench.timing.results import CaseResult, Timing
from workbench.timing.settings import BY_THREADS, NUMPY_CUMSUM, OURS, OURS_THROUGH
from workbench.views.common.sweep_plots import SweepPlot, our_sweeps


def test_a_second_launcher_gets_a_line_and_displaces_none():
    names = [OURS, f"{OURS_THROUGH}cuda-bindings", NUMPY_CUMSUM]
    timings = [Timing(name, "CPU", n, n, n, n) for n, name in enumerate(names, start=1)]
    results = (CaseResult("Sample 10×4", {BY_THREADS: 10}, tuple(timings)),)
    sweep = SweepPlot(our_sweeps(results)[0])
    sweep.display(results)
    drawn = [sweep.plot.select_one({"name": name}).data_source.data["median"] for name in names]
    assert drawn == [[1e6], [2e6], [3e6]]
    assert names[1] not in our_sweeps()[0].contenders
