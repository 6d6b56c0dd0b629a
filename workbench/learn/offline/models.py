"""The Q network, and the models that estimates use: of the reward, the value and the behaviour.

Each of the three is a table where states repeat, or else a network.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from workbench.formats.datasets.dataset import Dataset
from workbench.formats.stored import Array
from workbench.inspecting.datasets import state_numbers, states_repeat
from workbench.learn.offline.data import DeviceDataset, RowSampler, Transitions
from workbench.learn.offline.estimators import Episodes, Scores

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_TABLE_FOLDS, _NETWORK_FOLDS = 5, 2
_HIDDEN, _BATCH, _LEARNING_RATE, _TAU = 64, 256, 3e-3, 0.2
_BEHAVIOUR_UPDATES, _LEAST_PROBABILITY = 600, 1e-3
_BLOCK_ROWS, _MOST_SWEEPS = 4096, 2000
_MOST_CATEGORIES = 4096
_SAMPLED_VALUES = 20_000_000


class ValueNetwork(nn.Module):
    """Maps observations [rows, ...] to [rows, outputs]. `shape` holds its arguments, for saving.

    With `categories`, an observation is one index. Without `second_relu` it is the RL Unplugged
    notebook's network.
    """

    centre: torch.Tensor
    spread: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self, inputs: int, hidden: int, outputs: int, categories: int, second_relu: bool
    ) -> None:
        super().__init__()
        self.shape = (inputs, hidden, outputs, categories, second_relu)
        self._categories, self._second_relu = categories, second_relu
        sizes = [(categories or inputs, hidden), (hidden, hidden), (hidden, outputs)]
        # The weights are not yet set, so that no global generator is touched.
        self.first, self.second, self.last = (nn.utils.skip_init(nn.Linear, *s) for s in sizes)
        self.register_buffer("centre", torch.zeros(categories or inputs))
        self.register_buffer("spread", torch.ones(categories or inputs))
        self.register_buffer("scale", torch.ones(outputs))

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        x = observations.reshape(len(observations), -1)
        if self._categories:
            x = x == torch.arange(self._categories, device=x.device)
        x = self.second(self.first((x.float() - self.centre) / self.spread).relu())
        values: torch.Tensor = self.last(x.relu() if self._second_relu else x) * self.scale
        return values


class Tempered(nn.Module):
    """Turns a Q network's values into the logits of its policy."""

    def __init__(self, q: ValueNetwork, temperature: float) -> None:
        super().__init__()
        self.q, self.temperature = q, temperature

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        values: torch.Tensor = self.q(observations)
        return values / self.temperature


class NetworkMaker:
    """Makes networks for one dataset. `normalise` scales their inputs and outputs to its values."""

    def __init__(
        self, dataset: Dataset, hidden: int, normalise: bool, second_relu: bool, seed: int
    ) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._inputs, self._hidden = math.prod(dataset.states.shape[1:]), hidden
        self._actions, self._second_relu = dataset.action_count or 0, second_relu
        self.categories = _categories(dataset)
        self._moments: Any = None
        self.sizes = np.ones(1 + len(dataset.metrics))
        """The root mean square of the reward, and of each metric."""
        if normalise:
            sizes = np.sqrt((dataset.quantities**2).mean(0))
            self.sizes = np.where(sizes > 0, sizes, 1)
        if normalise and not self.categories:
            stride = math.ceil(len(dataset) * self._inputs / _SAMPLED_VALUES)
            sample = dataset.states[dataset.at[::stride]].reshape(-1, self._inputs).astype(float)
            # A feature that is rarely on must not be blown up when it is.
            spread = np.maximum(sample.std(0), np.ptp(sample, axis=0) / 4)
            self._moments = torch.tensor(np.stack([sample.mean(0), np.where(spread, spread, 1)]))

    def make(self, sizes: Any) -> ValueNetwork:
        """Makes a network in which output j × actions + a is scaled by `sizes[j]`."""
        outputs = len(sizes) * self._actions
        network = ValueNetwork(
            self._inputs, self._hidden, outputs, self.categories, self._second_relu
        )
        for layer in (network.first, network.second, network.last):
            sigma = layer.in_features**-0.5
            nn.init.trunc_normal_(layer.weight, 0, sigma, -2 * sigma, 2 * sigma, self._generator)
            nn.init.zeros_(layer.bias)
        network.scale.copy_(torch.tensor(np.repeat(sizes, self._actions)))
        if self._moments is not None:
            network.centre.copy_(self._moments[0])
            network.spread.copy_(self._moments[1])
        return network


