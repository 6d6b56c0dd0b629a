"""A mystery's fault is really there, and nothing that a browser would get names it."""

from contextlib import closing

from bokeh.document import Document

from tests.support import wait_until
from workbench.engine.pool import Engine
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
        assert view._button.disabled
        sent = str(document.to_json(deferred=False))
        for secret in (fault, code, BROKEN[fault].wrong, mystery.TELLS[fault], "987654321"):
            assert secret not in sent
        view._view.value = "Frequencies"  # where this fault's tell is not
        view._choices.value = list(mystery.TELLS).index(fault)
        view._button.clicks += 1
        assert view._view.value == "Streams"
        view.refresh()
        sent = str(document.to_json(deferred=False))
        for answer in ("Right: the state is not stored.", code, BROKEN[fault].wrong):
            assert answer in sent
