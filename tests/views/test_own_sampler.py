"""The user's own sampler, the gallery and the audit, in the page."""

import pytest
from playwright.sync_api import expect

from tests.support import wait_until

pytestmark = pytest.mark.browser

CODE = """\
import ctypes, pathlib, torch
pathlib.Path(__file__).with_name("loaded").touch()

def warm(probs):
    return torch.distributions.Categorical(probs ** 0.5).sample()

def crashes(probs):
    ctypes.string_at(0)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


def test_the_users_function_is_watched_and_audited_and_cannot_take_the_page_down(
    visit, server, script
):
    tab, other = visit(server.url), visit(server.url)
    tab.choose_file(f"{script}:nothing")
    tab.sees("It defines: warm, crashes")
    tab.wait_for("^Stopped$")

    tab.choose_file(f"{script}:warm")
    tab.sees(r"Fail \(sampler.bias\)")
    tab.press("Audit it fully")
    tab.sees("Audit failed")
    tab.sees("a temperature of 2")

    before = other.count()
    tab.choose_file(f"{script}:crashes")
    tab.sees(r"mine.py, line 8: It ended its process \(signal 11\)")
    assert other.count() >= before
    tab.press("Built-in")
    tab.wait_for("Running")
    tab.draws_until_it_passes()


def test_a_broken_sampler_shows_its_line_and_a_continuous_one_its_density(visit, server):
    tab = visit(server.url)
    tab.choose("Sampler", "squashed by tanh")
    tab.sees("Log std")
    for plot in ("Density", "Q–Q plot of the noise"):
        tab.wait_for_change(plot)
    tab.draws_until_it_passes()
    quantiles = tab.data("Q–Q plot of the noise")[1]
    pairs = zip(quantiles["target"], quantiles["seen"], strict=True)
    assert max(abs(a - b) for a, b in pairs if abs(b) < 2) < 0.05

    tab.open("Randomness", "stream of its own")
    tab.choose_broken("one stream, at offsets")
    tab.sees(r"\+ bits = word\(0, step \+ 3 \* thread\)")
    tab.sees(r"Fail \(stream.shifted\)")
    tab.open("Sampler", "as often as its target")
    tab.sees(r"^Broken, but this view does not show it\..*Open the Randomness tab")
    tab.choose("Sampler", "returns p for log p")
    tab.sees(r"^Broken, but only the full audit reveals it\.")
    tab.press("Audit it fully")
    tab.sees(r"^Audit failed\.[^$]*sampler.log-prob")
    tab.sees("These draws show no fault, but the audit found one")


def test_a_guest_loads_no_code_and_audits_the_built_in_sampler(visit, server, script):
    tab = visit(f"{server.guest_url}?own={script}:warm")
    tab.press("Your file")
    tab.sees("Only a trusted visitor may load")
    tab.wait_for("^Stopped$")
    tab.press("Built-in")
    tab.press("Audit it fully")
    wait_until(lambda: tab.count() > 1000)
    tab.sees("Audit passed")
    assert not script.with_name("loaded").exists()


def test_a_file_is_browsed_to_followed_as_it_is_saved_and_kept(visit, start_server, tmp_path):
    def save(path, text):
        """As many editors do: by a rename."""
        path.with_suffix(".tmp").write_text(text)
        path.with_suffix(".tmp").replace(path)

    (folder := tmp_path / "my <b>code").mkdir()
    mine, helper = folder / "mine.py", folder / "helper.py"
    mine.write_text("import torch\ndef warm(probs:\n")
    helper.write_text("POWER = 0.5\n")
    server = start_server()
    tab = visit(server.url)
    tab.press("Your file")
    tab.sees("Choose your file")
    tab.press("Browse…")
    tab.page.get_by_role("button", name="my <b>code").click()
    tab.press("mine.py")
    tab.sees(r"^Not run\. SyntaxError in mine.py, line 2")
    save(mine, "import helper\n" + CODE.replace("0.5", "helper.POWER"))
    tab.sees("Choose a function of mine.py")
    assert not (folder / "loaded").exists()
    tab.choose("Function", "warm(probs)")
    tab.sees(r"^Fail \(sampler.bias\)")
    for hidden in ("OU θ", "Low", "Block"):
        expect(tab.control(hidden)).to_have_count(0)
    tab.press("Audit it fully")
    tab.sees(r"^Audit failed\.")

    save(helper, "POWER = \n")
    tab.sees(r"^Not run\..*invalid syntax at .*helper.py, line 1")
    expect(tab.page.locator(".verdict:visible")).to_have_count(1)
    save(helper, "POWER = 1\n")
    tab.sees(r"^Auditing\.")
    tab.press("Stop the audit")
    tab.sees("Not covered: shared or repeating streams")

    save(mine, CODE.replace("0.5", "1").replace("probs", "rows"))
    expect(tab.control("Function").get_by_role("combobox")).to_have_text("warm(rows)")

    tab.type("Timeout", "77.5")
    tab.open("Randomness", "stream of its own")
    tab.sees(r"no two correlate[^$]*Sampler: .*mine.py:warm")
    server.restart()
    tab.reload()
    tab.sees(r"no two correlate[^$]*Sampler: .*mine.py:warm")
    expect(tab.control("Timeout").locator("input")).to_have_value("77.5")
    other = visit(tab.page.url, status=None)  # There the link is asked about, after a reload too.
    other.sees("This link has more settings")
    other.reload()
    other.sees("Choose your file")
    other.sees("This link has more settings")
    other.page.context.close()

    tab.choose_broken("ignores strides")
    tab.sees("Sampler: ignores-strides")
    tab.reload()
    tab.open("Sampler", "as often as its target")
    tab.sees(r"of its target[^$]*Sampler: ignores-strides")
