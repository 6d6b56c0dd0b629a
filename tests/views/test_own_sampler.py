"""The user's own sampler, the gallery and the audit, in the page."""

import pytest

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


def load(tab, target):
    tab.page.get_by_label("Your own sampler").check()
    tab.type("file.py:function", target)


def test_the_users_function_is_watched_and_audited_and_cannot_take_the_page_down(
    visit, server, script
):
    tab, other = visit(server.url), visit(server.url)
    load(tab, f"{script}:nothing")
    tab.sees("It defines: warm, crashes")
    tab.wait_for("^Stopped$")

    load(tab, f"{script}:warm")
    tab.sees(r"Fail \(sampler.bias\)")
    tab.press("Audit it fully")
    tab.sees("Audit failed")
    tab.sees("a temperature of 2")

    before = other.count()
    load(tab, f"{script}:crashes")
    tab.sees(r"mine.py, line 8: It ended its process \(signal 11\)")
    assert other.count() >= before
    load(tab, "")
    tab.press("Run")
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
    tab.choose("Sampler", "one stream, at offsets")
    tab.sees(r"\+ bits = word\(0, step \+ 3 \* thread\)")
    tab.sees(r"Fail \(stream.shifted\)")


def test_a_guest_loads_no_code_and_audits_the_built_in_sampler(visit, server, script):
    tab = visit(server.guest_url)
    load(tab, f"{script}:warm")
    tab.sees("Only a trusted visitor")
    tab.wait_for("^Stopped$")
    load(tab, "")
    tab.press("Audit it fully")
    wait_until(lambda: tab.count() > 1000)
    tab.sees("Audit passed")
    assert not script.with_name("loaded").exists()
