"""Settings of DQN from logs: the Offline view, and three presets of `workbench train`."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import param
from typing_extensions import Self

from workbench.core.errors import SettingError
from workbench.formats.limits import MAX_PAGE_DATASET_MB
from workbench.learn.settings import RunSettings, TrainingSnapshot

HISTORY = "offline.json"
"""In a run's folder: the metrics at each evaluation, for the Offline view."""
_BUILT_IN = ("", "catch", "cartpole")
_MOST_BUFFERED = 100_000


class OfflineSettings(RunSettings):
    """The settings of DQN on the user's dataset."""

    job = "workbench.learn.offline.dqn:OfflineJob"
    preset = "offline-dqn"
    learner = "workbench.learn.offline.dqn:DQN"
    plain_text = ("shuffle_buffers", "reward_boosts")
    featured = ("dataset", "env", "total_steps", "gamma", "learning_rate", "estimate_behaviour")
    # The dataset may have moved. Its checksum shows whether it is the same.
    changeable_on_resume = (*RunSettings.changeable_on_resume, "dataset", "max_megabytes")

    dataset = param.String("", label="Dataset", doc="A file, a folder, or the prefix of shards.")
    env = param.String(
        "", label="Environment", doc="For the true value: a name, an id or file.py:factory."
    )
    max_episode_steps = param.Integer(
        None, bounds=(1, 10**9), label="Time limit", doc="In steps, if the file does not flag it."
    )
    max_megabytes = param.Integer(
        None, bounds=(1, 10**9), label="Most MB", doc="For the dataset. Empty: half of the free."
    )
    holdout = param.Number(
        0.2, bounds=(0, 0.9), label="Held out", doc="Share of episodes kept for the estimates."
    )
    total_steps = param.Integer(3000, label="Updates", doc="Steps of the optimiser.")
    batch_size = param.Integer(1024, bounds=(1, 16_384), label="Batch", doc="Rows in a minibatch.")
    accumulate = param.Integer(
        1, bounds=(1, 64), label="Accumulate", doc="Minibatches whose gradients make one update."
    )
    shuffle_buffers = param.String(
        "", label="Shuffle buffers", doc="Such as 2,20: read in order through them. Empty: uniform."
    )
    learning_rate = param.Number(
        1e-3, bounds=(0, 1e30), label="Learning rate", doc="Adam's step size."
    )
    gamma = param.Number(0.9, bounds=(0, 1), label="Discount γ", doc="Weight of the next step.")
    multi_steps = param.Integer(
        1, bounds=(1, 100), label="Multi-step", doc="Logged rewards in each target."
    )
    discount_by_time = param.Boolean(
        False, label="Discount by time", doc="Raises γ to each row's time difference."
    )
    backup: param.Selector[str] = param.Selector(
        default="double",
        objects=["double", "max", "sarsa"],
        label="Next action",
        doc="The best by the online network, the best by the target network, or the logged one.",
    )
    loss: param.Selector[str] = param.Selector(
        default="mse", objects=["mse", "huber"], label="Loss", doc="Huber's threshold is 1."
    )
    target_period = param.Integer(
        0, bounds=(0, 10**9), label="Target period", doc="Updates between copies. 0: soft, by τ."
    )
    tau = param.Number(0.02, bounds=(0, 1), label="Soft update τ", doc="With a period of 0.")
    temperature = param.Number(
        0.01, bounds=(1e-6, 1e6), label="Temperature", doc="The policy is softmax(Q / this)."
    )
    reward_clip = param.Number(
        None, bounds=(0, 1e30), label="Reward clip", doc="Q learns from rewards within ± this."
    )
    reward_boosts = param.String(
        "", label="Reward boosts", doc="One for each action, added for Q, such as 0, 0.1, 0."
    )
    network: param.Selector[str] = param.Selector(
        default="relu",
        objects=["relu", "notebook"],
        label="Network",
        doc="The notebook's has no activation after its second layer.",
    )
    hidden = param.Integer(64, bounds=(1, 1024), label="Hidden units", doc="In each of two layers.")
    normalise = param.Boolean(
        True, label="Normalise", doc="Scales the networks' inputs and outputs to the data."
    )
    estimates = param.Boolean(
        True, label="Estimates", doc="Trains the reward and evaluation networks that they need."
    )
    estimate_behaviour = param.Boolean(
        False, label="Estimate the behaviour", doc="In place of logged action probabilities."
    )
    evaluate_every = param.Integer(
        500, bounds=(1, 10**12), label="Evaluate every", doc="Updates between rough estimates."
    )

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        settings = super().from_values(values)
        settings.env, given = settings.env.strip(), settings.dataset.strip()
        # Absolute, so that the run can resume from any folder.
        settings.dataset = given and os.path.abspath(os.path.expanduser(given))  # noqa: PTH100, PTH111
        return settings

    @property
    def names_server_files(self) -> bool:
        return bool(self.dataset) or self.env not in _BUILT_IN

    @property
    def files_read(self) -> tuple[str, ...]:
        small = (self.max_megabytes or math.inf) <= MAX_PAGE_DATASET_MB
        return (self.dataset,) if self.dataset and small and self.env in _BUILT_IN else ()

    @property
    def data_files(self) -> tuple[str, ...]:
        return (self.dataset,) if self.dataset else ()

    @property
    def subject(self) -> str:
        return str(self.dataset or self.preset)

    @property
    def boosts(self) -> list[float]:
        return self._numbers("reward_boosts")

    @property
    def buffers(self) -> tuple[int, ...]:
        sizes = self._numbers("shuffle_buffers")
        if len(sizes) > 4 or not all(1 <= n <= _MOST_BUFFERED and n == int(n) for n in sizes):
            problem = f"must be up to 4 whole numbers from 1 to {_MOST_BUFFERED:,}, such as 2,20."
            raise SettingError("shuffle_buffers", problem)
        return tuple(map(int, sizes))

    def validate(self) -> None:
        _ = self.boosts, self.buffers
        if self.discount_by_time and self.multi_steps > 1:
            raise SettingError("multi_steps", "must be 1 while discount_by_time is on.")

    def _numbers(self, name: str) -> list[float]:
        words = re.findall(r"[^\s,;\[\]()]+", getattr(self, name).replace("−", "-"))
        try:
            if all(map(math.isfinite, numbers := [*map(float, words)])):
                return numbers
        except ValueError:
            pass
        raise SettingError(name, "must be numbers, with commas between them.")


