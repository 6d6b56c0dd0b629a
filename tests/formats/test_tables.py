"""One reader serves logs, draws and pasted targets, and says how it read them."""

import numpy as np
import pandas as pd
import pytest

import workbench
from tests.inspecting.helpers import codes, inspect_text
from workbench.core.errors import InputError
from workbench.formats.draws import read_recording
from workbench.formats.exports import csv_bytes
from workbench.formats.probability_table import read_probability_table
from workbench.reporting.results import facts


def last(report):
    return {name: series["last"] for name, series in report.data["series"].items()}


def as_draws(tmp_path, text):
    (tmp_path / "draws").write_text(text)
    return read_recording(tmp_path / "draws")


@pytest.mark.parametrize(
    ("cells", "delimiter", "values"),
    [
        (("1.000", "2,5"), ";", [1000, 2.5]),
        (("1.000", "2,5"), "\t", [1000, 2.5]),
        (("1.000", '"2,5"'), ",", [1000, 2.5]),
        (("1.000", "2.5"), ";", [1, 2.5]),
        (("1.000", "2.500"), ",", [1, 2.5]),
        (("1,000", "2.5"), "\t", [1000, 2.5]),
        (("1,000", "2,500"), ";", [1, 2.5]),
        (("1\u202f000", "250 %"), ";", [1000, 2.5]),
        (("8", "28"), ",", [8, 28]),
    ],
)
def test_a_row_has_the_same_numbers_for_every_use(tmp_path, cells, delimiter, values):
    row = delimiter.join(cells)
    table = f"{delimiter.join(['action', 'p0', 'p1'])}\n0{delimiter}{row}\n"
    assert list(last(inspect_text(tmp_path, table)).values())[1:] == values
    assert as_draws(tmp_path, table).probs.ravel() == pytest.approx(values / np.sum(values))
    assert read_probability_table(row).ravel().tolist() == values


@pytest.mark.parametrize(("row", "cell"), [("1,000\t2,500", "1,000"), ("1.000;2.500", "1.000")])
def test_an_ambiguous_row_is_refused_for_every_use(tmp_path, row, cell):
    table = f"action{row[5]}p0{row[5]}p1\n0{row[5]}{row}\n"
    for read in (inspect_text, as_draws, lambda *_: read_probability_table(row)):
        with pytest.raises(InputError, match=f"{cell} is ambiguous"):
            read(tmp_path, table)


def test_a_column_follows_its_own_decimal_mark(tmp_path):
    text = "step\tloss\tlayers\n1\t0.5\t64,64\n2\t1.250\t64,64\n"
    assert last(inspect_text(tmp_path, text))["loss"] == 1.25


@pytest.mark.parametrize("title", ["", "Run 7\n", "My run of today\n\n"])
@pytest.mark.parametrize("name", ["length", "mean length", "mean episode length", "a b c d"])
def test_blanks_in_a_header_do_not_make_whole_numbers_decimals(tmp_path, title, name):
    rows = "".join(f"{n},{20 + n}\n" for n in range(9))
    report = inspect_text(tmp_path, f"{title}episode,{name}\n{rows}")
    assert last(report) == {"episode": 8, name: 28}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Run 7\n1,20\n2,21\n3,22\n", "1,20 in line 2 is ambiguous"),
        ("step,loss\n1,0,5\n2,0,25\n3,0,1\n", "decimal commas"),
        ('step,loss\n1,0.5\n2,"0.4\n3,nan\n4,nan\n', "line 3 opens a quote"),
    ],
)
def test_an_unclear_log_names_the_doubt(tmp_path, text, words):
    with pytest.raises(InputError, match=words):
        inspect_text(tmp_path, text)


def test_a_first_row_of_0_and_1_is_data_under_a_header(tmp_path):
    assert inspect_text(tmp_path, "step,loss\n0,1\n1,0.5\n").data["series"]["loss"]["count"] == 2


@pytest.mark.parametrize("lines", [40, 9000])
def test_quoted_cells_may_span_lines(tmp_path, lines):
    printed = "\n".join(["# weights", *[" 0.125 0.25 0.5 0.75"] * lines, '# "end"'])
    info = [f"{{'td': array([{printed}]),\n 'vf_loss': {loss}}}" for loss in (0.5, 0.25, "nan")]
    frame = pd.DataFrame({"timesteps_total": [10, 20, 30], "info": info, "reward": [1, 2, 3.5]})
    text = frame.to_csv(index=False)
    report = inspect_text(tmp_path, text)
    assert (last(report)["reward"], codes(report)) == (3.5, ["value.nan"])
    for cut in (text[:-3].rpartition(",")[0], text[: text.rindex("# ")]):
        report = inspect_text(tmp_path, cut)
        assert (last(report)["reward"], codes(report, "note", "error")) == (2, ["file.cut-off"])


