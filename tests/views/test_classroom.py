"""A class with a password, in a real browser; links; and the guests' queue."""

from urllib.error import HTTPError
from urllib.parse import parse_qsl, quote
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support import wait_until
from workbench.cli.main import main
from workbench.learn.presets import PRESETS
from workbench.samplers.settings import RandomnessSettings, SamplerSettings
from workbench.timing.settings import TimingSettings
from workbench.views import links
from workbench.views.common.form import SettingsForm
from workbench.views.guest_queue import GuestQueue

SCRIPT = """\
import pathlib
pathlib.Path(__file__).with_name("loaded").touch()
def first(probs):
    return probs.argmax(-1)
"""
HIDE = """hidden => {
    Object.defineProperty(document, "hidden", {value: hidden, configurable: true})
    document.dispatchEvent(new Event("visibilitychange"))
}"""


@pytest.mark.browser
def test_a_student_logs_in_follows_links_and_runs_code_only_on_their_own_say(
    visit, start_server, tmp_path
):
    """The fixture fails it if any request, the login page's too, leaves the server."""
    (tmp_path / "mine.py").write_text(SCRIPT)
    server = start_server("class", "--allow-code")
    with pytest.raises(HTTPError, match="403"):
        build_opener(ProxyHandler({})).open(f"{server.url}ws")
    url = server.url.replace("127.0.0.1", "classroom.test")
    query = f"?seed=7&table={quote('(1, 3)')}&envs=<b>&own={tmp_path}/mine.py:first"
    tab = visit(url + query, password="class")
    tab.sees("envs: must be a whole number from 1 to 1,000,000,000, not '<b>'")
    wait_until(lambda: tab.count() > 30)
    assert tab.data("Sampled beside target")[0]["target"] == [0.25, 0.75]

    tab.page.evaluate(HIDE, True)
    tab.page.wait_for_timeout(1500)
    hidden_at = tab.count()
    tab.page.wait_for_timeout(1000)
    assert tab.count() == hidden_at
    tab.page.evaluate(HIDE, False)
    wait_until(lambda: tab.count() > hidden_at)

    assert not (tmp_path / "loaded").exists()
    tab.press("I trust this link")
    tab.sees(r"Fail \(")
    assert (tmp_path / "loaded").exists()

    tab.open("Training", "Is the agent learning")
    tab.type("Seed", "3")
    tab.type("Learning rate", "0,001")
    tab.page.wait_for_url(f"{url}?view=training&preset=cartpole&seed=3&learning_rate=0.001")
    tab.page.reload()
    tab.sees("Is the agent learning")
    assert tab.control("Learning rate").locator("input").input_value() == "0.001"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--address", "0.0.0.0"], "needs --password"),
        (["--allow-code"], "needs --password"),
        (["--password", "x", "--allow-code", "--no-code"], "contradict"),
        (["--address", "everywhere"], "IPv4 address"),
    ],
)
def test_serve_refuses_what_would_be_unsafe(options, message, capsys, monkeypatch):
    monkeypatch.setattr("workbench.engine.pool.shared_engine", pytest.fail)
    monkeypatch.setattr("sys.argv", ["workbench", "serve", *options])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err


class View:
    def __init__(self, settings):
        self.applied, self.held = [], []
        self.form = SettingsForm(settings, self.applied.append, self.held.append)


@pytest.fixture
def trusted(monkeypatch):
    for module in ("links", "common.form"):
        monkeypatch.setattr(f"workbench.views.{module}.may_run_code", lambda: True)


@pytest.mark.parametrize(
    "kind", [SamplerSettings, RandomnessSettings, TimingSettings, *PRESETS.values()]
)
def test_any_settings_come_back_from_their_link(kind, trusted):
    sender = View(kind())
    for name, field in kind.fields().items():
        if isinstance(field.default, bool | float):
            change = field.default * 0.7 if type(field.default) is float else not field.default
            sender.form.fill({name: change})
    sender.form.fill({"seed": 2**64 - 1, "device": "cpu"})
    receiver, query = View(kind()), links.query_of(links.state_of(sender))
    links.Link().follow(receiver, dict(parse_qsl(query, keep_blank_values=True)))
    assert receiver.form.asked.values() == sender.form.asked.values() != kind().values()


@pytest.mark.parametrize("name", ["own", "source", "include", "define", "init"])
def test_a_link_sets_no_text_that_could_reach_a_compiler(name, trusted):
    view = View(SamplerSettings())
    links.Link().follow(view, {name: "anything", "seed": "5", "table": "(1, 1)"})
    assert view.applied[-1].values() == SamplerSettings(seed=5, table="(1, 1)").values()


def test_a_value_too_long_for_a_link_is_named_instead():
    assert links.query_of({"seed": "1", "table": "(1, 2) " * 9000}) == "seed=1&omitted=table"


def test_one_address_cannot_keep_every_place():
    queue = GuestQueue(6)
    greedy = [queue.join("a") for _ in range(8)]
    others = [queue.join(address) for address in "bcde"]
    assert [queue.place_of(ticket) for ticket in others] == [0, 0, 0, 1]
    assert sum(queue.place_of(ticket) == 0 for ticket in greedy) == 3
    queue.leave(greedy[0])
    assert queue.place_of(others[-1]) == 0


def test_one_address_cannot_fill_the_queue_against_the_others():
    queue = GuestQueue(6)
    while not queue.turns_away("a"):
        queue.join("a")
    assert not queue.turns_away("b")
    assert queue.place_of(queue.join("b")) == 0


def test_a_setting_with_no_control_yet_keeps_its_value_and_its_error_is_named():
    view = View(SamplerSettings())
    view.form.fill({"seed": 5, "envs": "many"})
    assert not view.form.widgets
    assert view.held[-1].message.startswith("Envs: must be a whole number")
    assert [view.form.widgets[name].value for name in ("seed", "envs")] == ["5", "many"]
    assert view.applied == []
    view.form.widgets["envs"].value = "3"
    assert (view.applied[-1].seed, view.applied[-1].envs) == (5, 3)


def test_a_field_for_a_repeatable_flag_says_how_to_give_several():
    widgets = View(SamplerSettings()).form.widgets
    assert "spaces between" in widgets["define"].description
    assert "spaces between" not in widgets["block"].description
