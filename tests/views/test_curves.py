"""Curves are drawn over the same curves of other runs, though an edit has moved their lines."""

import pytest

from tests.runs.made_up import make_watched
from workbench.runs.comparison import Comparison
from workbench.runs.folder import METRICS
from workbench.runs.follower import RunFollower
from workbench.runs.lines import as_lines
from workbench.runs.record import read_run
from workbench.runs.series import aligned
from workbench.views.common.curves import CurvePlot, curve_of
from workbench.views.common.holoviews_plots import _compared_series


def watched(root, lines, arguments=()):
    """A run with a loss at each line, whose value is that line's number."""
    folder = make_watched(root, arguments=arguments)
    losses = {f"loss@train.py:{line}": line for line in lines}
    (folder / METRICS).write_bytes(as_lines({"step": step} | losses for step in range(2)))
    return folder


def followed(folder):
    run = RunFollower(folder)
    run.poll()
    return run


@pytest.mark.parametrize("like", [["loss@a.py:4", "loss@a.py:7"], ["loss@b.py:4"], ["kl@a.py:4"]])
def test_a_curve_is_not_paired_by_guess(like):
    assert aligned(["loss@a.py:3", "x"], like) == {"loss@a.py:3": "loss@a.py:3", "x": "x"}


@pytest.mark.parametrize("has_crashed", [False, True])
def test_an_overlay_follows_a_moved_line(tmp_path, has_crashed):
    runs = [[]] * has_crashed + [[12, 15], [9, 12]]
    shown, *earlier = (followed(watched(tmp_path, lines)) for lines in runs)
    plot = CurvePlot(curve_of("loss@train.py:12"), 100)
    plot.display(shown, earlier)
    assert list(plot.overlays.data_source.data["ys"][-1]) == [9, 9]


def test_a_comparison_follows_a_moved_line_and_gives_arguments_as_typed(tmp_path):
    before = read_run(watched(tmp_path, [9, 12], ["--tag", "first try"]))
    comparison = Comparison([before], [read_run(watched(tmp_path, [12, 15]))])
    ends = {name: [band.mean[-1] for band in pair] for name, pair in comparison.bands.items()}
    assert ends == {"loss@train.py:12": [9, 12], "loss@train.py:15": [12, 15]}
    saved = _compared_series([curve_of("loss@train.py:15")], comparison)
    assert [series.columns[0].name for series in saved] == ["loss@train.py:12", "loss@train.py:15"]
    assert comparison.differences == {"arguments": ("train.py --tag 'first try'", "train.py")}