def test_the_report_says_how_a_table_was_read(tmp_path):
    report = inspect_text(tmp_path, "Run 7\nstep;loss\n1;0,5\n")
    how = "semicolons between cells, decimal commas, rows from line 3 under a header"
    assert how in facts(report.to_dict())
    assert workbench.inspect(tmp_path).data["read_as"] == f"{how} (file)"
    (tmp_path / "draws.csv").write_text("Run 7\naction;p0;p1\n" + "0;0,5;0,5\n1;0,5;0,5\n" * 9)
    assert how in facts(workbench.audit(tmp_path / "draws.csv").to_dict())


def test_headings_of_draws_may_have_blanks(tmp_path):
    rows = "".join(f"{n % 2},{n % 2},.5,.5\n" for n in range(6))
    assert as_draws(tmp_path, "Agent ID,Action,P[0],P[1]\n" + rows).actions.shape == (3, 1, 2)


def test_a_spreadsheets_error_among_draws_names_its_line(tmp_path):
    with pytest.raises(InputError, match="line 4 lacks a number under p1"):
        as_draws(tmp_path, "action,p0,p1\n0,.5,.5\n\n1,.5,#DIV/0!\n")


STEPS = np.arange(40)
CURVES = {
    "grad_norm": (np.where(STEPS < 25, 0.5, np.inf), ["value.inf"]),
    "train/loss": (2.0**STEPS, ["value.growth"]),
    "actor_loss": (np.where(STEPS < 25, 0.5, np.nan), ["value.nan"]),
    "train/entropy_loss": (-0.7 * (STEPS < 20) - 1e-3, ["policy.collapse"]),
    "charts/episodic_return": (np.where(STEPS < 30, 20.5, 480.5), []),
}


@pytest.mark.parametrize("metric", CURVES)
def test_a_runs_name_does_not_change_the_verdict_on_an_export(tmp_path, metric):
    values, expected = CURVES[metric]
    verdicts = set()
    for run in ("sunny-sky-1", "lr-sweep-eval-3", "ppo_kl_0.1", "a/huber loss", "b - test/step"):
        columns = {"Step": STEPS, f"{run} - _step": STEPS, f"{run} - _step__MIN": STEPS}
        columns |= {f"{run} - {metric}{end}": values for end in ("", "__MIN", "__MAX")}
        report = inspect_text(tmp_path, pd.DataFrame(columns).to_csv(index=False))
        assert codes(report) == expected, run
        verdicts.add((report.verdict, *((f.severity, f.where.step) for f in report.findings)))
    assert len(verdicts) == 1


@pytest.mark.parametrize(
    ("name", "series", "expected"),
    [
        ("run-PPO_1-tag-train_value_loss.csv", "train_value_loss", ["value.growth"]),
        ("run_.-tag-loss (2).csv", "loss", ["value.growth"]),
        ("run-huber_loss-tag-ep_rew_mean.csv", "ep_rew_mean", []),
        ("huber_loss.csv", "Value", []),
    ],
)
def test_a_download_from_tensorboard_is_judged_by_its_tag(tmp_path, name, series, expected):
    rows = "".join(f"{1.7e9 + t},{t},{2.0**t}\n" for t in range(40))
    (tmp_path / name).write_text("Wall time,Step,Value\n" + rows)
    for report in map(workbench.inspect, (tmp_path, tmp_path / name)):
        assert (codes(report), last(report)[series]) == (expected, 2.0**39)
        assert ("unknown kind" in report.data["read_as"]) == (series == "Value")


def test_our_own_export_reads_back_as_its_curves(tmp_path):
    points = [("loss", t, 0.5) for t in range(9)] + [("-best", 0, -np.inf), ("-best", 1, 3.0)]
    points += [("explained_variance", t, np.nan if t < 3 else 0.25) for t in range(9)]
    report = inspect_text(tmp_path, csv_bytes([("series", "step", "value"), *points]))
    assert last(report) == {"loss": 0.5, "-best": 3, "explained_variance": 0.25}
    assert (report.verdict, report.data["series"]["-best"]["nonfinite"]) == ("pass", 1)


def test_runs_in_long_form_stay_apart(tmp_path):
    text = "run,tag,step,value\na,loss,1,5\nb,loss,1,6\na,loss,2,7\n"
    assert last(inspect_text(tmp_path, text)) == {"a - loss": 7, "b - loss": 6}
