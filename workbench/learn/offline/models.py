"""The models that estimates lean on: of the reward, of a policy's value, and of the behaviour.

Each is a table where states repeat, or else a network.
"""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from workbench.formats.datasets.dataset import Dataset
from workbench.formats.stored import Array
from workbench.inspecting.datasets.check import state_numbers, states_repeat
from workbench.learn.offline.batches import Logs, RowPicker, Steps
from workbench.learn.offline.estimators import Episodes, Scores
from workbench.learn.offline.networks import NetworkMaker, ValueNetwork, follow

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_TABLE_FOLDS, _NETWORK_FOLDS = 5, 2
_HIDDEN, _BATCH, _LEARNING_RATE, _TAU = 64, 256, 3e-3, 0.2
_BEHAVIOUR_UPDATES, _LEAST_PROBABILITY = 600, 1e-3
_BLOCK_ROWS, _MOST_SWEEPS = 4096, 2000


class Critics(nn.Module):
    """The reward network R, and the evaluation network F with its target."""

    def __init__(self, maker: NetworkMaker) -> None:
        super().__init__()
        self.reward, self.value = maker.make(maker.sizes), maker.make(maker.sizes)
        self.target = copy.deepcopy(self.value).requires_grad_(False)
        self._blocks = len(maker.sizes)

    def losses(
        self, logs: Logs, rows: torch.Tensor, steps: Steps, chances: torch.Tensor, loss: Loss
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`steps` are those of the rows, and `chances` the policy's at their next states."""
        with torch.no_grad():
            ahead = self._by_block(self.target, logs.states[steps.next_at])
            goal = steps.earned + steps.discounts[:, None] * (ahead * chances[:, None]).sum(-1)
        obs = logs.states[logs.at[rows]]
        taken = logs.actions[rows].view(-1, 1, 1).expand(-1, self._blocks, 1)
        reward, value = (
            self._by_block(network, obs).gather(2, taken)[..., 0]
            for network in (self.reward, self.value)
        )
        sizes = self.reward.scale.view(self._blocks, -1)[:, 0]  # So that no metric drowns the rest.
        errors = nn.functional.mse_loss(reward / sizes, steps.earned / sizes)
        return errors, loss(value / sizes, goal / sizes)

    def predict(self, logs: Logs, at: Array) -> tuple[Array, Array]:
        """R and F, each [rows, quantities, actions]."""
        reward, value = (outputs(n, logs, at) for n in (self.reward, self.value))
        return reward.reshape(len(at), self._blocks, -1), value.reshape(len(at), self._blocks, -1)

    def _by_block(self, network: ValueNetwork, obs: torch.Tensor) -> torch.Tensor:
        values: torch.Tensor = network(obs)
        return values.view(len(obs), self._blocks, -1)


@torch.no_grad()
def outputs(network: nn.Module, logs: Logs, at: Array) -> Array:
    blocks = logs.tensor(at).split(_BLOCK_ROWS)
    return torch.cat([network(logs.states[block]).cpu() for block in blocks]).double().numpy()


def scores_of(dataset: Dataset, chances: Array, rewards: Array, values: Array) -> list[Scores]:
    taken = np.arange(len(dataset)), dataset.actions
    return [
        Scores(
            logged, reward[taken], (chances * reward).sum(1), value[taken], (chances * value).sum(1)
        )
        for logged, reward, value in zip(
            dataset.quantities.T, rewards.swapaxes(0, 1), values.swapaxes(0, 1), strict=True
        )
    ]


def cross_fitted(
    dataset: Dataset,
    next_chances: Array,
    discounts: Array,
    updates: int,
    seed: int,
    device: torch.device,
) -> tuple[Array, Array, str]:
    """R and F at each row, from models that never saw its episode; and the kind of model."""
    numbers = state_numbers(dataset.states)
    tabular = states_repeat(numbers[dataset.at])
    episode = Episodes(dataset.lengths).of_row
    folds = min(_TABLE_FOLDS if tabular else _NETWORK_FOLDS, episode[-1] + 1)
    shape = (len(dataset), 1 + len(dataset.metrics), next_chances.shape[1])
    rewards, values = np.empty(shape), np.empty(shape)
    left = _steps_left(dataset)
    logs = None if tabular else Logs(dataset, device)
    for fold in range(folds):
        held = episode % folds == fold
        fitted = np.flatnonzero(~held if folds > 1 else held)
        if logs is None:
            known = dataset.take(fitted), numbers, next_chances[fitted], discounts[fitted]
            rewards[held], values[held] = _tables(*known, numbers[dataset.at[held]], left[held])
        else:
            picker = RowPicker(fitted, seed)
            critics = _critics(dataset, logs, picker, next_chances, discounts, updates, seed)
            rewards[held], values[held] = critics.predict(logs, dataset.at[held])
    return rewards, values, "table" if tabular else "network"


def _steps_left(dataset: Dataset) -> Array:
    """Before the time limit, with each row's own. There is one if the longest episodes were cut."""
    lengths = dataset.lengths
    # Without next observations, an episode that was cut has lost its last row.
    if dataset.ordered and (lengths[dataset.truncated[dataset.ended]] >= lengths.max() - 1).any():
        return np.asarray(lengths.max() - Episodes(lengths).steps)
    return np.full(len(dataset), _MOST_SWEEPS)


def _tables(
    dataset: Dataset,
    numbers: Array,
    next_chances: Array,
    discounts: Array,
    asked: Array,
    left: Array,
) -> tuple[Array, Array]:
    """R and F at the `asked` states, with so many steps `left`.

    An action that was never tried in a state gets the state's mean.
    """
    shape = (numbers.max() + 1, next_chances.shape[1])
    state, following = numbers[dataset.at], numbers[dataset.next_at]
    # Rows that are alike count as one, with a weight.
    _, first, alike, weights = np.unique(
        state_numbers(np.c_[state, dataset.actions, following, discounts, next_chances]),
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    pairs = (state * shape[1] + dataset.actions)[first]
    following, reach = following[first], (discounts[:, None] * next_chances)[first]
    visits = np.bincount(pairs, weights, shape[0] * shape[1]).reshape(shape)
    state_visits = visits.sum(1, keepdims=True)

    def means(values: Array) -> Array:
        sums = np.bincount(pairs, weights * values, visits.size).reshape(shape)
        by_state = sums.sum(1, keepdims=True) / np.maximum(state_visits, 1)
        by_state[state_visits == 0] = sums.sum() / visits.sum()
        return np.where(visits > 0, sums / np.maximum(visits, 1), by_state)

    order = np.argsort(left)
    bounds = np.searchsorted(left[order], np.arange(_MOST_SWEEPS + 1), "right")
    rewards, values = [], []
    for logged in dataset.quantities.T:
        earned = np.bincount(alike, logged) / weights
        value = reward = means(earned)
        found = np.empty((len(asked), shape[1]))
        for steps in range(1, min(left.max(), _MOST_SWEEPS) + 1):
            due = order[bounds[steps - 1] : bounds[steps]]
            found[due] = value[asked[due]]
            before, value = value, means(earned + (reach * value[following]).sum(1))
            if np.abs(value - before).max() <= 1e-6 * np.abs(value).max():
                break
        later = order[bounds[steps] :]
        found[later] = value[asked[later]]
        rewards.append(reward[asked])
        values.append(found)
    return np.stack(rewards, 1), np.stack(values, 1)


def _critics(
    dataset: Dataset,
    logs: Logs,
    picker: RowPicker,
    next_chances: Array,
    discounts: Array,
    updates: int,
    seed: int,
) -> Critics:
    critics = Critics(NetworkMaker(dataset, _HIDDEN, True, True, seed)).to(logs.device)
    steps, chances = logs.steps(dataset.quantities, discounts), logs.tensor(next_chances)

    def loss(rows: torch.Tensor) -> torch.Tensor:
        follow(critics.target, critics.value, _TAU)
        losses = critics.losses(logs, rows, steps.take(rows), chances[rows], nn.functional.mse_loss)
        return losses[0] + losses[1]

    _fit(critics, loss, picker, updates, logs.device)
    return critics


def estimated_behaviour(dataset: Dataset, seed: int, device: torch.device) -> tuple[Array, str]:
    """Each logged action's probability, by how often it follows such a state; the kind of model."""
    numbers = state_numbers(dataset.states)[dataset.at]
    if states_repeat(numbers):
        pairs = np.unique(
            numbers * (dataset.action_count or 1) + dataset.actions, return_inverse=True
        )[1]
        return np.divide(np.bincount(pairs)[pairs], np.bincount(numbers)[numbers]), "table"
    logs = Logs(dataset, device)
    network = NetworkMaker(dataset, _HIDDEN, True, True, seed).make([1.0]).to(device)
    masks = np.ones((len(dataset), 1), bool) if dataset.masks is None else dataset.masks
    barred = logs.tensor(np.where(masks, 0.0, -1e9))

    def loss(rows: torch.Tensor) -> torch.Tensor:
        logits = network(logs.states[logs.at[rows]]) + barred[rows]
        return nn.functional.cross_entropy(logits, logs.actions[rows])

    _fit(network, loss, RowPicker(np.arange(len(dataset)), seed), _BEHAVIOUR_UPDATES, device)
    chances = (torch.tensor(outputs(network, logs, dataset.at)) + barred.cpu()).softmax(1).numpy()
    taken: Array = chances[np.arange(len(dataset)), dataset.actions]
    return taken.clip(_LEAST_PROBABILITY), "network"


def _fit(
    model: nn.Module,
    loss: Callable[[torch.Tensor], torch.Tensor],
    picker: RowPicker,
    updates: int,
    device: torch.device,
) -> None:
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], fused=True)
    with torch.enable_grad():
        for update in range(updates):
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 - 2 * update / updates)
            optimiser.zero_grad()
            loss(picker.pick(_BATCH).to(device)).backward()
            optimiser.step()
