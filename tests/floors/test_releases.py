"""What must hold on every release of Python and torch. `test_lowest.py` repeats it on old ones."""

import ast
import copy
import importlib
import subprocess
import sys

import pytest
import torch

import workbench
from workbench.core.locks import FileLock, may_be_held
from workbench.watching import session
from workbench.watching.imports import after_import
from workbench.watching.instances import instances_of
from workbench.watching.positions import span_of


def test_a_detach_and_an_index_leave_the_same_tape():
    with workbench.watch():
        table = torch.ones(2, 3, requires_grad=True)
        result = torch.nn.functional.softplus(table.detach()[:, 0])
        tape = session.current._torch.tracing.tracer.tape
        made = [entry.op for entry in tape.ancestry(result)]
    assert [op.name for op in made[-3:]] == ["detach", "select", "softplus"]
    assert made[-1].pointwise


@pytest.mark.parametrize(
    ("source", "failing"),
    [
        ("total = abs(one) + len(one) + abs(two)", "len(one)"),
        ("total = one * two + one / (two - 2)", "one / (two - 2)"),
        ("rows[0] = rows[0] + rows[two]", "rows[two]"),
        ("rows[two] = rows[0]", "rows[two]"),
        ("total = max(\n    one,\n    rows,\n)", "max(\n    one,\n    rows,\n)"),
    ],
)
def test_the_failing_expression_is_found(source, failing):
    with pytest.raises((TypeError, IndexError, ZeroDivisionError)) as raised:
        exec(source, {"one": 1, "two": 2, "rows": [0]})
    (first, start), (last, end) = span_of(raised.tb.tb_next, ast.parse(source))
    place = ast.Pass(lineno=first, col_offset=start, end_lineno=last, end_col_offset=end)
    assert ast.get_source_segment(source, place) == failing


def test_a_copy_of_a_sampler_goes_on_like_its_original():
    sampler, logits = workbench.Sampler(seed=1), torch.zeros(64, 4)
    twin = copy.deepcopy(sampler)
    compiled = torch.compile(lambda values: sampler.sample(values) + 0, backend="eager")
    assert torch.equal(compiled(logits.softmax(1)), twin.sample(logits.softmax(1)))


def test_a_hook_runs_once_after_the_import_and_the_module_sees_its_own_loader(
    tmp_path, monkeypatch
):
    (tmp_path / "late_module.py").write_text("LOADER = type(__loader__).__name__")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    after_import("late_module", lambda module: seen.append(module.LOADER))
    assert importlib.util.find_spec("late_module").loader.get_source("late_module")
    assert (seen, "late_module" in sys.modules) == ([], False)
    importlib.reload(importlib.import_module("late_module"))
    del sys.modules["late_module"]
    assert seen == ["SourceFileLoader"]


def test_a_lock_keeps_out_the_library_that_earlier_releases_used(tmp_path):
    take = f"import filelock; filelock.FileLock({str(tmp_path / 'lock')!r}).acquire(timeout=0)"
    lock = FileLock(tmp_path / "lock")
    assert lock.acquire(timeout=0)
    assert may_be_held(tmp_path / "lock")
    assert not FileLock(tmp_path / "lock").acquire(timeout=0)
    assert b"Timeout" in subprocess.run([sys.executable, "-c", take], capture_output=True).stderr
    lock.release()
    assert not may_be_held(tmp_path / "lock")


def test_a_search_of_all_objects_runs_no_audit_hook():
    """Each would let another thread run, and filelock, which torch imports, installs one."""
    script = (
        f"import sys, threading; from {instances_of.__module__} import instances_of; seen = []\n"
        "sys.addaudithook(lambda event, _: seen.append(event))\n"
        "print(len(instances_of({type(threading.current_thread())})), *seen)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["1", "gc.get_objects"]
