import numpy as np
import pytest
import torch
from scipy.io import FortranFile
from scipy.ndimage import gaussian_filter

import workbench
from tests.inspecting.dumps import GDB_DUMP
from tests.inspecting.helpers import codes, inspect_text
from workbench.core.errors import InputError
from workbench.formats.elements import Element
from workbench.formats.stored import in_memory
from workbench.inspecting.arrays.check import check_array

RNG = np.random.default_rng(0)
N = 1200
NODES = RNG.normal(size=(N // 3, 3)) * [0.01, 0.05, 0.001] + [0.4, -1.9, 0.02]
DATA = {
    "normal": RNG.normal(size=N),
    "small": RNG.normal(size=N) / 50,
    "nodes": NODES.ravel(),
    "uniform": RNG.random(N),
    "counts": np.arange(float(N)),
    "flags": (RNG.random(N) < 0.3) * 1.0,
    "upcast": RNG.normal(size=N).astype("f4").astype("f8"),
}
HONEST = DATA | {
    "wide": 10 ** RNG.uniform(-30, 30, N) * RNG.choice([-1, 1], N),
    "log-normal": np.exp(RNG.normal(size=N) * 10),
    "one-hot": np.eye(4)[RNG.integers(4, size=N // 4)].ravel(),
    "one-hot pairs": np.tile([0.0, 1.0], N // 2),
    "softmax": torch.tensor(RNG.normal(size=(N // 4, 4)) * 12).softmax(-1).numpy().ravel(),
    "second moments": (RNG.normal(size=N) * 1e-9) ** 2,
    "masked": np.where(RNG.random(N) < 0.3, -1e30, 0),
    "timestamps": 1.7e9 + RNG.random(N).cumsum(),
    "a zero column": np.c_[np.zeros(N // 2), RNG.integers(0, 6, N // 2)].ravel(),
    "a wide column": np.c_[10 ** RNG.uniform(-25, 25, N // 2), RNG.normal(size=N // 2)].ravel(),
    "halving": 0.5 ** np.arange(N),
    "two modes": RNG.choice([-1, 1], N) + RNG.normal(size=N) / 10,
}


def encoded(values, dtype):
    if dtype == "bfloat16":
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy().tobytes()
    with np.errstate(over="ignore"):
        return values.astype(dtype).tobytes()


def misreadings(content, dtype):
    element = Element.named(dtype)
    findings = check_array("x", in_memory(element.from_bytes(content), element)).findings
    return [finding for finding in findings if finding.code.startswith("bytes.")]


@pytest.mark.parametrize(
    ("true", "read_as", "kinds"),
    [
        ("float64", "float32", DATA),
        ("float32", "float64", DATA),
        (">f4", "float32", DATA),
        (">f8", "float64", DATA),
        ("float32", "int32", DATA),
        ("float64", "int32", DATA),
        ("float64", "int64", DATA),
        ("float32", "int64", DATA),
        ("float16", "bfloat16", ["normal", "small", "uniform"]),
        ("bfloat16", "float16", ["normal", "small", "uniform"]),
        ("int32", "float32", ["counts", "flags"]),
        ("int64", "float64", ["counts", "flags"]),
        ("int64", "float32", ["counts", "flags"]),
        (">i4", "int32", ["counts", "flags"]),
    ],
)
def test_misread_bytes_are_shown_as_they_should_be(true, read_as, kinds):
    element = Element.named(true)
    for kind in kinds:
        [found] = misreadings(encoded(DATA[kind], true), read_as)
        assert found.code == ("bytes.order" if true[0] == ">" else "bytes.dtype"), kind
        assert found.evidence["dtype"] == element.name, kind
        assert found.evidence["values"] == pytest.approx(DATA[kind][:8], rel=0.01, abs=1e-4), kind


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_honest_floats_are_not_accused(dtype):
    for kind, values in HONEST.items():
        for count in (8, 100, N):
            assert misreadings(encoded(values[:count], dtype), dtype) == [], (kind, count)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_honest_integers_are_not_accused(dtype):
    limit = np.iinfo(dtype).max
    counters = [10**9 + np.arange(N) * 1000, np.arange(100) << 22]
    for values in (RNG.integers(-limit, limit, N), RNG.choice([0, -1, limit], N), *counters):
        assert misreadings(encoded(values, dtype), dtype) == []


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_unsorted_ids_near_a_billion_are_not_accused(dtype):
    rng = np.random.default_rng(0)
    for values in (
        10**9 + rng.integers(1000, size=20),
        1_100_000_000 + rng.integers(10**7, size=N),
        rng.integers(9 * 10**8, 12 * 10**8, N),
        rng.normal(1.03e9, 3e7, N),
        1e9 + rng.exponential(3e7, N),
        1e9 + rng.integers(10**5, size=(N, 2)) + [0, 5e7],
        np.c_[rng.integers(2**31, size=N), rng.integers(10**9, 11 * 10**8, N)],
    ):
        assert misreadings(encoded(values, dtype), dtype) == []
    few = rng.integers(1_023_400_000, 1_023_900_000, 20)
    assert [f.severity for f in misreadings(encoded(few, dtype), dtype)] == ["warning"]


def test_unsigned_multiples_of_2_to_the_24_are_no_error():
    assert misreadings(encoded(np.arange(100) << 24, "uint32"), "uint32") == []
    [found] = misreadings(encoded(np.arange(100) % 4, ">u4"), "uint32")
    assert (found.code, found.severity) == ("bytes.order", "warning")


def test_a_nan_that_comes_from_a_misreading_is_not_reported_as_one(tmp_path):
    misread = RNG.normal(size=(2000, 2)).view("f4")
    assert np.isnan(misread).any()
    np.save(tmp_path / "x.npy", misread)
    assert codes(workbench.inspect(tmp_path / "x.npy")) == ["bytes.dtype"]
    np.savetxt(tmp_path / "x.csv", NODES.view("f4"), delimiter=",")
    assert codes(workbench.inspect(tmp_path / "x.csv")) == ["bytes.dtype"]


def test_layout(tmp_path):
    x, y = np.meshgrid(np.linspace(0, 3, 48), np.linspace(0, 4, 64))
    scales = RNG.normal(size=(500, 4)) * [1, 100, 0.01, 10]
    for array in (NODES, NODES.T, np.sin(x) * np.cos(y), scales, RNG.normal(size=(30, 7))):
        shape, has_structure = array.shape, array.shape != (30, 7)
        assert codes(inspect_text(tmp_path, array.tobytes(), dtype="f8", shape=shape)) == []
        columns = array.tobytes("F")
        assert codes(inspect_text(tmp_path, columns, dtype="f8", shape=shape, order="F")) == []
        report = inspect_text(tmp_path, columns, dtype="f8", shape=shape)
        assert codes(report, "warning") == ["bytes.layout"] * has_structure
        if has_structure:
            assert report.findings[0].evidence["values"] == array[0, :8].tolist()


@pytest.mark.parametrize("shape", [(40, 30, 20), (16, 32, 64), (64, 32, 16), (8, 10, 12, 6)])
def test_the_layout_of_a_field(shape, tmp_path):
    noise = np.random.default_rng(0).normal(size=shape)
    field = gaussian_filter(noise, 2)
    for honest in (field, noise, noise.cumsum(0), noise.cumsum(-1)):
        assert codes(inspect_text(tmp_path, honest.tobytes(), dtype="f8", shape=shape)) == []
    report = inspect_text(tmp_path, field.tobytes("F"), dtype="f8", shape=shape)
    assert codes(report) == ["bytes.layout"]


@pytest.mark.parametrize("dtype", ["float32", "float64", ">f4", ">f8", "int32", "int64", "float16"])
def test_raw_bytes_are_guessed(dtype, tmp_path):
    values = (DATA["normal"] * 100).astype(dtype)
    report = inspect_text(tmp_path, values.tobytes())
    assert codes(report, "error", "warning", "note") == ["bytes.guess"]
    assert report.findings[0].evidence["values"] == values[:8].tolist()


def test_raw_bytes_follow_their_options(tmp_path):
    content = NODES.astype(">f8").tobytes()
    report = inspect_text(tmp_path, content, dtype=np.float64, shape=(-1, 3), order="big")
    assert (report.data["arrays"]["file"]["shape"], codes(report)) == ([400, 3], [])
    assert codes(inspect_text(tmp_path, content, dtype="float64")) == ["bytes.order"]
    for options, words in (
        ({"dtype": "float32", "shape": (400, 3)}, "would fit a type of 8 bytes"),
        ({"dtype": "quad"}, "unknown"),
        ({"shape": "3,x,y"}, "must be lengths"),
        ({"order": "Z"}, "must be C or F"),
    ):
        with pytest.raises(InputError, match=words):
            inspect_text(tmp_path, content, **options)


@pytest.mark.parametrize("marker", ["<u4", ">u4", "<u8"])
def test_fortran_records(marker, tmp_path):
    with FortranFile(tmp_path / "fort.10", "w", marker) as file:
        file.write_record(np.array(NODES.shape, marker[0] + "i4"))
        file.write_record(NODES.T.astype(marker[0] + "f8"))
    report = workbench.inspect(tmp_path / "fort.10")
    assert (report.data["records"], codes(report)) == (2, [])
    header, body = report.data["arrays"].values()
    assert (header["max"], body["dtype"], body["min"]) == (400, "float64", NODES.min())
    report = workbench.inspect(tmp_path / "fort.10", dtype="float64", shape=(400, 3))
    assert (report.data["arrays"]["record 1"]["shape"], codes(report)) == ([400, 3], [])
    assert codes(workbench.inspect(tmp_path / "fort.10", dtype="float32"))[0] == "bytes.dtype"
    content = (tmp_path / "fort.10").read_bytes()
    assert "file.cut-off" in codes(inspect_text(tmp_path, (content * 2)[:-9]), "note")
    with pytest.raises(InputError, match="record 3 is corrupt"):
        inspect_text(tmp_path, (content * 2)[:-2] + b"\1\1")
    assert inspect_text(tmp_path, content * 60).data["records"] == 120


def examined(cells, each, width):
    rows = (cells[at : at + each] for at in range(0, len(cells), each))
    lines = [
        f"{0x4040 + n * each * width:#x} <a+{n}>:\t" + "\t".join(r) for n, r in enumerate(rows)
    ]
    return "\n".join(lines)


@pytest.mark.parametrize(
    "printed",
    [
        "std::vector of length 4, capacity 4 = {1.5, 2, nan(0x400000), 3}",
        "{{x = 1.5, steps = 2}, {x = nan(0x400000), steps = 3}}",
        "{_M_elems = {1.5, 2, nan(0x400000), 3}}",
    ],
)
def test_gdb_containers_and_structs(tmp_path, printed):
    report = inspect_text(tmp_path, f"$1 = {printed}")
    assert (codes(report), report.findings[0].where.index) == (["value.nan"], (2,))


def test_gdb_output(tmp_path):
    [found] = inspect_text(tmp_path, GDB_DUMP).findings
    assert (found.code, found.evidence["dtype"]) == ("bytes.dtype", "float64")
    assert "0.412008, -1.872902, 0.023099" in found.message

    doubles = NODES.ravel()[:12]
    singles = [
        f"{'-' * (bits >> 31)}nan({bits & 0x7FFFFF:#x})" if np.isnan(value) else f"{value:.9g}"
        for value, bits in zip(doubles.view("f4"), doubles.view("u4").tolist(), strict=True)
    ]
    assert "nan" in singles[2]
    words = [f"{value:#010x}" for value in doubles.view("u4")]
    texts = {
        f"(gdb) x/24f state\r\n{examined(singles, 4, 4)}\r\n(gdb) ": ["bytes.dtype"],
        f"$1 = {{{', '.join(singles)}}}": ["bytes.dtype"],
        examined(words, 4, 4): ["bytes.guess"],
        examined([f"{value:.17g}" for value in doubles], 2, 8): [],
    }
    for text, expected in texts.items():
        report = inspect_text(tmp_path, text)
        assert [finding.code for finding in report.findings] == expected
        assert all(f.evidence["values"] == doubles[:8].tolist() for f in report.findings)
    integers = inspect_text(tmp_path, "0x10: 4.20389539e-45 -nan(0x7ffffe) 9.80908925e-45 0")
    assert integers.findings[0].evidence["values"] == [3, -2, 7, 0]
    report = inspect_text(tmp_path, "$2 = {0.5, 0 <repeats 12 times>, nan(0x400000)}")
    assert (codes(report), report.findings[0].where.index) == (["value.nan"], (13,))


@pytest.mark.parametrize("count", [200, 5000])
def test_whole_numbers_in_a_typed_file_are_not_accused(count, tmp_path):
    rng = np.random.default_rng(0)

    def clusters(low, high, sources, width):
        return rng.choice(rng.integers(low, high, sources), count) + rng.integers(width, size=count)

    ids = {
        "two": clusters(10**9, 12 * 10**8, 2, 10**4).astype("i4"),
        "thirty": clusters(10**9, 12 * 10**8, 30, 100).astype("u4"),
        "one": clusters(1_073_000_000, 1_073_000_001, 1, 50_000).astype("u4"),
        "wide": clusters(46 * 10**17, 465 * 10**16, 5, 10**6),
        "top byte": (rng.integers(128, size=count) << 24).astype("i4"),
        "top half": (rng.integers(1000, size=count) << 16).astype("i4"),
        "two fields": (rng.integers(100, size=count) << 32) + rng.integers(1000, size=count),
        "addresses": 0xC0A80000 + rng.integers(2**16, size=count),
    }
    np.savez(tmp_path / "ids.npz", **ids)
    assert codes(workbench.inspect(tmp_path / "ids.npz")) == []
    for misread in (
        rng.normal(size=count).astype("f4").view("u4"),
        rng.random(count).astype("f4").view("i4"),
        rng.integers(1000, size=count).astype("i4").view("i8"),
        rng.integers(1000, size=count).astype(">i4").view("<i4"),
        rng.integers(4, size=count).astype(">i4").view("<i4"),
    ):
        np.save(tmp_path / "x.npy", misread)
        assert workbench.inspect(tmp_path / "x.npy").verdict == "fail"


def test_bytes_that_fit_two_types_are_a_note_if_typed_and_a_warning_if_raw(tmp_path):
    ids = np.arange(100, dtype="i4") << 24
    np.save(tmp_path / "x.npy", ids)
    assert codes(workbench.inspect(tmp_path / "x.npy"), "note") == ["bytes.order"]
    assert codes(inspect_text(tmp_path, ids.tobytes(), dtype="int32"), "warning") == ["bytes.order"]
