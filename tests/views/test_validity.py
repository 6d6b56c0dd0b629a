"""In every view, a verdict belongs to the inputs on screen."""

import html
import json
import re
import signal

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.learn.offline.logs import walk
from tests.support import wait_until
from workbench.core.findings import Finding, Report
from workbench.lessons.goals import Condition
from workbench.runs.verdict import RUNNING
from workbench.runs.writer import RunWriter
from workbench.samplers.catalogue import example_source
from workbench.views.debug.watched import verdict_of_watched

pytestmark = pytest.mark.browser

SAMPLER = """\
import torch, helper

def draw(probs):
    return torch.distributions.Categorical(probs ** helper.POWER).sample()
"""
ENVIRONMENT = "import gymnasium\n\ndef make():\n    return gymnasium.make('CartPole-v1')\n"


def no_green(tab):
    expect(tab.page.locator(".verdict.pass:visible")).to_have_count(0)


def downloaded(tab):
    """The report's HTML without its scripts, and its JSON."""
    with tab.page.expect_download() as download:
        tab.press("HTML report")
    page = download.value.path().read_text().partition("<main")[2].partition("</main>")[0]
    stored = re.search(r'(?s)as JSON</summary><div class="code">(.*?)</div>', page)[1]
    return page, json.loads(html.unescape(stored))


def upload(tab, path):
    tab.page.locator("input[type=file]").last.set_input_files(path)


def test_a_sampler_is_judged_as_it_is_now_and_nothing_runs_in_its_place(visit, server, tmp_path):
    mine, helper = tmp_path / "mine.py", tmp_path / "helper.py"
    mine.write_text("def draw(probs:\n")
    (power := tmp_path / "power.txt").write_text("0.5")
    helper.write_text(f"POWER = float(open({str(power)!r}).read())\n")
    tab = visit(server.url)
    tab.sees(r"Sampler: workbench")
    tab.type("Target", "(1, 2) (3)")
    tab.sees(r"^Not run\.")
    tab.press("Reset")
    tab.wait_for("^Stopped$")
    tab.type("Target", "(1, 2)")
    tab.sees("on one thread")
    expect(tab.page.locator(".bk-Figure:visible")).to_have_count(4)

    tab.choose_file(f"{mine}:draw")
    tab.sees(r"^Not run\..*SyntaxError")
    page, report = downloaded(tab)
    assert ('class="plot"' in page, report["verdict"]) == (False, "inconclusive")
    mine.write_text(SAMPLER)
    tab.sees(r"^Fail \(sampler.bias\)[^$]*Sampler: .*mine.py:draw")

    # An even target hides the fault from the plots, but not from the audit.
    tab.type("Target", "(1, 1)")
    tab.press("Audit it fully")
    tab.sees(r"^Audit failed\.")
    tab.sees("These draws show no fault, but the audit found one")
    report = downloaded(tab)[1]
    assert (report["verdict"], report["findings"][0]["code"]) == ("fail", "sampler.bias")

    # Data is not code: a change in it withdraws both verdicts, and waits for Reset.
    power.write_text("nan")
    tab.sees(r"^Audit out of date\..*power.txt")
    tab.sees(r"^Out of date\..*power.txt")
    tab.press("Reset")
    tab.sees(r"^Fail \(kernel\.|^Fail \(sampler\.(?!bias)")
    expect(tab.page.get_by_text(re.compile("^Audit (failed|out)"))).to_have_count(0)

    tab.choose_broken("softmax applied twice")
    expect(tab.control("File")).to_have_count(0)
    tab.sees("Sampler: softmax-twice")


