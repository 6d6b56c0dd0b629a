"""A mystery's fault is really there, and nothing that a browser would get names it."""

from contextlib import closing

import pytest
from bokeh.document import Document

from tests.support import wait_until
from workbench.cuda.devices import choose_device
from workbench.engine.pool import Engine
from workbench.lessons.experiments import corridor
from workbench.lessons.experiments.settings import CorridorSettings
from workbench.samplers.catalogue import BROKEN
from workbench.views.lessons import mystery


def test_a_fault_is_hidden_until_the_diagnosis(monkeypatch):
    fault, code = "frozen-stream", BROKEN["frozen-stream"].code
    monkeypatch.setattr(mystery.secrets, "choice", lambda faults: fault)
    monkeypatch.setattr(mystery.secrets, "randbits", lambda bits: 987654321)
    with closing(Engine(workers=1)) as engine:
        view, document = mystery.SamplerMystery(engine), Document()
        for part in (view.side, view.main):
            document.add_root(part.get_root(document))
        view._view.value = "Streams"

        def found():
            view.refresh()
            snapshot = view._experiments["Streams"].status.snapshot
            return snapshot and code in [finding.code for finding in snapshot.report.findings]

        wait_until(found)
        assert not view.actions()["onward"].enabled
        sent = str(document.to_json(deferred=False))
        for secret in (fault, code, BROKEN[fault].wrong, mystery.TELLS[fault], "987654321"):
            assert secret not in sent
        view._view.value = "Frequencies"  # where this fault's tell is not
        view._choices.value = list(mystery.TELLS).index(fault)
        view.actions()["onward"].act()
        assert view._view.value == "Streams"
        view.refresh()
        sent = str(document.to_json(deferred=False))
        for answer in ("Right: the state is not stored.", code, BROKEN[fault].wrong):
            assert answer in sent


def test_a_script_and_its_findings_are_hidden_until_the_diagnosis(monkeypatch):
    monkeypatch.setattr(mystery.secrets, "choice", lambda faults: "inverted")
    monkeypatch.setattr(mystery.secrets, "randbits", lambda bits: 987654321)
    with closing(Engine(workers=1)) as engine:
        view, document = mystery.ScriptMystery(engine), Document()
        document.add_root(view.main.get_root(document))

        def sent():
            view.refresh()
            return str(document.to_json(deferred=False))

        wait_until(lambda: view.refresh() or view._experiments["Script"].measures)
        answers = ("value.target", "inverted", "ended * best", "What your script does")
        before = sent()
        assert "what the buffer holds" in before
        assert not [secret for secret in (*answers, "987654321") if secret in before]
        view._choices.value = 0
        view.actions()["onward"].act()
        after = sent()
        assert all(answer in after for answer in answers)


@pytest.mark.parametrize(
    ("fault", "slip", "line"),
    [
        ("unmasked", "mask-missing", "target ="),
        ("timed-out", "time-limit", "target ="),
        ("present", "present-state", "target ="),
        ("moved-first", "next-as-state", "buffer.append"),
        ("chosen-first", "shifted", "buffer.append"),
    ],
)
def test_a_script_fault_spoils_the_values_and_is_blamed_on_its_line(fault, slip, line):
    settings = CorridorSettings.from_values(mystery.SCRIPT_FAULTS[fault].settings | {"seed": 7})
    outcome = corridor.run(settings, choose_device("cpu")[0])
    (finding,) = outcome.report.findings
    assert (finding.evidence["slip"], outcome.measures["error"] > 0.1) == (slip, True)
    assert finding.evidence["source"].startswith(line)
