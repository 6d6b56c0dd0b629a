"""A dataset on the device, and minibatches from it."""

from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.formats.datasets.dataset import Dataset
from workbench.formats.stored import Array


class Steps(NamedTuple):
    """Where each row leads after one step, or after several, and what it earns on the way."""

    earned: torch.Tensor
    """[rows, quantities]"""
    discounts: torch.Tensor
    next_at: torch.Tensor
    next_masks: torch.Tensor
    next_actions: torch.Tensor

    def take(self, rows: torch.Tensor) -> "Steps":
        return Steps(*(column[rows] for column in self))


class Logs:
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

    def steps(self, earned: Array, discounts: Array, last: Array | None = None) -> Steps:
        """`last` is the row at which each one's steps end."""
        dataset = self._dataset
        rows: Any = slice(None) if last is None else last
        if (masks := dataset.following_masks()) is None:
            masks = np.ones((len(dataset), 1), bool)
        # After a terminal row the next observation may be anything, even NaN.
        next_at = np.where(dataset.terminated, dataset.at, dataset.next_at)
        actions = dataset.following_actions().clip(0, (dataset.action_count or 1) - 1)
        columns = (earned, discounts, next_at[rows], masks[rows], actions[rows])
        return Steps(*map(self.tensor, columns))


def multi_step(
    dataset: Dataset, rewards: Array, discounts: Array, steps: int
) -> tuple[Array, Array, Array]:
    """Each row's discounted sum over `steps` rows, or to its episode's end; the discount after
    them; and the last of them.
    """
    last, ended = np.arange(len(dataset)), dataset.ended
    earned, remaining = rewards.copy(), discounts.copy()
    for _ in range(steps - 1):
        going = ~ended[last]
        last[going] += 1
        earned[going] += remaining[going] * rewards[last[going]]
        remaining[going] *= discounts[last[going]]
    return earned, remaining, last


class RowPicker:
    """Uniform draws from `rows`. With `buffers`, it cycles through them in order instead, shuffled
    only by buffers of those sizes, one after another, as tf.data does.
    """

    def __init__(self, rows: Array, seed: int, buffers: tuple[int, ...] = ()) -> None:
        self._rows, self._sizes = torch.tensor(rows), buffers
        self._generator = torch.Generator().manual_seed(seed)
        self._buffers: list[list[int]] = [[] for _ in buffers]
        self._read = 0

    def pick(self, *shape: int) -> torch.Tensor:
        """On the CPU, so that every device trains on the same batches."""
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