def test_the_editors_text_is_what_runs_until_another_sampler_is_chosen(visit, server):
    tab = visit(f"{server.url}?view=randomness")
    tab.press("Editor")
    tab.sees("Sampler: editor.cu")
    tab.press("Audit it fully")
    tab.sees(r"^Audit(ing| passed| inconclusive)\.")
    tab.write("no kernel at all")
    tab.sees("The editor's text has changed")
    expect(tab.page.locator(".verdict:visible")).to_have_count(1)

    tab.compile(example_source().replace("int action = -1;", "int action = ;"))
    tab.sees("editor.cu:18: error")
    tab.press("Reset")
    tab.wait_for("^Stopped$")
    tab.write(example_source().replace("states[i] = state;", ""))
    tab.press("Reset")
    tab.sees(r"^Fail \(stream.frozen\)[^$]*Sampler: editor.cu")

    tab.choose_broken("environments share a stream")
    tab.sees(r"^Fail \(stream.duplicate\)[^$]*Sampler: shared-stream")
    expect(tab.page.locator(".ace_editor:visible")).to_have_count(0)
    tab.press("Editor")
    tab.sees(r"^Fail \(stream.frozen\)")
    tab.choose_file("nowhere.cu:f")
    tab.sees(r"^Not run\. There is no file /.*nowhere.cu")
    expect(tab.page.locator(".ace_editor:visible")).to_have_count(0)


def test_files_environments_and_watched_runs_keep_no_stale_verdict(visit, server, tmp_path):
    sound = np.random.default_rng(0).normal(size=(20, 4))
    np.save(path := tmp_path / "obs.npy", sound)
    np.save(other := tmp_path / "other.npy", sound)
    tab = visit(f"{server.url}?view=debug&section=files", status=None)
    tab.type("Path of a file", str(path))
    tab.sees(r"^No fault\. obs.npy")
    np.save(path, sound * np.nan)
    tab.sees(r"^Out of date\..*obs.npy")
    expect(tab.page.locator(".withheld")).to_have_css("opacity", "0.3")
    assert downloaded(tab)[1]["verdict"] == "inconclusive"
    tab.press("Read it again")
    tab.sees(r"^Fail \(value.nan")
    expect(tab.page.locator('[style*="opacity: 0.3"]:visible')).to_have_count(0)

    tab.type("γ", "2")
    upload(tab, other)
    tab.sees(r"^Not run\. γ: must be a number")
    expect(tab.control("Path of a file").locator("input")).to_have_value("")
    tab.type("γ", "")
    tab.sees(r"^No fault\. other.npy")
    (empty := tmp_path / "empty.npy").touch()
    upload(tab, empty)
    tab.sees(r"^Not run\. That file is empty")
    tab.press("Read it again")
    no_green(tab)

    (factory := tmp_path / "pole.py").write_text(ENVIRONMENT)
    tab.press("Environments")
    tab.type("Environment", f"{factory}:make")
    tab.type("Steps", "300")
    tab.press("Check it")
    tab.sees(r"pole.py:make[^$]*Checked:")
    factory.write_text(ENVIRONMENT.replace("CartPole", "Acrobot"))
    tab.sees(r"^Out of date\..*pole.py")
    tab.type("Seed", "1")
    tab.sees(r"^Not checked yet\.")

    writer = RunWriter.create(server.runs, "watch", "train", {"seed": 0}, "cpu")
    report = Report("watch", "train.py", "cpu", checked=["value.nan"], data={"state": "running"})
    writer.write_document("report.json", report.to_dict())
    tab.press("Watched scripts")
    tab.sees("train.py · running")
    no_green(tab)
    writer.close()  # As a kill does, it leaves the report as it was, and frees the folder's lock.
    tab.sees("train.py · interrupted")
    tab.sees(r"^Inconclusive\.")
    no_green(tab)


@pytest.mark.parametrize("state", ["running", "interrupted", "failed", "stopped", "finished"])
@pytest.mark.parametrize("reason", ["", "No optimiser stepped."])
@pytest.mark.parametrize("findings", [[], [Finding("grad.missing", "warning", "A warning.")]])
def test_only_a_finished_and_conclusive_run_is_green_and_its_reason_comes_first(
    state, reason, findings
):
    report = Report("watch", "a.py", "cpu", findings, ["a"], data={"state": state}, reason=reason)
    tone, _, detail = verdict_of_watched(report)
    assert (tone == "pass") == (state == "finished" and not reason and not findings)
    assert detail.startswith(reason)
    assert re.search(f'"verdict {tone}"><b[^<]*</b> ?{reason}', report._repr_html_())


def test_a_running_script_is_not_spoken_of_as_if_it_might_have_been_killed():
    report = Report("watch", "a.py", "cpu", data={"state": "running"}, reason=RUNNING.reason)
    tone, _, detail = verdict_of_watched(report)
    assert tone == "open"
    assert detail.startswith("Its final checks come when it ends")


