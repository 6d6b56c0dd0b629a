"""The dataset of a DQN run: recorded or read, checked, and split."""

import io
import zlib
from pathlib import Path

import numpy as np

from workbench.core.errors import InputError, SettingError
from workbench.cuda.target import Target
from workbench.envs.catch import optimal_actions
from workbench.formats.datasets.dataset import Budget
from workbench.formats.datasets.dataset import Dataset
from workbench.formats.datasets.loading import read_dataset
from workbench.formats.datasets.saving import write_npz
from workbench.formats.stored import Array
from workbench.inspecting.datasets.check import check_dataset, describe_dataset
from workbench.learn.offline.estimators import Episodes
from workbench.learn.offline.judging import require_discrete, unusable
from workbench.learn.offline.recording import opened, record_dataset
from workbench.learn.offline.settings import CatchSettings, OfflineSettings


class Source:
    def __init__(self, settings: OfflineSettings, target: Target) -> None:
        self.dataset = dataset = _dataset(settings, target)
        self.device = target.name
        require_discrete(dataset)
        self.findings = check_dataset(dataset)
        if errors := unusable(self.findings):
            listed = " ".join(error.message for error in errors)
            raise InputError(f"{dataset.name} cannot be learned from. {listed} {errors[0].fix}")
        _require_fit(settings, dataset)

        episodes = Episodes(dataset.lengths)
        count = min(round(settings.holdout * episodes.count), episodes.count - 1)
        held = (np.random.default_rng(settings.seed).permutation(episodes.count) < count)[
            episodes.of_row
        ]
        self.training_rows = np.flatnonzero(~held)
        self.judged_rows = np.flatnonzero(held if count else ~held)
        self.facts = describe_dataset(dataset) | {"held_out": int(held.sum())}
        self.checksum = 0
        for values in (dataset.states, dataset.at, dataset.actions, dataset.rewards, dataset.ended):
            self.checksum = zlib.crc32(np.ascontiguousarray(values).data, self.checksum)

    def npz(self) -> bytes:
        content = io.BytesIO()
        write_npz(self.dataset, content)
        return content.getvalue()


def shaped_rewards(dataset: Dataset, settings: OfflineSettings) -> Array:
    """What Q learns from. The estimates are of the rewards as they were logged."""
    clip, rewards = settings.reward_clip, dataset.rewards
    rewards = rewards if clip is None else rewards.clip(-clip, clip)
    return rewards + np.array(settings.boosts)[dataset.actions] if settings.boosts else rewards


def _dataset(settings: OfflineSettings, target: Target) -> Dataset:
    if path := settings.dataset:
        budget = Budget(settings.max_megabytes and settings.max_megabytes * 10**6)
        return read_dataset(path, Path(path).name or path, budget, settings.max_episode_steps)
    if not isinstance(settings, CatchSettings):
        raise SettingError("dataset", "name the file or folder to learn from.")
    with opened("catch", settings.episodes, target.name, noise=settings.noise) as env:
        return record_dataset(
            env,
            optimal_actions,
            episodes=settings.episodes,
            epsilon=settings.epsilon,
            seed=settings.seed,
        )


def _require_fit(settings: OfflineSettings, dataset: Dataset) -> None:
    if settings.boosts and len(settings.boosts) != dataset.action_count:
        problem = f"has {len(settings.boosts)} numbers, for {dataset.action_count} actions."
        raise SettingError("reward_boosts", problem)
    if settings.discount_by_time and dataset.time_diffs is None:
        raise SettingError("discount_by_time", "the dataset has no time_diffs.")
    if settings.multi_steps > 1 and not dataset.ordered:
        raise SettingError("multi_steps", "must be 1, as the dataset's rows are not in order.")
