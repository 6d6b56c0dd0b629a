"""The chooser and the file browser, without a browser."""

import os
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from bokeh.document import Document
from hypothesis import given
from hypothesis import strategies as st
from panel.io.state import set_curdoc

from tests.runs.made_up import make_run
from tests.support import SEEDED, wait_until
from tests.views.client import run
from workbench.auditing.live import RandomnessJob, SamplerJob
from workbench.core.errors import InputError
from workbench.engine.pool import Engine
from workbench.runs.follower import RunFollower
from workbench.samplers.catalogue import GALLERY, SHOWN_LIVE, example_source
from workbench.samplers.settings import OPTIONS, DrawSettings, RandomnessSettings, SamplerSettings
from workbench.views.chooser.draft import TEXT_KEY, Draft
from workbench.views.chooser.drawing import unseen_fault
from workbench.views.chooser.own_file import split_subject
from workbench.views.chooser.save_as import save_text
from workbench.views.common import file_browser
from workbench.views.common.browser_store import BrowserStore
from workbench.views.common.file_browser import FileBrowser, list_folder, typed_path
from workbench.views.randomness import RandomnessView
from workbench.views.sampler import SamplerView
from workbench.views.timing.race import TimingView
from workbench.views.training.verdicts import describe_training

HANGS = "import pathlib, time\npathlib.Path(__file__).with_name('hung').touch()\ntime.sleep(3000)\n"


@pytest.fixture(scope="module")
def engine():
    with closing(Engine(workers=2)) as engine:
        yield engine


@pytest.fixture
def view(engine, monkeypatch):
    """A trusted visitor's Sampler view, which is running."""
    for module in ("common.form", "common.file_browser", "chooser.controls"):
        monkeypatch.setattr(f"workbench.views.{module}.may_run_code", lambda: True)
    with set_curdoc(Document()), closing(SamplerView(engine)) as view:
        view.refresh()
        view.job.run()
        yield view


def says(view, words):
    def verdict():
        view.refresh()
        return words in " ".join(view.verdict_now(view.job.status))

    wait_until(verdict)


@SEEDED
@given(
    name=st.from_regex(r"[a-zé][a-zé '%]{0,8}\.py", fullmatch=True),
    around=st.sampled_from(["{}", '"{}"', " '{}'\n", "“{}”", "`{}`"]),
    function=st.sampled_from(["", "agent.act", "rl::draw<{k}>"]),
)
def test_a_pasted_path_is_the_path(name, around, function):
    path = Path.home() / "my code" / name
    assert typed_path(path.as_uri()) == path
    for spelt in (str(path), f"~/my code/{name}", str(path).replace(" ", "\\ ")):
        colon = f":{function}" * bool(function)
        for text in (around.format(spelt + colon), around.format(spelt).strip() + colon):
            file, found = split_subject(text)
            assert (typed_path(file), found) == (path, function)


def test_a_folder_is_listed_by_kind_and_within_limits(tmp_path, monkeypatch):
    def listed(folder=tmp_path, part="", every=False):
        found = list_folder(folder, (".py",), part, every)
        return [entry["name"] for entry in found["entries"]], found["remark"]

    for name in ("b.py", "A.PY", "notes.txt", ".hidden.py", os.fsdecode(b"\xff.py")):
        (tmp_path / name).touch()
    (tmp_path / "big").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    assert listed() == (["A.PY", "b.py", "big"], "")
    assert listed(every=True)[0] == [".hidden.py", "A.PY", "b.py", "loop", "notes.txt", "big"]
    assert listed(tmp_path / "big") == ([], "There are no .py files or folders here.")
    assert listed(tmp_path / "gone")[1].startswith("This folder cannot be read: No such file")
    for number in range(300):
        (tmp_path / f"big/{number}.py").touch()
    assert listed(tmp_path / "big")[1].startswith("These are 200 of 300.")
    assert listed(tmp_path / "big", "299") == (["299.py"], "")
    monkeypatch.setattr(file_browser, "MAX_SCANNED", 50)
    assert listed(tmp_path / "big")[1].startswith("Only 50 entries were read.")


def test_a_guest_gets_no_listing_and_names_no_file(tmp_path):
    browser = FileBrowser("File")  # With no request, nobody is trusted.
    browser.field.value = str(tmp_path)
    run(browser._receive(SimpleNamespace(data={"folder": str(tmp_path)})))
    assert (browser.path, browser._list.listing) == (None, {})


def test_saving_replaces_another_text_only_when_told_to(tmp_path):
    path = tmp_path / "kernel.cu"
    assert [save_text(path, text, False) for text in ("é", "é", "new")] == [True, True, False]
    assert path.read_text() == "é"
    assert save_text(path, "new", True)
    assert path.read_text() == "new"
    for wrong, message in ((tmp_path, "not a file"), (tmp_path / "no/k.cu", "no folder")):
        with pytest.raises(InputError, match=message):
            save_text(wrong, "", True)


def test_neither_a_link_nor_another_browser_tab_costs_the_typed_text():
    def reloaded(link=""):
        draft = Draft()
        if link:
            draft.take_from_link(link)
        draft.follow(store)
        return draft

    store = BrowserStore()
    store.loaded = True
    draft = reloaded()
    draft.compiled = "compiled"
    draft.follow(store)
    store.put(TEXT_KEY, "typed")
    assert (reloaded("compiled").text, reloaded().compiled) == ("typed", "compiled")
    draft = reloaded("a friend's")
    assert (draft.text, draft.compiled, draft.earlier) == ("a friend's", "a friend's", "typed")
    draft.type("mine")
    store.put(TEXT_KEY, "the other tab's")
    draft.follow(store)
    assert (draft.text, reloaded().text, reloaded().earlier) == ("mine", "the other tab's", "mine")


