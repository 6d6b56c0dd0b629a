"""Console logs, as the libraries themselves print them."""

import numpy as np
import pandas as pd
import pytest
import torch

import workbench
from tests.inspecting.helpers import codes, inspect_text
from workbench.core.errors import InputError


def test_what_stable_baselines3_prints_agrees_with_its_csv(tmp_path, capsys):
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import EvalCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import configure

    env, run = make_vec_env("CartPole-v1", seed=0), tmp_path / "run"
    model = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0, device="cpu", verbose=1)
    model.set_logger(configure(str(run), ["stdout", "log", "csv"]))
    model.learn(384, EvalCallback(make_vec_env("CartPole-v1", seed=1), None, None, 1, 150))
    report = inspect_text(tmp_path, capsys.readouterr().out)
    saved = workbench.inspect(run / "progress.csv").data["series"]
    assert (report.data["format"], report.verdict, codes(report)) == ("console log", "pass", [])
    for name, facts in saved.items():
        assert report.data["series"][name] == pytest.approx(facts, rel=6e-3), name
    assert workbench.inspect(run).data["series"] == saved

    model.logger.record("train/loss", float("nan"))
    model.logger.record("time/total_timesteps", 448, exclude="csv")
    model.logger.output_formats.pop().close()  # Only the console sees the end.
    model.logger.dump()
    model.logger.close()
    for path in (run, run / "log.txt"):
        [found] = workbench.inspect(path).findings
        assert (found.code, found.severity, found.where.step) == ("value.nan", "error", 448)


def test_what_rsl_rl_prints_agrees_with_its_events(tmp_path, capsys):
    from rsl_rl.runners import OnPolicyRunner

    from tests.watching.test_libraries import Hovering

    torch.manual_seed(0)
    network = {"class_name": "MLPModel", "hidden_dims": [16]}
    settings = {
        "num_steps_per_env": 12,
        "save_interval": 99,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 2, "num_mini_batches": 2},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
    }
    runner = OnPolicyRunner(Hovering(), settings, str(tmp_path / "run"))
    runner.learn(5)
    runner.logger.writer.flush()
    printed = capsys.readouterr().out
    report = inspect_text(tmp_path, printed)
    [events] = (tmp_path / "run").glob("*tfevents*")
    saved = workbench.inspect(events).data["series"]["Loss/value"]
    assert (report.verdict, codes(report)) == ("pass", [])
    assert report.data["series"]["Mean value loss"] == pytest.approx(
        saved | {"last_step": 5 * 12 * 8}, abs=1e-4
    )
    runner.logger.log(5, 0, 6, 0.1, 0.1, {"value": np.nan}, {})
    [found] = inspect_text(tmp_path, printed + capsys.readouterr().out).findings
    assert (found.code, found.severity, found.where.step) == ("value.nan", "error", 6 * 12 * 8)


LINES = [
    "step={t} loss={x} lr=3e-4",
    "global_step={t:,}, episodic_return=[21.], loss=tensor({x}, device='cuda:0')\nSPS: 900",
    "[2024-05-01 12:00:00,123][train.py:12][INFO] - step: {t} | loss: {x} | time: 0.5s",
    "INFO:root:Iteration {t}/9000: loss = {x}, steps = 17",
    "\x1b[32mupdate {t}\x1b[0m\tloss:{x}",
    "{{'loss': {x}, 'learning_rate': 1e-05, 'step': {t}}}",
    "step: {t}\nloss: {x}",
    "Epoch {t}:  50%|█████     | 5/10 [00:01<00:01, 3.1it/s, loss={x}]\r",
]


@pytest.mark.parametrize("form", LINES)
def test_lines_of_keys_and_values(tmp_path, form):
    start = "Namespace(total_timesteps=9000, loss=nan)\nmax_grad_norm=inf\n"
    for end, expected in ((0.125, []), (np.nan, [("value.nan", "error", 4000)])):
        lines = (form.format(t=1000 * n, x=x) for n, x in enumerate([0.75, 0.5, 0.25, end], 1))
        report = inspect_text(tmp_path, start + "\n".join(lines) + "\nDone.\n")
        assert [(f.code, f.severity, f.where.step) for f in report.findings] == expected
        assert report.data["series"]["loss"]["count"] == 4
        assert report.data["unread"]["max_grad_norm"] == "settings"


def test_names_of_several_words_stay_apart(tmp_path):
    text = "".join(f"episode {t}: policy loss: {t}.5, value loss: {t}.25\n" for t in range(3))
    series = inspect_text(tmp_path, text).data["series"]
    assert (series["policy loss"]["last"], series["value loss"]["last"]) == (2.5, 2.25)


@pytest.mark.parametrize(
    "text",
    [
        "step = 0\nloss = 0\nfor x in y:\n    loss = 0\n    step = 1\n    log(step=2, loss=0.5)\n",
        "total_timesteps: 5000\nlearning_rate: 3e-4\nvf_loss_coef: 0.5\n",
    ],
)
def test_source_code_and_settings_are_no_logs(tmp_path, text):
    with pytest.raises(InputError, match="not recognised"):
        inspect_text(tmp_path, text)


def test_a_table_stays_one_whatever_its_cells_say(tmp_path):
    frame = pd.DataFrame({"step": [1, 2, 3], "tag": [f"step={t} loss=nan" for t in range(3)]})
    for text in (frame.to_csv(), frame.to_json(orient="records", lines=True)):
        assert inspect_text(tmp_path, text).data["series"].keys() == {"step"}