class CatchSettings(OfflineSettings):
    """The preset that records its own data in Catch, unless it is given a dataset."""

    preset = "catch-offline"
    featured = ("episodes", "epsilon", "noise", "total_steps", "temperature", "gamma")

    episodes = param.Integer(2000, bounds=(4, 20_000), label="Episodes", doc="To record.")
    epsilon = param.Number(
        1.0, bounds=(0, 1), label="Random share", doc="Of recorded actions. The rest are optimal."
    )
    noise = param.Number(
        0.0, bounds=(0, 1), label="Action noise", doc="How often Catch swaps in a random action."
    )
    env = param.String("catch")
    holdout = param.Number(0.0)
    eval_episodes = param.Integer(400)
    total_steps = param.Integer(2000)
    batch_size = param.Integer(128)
    gamma = param.Number(0.99)
    loss: param.Selector[str] = param.Selector(default="huber", objects=["mse", "huber"])
    target_period = param.Integer(50)
    hidden = param.Integer(56)
    normalise = param.Boolean(False)
    evaluate_every = param.Integer(250)

    @property
    def goal(self) -> float | None:
        return None if self.dataset or self.noise else 0.95


class UnpluggedSettings(CatchSettings):
    """The preset with the RL Unplugged notebook's values."""

    preset = "catch-unplugged"

    total_steps = param.Integer(10_000)
    batch_size = param.Integer(2)
    shuffle_buffers = param.String("2,20")
    learning_rate = param.Number(3e-4)
    network: param.Selector[str] = param.Selector(default="notebook", objects=["relu", "notebook"])
    target_period = param.Integer(2500)
    reward_clip = param.Number(1.0, allow_None=True)
    evaluate_every = param.Integer(1000)

    @property
    def goal(self) -> float | None:
        return None


PRESETS = (CatchSettings, UnpluggedSettings, OfflineSettings)


@dataclass(frozen=True)
class OfflineSnapshot(TrainingSnapshot):
    """What the Offline view shows of a run."""

    results: dict[str, Any]
    """The dataset's facts, and the latest estimates."""
    history: list[dict[str, float]]
    """The metrics at each evaluation."""
