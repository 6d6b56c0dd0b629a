"""pandas writes NaN as an empty cell or null, and so do loggers for a row without a value."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench
from tests.inspecting.helpers import codes, inspect_text

ROWS = np.arange(60)
LOSS = 2 / (1 + ROWS)
WRITERS = {
    "csv": lambda f: f.to_csv(index=False),
    "csv with an index": lambda f: f.to_csv(),
    "tabs and NA": lambda f: f.to_csv(sep="\t", na_rep="NA", index=False),
    "lines": lambda f: f.to_json(orient="records", lines=True),
    "lists": lambda f: json.dumps(as_lists(f)),
    **{
        orient: lambda f, orient=orient: f.to_json(orient=orient)
        for orient in ("columns", "index", "records", "split", "table")
    },
}


def as_lists(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


def only(rows, values=LOSS):
    return np.where(rows, values, np.nan)


def log(**columns):
    return pd.DataFrame({"step": 100 * ROWS, "reward": ROWS % 7 + 0.5} | columns)


def one_metric_to_a_row(loss, reward=ROWS + 0.5):
    pairs = [({"loss": loss[t]}, {"reward": reward[t]}, {"fps": 9.5}) for t in ROWS]
    return pd.DataFrame([{"_step": t} | row for t in ROWS for row in pairs[t]])


def with_row(frame, **cells):
    return pd.concat([frame, pd.DataFrame([cells])], ignore_index=True)


UNEVEN = np.isin(ROWS, np.cumsum(np.random.default_rng(0).integers(1, 5, 60)))
TENTH = ROWS % 10 == 9
EPISODE_ENDS = np.cumsum(
    np.random.default_rng(0).integers(100, 400, 60) * np.linspace(1, 0.4, 60) // 1
)
UPDATED = np.diff(EPISODE_ENDS // 150, prepend=0) > 0
LOST = {
    "in rows of episodes": (
        log(step=EPISODE_ENDS, loss=only(UPDATED & (ROWS < 20))),
        EPISODE_ENDS[20],
    ),
    "it stops": (log(loss=only(ROWS < 33)), 3300),
    "from the start": (log(loss=only(ROWS < 0)), 0),
    "after its first value": (log(loss=only(ROWS < 1)), 100),
    "in the middle": (log(loss=only((ROWS < 20) | (ROWS > 26))), 2000),
    "in one row": (log(loss=only(ROWS != 20)), 2000),
    "after a warm-up": (log(loss=only((ROWS > 9) & (ROWS < 41))), 4100),
    "every fifth row": (log(loss=only((ROWS % 5 == 0) & (ROWS < 30))), 3000),
    "beside evaluations": (log(loss=only(ROWS < 33), eval_return=only(TENTH)), 3300),
    "with all else": (log(loss=only(ROWS < 33), reward=only(ROWS < 33), kl=only(ROWS < 33)), 3300),
    "beside another loss": (log(actor_loss=LOSS, loss=only(ROWS < 50)), 5000),
    "without steps": (pd.DataFrame({"loss": only(ROWS < 33), "q_loss": only(ROWS < 33)}), 33),
    "alone": (pd.DataFrame({"loss": only(ROWS < 33)}), 33),
    "one metric to a row": (one_metric_to_a_row(only(ROWS < 33)), 33),
    "the first of two seeds": (pd.concat([log(loss=only(ROWS < 33)), log(loss=LOSS)]), 3300),
    "in long form": (log(loss=only(ROWS < 33)).melt("step"), 3300),
}
SPARSE = {
    "a warm-up": log(loss=only(ROWS > 44)),
    "every tenth row": log(loss=only(TENTH)),
    "the first and every tenth": log(loss=only(TENTH | (ROWS == 0))),
    "once so far": log(loss=only(ROWS == 39)),
    "uneven updates": log(loss=only(UNEVEN)),
    "updates in most episodes": log(step=EPISODE_ENDS, loss=only(UPDATED)),
    "more rows at the last step": log(step=np.minimum(ROWS, 54), loss=only(ROWS < 55)),
    "evaluations": log(loss=LOSS, val_loss=only(ROWS % 25 == 0), eval_return=only(TENTH)),
    "rows of evaluation": log(loss=only(ROWS % 23 != 5), eval_return=only(ROWS % 23 == 5)),
    "a last evaluation": with_row(log(loss=LOSS), step=6000, test_return=3.5),
    "a last evaluation like others": with_row(
        log(loss=LOSS, eval_return=only(TENTH)), step=6000, reward=1.5, eval_return=3.5
    ),
    "a last row called so": with_row(
        log(loss=LOSS, mode="train"), step=6000, reward=2, mode="eval"
    ),
    "rows without an update": log(loss=only(ROWS % 26 != 7), n_updates=only(ROWS % 26 != 7, ROWS)),
    "phases in turn": log(loss=only(ROWS % 12 < 9)),
    "two phases": log(bc_loss=only(ROWS < 30), ppo_loss=only(ROWS >= 30)),
    "one metric to a row": one_metric_to_a_row(LOSS, only(UNEVEN & (ROWS < 55))),
    "two seeds with warm-ups": pd.concat([log(loss=only(ROWS > 9))] * 2),
    "a shorter run": pd.DataFrame({"Step": ROWS, "a - loss": only(ROWS < 30), "b - loss": LOSS}),
    "in long form": log(loss=only(TENTH)).melt("step"),
    "unset settings": log(loss=LOSS, target_kl=only(ROWS < 0), max_grad_clip=only(ROWS < 0)),
}


@pytest.mark.parametrize("kind", LOST)
def test_a_lost_loss_fails_however_pandas_wrote_it(kind, tmp_path):
    frame, step = LOST[kind]
    for how, write in WRITERS.items():
        report = inspect_text(tmp_path, write(frame.reset_index(drop=True)))
        assert report.verdict == "fail", how
        first = report.findings[0]
        assert (first.code, first.where.step) == ("value.nan", step), how
        assert "loss" in first.evidence["series"], how


@pytest.mark.parametrize("kind", SPARSE)
def test_a_sparse_log_passes_however_pandas_wrote_it(kind, tmp_path):
    for how, write in WRITERS.items():
        report = inspect_text(tmp_path, write(SPARSE[kind].reset_index(drop=True)))
        assert (report.verdict, codes(report)) == ("pass", []), how


@settings(max_examples=30, deadline=None, derandomize=True)
@given(period=st.integers(1, 6), start=st.integers(0, 12), turns=st.integers(3, 6))
def test_a_loss_with_any_rhythm_is_missed_from_its_next_turn(
    tmp_path_factory, period, start, turns
):
    folder, due = tmp_path_factory.mktemp("log"), (start <= ROWS) & ((ROWS - start) % period == 0)
    assert inspect_text(folder, log(loss=only(due)).to_csv()).findings == []
    end = start + turns * period
    [found] = inspect_text(folder, log(loss=only(due & (end > ROWS))).to_csv()).findings
    assert (found.severity, found.where.step) == ("error", 100 * end)


def test_what_may_be_meant_is_a_warning_or_a_note(tmp_path):
    rows = log(loss=only(ROWS < 33)).to_dict("records")
    gone = "\n".join(json.dumps({k: v for k, v in row.items() if v == v}) for row in rows)
    for text, severity in (
        (gone, "warning"),
        (log(loss=only(ROWS < 59)).to_csv(), "warning"),
        (log(loss=only(UNEVEN & (ROWS < 45))).to_csv(), "warning"),
        (log(loss=LOSS, epsilon=only(ROWS < 33)).to_csv(), "warning"),
        (log(loss=only(~UNEVEN)).to_csv(), "note"),
        (log(loss=LOSS, reward=only(ROWS < 33)).to_csv(), "note"),
    ):
        [found] = inspect_text(tmp_path, text).findings
        assert (found.code, found.severity) == ("value.nan", severity)


def test_tables_without_names_or_with_dates(tmp_path):
    frame = log(loss=only(ROWS < 33))
    dated = frame.set_index(pd.date_range("2020-01-01", periods=60))
    texts = [frame.to_json(orient="values"), dated.to_json(date_format="iso")]
    texts += [frame["loss"].to_json(orient=orient) for orient in ("index", "split", "records")]
    for text in texts:
        assert codes(inspect_text(tmp_path, text), "error") == ["value.nan"]


def test_stable_baselines3s_log_with_evaluations_through_pandas(tmp_path):
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import EvalCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import configure

    model = PPO(
        "MlpPolicy", "CartPole-v1", n_steps=16, batch_size=16, n_epochs=1, seed=0, device="cpu"
    )
    model.set_logger(configure(str(tmp_path), ["csv", "json"]))
    model.learn(
        320, EvalCallback(make_vec_env("CartPole-v1", seed=1), None, None, 1, 150, verbose=0)
    )
    model.logger.close()
    frame = pd.read_csv(tmp_path / "progress.csv")
    assert frame["train/loss"][2:].isna().any()
    assert codes(workbench.inspect(tmp_path)) == []
    frame.loc[12:, ["train/loss", "train/value_loss"]] = np.nan
    frame.to_csv(tmp_path / "progress.csv", index=False)
    assert codes(workbench.inspect(tmp_path / "progress.csv")) == ["value.nan"]


@pytest.mark.parametrize(
    ("returns", "severity"),
    [
        (np.minimum(20 + 20 * ROWS, 500), "note"),
        (np.minimum(-1500 + 50 * ROWS, -150) + 60 * np.sin(2 * ROWS), "note"),
        (np.where(ROWS < 30, 20 + 10 * ROWS, 9), "warning"),
        (-200 + np.sin(2 * ROWS), "warning"),
    ],
)
def test_a_solved_task_is_no_collapse(returns, severity, tmp_path):
    frame = log(reward=returns, entropy=0.7 * 0.85**ROWS)
    [found] = inspect_text(tmp_path, frame.to_csv()).findings
    assert (found.code, found.severity) == ("policy.collapse", severity)


def test_another_runs_return_does_not_excuse_a_collapse(tmp_path):
    for run, returns in (("solved", np.minimum(20 * ROWS, 500)), ("stuck", 9 + 0 * ROWS)):
        (tmp_path / run).mkdir()
        log(reward=returns, entropy=0.7 * 0.85**ROWS).to_csv(tmp_path / run / "progress.csv")
    found = {f.evidence["series"]: f.severity for f in workbench.inspect(tmp_path).findings}
    assert found == {"solved/entropy": "note", "stuck/entropy": "warning"}
