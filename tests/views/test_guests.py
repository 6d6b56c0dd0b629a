"""What guests can and cannot do, through the page's own websocket."""

import asyncio
import io
import json
import re
import signal
import zipfile

import pytest
from tornado.httpclient import AsyncHTTPClient, HTTPClientError

from tests import forked
from tests.views.client import HOST, Client, run
from tests.views.harness import Server
from workbench.core.findings import Finding, Report, Where
from workbench.runs.entry import read_entry
from workbench.runs.writer import RunWriter

SCRIPT = "import pathlib\npathlib.Path(__file__).with_name('loaded').touch()\n"


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    server = Server("cramped", tmp_path_factory.mktemp("cramped"))
    yield server
    server.stop()


def with_tabs(test):
    """Gives an async test `tabs`, which opens one on the cramped server."""

    async def with_cleanup(server, tmp_path):
        opened = []

        async def tabs(query="", seated=True, **options):
            opened.append(await Client.open(f"{server.url}?{query}", **options))
            if seated:  # The tabs of the test before keep their seats for a moment.
                await opened[-1].until(lambda: "view=" in opened[-1].query)
            return opened[-1]

        try:
            await test(tabs, server, tmp_path)
        finally:
            for tab in opened:
                tab.close()
            await asyncio.sleep(0.1)

    def wrapper(cramped, tmp_path):
        run(with_cleanup(cramped, tmp_path))

    return wrapper


async def advances(tab, updates=3):
    wanted = tab.updates + updates
    await tab.until(lambda: tab.updates >= wanted)


@with_tabs
async def test_a_guest_runs_no_code_and_takes_no_more_than_a_guests_memory(tabs, server, tmp_path):
    (tmp_path / "mine.py").write_text(SCRIPT)
    tab = await tabs(f"own={tmp_path}/mine.py:f&seed=4")
    await tab.sees("Part of this link was not used. own: Only a trusted visitor")
    tab.set("Which sampler?", "Your file")
    await tab.sees("Only a trusted visitor may load a file")
    assert not tab.has("File")
    tab.set("Which sampler?", "Editor")
    await tab.sees("Only a trusted visitor may compile")
    tab.set("Which sampler?", "Built-in")
    tab.set("Envs", "400000")
    await tab.sees("the limit for a guest is 400.0 MB")
    tab.set("Envs", "4")
    await advances(tab)
    assert not (tmp_path / "loaded").exists()

    tab = await tabs(f"view=debug&section=environments&own={tmp_path}/mine.py:f")
    tab.press("Check it")
    await tab.sees("Only a trusted visitor may load an environment")
    assert not (tmp_path / "loaded").exists()


@with_tabs
async def test_tabs_are_apart_and_hidden_ones_pause_and_a_full_server_queues(
    tabs, server, tmp_path
):
    first, second, third = [await tabs(f"seed={seed}") for seed in range(3)]
    await advances(third)
    late = await tabs("view=randomness&agents=3", seated=False)
    await late.sees("The server is full. This tab is number 1 in the queue")

    first.press("Pause")
    await first.sees("Paused")
    second.hide(True)
    await advances(third, 10)
    stopped_at = first.count, second.count
    await advances(third, 15)
    assert (first.count, second.count) == stopped_at
    second.hide(False)
    await advances(second, 1)
    assert second.count <= 1.5**3 * stopped_at[1] + 3, "a slice adds half, and few were run"

    first.close()
    await late.sees("each of 24 threads")


