"""A student who may not run code completes every lesson, an instructor's too, and a mystery."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.views.fit import assert_fits
from workbench.lessons.parser import read_lessons
from workbench.views.lessons.mystery import TELLS
from workbench.views.lessons.view import BUILT_IN

pytestmark = pytest.mark.browser

MANUAL = (Path(__file__).parents[2] / "docs/teaching.md").read_text()
# After the prediction: for each step, the controls to set. None flips a switch.
WAYS = {
    "01-chance": [
        {"Sampler": "softmax applied twice"},
        {"Sampler": "A plain, correct kernel"},
        {"Sampler": "softmax applied twice", "Target": "(.5, .5)"},
    ],
    "02-streams": [{"Sampler": "at offsets"}, {"Sampler": "A plain, correct kernel"}],
    "03-ends": [{"Sampler": "can be 1"}, {"Sampler": "workbench.Sampler"}],
    "04-timing": [
        {"Rows": "250,000"},
        {"Synchronise": None},
        {"Warm up": None, "Like for like": None, "Synchronise": None},
    ],
    "05-curves": [{"Learning rate": rate} for rate in ("0.1", "0.0001", "0.004")],
    "06-broadcast": [{"Loss": "squeeze"}, {"Loss": "mse_loss"}],
    "07-nan": [{"Distance": "torch.where"}, {"Distance": "(squared + 1e-8)"}],
    "08-bytes": [{"The agent reads": "float64"}, {"Byte order": "big"}],
    "09-squashing": [{"Log-probability": "N(u) − log"}, {"Log-probability": "2 log"}],
    "10-returns": [
        {"When the pole falls": "next episode"},
        {"When the pole falls": "nothing more", "At the time limit": "last state"},
    ],
    "11-logs": [{"Random share": "1"}, {"Random share": "0.4"}],
    "12-targets": [{"Target": line} for line in ("best(s)", "cut", "~ended * best(s2)")],
    "13-off-by-one": [{"Order": "step, choose"}, {"Order": "step, store"}],
    "14-two-languages": [{"Sampler": "no bounds test"}, {"Sampler": "example, in Numba"}],
    "frozen": [{"Sampler": "A plain, correct kernel"}],
}


def set_control(tab, label, value):
    if value is None:
        tab.page.get_by_text(label, exact=True).locator("visible=true").last.click()
    elif tab.control(label).get_by_role("combobox").count():
        tab.choose(label, value)
    else:
        tab.type(label, value)


def test_a_guest_completes_every_lesson_and_a_mystery(start_server, visit, tmp_path):
    (own := tmp_path / "lessons").mkdir()
    example = re.search(r"(?s)```markdown\n(.*?)```", MANUAL)[1]
    (own / "frozen.md").write_text(example.replace("A kernel", "<img src=x onerror=f()> A kernel"))
    lessons = [lesson for folder in (BUILT_IN, own) for lesson in read_lessons(folder)[0]]
    assert [lesson.name for lesson in lessons] == list(WAYS)
    server = start_server("workbench", "--no-code", "--lessons", str(own))
    tab = visit(f"{server.url}?view=lessons", status=None)
    onward = tab.page.get_by_role("button", name=re.compile("Next (step|lesson)"))
    for lesson in lessons:
        tab.sees(re.escape(lesson.choices[0].replace("`", "")))
        expect(tab.page.get_by_role("button", name="Run it and see")).to_be_disabled()
        tab.page.get_by_role("radio").nth(1).check()
        tab.press("Run it and see")
        tab.sees("As you predicted" if lesson.answer == 0 else "A surprise")
        for step, controls in zip(lesson.steps[1:], WAYS[lesson.name], strict=True):
            onward.click()
            tab.sees(rf"{re.escape(step.heading)} \(step")
            tab.sees("○ Goal")
            expect(onward).to_be_disabled()
            for label, value in controls.items():
                set_control(tab, label, value)
            tab.sees("Measured: you did it|Lesson complete")
        assert_fits(tab.page, [390])
        tab.press("Next lesson")
    tab.sees("That is my diagnosis")
    tab.sees("15 of 15 lessons finished")

    frames = []
    tab.page.on("websocket", lambda socket: socket.on("framereceived", frames.append))
    tab.page.goto(f"{server.url}?view=lessons&lesson=mystery")
    tab.wait_for(r"Running · [\d,]{3}")
    tab.press("Streams")
    tab.sees("Environments")
    tab.wait_for(r"Running · [\d,]{3}")
    with tab.page.expect_download() as download:
        tab.press("HTML report")
    report = Path(download.value.path()).read_text().partition("<main")[2].partition("</main>")[0]
    sent = f"{frames} {report} {tab.page.url}"
    assert "Nothing is wrong" in sent
    assert not re.search(
        "|".join([*list(TELLS)[:-1], r"stream\.[a-z]{6}|sampler\.bias|bits ="]), sent
    )
    tab.page.get_by_role("radio", name="Nothing is wrong").check()
    tab.press("That is my diagnosis")
    tab.sees("^(Right: nothing is wrong|No: )")
    tab.sees(f"solved {tab.page.get_by_text('Right: nothing').count()} of 1")

    tab.choose("Lesson", "a script that does not learn")
    tab.sees("what the buffer holds")
    assert tab.page.locator(".card:visible, .code:visible").count() == 0
    tab.page.get_by_role("radio", name="Nothing is wrong").check()
    tab.press("That is my diagnosis")
    tab.sees("What your script does")
    tab.sees(r"buffer\.append")
