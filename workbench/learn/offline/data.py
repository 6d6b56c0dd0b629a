"""A dataset as the learners take it: read, checked and split, on the device, in minibatches."""

import io
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.core.errors import InputError, SettingError
from workbench.core.findings import Finding
from workbench.cuda.backend import Backend
from workbench.envs.catch import optimal_actions
from workbench.formats.datasets.dataset import Budget, Dataset, write_npz
from workbench.formats.datasets.loading import read_dataset
from workbench.formats.stored import Array
from workbench.inspecting.datasets import PROBABILITY, check_dataset, describe_dataset
from workbench.learn.offline.estimators import Episodes
from workbench.learn.offline.recording import opened, record_dataset
from workbench.learn.offline.settings import CatchSettings, OfflineSettings


def require_discrete(dataset: Dataset) -> int:
    if dataset.action_count is None:
        raise InputError(
            f"{dataset.name}: its actions are continuous, or are not whole numbers from 0. DQN and "
            "the estimators need one index for each row."
        )
    return dataset.action_count


def blocking_errors(findings: list[Finding]) -> list[Finding]:
    """The errors that rule a dataset out. Wrong probabilities only rule out some estimates."""
    return [f for f in findings if f.severity == "error" and f.code != PROBABILITY.code]


class TrainingData:
    """The dataset of a DQN run, with its findings, split into training and held-out episodes."""

    def __init__(self, settings: OfflineSettings, backend: Backend) -> None:
        self.dataset = dataset = _dataset(settings, backend)
        self.device = backend.name
        require_discrete(dataset)
        self.findings = check_dataset(dataset)
        if errors := blocking_errors(self.findings):
            listed = " ".join(error.message for error in errors)
            raise InputError(f"{dataset.name} cannot be learned from. {listed} {errors[0].fix}")
        _require_fit(settings, dataset)

        episodes = Episodes(dataset.lengths)
        count = min(round(settings.holdout * episodes.count), episodes.count - 1)
        held = (np.random.default_rng(settings.seed).permutation(episodes.count) < count)[
            episodes.of_row
        ]
        self.training_rows = np.flatnonzero(~held)
        self.evaluation_rows = np.flatnonzero(held if count else ~held)
        self.facts = describe_dataset(dataset) | {"held_out": int(held.sum())}
        self.checksum = 0
        for values in (dataset.states, dataset.at, dataset.actions, dataset.rewards, dataset.ended):
            self.checksum = zlib.crc32(np.ascontiguousarray(values).data, self.checksum)

    def npz(self) -> bytes:
        content = io.BytesIO()
        write_npz(self.dataset, content)
        return content.getvalue()


def shaped_rewards(dataset: Dataset, settings: OfflineSettings) -> Array:
    """Clips and boosts the rewards for Q. The estimates use them as they were logged."""
    clip, rewards = settings.reward_clip, dataset.rewards
    rewards = rewards if clip is None else rewards.clip(-clip, clip)
    return rewards + np.array(settings.boosts)[dataset.actions] if settings.boosts else rewards


def _dataset(settings: OfflineSettings, backend: Backend) -> Dataset:
    if path := settings.dataset:
        budget = Budget(settings.max_megabytes and settings.max_megabytes * 10**6)
        return read_dataset(path, Path(path).name or path, budget, settings.max_episode_steps)
    if not isinstance(settings, CatchSettings):
        raise SettingError("dataset", "name the file or folder to learn from.")
    with opened("catch", settings.episodes, backend.name, noise=settings.noise) as env:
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


class Transitions(NamedTuple):
    """Each row's transition: its reward, and the state after one step or after several."""

    rewards: torch.Tensor
    """[rows, quantities]"""
    discounts: torch.Tensor
    next_at: torch.Tensor
    next_masks: torch.Tensor
    next_actions: torch.Tensor

    def take(self, rows: torch.Tensor) -> "Transitions":
        return Transitions(*(column[rows] for column in self))


class DeviceDataset:
    """A dataset's states and actions, as tensors on the device."""

    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        self._dataset, self.device = dataset, device
        states = dataset.states
        if states.dtype.kind == "u" and states.itemsize > 1:  # torch cannot index those.
            states = states.astype(np.int64)
        self.states = torch.from_numpy(states).to(device)
        self.at, self.actions = self.tensor(dataset.at), self.tensor(dataset.actions)

    def tensor(self, values: Array) -> torch.Tensor:
        return torch.tensor(values.astype(np.float32) if values.dtype.kind == "f" else values).to(
            self.device
        )

    def transitions(
        self, rewards: Array, discounts: Array, last: Array | None = None
    ) -> Transitions:
        """Builds each row's transition. For n-step targets, `last` is the row where each ends."""
        dataset = self._dataset
        rows: Any = slice(None) if last is None else last
        if (masks := dataset.following_masks()) is None:
            masks = np.ones((len(dataset), 1), bool)
        # After a terminal row the next observation may be anything, even NaN.
        next_at = np.where(dataset.terminated, dataset.at, dataset.next_at)
        actions = dataset.following_actions().clip(0, (dataset.action_count or 1) - 1)
        columns = (rewards, discounts, next_at[rows], masks[rows], actions[rows])
        return Transitions(*map(self.tensor, columns))


def multi_step(
    dataset: Dataset, rewards: Array, discounts: Array, steps: int
) -> tuple[Array, Array, Array]:
    """Each row's discounted sum over `steps` rows, or to its episode's end; the discount after
    them; and the last of them.
    """
    last, ended = np.arange(len(dataset)), dataset.ended
    summed, remaining = rewards.copy(), discounts.copy()
    for _ in range(steps - 1):
        going = ~ended[last]
        last[going] += 1
        summed[going] += remaining[going] * rewards[last[going]]
        remaining[going] *= discounts[last[going]]
    return summed, remaining, last


class RowSampler:
    """Uniform draws from `rows`. With `buffers`, it cycles through them in order instead, shuffled
    only by buffers of those sizes, one after another, as tf.data does.
    """

    def __init__(self, rows: Array, seed: int, buffers: tuple[int, ...] = ()) -> None:
        self._rows, self._sizes = torch.tensor(rows), buffers
        self._generator = torch.Generator().manual_seed(seed)
        self._buffers: list[list[int]] = [[] for _ in buffers]
        self._read = 0

    def pick(self, *shape: int) -> torch.Tensor:
        """Picks a batch's rows on the CPU, so that every device trains on the same batches."""
        if not self._sizes:
            return self._rows[torch.randint(len(self._rows), shape, generator=self._generator)]
        count = int(np.prod(shape))
        missing = sum(self._sizes) - sum(map(len, self._buffers))
        stream = list(range(self._read, self._read + count + missing))
        self._read += len(stream)
        for buffer, size in zip(self._buffers, self._sizes, strict=True):
            room = size - len(buffer)
            buffer += stream[:room]
            stream = stream[room:]
            slots = torch.randint(size, [len(stream)], generator=self._generator).tolist()
            for place, slot in enumerate(slots):
                stream[place], buffer[slot] = buffer[slot], stream[place]
        return self._rows[torch.tensor(stream) % len(self._rows)].view(shape)

    def state_dict(self) -> dict[str, Any]:
        buffers = [list(buffer) for buffer in self._buffers]
        return {"generator": self._generator.get_state(), "buffers": buffers, "read": self._read}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.set_state(state["generator"])
        self._buffers, self._read = [list(buffer) for buffer in state["buffers"]], state["read"]
