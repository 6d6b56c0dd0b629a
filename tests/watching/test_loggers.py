"""Curves come from the real loggers, with each point once."""

import importlib
import json
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorboardX
import torch
from torch.utils.tensorboard import SummaryWriter

import workbench
from workbench.watching import curves
from workbench.watching.processes.member import Member

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


@pytest.fixture
def wandb(offline):
    import wandb

    yield wandb
    wandb.finish()
    wandb.teardown()


def points(report):
    """The script's own curves, as they are on disk."""
    found = {}
    for line in (Path(report.data["run"]) / "metrics.jsonl").read_text().splitlines():
        record = json.loads(line)
        for name in record.keys() - {"step"}:
            found.setdefault(name, []).append((record["step"], record[name]))
    return {name: curve for name, curve in found.items() if "@" not in name}


@pytest.mark.parametrize("writer", [SummaryWriter, tensorboardX.SummaryWriter])
def test_tensorboards_writers(writer):
    with workbench.watch() as report, writer("board") as board:
        board.add_scalar("a", torch.tensor(0.5), 3)
        board.add_scalars("q", {"low": 1, "high": 2}, 4)
        board.add_text("note", "words", 5)
        board.add_histogram("spread", np.arange(4), 5)
    assert points(report) == {"a": [(3, 0.5)], "q/low": [(4, 1)], "q/high": [(4, 2)]}


@pytest.mark.parametrize("mode", ["disabled", "offline"])
def test_wandb_counts_steps_in_its_own_way(wandb, mode):
    with workbench.watch() as report:
        run = wandb.init(mode=mode)
        wandb.log({"a": 1, "text": "3", "many": [1, 2], "picture": wandb.Histogram([1, 2])})
        run.log({"a": np.float32(2)}, commit=False)
        wandb.log({"eval": {"b": torch.tensor([3.0], requires_grad=True)}, "row": torch.ones(2)})
        wandb.log({"a": 4}, step=10)
        run.log(data={"c": 5})
        run.log({"c": 6})
        wandb.define_metric("test/*", step_metric="frames")
        wandb.log({"test/score": 7}, commit=False)
        wandb.log({"frames": 5000})
    assert points(report) == {
        "a": [(0, 1), (1, 2), (10, 4)],
        "eval/b": [(1, 3)],
        "c": [(10, 5), (11, 6)],
        "test/score": [(5000, 7)],
    }


def test_a_run_from_before_the_watch_and_a_value_given_to_two_loggers(wandb):
    wandb.init()
    with workbench.watch() as report, SummaryWriter("board") as board:
        for step, value in enumerate([0.1, 0.1, 0.3]):
            wandb.log({"a": value, "b": step})
            board.add_scalar("a", value, step)
    assert points(report) == {"a": [(0, 0.1), (1, 0.1), (2, 0.3)], "b": [(0, 0), (1, 1), (2, 2)]}
    wandb.log({"a": 1})


def test_wandb_that_syncs_tensorboard(wandb):
    with workbench.watch() as report:
        wandb.init(mode="offline", sync_tensorboard=True)
        with SummaryWriter("board") as board:
            board.add_scalar("a", 0.5, 7)
    assert points(report) == {"a": [(7, 0.5)]}


def test_an_agent_of_skrl():
    import gymnasium as gym
    from skrl.agents.torch.dqn import DQN
    from skrl.envs.wrappers.torch import wrap_env
    from skrl.memories.torch import RandomMemory
    from skrl.models.torch import DeterministicMixin, Model
    from skrl.trainers.torch import SequentialTrainer

    env = wrap_env(gym.make("CartPole-v1", max_episode_steps=5))
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}

    class Values(DeterministicMixin, Model):
        def __init__(self):
            Model.__init__(self, **spaces, device="cpu")
            DeterministicMixin.__init__(self)
            self.layer = torch.nn.Linear(4, 2)

        def compute(self, inputs, role):
            return self.layer(inputs["observations"]), {}

    with workbench.watch() as report:
        agent = DQN(
            models={"q_network": Values(), "target_q_network": Values()},
            memory=RandomMemory(memory_size=32, device="cpu"),
            cfg={"batch_size": 4, "experiment": {"write_interval": 5, "checkpoint_interval": 0}},
            device="cpu",
            **spaces,
        )
        settings = {"timesteps": 10, "headless": True, "disable_progressbar": True}
        settings["close_environment_at_exit"] = False
        SequentialTrainer(env=env, agents=agent, cfg=settings).train()
    assert points(report)["Reward / Total reward (mean)"] == [(5, 5), (10, 5)]


