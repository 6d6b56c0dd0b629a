"""A student on a phone keeps their place through reloads and a restart, and double-clicks."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support import wait_until
from tests.views.fit import assert_fits

pytestmark = pytest.mark.browser

LESSON = """---
title: A frozen stream
experiment: randomness
settings:
  sampler: frozen-stream
controls:
  sampler: [frozen-stream, plain]
goals:
  Predict: finding stream.frozen
  Mend it: sampler = plain, draws >= 1
---
The state is never stored.

## Predict

What does one thread draw?

- [x] The same action for ever
- [ ] Its neighbour's actions

Each call starts from the same state.

## Read this

Nothing is to be done here.

## Mend it

Choose the correct kernel.
"""
# While `window.held` is a list, what the page sends waits there, as on a slow connection.
_SLOW = """{
  const {send} = WebSocket.prototype
  WebSocket.prototype.send = function (data) {
    window.held ? held.push(() => send.call(this, data)) : send.call(this, data)
  }
}"""
_BLOCKED = "Object.defineProperty(window, 'localStorage', {get() { throw new Error('no') }})"


def button(tab, name):
    return tab.page.get_by_role("button", name=name, exact=True)


def double_click(tab, name, then):
    """Its second half comes only once the next screen, which says `then`, is there."""
    button(tab, name).hover()
    expect(button(tab, name)).to_be_enabled()
    for count in (1, 2):
        tab.page.mouse.down(click_count=count)
        tab.page.mouse.up(click_count=count)
        tab.sees(then)


def click_twice_unanswered(tab, name):
    tab.page.evaluate("() => { window.held = [] }")
    button(tab, name).click()
    button(tab, name).click()  # It waits until the button has given up on the server.
    tab.page.evaluate("() => { const all = held; held = null; all.forEach((send) => send()) }")


def settled(tab):
    """Waits until the server has answered all that was pressed."""
    expect(tab.page.locator("button[aria-disabled=true]")).to_have_count(0)


def stored(tab, name):
    return json.loads(tab.page.evaluate(f"localStorage['workbench:lessons/{name}'] ?? 'null'"))


def test_a_guest_keeps_their_place_and_their_score(start_server, visit, tmp_path):
    (own := tmp_path / "lessons").mkdir()
    (own / "frozen.md").write_text(LESSON)
    server = start_server("workbench", "--no-code", "--lessons", str(own))
    tab = visit(f"{server.url}?view=lessons&lesson=frozen", status=None, has_touch=True)
    page = tab.page
    page.set_viewport_size({"width": 390, "height": 844})
    page.add_init_script(_SLOW)
    tab.sees("0 of 15 lessons finished")
    page.get_by_role("radio", name="Its neighbour's").check()
    wait_until(lambda: (stored(tab, "frozen") or {}).get("choice") == 1)
    tab.reload()
    expect(page.get_by_role("radio", name="Its neighbour's")).to_be_checked()
    double_click(tab, "Run it and see", then="A surprise")
    double_click(tab, "Next step", then=r"Read this \(step 2")
    settled(tab)
    tab.press("Back")
    tab.sees("The state is never stored")
    tab.sees("You predicted: Its neighbour's actions")
    click_twice_unanswered(tab, "Next step")
    settled(tab)
    tab.sees(r"Read this \(step 2")
    tab.press("Next step")
    tab.sees("○ Goal")
    tab.choose("Sampler", "A plain, correct kernel")
    tab.sees("Lesson complete")
    tab.sees("1 of 15 lessons finished")
    expect(tab.control("Lesson")).to_contain_text("A frozen stream ✓")
    assert_fits(page)

    tab.press("Next lesson")
    page.get_by_role("radio", name="Nothing is wrong").check()
    double_click(tab, "That is my diagnosis", then="solved [01] of 1")
    settled(tab)
    answer = page.get_by_text(re.compile("^(Right|No): ")).inner_text()
    assert_fits(page)

    server.restart()
    tab.reload()
    tab.sees(re.escape(answer))
    tab.sees("solved [01] of 1")
    double_click(tab, "Another mystery", then="That is my diagnosis")
    settled(tab)
    expect(page.get_by_role("radio", name="Not decided yet")).to_be_checked()
    unanswered = stored(tab, "mystery")
    assert (unanswered["answer"], unanswered["score"][1]) == (None, 1)
    tab.choose("Lesson", "A frozen stream ✓")
    tab.sees("Lesson complete")  # So the controls have come back too.
    tab.press("Back")
    tab.sees(r"Read this \(step 2")

    # A second tab opens at the latest lesson, and the first follows what it does.
    other = page.context.new_page()
    other.goto(f"{server.url}?view=lessons")
    expect(other.get_by_text("Read this (step 2")).to_be_visible()
    other.get_by_role("button", name="Start over").click()
    expect(other.get_by_text("Predict first")).to_be_visible()
    other.close()
    tab.sees("Predict first")
    tab.sees("1 of 15 lessons finished")
    assert stored(tab, "mystery") == unanswered

    (own / "frozen.md").write_text(LESSON.replace("- [ ] Its", "- [ ] Nothing\n- [ ] Its"))
    tab.reload()
    tab.sees("This lesson has changed")

    page.add_init_script(_BLOCKED)
    tab.reload()
    tab.sees("storage is blocked or full")
    page.get_by_role("radio", name="The same action").check()
    tab.press("Run it and see")
    tab.sees("As you predicted")
