"""The line at which a call's result becomes an argument of the next call."""

import pytest

from workbench.watching.learning.handover import handover_line
from workbench.watching.sites import Line, Site


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("out, new = net(x, self.h)\nx = step(out)\nself.h = new", 3),
        ("out, (h2, c2) = net(x, state)\nstate = h2.detach(), c2.detach()", 2),
        ("out, new = net(x, h)\nx, h = later, new", 2),
        ("out, h = net(x, h)\nkept = h", 1),
        ("out, new = net(x, h)\nkept = new", 1),
    ],
)
def test_only_an_assignment_that_feeds_the_call_is_blamed(tmp_path, source, line):
    (file := tmp_path / "train.py").write_text(source)
    assert handover_line(Site(Line(str(file), 1))).own.line == line
