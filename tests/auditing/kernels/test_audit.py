import pytest

from tests.auditing.kernels.support import audit_here, errors
from tests.auditing.kernels.zoo import FAULTS, HEALTHY, SOURCES, written
from workbench.core.errors import SettingError
from workbench.samplers.catalogue import BROKEN_KERNELS, example_source

SLOW = ("block_scan", "warp_rows")  # many threads to a draw
LIMITED = {"own_generator", "fixed_width", "staged", "block_scan"}


@pytest.mark.parametrize("file", HEALTHY)
def test_a_healthy_kernel_passes(tmp_path, file):
    subject, options = written(tmp_path, file)
    report = audit_here(own=subject, draws=1 if file in SLOW else 2_000_000, **options)
    codes = {finding.code for finding in report.findings}
    assert report.verdict == ("inconclusive" if file in SLOW else "pass"), report
    assert codes <= {"audit.power", "kernel.guess", "kernel.limit", "sampler.bad-input"}
    assert ("kernel.limit" in codes) == (file in LIMITED)
    assert ("stream.wide-launch" in report.not_checked) == ("block" not in options)
    assert "sampler.layout" in report.not_checked
    assert "emulating" in report.data["hardware"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gets_its_code_and_its_line(tmp_path, name):
    fault = FAULTS[name]
    subject, options = written(tmp_path, fault.file, fault.right, fault.wrong)
    report = audit_here(own=subject, draws=1, **options)
    finding = report.findings[0]
    assert errors(report) == [fault.code], report
    assert not set(report.checked) & set(report.not_checked)
    assert fault.words in finding.message
    if fault.line:
        path = tmp_path / f"{fault.file}.cu"
        assert finding.where.file == str(path)
        assert fault.line in path.read_text().splitlines()[finding.where.line - 1]


@pytest.mark.parametrize("name", BROKEN_KERNELS)
def test_each_gallery_fault_is_named_first(name):
    assert errors(audit_here(sampler=name)) == [BROKEN_KERNELS[name].code]


def test_the_example_has_nothing_to_warn_of():
    report = audit_here(source=example_source(), draws=2_000_000)
    assert [finding.code for finding in report.findings] == ["kernel.guess", "audit.power"]
    assert report.findings[0].evidence["args"] == "state,probs,actions,threads,k"
    assert {"sampler.chosen-uniforms", "kernel.race"} <= set(report.checked)


def test_a_chosen_uniform_is_given_exactly():
    evidence = audit_here(sampler="uniform-of-one").findings[0].evidence
    assert (evidence["uniform"], evidence["word"]) == (1.0, 2**32 - 1)
    assert evidence["row"][evidence["action"]] == 0


def test_a_tie_at_an_inner_boundary_is_found():
    tie = "if (!row[j] && sum == point && sum < total) { action = j; break; }"
    source = example_source().replace("sum += row[j];", tie + "sum += row[j];")
    evidence = audit_here(source=source).findings[0].evidence
    assert evidence["uniform"] == sum(evidence["row"][: evidence["action"]])


def test_an_overflow_is_a_limit_only_in_a_shape_that_the_audit_chose(tmp_path):
    subject, options = written(tmp_path, "own_generator")
    assert errors(audit_here(own=subject, shape="8,8,9", **options)) == ["kernel.out-of-bounds"]


def test_actions_of_one_byte_limit_the_audit_and_are_no_fault():
    report = audit_here(source=example_source().replace("int* actions", "unsigned char* actions"))
    assert errors(report) == []
    assert "128 actions instead" in str(report)


def test_states_that_nothing_seeds_are_named():
    report = audit_here(own=f"{SOURCES}/flat.cu:pick", args="state,probs,actions,threads,k")
    assert "all zeros" in report.findings[0].message
    assert "--init" in report.findings[0].fix


def test_states_that_nothing_seeds_are_still_named_once_they_move():
    options = {"args": "state,probs,actions,threads,k", "shape": "2,5,4", "draws": 100_000}
    report = audit_here(source=example_source(), **options)
    assert errors(report) == ["stream.duplicate"]
    assert "all zeros" in report.findings[0].message


def test_spare_threads_that_skip_a_barrier_get_a_warning():
    source = example_source().replace("states[i] = state;", "states[i] = state; __syncthreads();")
    report = audit_here(source=source, block=48, shape="8,16,4")
    assert [(f.code, f.severity) for f in report.findings[:1]] == [("kernel.barrier", "warning")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float64"}, "float64 tensor, but 'p' is a float\\*"),
        ({"args": "state,probs,actions,threads"}, "4 roles are given, but pick takes 5"),
        (
            {"args": "state,actions,probs,threads,k"},
            "'out', is a int32\\*, but probs is a tensor of",
        ),
        ({"args": "state,probs,actions,scratch,k"}, "is int32, but scratch is an array"),
        ({"args": "k,probs,actions,threads,k"}, "is a struct\\*, but k is a number"),
        ({"args": "state,probs,actions,thread,k"}, "Did you mean 'threads'"),
        ({"args": "state,probs,actions,0.5,k"}, "cannot hold 0.5"),
        ({"args": "state,probs,scratch,threads,k"}, "must be actions"),
        ({"init": "innit"}, "no kernel 'innit'. It defines: init, pick"),
        ({"block": 2048}, "at most 1,024 threads"),
        ({"block": "many"}, "not a whole number"),
        ({"block": "", "shape": "2,1500,4"}, "flatten the launch"),
        ({"define": "1=2"}, "must be NAME or NAME=VALUE"),
        ({"include": "/no/such/folder"}, "there is no folder"),
    ],
)
def test_arguments_are_checked_before_any_launch(options, message):
    with pytest.raises(SettingError, match=message):
        audit_here(own=f"{SOURCES}/flat.cu:pick", **HEALTHY["flat"][1] | options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / 'my "kernels": é' / "ünï.cu"
    path.parent.mkdir()
    (path.parent / "near by.h").write_bytes("// °\r\n#define NOTHING nullptr\r\n".encode("latin-1"))
    text = '#include "near by.h"  // µ\n' + example_source().replace("probs + i * k", "NOTHING")
    path.write_text(text, encoding=encoding, newline="\r\n")
    finding = audit_here(own=f"{path}:sample").findings[0]
    assert (finding.code, finding.where.file, finding.where.line) == ("kernel.crash", str(path), 14)
