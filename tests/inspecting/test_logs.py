import gzip
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

import workbench
from tests.inspecting.helpers import codes, inspect_text
from workbench.core.errors import InputError
from workbench.formats.contents import Series
from workbench.formats.log_folder import LogFolder
from workbench.inspecting.curves import thinned
from workbench.inspecting.jobs import FollowJob
from workbench.inspecting.logs.metrics import check_metrics
from workbench.inspecting.settings import FollowSettings

CLEAN = "step,loss,reward\n1000,0.5,-1200.5\n2000,0.25,\n3000,0.125,30\n"
SERIES = {
    "step": {"count": 3, "nonfinite": 0, "last": 3000, "last_step": 3000},
    "loss": {"count": 3, "nonfinite": 0, "last": 0.125, "last_step": 3000},
    "reward": {"count": 2, "nonfinite": 0, "last": 30, "last_step": 3000},
}
ROWS = [
    {"step": 1000, "loss": 0.5, "reward": -1200.5},
    {"step": 2000, "loss": 0.25, "reward": None},
    {"step": 3000, "loss": "0.125", "reward": 30},
]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "semicolons": EUROPEAN,
    "thousands": EUROPEAN.replace("000;", ".000;").replace("1200", "1.200"),
    "quoted thousands": CLEAN.replace("-1200.5", '"-1,200.5"'),
    "quoted commas": re.sub(r"-?\d+,\d+", r'"\g<0>"', EUROPEAN).replace(";", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "a mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "a title": "Run 7, exported today\n\n" + CLEAN,
    "a padded title": "Results;2024;\n;;\n" + EUROPEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,\n"),
    "upper case": CLEAN.upper(),
    "an index": ",step,loss,reward\n0,1000,0.5,-1200.5\n1,2000,0.25,\n2,3000,0.125,30",
    "a total": CLEAN + "Total,0.875,-1170.5\n",
    "the header again": CLEAN.replace("3000", "step,loss,reward\n3000"),
    "cut off": CLEAN + "4000,0.0",
    "padded by a crash": CLEAN + "\0" * 99,
    "gzip": gzip.compress(CLEAN.encode()),
    "JSON lines": "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)),
    "JSON lines, cut off": "\n".join(map(json.dumps, ROWS)) + '\n{"step": 40',
    "JSON lines, titled": "Run 7\n\n" + "\n".join(map(json.dumps, ROWS)).replace("0.125", "0,125"),
    "JSON rows": json.dumps({"history": ROWS}, indent=2),
    "JSON columns": json.dumps({name: [row[name] for row in ROWS] for name in SERIES}),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_log_reads_the_same_however_it_was_saved(how, tmp_path):
    report = inspect_text(tmp_path, SAVED[how])
    assert {name.lower(): facts for name, facts in report.data["series"].items()} == SERIES
    assert codes(report) == []
    assert ("file.cut-off" in codes(report, "note")) == ("cut off" in how)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('step,loss\n1,"1,234"\n2,"2,500"\n', "ambiguous"),
        ("step,loss\n1,0,5\n2,0,25\n5,0,1\n", "decimal commas"),
        ("step,loss\n1,2\n2,3\n3,4,5\n4,5\n", "line 4"),
        ("1.5,2\n2.5,about 3\n3.5,4\n", "about 3"),
        ('{"step": 1}\n{"step": }\n{"step": 3}\n', "line 2"),
    ],
)
def test_an_unclear_table_is_refused(text, words, tmp_path):
    with pytest.raises(InputError, match=words):
        inspect_text(tmp_path, text)


def test_long_form_and_empty_logs(tmp_path):
    report = inspect_text(tmp_path, "tag,step,value\na,1,5\nb,1,6\na,2,7\n")
    assert {name: s["last"] for name, s in report.data["series"].items()} == {"a": 7, "b": 6}
    for text in ("step,loss\n", '#{"t_start": 1.5, "env_id": null}\nr,l,t\n'):
        assert codes(inspect_text(tmp_path, text), "note", "error") == ["file.no-data"]


def test_event_files(tmp_path):
    with SummaryWriter(tmp_path / "run") as writer:
        writer.add_text("note", "hello")
        writer.add_histogram("weights", np.arange(9))
        for step in range(100):
            writer.add_scalar("old", 99 - step, step)
            writer.add_scalar("new", step / 3, step * 2**33, new_style=True, double_precision=True)
    [path] = (tmp_path / "run").iterdir()
    content = path.read_bytes()
    assert inspect_text(tmp_path, content).data["series"] == {
        "old": {"count": 100, "nonfinite": 0, "last": 0, "last_step": 99},
        "new": {"count": 100, "nonfinite": 0, "last": 33, "last_step": 99 * 2**33},
    }
    cut = inspect_text(tmp_path, content[:-5])
    assert (codes(cut, "note"), cut.data["series"]["new"]["count"]) == (["file.cut-off"], 99)
    with pytest.raises(InputError, match="checksum"):
        inspect_text(tmp_path, content[:5000] + b"??" + content[5002:])

    follower = LogFolder(path)
    for length in (5000, 5001, len(content)):
        path.write_bytes(content[:length])
        assert follower.catch_up()
    assert follower.contents().series["old"].values.tolist() == list(range(99, -1, -1))
    assert not follower.catch_up()


