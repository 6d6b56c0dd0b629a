"""The Offline view, in a real browser."""

import numpy as np

from tests.learn.offline.logs import walk
from tests.support import wait_until

RETURNS = "Return of an episode"


def test_a_guest_records_uploads_and_trains(visit, server, tmp_path):
    tab = visit(server.guest_url + "?view=offline", status=None)
    tab.sees(r"5\d\d of 585 pairs of a state and an action are tried")
    tab.choose("Data", "Catch, perfect play")
    tab.sees("45 of 135 pairs of a state and an action are tried")
    tab.type("Episodes", "20")
    tab.type("Updates", "40")
    tab.wait_for("0 of 40 updates")
    tab.press("Run")
    tab.sees("The data cannot support this policy")
    tab.wait_for("Finished")
    _, true, logged, intervals, *_ = tab.data(RETURNS)
    assert np.isclose(logged["value"][0], 0.99**8)
    assert true["value"][0] < 0.8
    assert intervals["name"] == ["Episode DM", "Sequential DR", "Weighted DR", "MAGIC"]
    with tab.page.expect_download() as download:
        tab.press("Plot data as CSV")
    assert b"Logged returns" in download.value.path().read_bytes()

    def upload(**arrays):
        np.savez(tmp_path / "mine.npz", **walk() | arrays)
        tab.page.locator("input[type=file]").last.set_input_files(tmp_path / "mine.npz")

    upload(rewards=np.full(124, np.nan))
    tab.sees("In row 0, the reward is NaN")
    upload(action_probs=np.zeros(124))
    tab.sees("probability is 0, yet it was taken")
    assert tab.data("Logged actions")[0]["count"] == np.bincount(walk()["actions"]).tolist()
    tab.page.get_by_label("Estimate the behaviour").click()
    wait_until(lambda: len(tab.data(RETURNS)[3]["name"]) == 4)
    tab.type("Environment", "secret.py:make")
    tab.sees("Only a trusted visitor")
    assert tab.page.get_by_text("Path of a dataset").count() == 0