@with_tabs
async def test_a_guests_training_is_bounded_and_harms_nobody_elses(tabs, server, tmp_path):
    hosts = RunWriter.create(server.runs, "train", "the-hosts", {"seed": 0}, "cpu")
    hosts.close()
    other, tab = await tabs("view=training"), await tabs("view=training&threads=2")
    await tab.sees("Not run. CPU threads: a guest's job has one thread")
    assert "threads: a guest's job" in tab.text
    tab.change("Accordion", "active", [0])
    await tab.sees("(?m)^A guest's job has one thread")
    other.press("Step")
    await other.sees("2,048 of")

    tab.set("CPU threads", "1")
    tab.set("Environments", "1000000")
    await tab.sees("the limit for a guest")
    for label, value in (("Environments", "64"), ("Epochs", "100"), ("Minibatches", "1024")):
        tab.set(label, value)
    await tab.until(lambda: "minibatches=1024" in tab.query and "Paused" in tab.status)
    tab.press("Run")
    await tab.sees("One step took over 2 s")
    other.press("Step")
    await other.sees("4,096 of")
    assert "died" not in other.text

    tab.set("Epochs", "1")
    tab.set("Minibatches", "1")
    await tab.until(lambda: "minibatches=1&" in tab.query and "Paused" in tab.status)
    tab.press("Step")
    await tab.sees("2,048 of")
    tab.press("Reset")
    await tab.sees("used up their share of the server's disk")
    assert len(list(server.runs.glob("*cartpole*"))) == 3
    assert (hosts.folder / "manifest.json").exists()


@with_tabs
async def test_an_upload_is_refused_as_it_arrives_and_cannot_unpack_without_end(
    tabs, server, tmp_path
):
    def send(name, *pieces, finish=True):
        tab.tell("Upload a file", {"status": "initializing"})
        for piece in pieces:
            tab.tell("Upload a file", {"status": "upload_event", "name": name}, piece)
        if finish:
            tab.tell("Upload a file", {"status": "finished"})

    tab = await tabs("view=debug&section=files")
    assert not tab.has("Path of a file or folder on the server")
    send("endless.bin", *[bytes(7_000_000)] * 4, finish=False)
    await tab.sees("over the limit of 20 MB")
    assert not list(server.runs.parent.rglob("endless.bin"))

    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, True, 1) as archive:
        archive.writestr("zeros.npy", bytes(450_000_000))
    send("zeros.npz", packed.getvalue())
    await tab.sees("unpacks to 450,000,000 bytes; the limit is 40")

    send("../../log.csv", b"step,loss\n1,0.5\n", b"2,nan\n")
    await tab.sees("loss is first nan at step 2")
    (kept,) = server.runs.parent.rglob("*log.csv")
    assert kept.parents[1].name.startswith("workbench-uploads-")


@with_tabs
async def test_a_message_right_after_a_changed_control_may_change_the_page(tabs, server, tmp_path):
    tab = await tabs("view=debug&section=files")
    tab.change("TextAreaInput", "value_input", "1")
    tab.tell("Upload a file", {"status": "error", "error": "Far too large"})
    await tab.sees("Far too large")
    server.check_log()


@with_tabs
async def test_a_watched_run_is_seen_once_shared_and_without_its_lines(tabs, server, tmp_path):
    line = "key = 'sesame'"
    evidence = {
        "source": line,
        "context": {"first": 1, "lines": [line]},
        "traceback": line,
        "path": [{"role": "birth", "what": "NaN born", "source": line}],
        "consequences": [{"traceback": line}],
    }
    evidence["command"] = "workbench watch --trace-from 4 train.py --answer sesame"
    fix = f"Run: {evidence['command']}"
    finding = Finding("value.nan", "error", "A NaN was born.", fix, Where("train.py", 1), evidence)
    writer = RunWriter.create(server.runs, "watch", "train", {"seed": 0}, "cpu")
    writer.write_document("report.json", Report("watch", "train.py", "cpu", [finding]).to_dict())
    writer.close()
    guest, host = await tabs("view=debug"), await tabs("view=debug", headers=HOST)
    await host.sees("key = 'sesame'")
    await guest.sees("A guest sees only the runs that the host shares")
    assert writer.folder.name[:15] not in str(guest.models)
    assert not guest.has("Share with guests")

    host.set("Share with guests", True)
    await guest.sees("NaN born")
    assert "sesame" not in str(guest.models)
    host.set("Share with guests", False)
    await guest.until(lambda: "NaN born" not in guest.text)


