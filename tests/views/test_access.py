"""Who gets in, and who may run code: the token, the password, and proxies."""

import asyncio
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from tornado.httpclient import AsyncHTTPClient

from tests import forked
from tests.support import wait_until
from tests.views.client import GUEST, HOST, REMOTE, Client, log_in, run
from tests.views.harness import TOKEN

SCRIPT = "import pathlib\npathlib.Path(__file__).with_name('loaded').touch()\n"
FILES = "view=debug&section=files"
PATH_FIELD = "Path of a file or folder on the server"
# nginx sends the first by default, and the others as its manual's examples have it.
NGINX_BARE = {"Host": "127.0.0.1:5006"}
NGINX_FORWARDING = {"X-Real-IP": "127.0.0.1", "X-Forwarded-For": "127.0.0.1"}
NGINX_OWN_HOST = {"Host": "lab.test"}


async def rights(url, headers, query=""):
    tab = await Client.open(f"{url}?{FILES}{query}", headers)
    await tab.until(lambda: tab.has("Upload a file") or "If you started the server" in tab.text)
    tab.close()
    if tab.has(PATH_FIELD):
        return "trusted"
    assert TOKEN not in str(tab.models) or "bokeh-session-id" in query
    return "guest" if tab.has("Upload a file") else "refused"


@pytest.mark.parametrize(
    ("headers", "query", "expected"),
    [
        (GUEST, "", "guest"),
        (NGINX_BARE, "", "guest"),
        (GUEST, "&token=", "guest"),
        (GUEST, f"&token={TOKEN[:-1]}%C3%A9", "guest"),
        ({"Cookie": "workbench-token-5006=stale"}, "", "guest"),
        (REMOTE, "", "refused"),
        (REMOTE, "&token=wrong", "refused"),
        (NGINX_FORWARDING, "", "refused"),
        (NGINX_OWN_HOST, "", "refused"),
        (GUEST, f"&token={TOKEN}", "trusted"),
        (NGINX_FORWARDING | NGINX_OWN_HOST, f"&token={TOKEN}", "trusted"),
        (REMOTE | HOST, "", "trusted"),
        (GUEST, f"&token={TOKEN}&bokeh-session-id=chosen", "guest"),
    ],
)
def test_only_the_token_is_trusted_and_only_this_machine_gets_in_without(
    server, headers, query, expected
):
    assert run(rights(server.url, headers, query)) == expected


def test_a_request_in_nginxs_default_protocol_is_not_local(server):
    async def page(version):
        place = urlsplit(server.url)
        reader, writer = await asyncio.open_connection(place.hostname, place.port)
        lines = [f"GET {place.path} HTTP/{version}", f"Host: {place.netloc}", "Connection: close"]
        writer.write("\r\n".join([*lines, "", ""]).encode())
        text = await reader.read()
        writer.close()
        return text

    assert b"<title>RL workbench" in run(page("1.1"))
    assert b"<title>RL workbench" not in run(page("1.0"))


@pytest.mark.parametrize(
    ("command", "variable", "visitor", "trusted"),
    [
        ("panel", "WORKBENCH_ALLOW_CODE=1", GUEST, False),
        ("panel", "WORKBENCH_NO_CODE=1", HOST, False),
        ("login", "WORKBENCH_ALLOW_CODE=0", None, False),
        ("login", "WORKBENCH_ALLOW_CODE=1", None, True),
    ],
)
def test_code_needs_the_token_or_both_a_login_and_the_hosts_leave(
    start_server, tmp_path, monkeypatch, command, variable, visitor, trusted
):
    async def load(url):
        tab = await Client.open(url, await log_in(url, "class") if visitor is None else visitor)
        await tab.until(lambda: "view=" in tab.query)
        tab.set("Which sampler?", "Your file")
        await tab.sees("Choose your file|Only a trusted visitor may load")
        assert tab.has("File") == trusted
        if trusted:
            tab.set("File", f"{tmp_path}/mine.py:f")
        await tab.sees("mine.py has no" if trusted else "Only a trusted visitor may load")
        tab.close()

    (tmp_path / "mine.py").write_text(SCRIPT)
    monkeypatch.setenv(*variable.split("="))
    run(load(start_server(command).url))
    assert (tmp_path / "loaded").exists() == trusted


@pytest.mark.browser
def test_under_panel_serve_the_printed_link_makes_a_host_and_goes_no_further(visit, start_server):
    server = start_server("panel", token="")

    async def first_visit():
        """Its Host header must not shape the link."""
        await AsyncHTTPClient().fetch(server.url, headers=REMOTE, request_timeout=120)

    run(first_visit())
    link = server.printed_link()
    token = re.fullmatch(rf"{server.url}\?token=([0-9a-f]{{48}})", link)[1]

    tab = visit(server.guest_url)
    tab.sees("You are a guest.*open the link with the token")
    assert token not in tab.page.content()
    tab.page.close()

    tab = visit(f"{link}&{FILES}", status=None)
    tab.sees(PATH_FIELD)
    tab.page.wait_for_url(lambda url: "token" not in url and "section=" in url)
    tab.page.reload()
    tab.sees(PATH_FIELD)
    with tab.page.expect_download() as download:
        tab.press("HTML report")
    assert token not in Path(download.value.path()).read_text()

    tab.page.goto(f"{server.url}?token=from-an-earlier-start&{FILES}")
    tab.sees(PATH_FIELD)
    tab.page.wait_for_function("!location.search.includes('token')")
    tab.page.reload()
    tab.sees(PATH_FIELD)


@pytest.mark.browser
def test_show_opens_the_link_past_the_password_and_keeps_it_out_of_arguments(
    visit, start_server, tmp_path, monkeypatch
):
    opened = tmp_path / "opened"
    (browser := tmp_path / "browser").write_text(f'#!/bin/sh\necho "$1" > {opened}\n')
    browser.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(browser))
    server = start_server("class", "--show")
    argument = wait_until(lambda: opened.exists() and opened.read_text().strip())
    forwarding = Path(unquote(urlsplit(argument).path))
    assert TOKEN not in argument
    assert forwarding.stat().st_mode & 0o077 == 0

    visit(server.guest_url, status=None).sees("Password")
    tab = visit(argument)
    tab.page.wait_for_url("**view=sampler")
    tab.page.goto(f"{server.url}?{FILES}")
    tab.sees(PATH_FIELD)
    tab.problems[:] = [url for url in tab.problems if not url.startswith((server.url, argument))]
    tab.page.goto("about:blank")
    server.stop()
    assert not forwarding.exists()


def test_a_token_that_could_be_guessed_is_refused(tmp_path):
    done = forked.run("serve", "--port", "0", cwd=tmp_path, env={"WORKBENCH_TOKEN": "short"})
    assert (done.returncode, "16 or more" in done.stderr) == (2, True)
