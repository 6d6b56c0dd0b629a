import sys

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import workbench
from tests.inspecting.helpers import codes, inspect_text
from tests.inspecting.test_empty_cells import LOST, SPARSE
from workbench.core.errors import InputError
from workbench.formats.draws import read_recording

WRITERS = {
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}
LOG = pd.DataFrame({"step": [1, 2, 3], "loss": [1.125, 2.25, 3.375], "note": ["a", "b", "2,5"]})
each_format = pytest.mark.parametrize("suffix", WRITERS)


def saved(frame, folder, suffix):
    WRITERS[suffix](frame, path := folder / f"log.{suffix}")
    return path


@each_format
def test_a_log_has_the_verdict_and_series_of_its_csv(tmp_path, suffix):
    for frame in (LOG, *(frame for frame, _ in LOST.values()), *SPARSE.values()):
        expected = inspect_text(tmp_path, frame.to_csv(index=False))
        report = inspect_text(tmp_path, saved(frame, tmp_path, suffix).read_bytes())
        assert report.findings == expected.findings
        for name, facts in expected.data["series"].items():
            assert report.data["series"][name] == pytest.approx(facts)


@each_format
def test_a_folder_reads_it_and_admits_that_it_is_damaged(tmp_path, suffix):
    path = saved(LOG, tmp_path, suffix)
    report = workbench.inspect(tmp_path)
    assert (report.verdict, report.data["series"]["loss"]["last"]) == ("pass", 3.375)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match="cut off"):
        workbench.inspect(path)
    (tmp_path / "progress.csv").write_text(LOG.to_csv())
    assert workbench.inspect(tmp_path).verdict == "inconclusive"


@each_format
def test_draws(tmp_path, suffix):
    frame = pd.DataFrame({"env": [0, 1, 0, 1], "action": [0, 1, 1, 1], "p0": 0.25, "p1": 0.75})
    recording = read_recording(saved(frame, tmp_path, suffix))
    assert recording.actions[..., 0].tolist() == [[0, 1], [1, 1]]
    assert recording.probs.ravel().tolist() == [0.25, 0.75] * 2
    with pytest.raises(InputError, match=r"(row 2|line 3) lacks a number under action"):
        read_recording(saved(frame.assign(action=[0, None, 1, 1]), tmp_path, suffix))


@pytest.mark.parametrize(("suffix", "package"), [("parquet", "pyarrow"), ("xlsx", "openpyxl")])
def test_a_missing_package_is_named(tmp_path, monkeypatch, suffix, package):
    path = saved(LOG, tmp_path, suffix)
    for module in (package, f"{package}.parquet"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f"pip install {package}"):
        workbench.inspect(path)


@pytest.mark.parametrize(
    "column",
    [
        lambda x: [0.5, None, x],
        lambda x: [[0.5, 1], [2, 3], [4, x]],
        lambda x: [[[0.5]], None, [[4], [3, x]]],
        lambda x: [{"critic": 0.5}, {"critic": 0.25}, {"critic": x}],
    ],
)
def test_a_nan_is_found_in_any_column_of_parquet(tmp_path, column):
    for others in ({"step": [1, 2, 3], "name": ["a", None, "c"]}, {}):
        for value, errors in ((0.125, []), (np.nan, ["value.nan"])):
            pq.write_table(pa.table(others | {"loss": column(value)}), tmp_path / "a")
            report = workbench.inspect(tmp_path / "a")
            assert (codes(report, "error"), "value.nan" in report.checked) == (errors, True)


def test_draws_in_parquet_may_hold_their_target_as_a_list(tmp_path):
    pq.write_table(pa.table({"action": [0, 1], "probs": [[0.25, 0.75]] * 2}), tmp_path / "a")
    assert read_recording(tmp_path / "a").probs.ravel().tolist() == [0.25, 0.75]


def test_a_workbook_as_a_person_keeps_it(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the sweep"])
    for title, end in (("first", 0.25), ("second", "#DIV/0!")):
        sheet = book.create_sheet(title)
        for row in (["Run 7"], [], ["step", "loss"], [1, 0.5], [2, end], ["Total", 0.75]):
            sheet.append([None, None, *row])
    book.save(tmp_path / "a.xlsx")
    report = workbench.inspect(tmp_path / "a.xlsx")
    assert (codes(report), report.findings[0].evidence) == (
        ["value.nan"],
        {"series": "second/loss"},
    )
    assert report.data["series"]["first/loss"]["last"] == 0.25
    assert "sheet Sheet" in report.data["unread"]
    assert "sheet second from row 4 under a header" in report.data["read_as"]
    book["first"]["D5"] = "=D4/2"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="formulas without results"):
        workbench.inspect(tmp_path / "a.xlsx")