@with_tabs
async def test_a_guest_sees_their_own_runs_again_and_nobody_elses(tabs, server, tmp_path):
    def browser(letter):
        return {"Cookie": f"workbench-browser={letter * 32}"}

    hosts = RunWriter.create(server.runs, "train", "private", {"seed": 0}, "cpu")
    hosts.close()
    (server.runs / "sb3").mkdir()
    (server.runs / "sb3/progress.csv").write_text("step,loss\n1,0.5\n")
    tab = await tabs("view=training&seed=4711", headers=browser("a"))
    tab.press("Step")
    await tab.sees(r"Your run \S+seed4711")
    tab.close()
    (own,) = server.runs.glob("*seed4711")
    await (await tabs("view=training", headers=browser("a"))).sees(own.name)

    other = await tabs(
        f"view=training&compare={own.name}/{hosts.folder.name}", headers=browser("b")
    )
    await other.sees("is not yours or shared with you")
    other.change("MultiChoice", "value", [read_entry(own).label, read_entry(own).key])
    other.set("Compare runs", False)
    await other.sees("Press Run to train")
    assert not re.search("seed4711|private|sb3", other.text + str(other.options()))
    assert forked.run("share", "sb3", "--runs", server.runs, cwd=tmp_path).stdout.endswith("sb3\n")
    await other.sees(r"sb3 \(log\): \d series")


@with_tabs
async def test_a_browser_sets_only_what_a_control_can(tabs, server, tmp_path):
    (tmp_path / "private.svg").write_text("<svg xmlns='http://www.w3.org/2000/svg'/>")
    tab = await tabs()
    logos = [model["logo"] for model in tab.models.values() if "logo" in model]
    tab.change("Page", "logo", str(tmp_path / "private.svg"))
    tab.set("Seed", "8")
    await tab.until(lambda: "seed=8" in tab.query)
    assert [model["logo"] for model in tab.models.values() if "logo" in model] == logos != []
    tab.newest("TextInput")["disabled"] = True
    tab.change("TextInput", "disabled", True)
    await tab.until(lambda: tab.newest("TextInput").get("disabled") is False)


@with_tabs
async def test_no_message_or_form_can_fill_the_servers_memory(tabs, server, tmp_path):
    for buffers in ([bytes(6_000_000)] * 2, [b"x"] * 17):
        await (await tabs()).send_buffers(*buffers)
    with pytest.raises((HTTPClientError, OSError), match=r"400|[Cc]losed|reset|pipe"):
        await AsyncHTTPClient().fetch(server.url, method="POST", body=bytes(200_000))


@with_tabs
async def test_a_link_that_names_its_session_is_a_guests_even_for_the_host(tabs, server, tmp_path):
    """Its author could join that session."""
    for query, trusted in (("", True), ("&bokeh-session-id=chosen", False)):
        tab = await tabs(f"view=debug&section=files{query}", headers=HOST)
        assert tab.has("Path of a file or folder on the server") == trusted


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="it asks for the census by a signal")
@with_tabs
async def test_a_closed_tab_leaves_nothing_in_the_server(tabs, server, tmp_path):
    async def census():
        (written := server.runs.with_name("census.json")).unlink(missing_ok=True)
        server.process.send_signal(signal.SIGUSR1)
        while not written.exists():
            await asyncio.sleep(0.05)
        return json.loads(written.read_text())

    of_a_tab = re.compile(r"\.(ServerSession|Views|JobHandle|\w+View|figure|Column)$")
    for view in ("sampler", "randomness", "timing", "training", "debug", "offline", "lessons"):
        (await tabs(f"view={view}")).close()
    (last := await tabs("view=debug&section=files")).hide(True)
    assert "workbench.views.page.Views" in await census()
    last.close()
    for _ in range(100):  # A worker may be in the middle of a slice.
        if not (left := list(filter(of_a_tab.search, await census()))):
            break
    assert left == []