def test_training_never_falls_back_on_an_earlier_dataset_or_setting(visit, server, tmp_path):
    np.savez(good := tmp_path / "good.npz", **walk())
    np.savez(bad := tmp_path / "bad.npz", **walk() | {"rewards": np.full(124, np.nan)})
    (empty := tmp_path / "empty.npz").touch()
    runs_before = set(server.runs.glob("*"))
    tab = visit(f"{server.url}?view=offline", status="Paused")
    upload(tab, good)
    tab.sees("good.npz: ")
    for refused, why in ((bad, "the reward is NaN"), (empty, "That file is empty")):
        upload(tab, refused)
        tab.sees(rf"^Not run\..*{why}")
        tab.press("Run")
        tab.press("Reset")
        tab.wait_for("^Stopped$")
    tab.type("Path of a dataset", str(good))
    tab.wait_for("Paused · 0 of")
    np.savez(good, **walk() | {"rewards": np.full(124, np.inf)})
    tab.sees(r"^Out of date\..*good.npz")
    tab.press("Run")
    tab.sees(r"^Not run\..*the reward is")
    assert set(server.runs.glob("*")) == runs_before

    tab.open("Training", "Is the agent learning")
    tab.press("Step")
    tab.wait_for("Paused · 2,048 of")
    tab.sees("Your run")
    tab.type("Seed", "one")
    tab.sees(r"^Not run\. Seed: must be")
    tab.press("Step")
    tab.type("Seed", "0")
    tab.wait_for("Paused · 2,048 of")  # A typing error costs no run.
    tab.type("Seed", "1")
    tab.sees("Nothing has run with these settings yet")


def test_a_goal_is_not_clean_on_too_few_draws():
    early = Report("sampler", "plain", "cpu", reason="There are too few draws so far.")
    assert not Condition("clean").holds(early, {})
    assert Condition("clean").holds(Report("sampler", "plain", "cpu"), {})


def test_a_lesson_takes_no_near_miss_and_its_praise_leaves_with_its_goal(visit, server):
    tab = visit(f"{server.url}?view=lessons", status=None)
    tab.page.get_by_role("radio").nth(2).check()
    tab.press("Run it and see")
    for sampler in ("softmax applied twice", "A plain, correct kernel", "softmax applied twice"):
        tab.sees("As you predicted|Measured: you did it")
        tab.press("Next step")
        tab.sees("○ Goal")
        tab.choose("Sampler", sampler)
    onward = tab.page.get_by_role("button", name=re.compile("Next (step|lesson)"))
    for target, gap in (("(.55, .45)", "0.025"), ("(.5001, .4999)", "5e-05")):
        tab.type("Target", target)
        expect(tab.page.locator(".measured b").last).to_have_text(gap)
        tab.sees("✓ Met: draws")
        expect(onward).to_be_disabled()
    tab.type("Target", "(1, 1, 1)")
    tab.sees("Lesson complete")
    tab.type("Target", "(.9, .1)")
    tab.sees(r"^Fail \(sampler.bias\)")
    tab.sees("You met this goal earlier")
    no_green(tab)


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="it freezes the server by a signal")
def test_a_page_says_when_its_server_freezes_or_dies(visit, start_server):
    server = start_server()
    tab = visit(server.url)
    wait_until(lambda: tab.page.evaluate("'workbenchHeartbeat' in window"))
    server.process.send_signal(signal.SIGSTOP)
    try:
        tab.sees("The server is not answering")
        expect(tab.page.locator(".status:visible, .verdict:visible")).to_have_count(0)
    finally:
        server.process.send_signal(signal.SIGCONT)
    tab.wait_for("Running")
    expect(tab.page.get_by_role("alertdialog")).to_be_hidden()

    server.stop(signal.SIGKILL)
    tab.sees("This page has lost its server")
    tab.press("Look at the page")
    tab.sees("Reload once the server is back")
    expect(tab.page.locator(".status:visible, .verdict:visible")).to_have_count(0)
    expect(tab.page.get_by_role("button", name="Reload")).to_be_visible()
