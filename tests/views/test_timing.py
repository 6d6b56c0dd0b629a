"""The user's sampler and environment in the Timing view, in a real browser."""

import re

import pytest

from tests.timing.test_contest import USERS_FILE
from tests.views.test_downloads import parsed, points

pytestmark = pytest.mark.browser
BY_ROWS = "Sampling, 4 actions"


def test_the_chosen_sampler_and_an_environment_are_raced(start_server, visit, tmp_path):
    server, mine = start_server(), tmp_path / "my.py"
    mine.write_text(USERS_FILE)
    tab = visit(f"{server.url}?view=timing&rounds=3&max_elements=4000&threads=1", status="Paused")
    tab.press("Your file")
    tab.type("File", f"{mine}:raises")
    tab.sees("Press Run to time my.py:raises")
    tab.press("Run")
    tab.sees(r"^my.py:raises is .* torch's cumulative sum .* rows")
    tab.sees(r"Error \(kernel.crash\) · my.py, line 24")
    tab.sees("not timed: it raised AssertionError: too many")
    with tab.page.expect_download() as download:
        tab.press("Plot data as CSV")
    rows, drawn = parsed(download.value.path().read_bytes()), tab.data(BY_ROWS)[0]
    wanted = {"plot": BY_ROWS, "series": "my.py:raises", "column": "median", "unit": "µs per call"}
    assert points(rows, **wanted) == list(zip([10, 100], drawn["median"], strict=True))
    tabled = [row for row in rows if (row["plot"], row["column"]) == ("Every timing", "median")]
    assert (len(tabled), all(row["device"].startswith("CPU") for row in tabled)) == (20, True)

    mine.write_text(USERS_FILE + "\nraises = greedy\n")
    tab.sees(r"^my.py:raises is wrong \(")

    tab.press("An environment")
    tab.sees("Name the environment")
    tab.type("Environment", "Acrobot-v1")
    tab.sees("Press Run to time Acrobot-v1")
    tab.page.wait_for_url(re.compile("env=Acrobot"))
    server.restart()
    tab.reload()
    tab.sees("Press Run to time Acrobot-v1")
    tab.press("Run")
    tab.sees(r"^Acrobot-v1 is .* Gymnasium's CartPole at 1 environment")
    tab.press("A sampler")
    tab.sees("Press Run to time")
    assert "Acrobot" not in tab.verdict.inner_text()