def test_a_folder_that_stable_baselines3_wrote(tmp_path):
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import EvalCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import configure

    env = make_vec_env("CartPole-v1", 2, seed=0, monitor_dir=str(tmp_path))
    model = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0, device="cpu")
    model.set_logger(configure(str(tmp_path), ["csv", "json", "tensorboard"]))
    evaluation = EvalCallback(make_vec_env("CartPole-v1", seed=1), None, None, 2, 64, tmp_path)
    model.learn(384, evaluation).save(tmp_path / "model")
    model.logger.close()
    report = workbench.inspect(tmp_path)
    series = report.data["series"]
    assert len(report.data["files"]) == 6
    assert codes(report) == []
    assert series["rollout/ep_rew_mean"]["count"] == 3
    assert series["results"]["last"] == evaluation.last_mean_reward
    lengths = env.envs[1].get_episode_lengths()
    assert series["1.monitor.csv/l"]["last_step"] == sum(lengths)
    (tmp_path / "more.csv").write_text("step,loss\n1,2\n2,3\n3,4,5\n")
    assert codes(workbench.inspect(tmp_path)) == ["file.skipped"]


STEPS = np.arange(100.0)
NOISE = np.random.default_rng(0).uniform(0.5, 1.5, 100)


def spoilt(values, where, value):
    values = values.copy()
    values[where] = value
    return values


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("train/loss", spoilt(NOISE, slice(60, None), np.nan), ("value.nan", "error", 60)),
        ("losses/qf1_loss", spoilt(NOISE, 7, np.inf), ("value.inf", "error", 7)),
        ("loss", spoilt(NOISE, slice(None), np.nan), ("value.nan", "error", 0)),
        ("x", spoilt(NOISE, 5, np.nan), ("value.nan", "error", 5)),
        ("loss", spoilt(NOISE, slice(9), np.nan), None),
        ("episode_reward_mean", spoilt(NOISE, [0, 1, 50], np.nan), None),
        ("train/explained_variance", spoilt(NOISE, 50, np.nan), None),
        ("grad_norm", spoilt(NOISE, [3, 50], np.inf), None),
        ("value_loss", 10 ** np.maximum(0, STEPS - 69.5), ("value.growth", "warning", 73)),
        ("value_loss", NOISE * np.where(STEPS < 30, 1e-6, 1), None),
        ("total_timesteps", STEPS**4, None),
        ("train/entropy_loss", -0.7 * (STEPS < 40) - 1e-3, ("policy.collapse", "warning", 40)),
        ("entropy", 0.7 - STEPS / 200, None),
        ("entropy", 1.4 - STEPS / 30, None),
        ("entropy_coef", 0.9**STEPS, None),
        ("entropy_weight", 0.9**STEPS, None),
        ("entropy/min", 0.9**STEPS, None),
        ("kl_weight", spoilt(NOISE / 100, 33, 0.9), None),
        ("grad_scaler", 2 ** (STEPS // 4), None),
        ("eval/loss", spoilt(NOISE, STEPS % 10 != 0, np.nan), None),
        (
            "loss",
            spoilt(NOISE, (STEPS % 10 != 0) | (STEPS > 55), np.nan),
            ("value.nan", "error", 60),
        ),
        ("approx_kl", spoilt(NOISE / 100, 33, 0.9), ("policy.kl-spike", "warning", 33)),
        ("approx_kl", spoilt(NOISE / 1e4, 33, 0.02), None),
    ],
)
def test_findings_of_a_series(name, values, expected):
    findings = [f for f in check_metrics({name: Series(STEPS, values)}) if f.severity != "note"]
    assert [(f.code, f.severity, f.where.step) for f in findings] == [expected] * bool(expected)


def test_the_name_of_a_run_gives_its_series_no_role(tmp_path):
    rows = "".join(f"{t},{np.nan if t == 30 else t},{0.9**t},1\n" for t in range(100))
    for run in ("kl_0.1", "no_entropy", "huber_loss"):
        (tmp_path / run).mkdir()
        (tmp_path / run / "progress.csv").write_text("step,ep_rew_mean,epsilon,loss\n" + rows)
    assert codes(workbench.inspect(tmp_path)) == []


def test_a_download_from_tensorboard_is_not_taken_for_a_critic(tmp_path):
    rows = "".join(f"{1.7e9 + t},{t},{t**4}\n" for t in range(100))
    assert codes(inspect_text(tmp_path, "Wall time,Step,Value\n" + rows)) == []


