"""What Timing says of stored profiles, alone and in pairs, to the host and to a guest."""

import json
from contextlib import closing
from urllib.parse import parse_qsl

import pytest

from tests.support import wait_until
from tests.views.test_downloads import parsed
from workbench.core.findings import Finding, Report, Where
from workbench.engine.pool import Engine
from workbench.launching.launch import launches_in
from workbench.reporting.profiled import APART, PHASES
from workbench.reporting.run_keys import run_key
from workbench.reporting.watched import query_of_run
from workbench.runs.entry import read_entry
from workbench.runs.folder import set_shared
from workbench.runs.sources import Source, write_sources
from workbench.views.common import file_browser
from workbench.views.debug.watched import WatchedSection
from workbench.views.export import buttons
from workbench.views.runs.destinations import comparing, opening
from workbench.views.timing.edits import edits
from workbench.views.timing.profiles import ProfileSection
from workbench.watching.folders import new_script_run

LINE = "act(sesame) # <b>"


def stored(root, rates=(100,) * 10, lr="0.1", code=LINE, findings=(), reason="", **changes):
    """A profile of a second for each rate, of which the policy takes 70%."""
    shares = dict(zip(PHASES, (0.1, 0.7, 0.15, 0.05), strict=True))
    arguments, file = ["train.py", "--lr", lr], str(root / "train.py")
    writer = new_script_run(root, "profile", "train.py", arguments, {"seconds": None, "ignore": []})
    data = {
        "run": str(writer.folder),
        "state": "finished",
        "phases": {phase: share * len(rates) for phase, share in shares.items()},
        "apart": dict.fromkeys(APART, 1.0),
        "unit": "environment steps",
        "steps_per_second": sum(rates) / (len(rates) or 1),
        "timeline": [
            {"start": 3 + at, "end": 4 + at, "step": at, "steps_per_second": rate, "phases": shares}
            for at, rate in enumerate(rates)
        ],
        "lines": [{"file": file, "line": 1, "text": code, "seconds": 7.0, "phase": "policy"}],
        "workers": [],
        "device_phases": {},
        "notes": [],
        "trace": "trace.json",
    }
    with closing(writer):
        report = Report(
            "profile", "train.py", "cpu", [*findings], data=data | changes, reason=reason
        )
        writer.write_document("report.json", report.to_dict())
        write_sources(writer.folder, {file: Source("", code)})
        (writer.folder / "trace.json").write_text("{}")
    return writer.folder


@pytest.fixture(scope="module")
def engine():
    with closing(Engine(workers=1)) as engine:
        yield engine


@pytest.fixture
def show(monkeypatch, runs, engine):
    """Opens a section as a link would, and gives its download once that has the words."""

    def download(words, guest=False, kind=ProfileSection, **link):
        for module in (file_browser, buttons):
            monkeypatch.setattr(module, "may_run_code", lambda: not guest)
        section = kind(engine.for_tab(guest))
        for name, value in link.items():
            section.linked[name].value = value if isinstance(value, str) else run_key(value)
        layout, downloads = section.__panel__(), buttons.Downloads(lambda: None)

        def copy():
            section.refresh()
            saved = downloads.html_report("Timing", section, layout, "")
            saved.text = "".join(part.html for part in saved._parts if part)
            return words in saved.text and saved

        return wait_until(copy, seconds=20)

    return download