def _categories(dataset: Dataset) -> int:
    states = dataset.states
    if states[0].size != 1 or states.dtype.kind not in "iu" or states.min() < 0:
        return 0
    return int(states.max()) + 1 if states.max() < _MOST_CATEGORIES else 0


@torch.no_grad()
def polyak_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)


class Critics(nn.Module):
    """The reward network R, and the evaluation network F with its target."""

    def __init__(self, maker: NetworkMaker) -> None:
        super().__init__()
        self.reward, self.value = maker.make(maker.sizes), maker.make(maker.sizes)
        self.target = copy.deepcopy(self.value).requires_grad_(False)
        self._blocks = len(maker.sizes)

    def losses(
        self,
        logs: DeviceDataset,
        rows: torch.Tensor,
        steps: Transitions,
        probs: torch.Tensor,
        loss: Loss,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the losses of R and F. `probs` are the policy's at the rows' next states."""
        with torch.no_grad():
            ahead = self._by_block(self.target, logs.states[steps.next_at])
            target = steps.rewards + steps.discounts[:, None] * (ahead * probs[:, None]).sum(-1)
        obs = logs.states[logs.at[rows]]
        taken = logs.actions[rows].view(-1, 1, 1).expand(-1, self._blocks, 1)
        reward, value = (
            self._by_block(network, obs).gather(2, taken)[..., 0]
            for network in (self.reward, self.value)
        )
        sizes = self.reward.scale.view(self._blocks, -1)[:, 0]  # So that no metric drowns the rest.
        errors = nn.functional.mse_loss(reward / sizes, steps.rewards / sizes)
        return errors, loss(value / sizes, target / sizes)

    def predict(self, logs: DeviceDataset, at: Array) -> tuple[Array, Array]:
        """R and F, each [rows, quantities, actions]."""
        reward, value = (outputs(n, logs, at) for n in (self.reward, self.value))
        return reward.reshape(len(at), self._blocks, -1), value.reshape(len(at), self._blocks, -1)

    def _by_block(self, network: ValueNetwork, obs: torch.Tensor) -> torch.Tensor:
        values: torch.Tensor = network(obs)
        return values.view(len(obs), self._blocks, -1)


@torch.no_grad()
def outputs(network: nn.Module, logs: DeviceDataset, at: Array) -> Array:
    blocks = logs.tensor(at).split(_BLOCK_ROWS)
    return torch.cat([network(logs.states[block]).cpu() for block in blocks]).double().numpy()


def scores_of(dataset: Dataset, probs: Array, rewards: Array, values: Array) -> list[Scores]:
    taken = np.arange(len(dataset)), dataset.actions
    return [
        Scores(logged, reward[taken], (probs * reward).sum(1), value[taken], (probs * value).sum(1))
        for logged, reward, value in zip(
            dataset.quantities.T, rewards.swapaxes(0, 1), values.swapaxes(0, 1), strict=True
        )
    ]


def cross_fitted(
    dataset: Dataset,
    next_probs: Array,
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
    shape = (len(dataset), 1 + len(dataset.metrics), next_probs.shape[1])
    rewards, values = np.empty(shape), np.empty(shape)
    left = _steps_left(dataset)
    logs = None if tabular else DeviceDataset(dataset, device)
    for fold in range(folds):
        held = episode % folds == fold
        fitted = np.flatnonzero(~held if folds > 1 else held)
        if logs is None:
            known = dataset.take(fitted), numbers, next_probs[fitted], discounts[fitted]
            rewards[held], values[held] = _tables(*known, numbers[dataset.at[held]], left[held])
        else:
            picker = RowSampler(fitted, seed)
            critics = _critics(dataset, logs, picker, next_probs, discounts, updates, seed)
            rewards[held], values[held] = critics.predict(logs, dataset.at[held])
    return rewards, values, "table" if tabular else "network"


def _steps_left(dataset: Dataset) -> Array:
    """Counts the steps from each row to the time limit, if the longest episodes were cut."""
    lengths = dataset.lengths
    # Without next observations, an episode that was cut has lost its last row.
    if dataset.ordered and (lengths[dataset.truncated[dataset.ended]] >= lengths.max() - 1).any():
        return np.asarray(lengths.max() - Episodes(lengths).steps)
    return np.full(len(dataset), _MOST_SWEEPS)


def _tables(
    dataset: Dataset,
    numbers: Array,
    next_probs: Array,
    discounts: Array,
    asked: Array,
    left: Array,
) -> tuple[Array, Array]:
    """R and F at the `asked` states, with so many steps `left`.

    An action that was never tried in a state gets the state's mean.
    """
    shape = (numbers.max() + 1, next_probs.shape[1])
    state, following = numbers[dataset.at], numbers[dataset.next_at]
    # Rows that are alike count as one, with a weight.
    _, first, alike, weights = np.unique(
        state_numbers(np.c_[state, dataset.actions, following, discounts, next_probs]),
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    pairs = (state * shape[1] + dataset.actions)[first]
    following, reach = following[first], (discounts[:, None] * next_probs)[first]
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
        mean_rewards = np.bincount(alike, logged) / weights
        value = reward = means(mean_rewards)
        found = np.empty((len(asked), shape[1]))
        for steps in range(1, min(left.max(), _MOST_SWEEPS) + 1):
            due = order[bounds[steps - 1] : bounds[steps]]
            found[due] = value[asked[due]]
            before, value = value, means(mean_rewards + (reach * value[following]).sum(1))
            if np.abs(value - before).max() <= 1e-6 * np.abs(value).max():
                break
        later = order[bounds[steps] :]
        found[later] = value[asked[later]]
        rewards.append(reward[asked])
        values.append(found)
    return np.stack(rewards, 1), np.stack(values, 1)


def _critics(
    dataset: Dataset,
    logs: DeviceDataset,
    picker: RowSampler,
    next_probs: Array,
    discounts: Array,
    updates: int,
    seed: int,
) -> Critics:
    critics = Critics(NetworkMaker(dataset, _HIDDEN, True, True, seed)).to(logs.device)
    steps, probs = logs.transitions(dataset.quantities, discounts), logs.tensor(next_probs)

    def loss(rows: torch.Tensor) -> torch.Tensor:
        polyak_update(critics.target, critics.value, _TAU)
        losses = critics.losses(logs, rows, steps.take(rows), probs[rows], nn.functional.mse_loss)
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
    logs = DeviceDataset(dataset, device)
    network = NetworkMaker(dataset, _HIDDEN, True, True, seed).make([1.0]).to(device)
    masks = np.ones((len(dataset), 1), bool) if dataset.masks is None else dataset.masks
    barred = logs.tensor(np.where(masks, 0.0, -1e9))

    def loss(rows: torch.Tensor) -> torch.Tensor:
        logits = network(logs.states[logs.at[rows]]) + barred[rows]
        return nn.functional.cross_entropy(logits, logs.actions[rows])

    _fit(network, loss, RowSampler(np.arange(len(dataset)), seed), _BEHAVIOUR_UPDATES, device)
    probs = (torch.tensor(outputs(network, logs, dataset.at)) + barred.cpu()).softmax(1).numpy()
    taken: Array = probs[np.arange(len(dataset)), dataset.actions]
    return taken.clip(_LEAST_PROBABILITY), "network"


def _fit(
    model: nn.Module,
    loss: Callable[[torch.Tensor], torch.Tensor],
    picker: RowSampler,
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
