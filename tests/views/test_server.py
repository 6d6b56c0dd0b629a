"""The server's life: its workers, its end, and what one tab costs the others."""

import signal
from urllib.parse import urljoin, urlsplit
from urllib.request import ProxyHandler, build_opener

import panel as pn
import pytest

from tests.runs.made_up import make_watched
from tests.support import wait_until
from tests.views.client import Client, run
from workbench.engine.pool import Engine
from workbench.runs.record import read_run
from workbench.views import page


@pytest.mark.browser
def test_the_page_outlives_its_workers(visit, start_server):
    server = start_server()
    tab = visit(server.url)
    wait_until(lambda: tab.count() > 100)
    for worker in server.workers():
        worker.kill()
    tab.sees(r"The worker process died \(signal 9\) and was replaced")
    wait_until(lambda: tab.count() < 100)
    wait_until(lambda: tab.count() > 100)


@pytest.mark.parametrize(
    ("command", "how"),
    [("workbench", signal.SIGINT), ("panel", signal.SIGINT), ("panel", signal.SIGKILL)],
)
def test_no_process_outlives_the_server(start_server, command, how):
    async def sample():
        tab = await Client.open(server.url)
        await tab.until(lambda: tab.count > 1)
        tab.close()

    server = start_server(command)
    run(sample())
    assert server.workers()
    server.stop(how)  # fails if any of them lives on


def test_the_page_is_not_linked_to_panels_global_busy_flag(monkeypatch):
    engine = Engine(workers=1)
    monkeypatch.setattr(page, "shared_engine", lambda: engine)
    built = page.build_page()
    with pn.util.edit_readonly(pn.state):
        pn.state.busy = True
        followed, pn.state.busy = built.busy, False
    engine.close()
    assert not followed


@pytest.mark.parametrize("command", ["workbench", "panel"])
def test_the_link_that_watch_prints_opens_under_either_command(start_server, command):
    server = start_server(command)
    link = urlsplit(read_run(make_watched(server.runs)).report.summary().page.link)
    url = urljoin(server.guest_url, f"{link.path}?{link.query}")
    with build_opener(ProxyHandler({})).open(url, timeout=120) as reply:
        assert reply.url == f"{server.guest_url}?{link.query}"