@pytest.mark.parametrize(
    ("subject", "options"),
    [
        ({"sampler": "workbench"}, ""),
        ({"sampler": "null-pointer"}, ""),
        ({"sampler": "gaussian"}, ""),
        ({"sampler": "tanh"}, "low high"),
        ({"sampler": "ou"}, "theta dt"),
        ({"own": str(Path(__file__).parents[2] / "Makefile")}, ""),
        ({"own": "a.py:f"}, "kind dtype logits mask temperature top_k top_p min_p numpy timeout"),
        ({"own": "a.py:f", "kind": "ou"}, "kind dtype std low high theta dt numpy timeout"),
        (
            {"own": "a.cu:f"},
            "kind dtype logits temperature top_k top_p min_p "
            "args init init_args include define block grid shared timeout",
        ),
    ],
)
def test_each_sampler_has_its_own_options(subject, options):
    assert DrawSettings.from_values(subject).applicable_options == tuple(options.split())


def test_a_hidden_option_has_no_effect_and_comes_back_with_its_sampler(view, engine):
    def given():
        view.refresh()
        asked = view.form.asked
        return asked.as_flags(OPTIONS), view.form.is_refused

    view.form.fill({"sampler": "gaussian", "low": 0, "theta": 0.5, "logits": True})  # as a link
    assert given() == ([], False)
    view.form.fill({"sampler": "tanh"})
    assert given() == (["--low=0.0"], False)
    view.form.widgets["high"].value = "nonsense"
    assert given() == (["--low=0.0"], True)
    view.form.fill({"sampler": "ou"})
    assert given() == (["--theta=0.5"], False)
    view.form.fill({"own": "a.py:f"})  # once the link is trusted
    assert given() == (["--logits"], False)
    for kind in (RandomnessView, TimingView):
        with closing(kind(engine)) as other:
            other.refresh()
        assert (other.form.asked.own, other.form.asked.logits) == (view.form.asked.own, True)


def test_what_cannot_be_emulated_is_inconclusive_and_named(view, tmp_path):
    path = tmp_path / "graphed.py"
    path.write_text("import torch\ndef f(p):\n    p.cuda()\n    torch.cuda.get_rng_state()\n")
    view.form.fill({"own": f"{path}:f", "device": "cpu"})
    says(view, "Inconclusive.")
    says(view, "cannot be emulated")
    assert "cannot be emulated" in view.record().report.reason


def test_the_next_choice_or_save_runs_after_a_crash_a_hang_or_a_refusal(view, tmp_path, caplog):
    for broken, code in (("null-pointer", "kernel.crash"), ("endless-loop", "kernel.hang")):
        view.form.fill({"sampler": broken})
        says(view, code)
        view.form.fill({"sampler": "workbench"})
        says(view, "Sampler: `workbench`")
        assert view.job.status.state == "running"

    header, kernel = tmp_path / "last.cuh", tmp_path / "my.cu"
    header.write_text("#error not yet\n")
    kernel.write_text('#include "last.cuh"\n' + example_source().replace("= action;", "= LAST;"))
    view.form.fill({"own": str(kernel)})
    says(view, "not yet")
    header.write_text("#define LAST k\n")
    says(view, "sampler.out-of-range")

    (mine := tmp_path / "mine.py").write_text(HANGS)
    view.form.fill({"own": f"{mine}:draw", "timeout": 3000})
    wait_until(lambda: view.refresh() or (tmp_path / "hung").exists())
    mine.write_text("import os\nos.abort()\n")
    says(view, "ended its process")
    assert "died (signal 9)" not in caplog.text  # The engine itself ended the one that hung.
    mine.write_text("def draw(probs):\n    return probs.argmax(-1)\n")
    says(view, "sampler.bias")


@pytest.mark.parametrize("name", GALLERY)
@pytest.mark.parametrize(
    ("kind", "settings"), [(SamplerJob, SamplerSettings), (RandomnessJob, RandomnessSettings)]
)
def test_a_broken_sampler_fails_live_or_says_where_it_does(name, kind, settings, monkeypatch):
    monkeypatch.setattr("workbench.auditing.live.SLICE_SECONDS", 1000)  # The draws are then seeded.
    with closing(kind(settings(sampler=name))) as job:
        # The slowest fault that shows needs 1,599 draws.
        while (report := job.snapshot().report).verdict != "fail" and job.draws < 2000:
            assert unseen_fault(report)[0].startswith("Broken, but")
            job.advance()
    assert (report.verdict == "fail") == (name in SHOWN_LIVE[report.command])
    if report.verdict != "fail":
        is_shown = any(name in shown for shown in SHOWN_LIVE.values())
        assert ("only the full audit" in unseen_fault(report)[0]) != is_shown


@pytest.mark.parametrize(("sampler", "tone"), [("plain", "pass"), ("ignores-strides", "warn")])
def test_a_training_run_with_a_broken_sampler_is_not_green(runs, sampler, tone):
    verdict = describe_training(RunFollower(make_run(runs, 0, sampler=sampler)))
    assert (verdict[0], "only in the full audit" in verdict[2]) == (tone, tone == "warn")