@pytest.mark.parametrize(
    ("package", "loggers", "every"),
    [
        ("lightning.pytorch", [], 50),
        ("pytorch_lightning", ["TensorBoardLogger"], 2),
        ("lightning.pytorch", ["TensorBoardLogger", "WandbLogger"], 1),
    ],
)
def test_lightning(wandb, package, loggers, every):
    lightning = importlib.import_module(package)

    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch, index):
            self.log_dict({"a": float(index)}, on_epoch=True)
            if index == 1:
                self.log("seldom", 9.0)
            return self.layer(batch).pow(2).mean()

        def validation_step(self, batch, index):
            self.log("held_out", 0.5)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    with workbench.watch() as report:
        trainer = lightning.Trainer(
            logger=[getattr(lightning.loggers, name)(save_dir=".") for name in loggers] or False,
            max_epochs=1,
            log_every_n_steps=every,
            accelerator="cpu",
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        batches = torch.utils.data.DataLoader(torch.ones(8, 2), batch_size=2)
        trainer.fit(Learner(), batches, batches)
    found = points(report)
    assert {name: found[name] for name in found.keys() - {"epoch", "hp_metric"}} == {
        "a_step": [(0, 0), (1, 1), (2, 2), (3, 3)],
        "a_epoch": [(3, 1.5)],
        "seldom": [(1, 9)],
        "held_out": [(3, 0.5)],
    }


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabric(package):
    fabric = importlib.import_module(package)
    with workbench.watch() as report:
        fabric.Fabric(accelerator="cpu").log("a", torch.tensor(0.5), step=3)
        fabric.Fabric(accelerator="cpu", loggers=fabric.loggers.TensorBoardLogger(".")).log_dict(
            {"b": 2}, 4
        )
    assert points(report) == {"a": [(3, 0.5)], "b": [(4, 2)]}


@pytest.mark.parametrize(
    ("loggers", "name"), [([], "loss"), (["wandb", "tensorboard"], "train/loss")]
)
def test_the_trainer_of_transformers(wandb, loggers, name):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).pow(2).mean()}

    settings = TrainingArguments(
        ".", max_steps=4, logging_steps=2, report_to=loggers, use_cpu=True, save_strategy="no"
    )
    with workbench.watch() as report:
        trainer = Trainer(Model(2, 1), settings, train_dataset=[{"x": torch.ones(2)}] * 8)
        trainer.train()
    found = points(report)
    logged = [(row["step"], pytest.approx(row["loss"])) for row in trainer.state.log_history[:2]]
    assert (found[name], {"loss", "train/loss"} & found.keys()) == (logged, {name})


def test_many_points_are_written_together_though_the_script_falls_silent(monkeypatch):
    monkeypatch.setattr(curves, "time", SimpleNamespace(monotonic=lambda: 0.0))
    monkeypatch.setattr(curves, "PERIOD_SECONDS", 0.2)
    writes, done, write = [], threading.Event(), Member.add_points

    def counted(writer, records):
        write(writer, records)
        writes.extend([len(records)] * bool(records))
        if sum(writes) == 500:
            done.set()

    monkeypatch.setattr(Member, "add_points", counted)
    with workbench.watch() as report, SummaryWriter("board") as board:
        for step in range(500):
            board.add_scalar("a", step, step)
        assert done.wait(60)
    assert points(report)["a"] == [(step, step) for step in range(500)]
    assert len(writes) < 250


def test_a_value_on_a_device_is_waited_for_only_at_the_end(monkeypatch):
    """The tensor only says that it is on a GPU, and the events are stand-ins."""
    events, waits = [], []

    class OnDevice(torch.Tensor):
        is_cuda = True

    class Event:
        done = False

        def record(self, stream):
            events.append(self)

        def query(self):
            return self.done

        def synchronize(self):
            waits.append(self)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    with workbench.watch() as report:
        workbench.log({"a": torch.tensor(1.0).as_subclass(OnDevice)}, 0)
        assert points(report) == {}
        events[0].done = True
        workbench.log({"a": torch.tensor(2.0).as_subclass(OnDevice)}, 1)
        assert (points(report), waits) == ({"a": [(0, 1)]}, [])
    assert (points(report), waits) == ({"a": [(0, 1), (1, 2)]}, events[1:])
