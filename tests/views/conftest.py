"""Any console error, outside request or server traceback fails the test."""

import shutil

import pytest

from tests.views.harness import Server


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    server = Server("panel", tmp_path_factory.mktemp("server"))
    yield server
    server.stop()


@pytest.fixture(scope="module")
def server(shared_server):
    """Each module finds its runs folder empty."""
    shutil.rmtree(shared_server.runs, ignore_errors=True)
    yield shared_server
    shared_server.check_log()


@pytest.fixture
def start_server(tmp_path):
    servers = []

    def start(command="workbench", *options, **more):
        servers.append(Server(command, tmp_path, *options, **more))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def visit(browser):
    from tests.views.tab import Tab

    tabs = []
    yield lambda url, **options: tabs.append(Tab(browser, url, **options)) or tabs[-1]
    for tab in tabs:
        tab.page.context.close()
    assert [problem for tab in tabs for problem in tab.problems] == []