@pytest.mark.parametrize(
    "form", ["tensor({})", "tensor([{}], device='cuda:0')", "np.float32({})", "[{}]"]
)
def test_a_loss_logged_without_item_is_read(tmp_path, form):
    cells = [form.format(value) for value in ("2.", "1.5e-01", "nan")]
    table = "step,loss\n" + "".join(f'{t},"{cell}"\n' for t, cell in enumerate(cells))
    lines = "\n".join(json.dumps({"step": t, "loss": cell}) for t, cell in enumerate(cells))
    for text in (table, lines):
        [found] = inspect_text(tmp_path, text).findings
        assert (found.code, found.severity, found.where.step) == ("value.nan", "error", 2)


def test_thinning_keeps_spikes_and_marks():
    values = np.zeros(1_000_003)
    values[[123_457, 500_000, 777_777]] = 9, np.nan, -4
    picture = thinned(Series(np.arange(len(values)) * 1.0, values))
    points = picture.points().tolist()
    assert len(points) <= 801
    assert all(point in points for point in ([123_457, 9], [777_777, -4], [1_000_002, 0]))
    assert [(step, count) for step, _, count in picture.marks()] == [(500_000, 1)]


def test_other_tfrecord_files(tmp_path):
    from tensorboard.summary.writer.record_writer import RecordWriter

    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    writer = RecordWriter((tmp_path / "plain").open("wb"))
    for values in ([1, 2], [3, 4, np.nan]):
        floats = field(2, field(1, np.array(values, "<f4").tobytes()))
        writer.write(field(1, field(1, field(1, b"obs") + field(2, floats))))
    writer.close()
    content = (tmp_path / "plain").read_bytes()
    for saved in (content, gzip.compress(content)):
        report = inspect_text(tmp_path, saved)
        assert report.data["records"] == 2
        assert report.data["features"] == {"obs": {"type": "float_list", "lengths": [2, 3]}}
        assert (codes(report), report.findings[0].where.index) == (["value.nan"], (1, 2))


@pytest.mark.skipif("WORKBENCH_SAMPLES" not in os.environ, reason="WORKBENCH_SAMPLES is not set")
def test_real_logs_give_what_independent_readers_gave():
    root = Path(os.environ["WORKBENCH_SAMPLES"])
    sections = (root / "SOURCES.md").read_text().split("\n## ")[1:]
    compared = 0
    for section in sections:
        report = workbench.inspect(root / section.split()[0])
        data, series = report.data, report.data.get("series", {})
        assert codes(report, "error") == []
        assert ("file.cut-off" in codes(report, "note")) == ("unfinished row" in section)
        if stated := re.search(r"(\d+) records(?:, (\d+) scalar)?", section):
            assert (data["records"], len(series)) == (int(stated[1]), int(stated[2] or 0))
        for name, cells in re.findall(r"(?m)^\| `(.*)` \| (.*) \|$", section):
            cells, compared = cells.split(" | "), compared + 1
            if "features" in data:
                assert data["features"][name] == {
                    "type": cells[0],
                    "lengths": json.loads(cells[1]) * 2,
                }
                continue
            count, nonfinite, last, step = series[name].values()
            found = [count, nonfinite, step, last] if len(cells) == 4 else [count - nonfinite, last]
            assert found == pytest.approx(list(map(float, cells)), rel=1e-8)
        prose = {
            r"Last r = ([\d.]+\d)": ("r", "last"),
            r"sum of l = (\d+)": ("r", "last_step"),
            r"Last timestep (\d+)": ("results", "last_step"),
            r"`results` row ([\d.]+\d)": ("results", "last"),
            r"last `episode_reward_mean` ([\d.]+)": ("episode_reward_mean", "last"),
            r"bare NaN in (\d+)": ("episode_reward_mean", "nonfinite"),
        }
        for pattern, (name, fact) in prose.items():
            if stated := re.search(pattern, section):
                assert series[name][fact] == pytest.approx(float(stated[1]))
                compared += 1
    assert compared > len(sections) > 10


def test_settings_beside_a_log_are_no_curves_but_a_first_row_of_nan_is(tmp_path):
    (tmp_path / "a.json").write_text('{"total_timesteps": 9000, "max_grad_norm": Infinity}')
    assert "max_grad_norm" in workbench.inspect(tmp_path).data["series"]
    (tmp_path / "progress.csv").write_text(CLEAN)
    report = workbench.inspect(tmp_path)
    assert (report.data["series"], report.findings) == (SERIES, [])
    (tmp_path / "b.json").write_text('{"step": 1, "critic_loss": NaN}')
    assert "critic_loss" in workbench.inspect(tmp_path).data["series"]


def test_a_followed_log_that_is_deleted_or_emptied_loses_its_report(tmp_path):
    log = tmp_path / "progress.csv"
    job = FollowJob(FollowSettings(paths=str(log)))
    for remove in (log.unlink, lambda: log.write_text("")):
        log.write_text("step,loss\n1,0.5\n2,0.4\n")
        job.advance()
        assert job.snapshot().logs[str(log)].report.verdict == "pass"
        remove()
        job.advance()
        assert job.snapshot().logs[str(log)].report is None
