"""Bringing files, logs and environments to the page, in a real browser."""

import csv
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from tests.inspecting.dumps import GDB_DUMP
from tests.inspecting.rollouts import GAMMA, LAMBDA, collect, gae, shifted_flags
from tests.support import wait_until
from tests.views.test_downloads import LOSSES, parsed, points, write_log

FILES = "?view=debug&section=files"
ROLLOUT_PLOT = "Yours beside the right values"
HISTOGRAM = "Histogram of the finite values"
HOSTILE = "=1+<img src=x onerror=console.error(1)>$$x$$"


def upload(tab, path):
    tab.page.locator("input[type=file]").last.set_input_files(path)


def test_tensors_dumps_and_rollouts_are_drawn(visit, server, tmp_path):
    tab = visit(server.url + FILES, status=None)
    tab.sees("What is in this file")
    obs = np.random.default_rng(0).normal(size=(1000, 5, 30))
    obs[700, 3, 12], obs[20, 3, 4] = np.nan, np.inf
    np.savez(tmp_path / "batch.npz", obs=obs, **{HOSTILE: np.ones(3)})
    upload(tab, tmp_path / "batch.npz")
    tab.sees(r"first at \[700, 3, 12\]")
    tab.sees(r"obs\[:, 3, :\] as float64 · 1 NaN · 1 infinite")
    assert tab.data("Heat map")[1] == {"x": [12], "y": [702]}
    tab.type("Slice", "700, :, 10:20")
    tab.sees("1 NaN · 0 infinite")
    assert tab.data("Heat map")[1] == {"x": [12], "y": [3]}
    assert sum(tab.data(HISTOGRAM)[0]["top"]) == 49
    tab.type("Slice", "1000")
    tab.sees("outside an axis of length 1,000")
    tab.type("Slice", "700")
    tab.sees("<img src=x")
    with tab.page.expect_download() as download:
        tab.press("Export the table as CSV")
    rows = list(csv.reader(Path(download.value.path()).read_text("utf-8-sig").splitlines()))
    assert [row[0] for row in rows] == ["arrays", "obs", f"'{HOSTILE}"]

    tab.type("Or paste", GDB_DUMP)
    tab.sees("its bytes are float64: 0.412008")
    tab.sees(r"memory\[:\] as float64")
    tab.page.get_by_label("As it should be read").click()
    tab.sees(r"memory\[:\] as float32")
    # The plots were out of sight between the two files, and must not keep the first one's limits.
    highest = max(tab.data(HISTOGRAM)[0]["top"])
    wait_until(lambda: tab.limits(HISTOGRAM, "y")[1] < 1.2 * highest)

    data = collect()
    np.savez(tmp_path / "r.npz", **data, advantages=shifted_flags(data, 1), gamma=GAMMA, lam=LAMBDA)
    upload(tab, tmp_path / "r.npz")
    tab.sees("one step late")
    tab.type("Environment", "5")
    wait_until(lambda: np.allclose(tab.data(ROLLOUT_PLOT)[0]["right"], gae(data)[:, 5], atol=1e-4))
    assert tab.data(ROLLOUT_PLOT)[2]["x"] == np.flatnonzero(data["terminated"][:, 5]).tolist()

    upload(tab, tmp_path / "batch.npz")  # Its plots are laid out beside the hidden rollout's.
    tab.sees(r"obs\[:, 3, :\] as float64")
    tab.wait_for_plot("Heat map")

    (tmp_path / "empty.npy").touch()
    tab.type("Path of a file", str(tmp_path / "empty.npy"))
    tab.sees("empty.npy: it is empty")

    tab.press("Environments")
    tab.type("Environment", "FrozenLake-v1")
    tab.type("Steps", "200")
    tab.press("Check it")
    tab.sees("Every reset gives the same start state")


def test_a_log_is_followed_while_it_grows_and_lies_over_another(visit, server, tmp_path):
    (other := server.runs / "sb3").mkdir(parents=True)
    (other / "progress.csv").write_text("time/total_timesteps,rollout/ep_rew_mean\n0,7\n90,9\n")
    writer = SummaryWriter(tmp_path / "cleanrl")
    for step in range(50):
        writer.add_scalar("charts/episodic_return", step / 2, step)
        writer.add_scalar("losses/value_loss", 1 / (1 + step), step)
        writer.add_scalar(HOSTILE, step, step)
    writer.flush()
    tab = visit(f"{server.url}?view=training", status=None)
    tab.sees(r"runs/sb3 \(log\): 2 series")
    tab.type("Path of a log", str(tmp_path / "cleanrl"))
    tab.sees(r"cleanrl \(log\): 3 series")
    assert tab.data("Return")[1]["y"][-1] == 24.5
    tab.control("Overlay").get_by_role("combobox").click()
    tab.page.get_by_text("runs/sb3 (log)").last.click()
    tab.page.keyboard.press("Escape")
    wait_until(lambda: tab.data("Return")[0]["ys"] == [[7, 9]])
    writer.add_scalar("charts/episodic_return", 99, 50)
    writer.add_scalar("losses/value_loss", float("nan"), 50)
    writer.close()
    tab.sees("losses/value_loss is first nan at step 50")
    wait_until(lambda: tab.data("Return")[1]["y"][-1] == 99)


def test_a_remote_visitor_uploads_but_names_no_path(visit, server, tmp_path):
    tab = visit(server.guest_url + FILES, status=None)
    tab.sees("What is in this file")
    assert not tab.page.get_by_text("or folder on the server").count()
    (tmp_path / "log.csv").write_text("step,loss\n1,0.5\n2,0.25\n")
    upload(tab, tmp_path / "log.csv")
    tab.sees("Its curves are in the Training tab")
    tab.press("Environments")
    tab.press("Check it")
    tab.sees("Only a trusted visitor may load an environment")
    tab.open("Training", r"log.csv \(log\): 2 series")
    wait_until(lambda: tab.data("Return")[1]["y"] == [0.5, 0.25])
    upload(tab, write_log(tmp_path / "long.csv"))
    tab.sees(r"long.csv \(log\): 3 series")
    with tab.page.expect_download() as download:
        tab.press("Plot data as CSV")
    rows = parsed(download.value.path().read_bytes())
    assert points(rows, series="long.csv (log)", column="loss") == [*enumerate(LOSSES)]