def test_a_download_has_named_series_with_units_and_the_device(show, runs):
    run = stored(runs, hardware="A made-up card", device_phases=dict.fromkeys(PHASES, 0.5))
    saved = show("100 environment steps a second on A made-up card", run=run)
    rows = parsed(saved.csv().content)
    found = {(r["plot"], r["series"], r["column"], r["unit"]): r["value"] for r in rows}
    assert float(found["Phases over time", "policy", "share", "% of the time"]) == pytest.approx(70)
    assert float(found["Steady state", "policy", "Cost", "ms per environment step"]) == 7
    assert float(found["Steady state", "policy", "GPU busy", "s"]) == 0.5
    assert float(found["Costliest lines", f"train.py:1 {LINE}", "Time", "s"]) == 7
    assert {row["device"] for row in rows} == {"A made-up card"}
    assert all(row["unit"] for row in rows if row["value"])
    assert (len(saved.plots), LINE in saved.text) == (3, False)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rates": (), "reason": "Too short."}, "<b>Inconclusive.</b> Too short."),
        ({"state": "running"}, "<b>Inconclusive.</b> The run was killed"),
        (
            {"state": "failed", "findings": [Finding("script.error", "error", "", "", Where())]},
            "<b>Fail (script.error).</b> Until then: 100 environment steps",
        ),
        ({"timeline": [{}]}, "<b>That run cannot be shown.</b> It is damaged"),
    ],
)
def test_a_profile_that_is_not_whole_says_so(show, runs, changes, words):
    assert "verdict pass" not in show(words, run=stored(runs, **changes)).text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rates": (200,) * 4}, "After is 2 times as fast as Before: 200 against 100"),
        ({"rates": (200,) * 4}, "is in policy, from 7 to 3.5 ms per environment step"),
        ({"rates": (25,) * 10}, "After is 4 times as slow as Before"),
        ({"rates": (90, 150)}, "may be chance"),
        ({"rates": (), "reason": "Too short."}, "Nothing to compare"),
        ({"unit": "updates"}, "Only their shares can be compared"),
        ({"state": "running"}, "is inconclusive. The run was killed"),
        ({"hardware": "A made-up card"}, "They ran on different devices"),
        ({"lr": "0.2"}, '--lr</td><td class="">0.1</td><td class="">0.2'),
        ({"code": "act(x)"}, "+    1  act(x)"),
        ({"timeline": [{}]}, "Not compared"),
    ],
)
def test_two_profiles_from_two_folders_are_compared(show, runs, tmp_path, changes, words):
    before, after = stored(runs), stored(tmp_path / "elsewhere", **changes)
    show(words, run=before, against=after)  # The older one is Before, whichever is shown.


def test_a_guest_sees_only_what_is_shared_and_none_of_its_code(show, engine, runs, tmp_path):
    where, evidence = Where(str(tmp_path / "train.py"), 1), {"source": "sesame"}
    found = [Finding("slow.host-read", "warning", "It waits.", "", where, evidence)]
    before, after = stored(runs), stored(runs, (200,) * 4, "sesame", "sesame", found)
    show("is not yours or shared", guest=True, run=after)
    set_shared(runs, after, True)
    assert "After is" not in show("Not compared", guest=True, run=after, against=before).text
    set_shared(runs, before, True)
    saved = show("2 times as fast", guest=True, run=after, against=before)
    for private in ("sesame", str(tmp_path), "trace.json"):
        assert private not in saved.text + saved.csv().content.decode()
    section = ProfileSection(engine.for_tab(guest=True))
    assert (list(section.linked), section._save) == (["run", "against"], None)


def test_links_lead_to_timing_and_start_nothing(show, runs, tmp_path):
    entries = [read_entry(stored(runs)) for _ in range(2)]
    view, settings, _ = opening(entries[0])
    served = dict(parse_qsl(query_of_run(entries[0].folder, "profile")))
    assert (view, served | {"against": ""}) == ("Timing", {"view": "timing", **settings})
    assert comparing(entries[::-1]).settings["against"] == entries[0].key
    show("is in the Timing tab", kind=WatchedSection, run=entries[0].key)
    (script := tmp_path / "other.py").touch()
    show("Press Start to profile", script=str(script), seconds="5")
    assert launches_in(runs) == []


def test_edits_far_apart_are_all_shown_and_a_rewrite_is_only_counted():
    def shown(lines):
        sides = ({name: Source(name, "\n".join(each))} for name, each in (("a", old), ("b", lines)))
        return json.dumps([part.html for part in edits(*sides)])

    old = [f"x = {number}" for number in range(2000)]
    assert all(word in shown(["top", *old, "end"]) for word in ("1  top", "2002  end"))
    assert "4,000 lines came or went" in shown([f"{line}0.5" for line in old])
