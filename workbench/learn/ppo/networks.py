"""A role's actor-critic networks, and the action distributions that their outputs stand for.

Within the trainer an agent's actions are one row: an index for each head, or floats for a Box.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import torch
from gymnasium import spaces
from torch import nn

from workbench.core.errors import SettingError
from workbench.cuda.backend import Backend
from workbench.envs.adapter import width
from workbench.envs.roles import Role, head_sizes
from workbench.learn.checkpoint import find_checkpoint, read_checkpoint
from workbench.learn.ppo.settings import PPOSettings
from workbench.learn.ranks import Ranks
from workbench.learn.seeds import derived_seed

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
_LARGEST_DEVIATIONS = 10
# Finite, so that the entropy's 0 × log 0 is 0. The sampler is given the mask itself.
_MASKED_LOGIT = -1e30


class RoleModel:
    """What all agents of one role share: their networks, action heads and optimiser."""

    def __init__(self, role: Role, settings: PPOSettings, backend: Backend) -> None:
        self.config, self.heads = settings.role_config(role.name), Heads(role.action_space)
        design = Design(
            inputs=width(role),
            outputs=self.heads.outputs,
            hidden=settings.hidden,
            activation=settings.activation,
            shared_layers=settings.shared_layers,
            normalise=settings.normalise,
            continuous=self.heads.continuous,
        )
        self.networks = ActorCritic(design)
        seed = derived_seed(settings.seed, "weights", role.name)
        self.networks.initialise(torch.Generator().manual_seed(seed))
        self._policy = self.networks.to(backend.device).policy()
        self.return_stats = Normaliser(1).to(backend.device)
        self.weights = list(self.networks.parameters())
        self.optimiser = torch.optim.Adam(
            self.weights, self.config.learning_rate, eps=1e-5, fused=True
        )

    @property
    def trainable(self) -> bool:
        return not self.config.random and self.config.pinned is None

    def outputs(self, obs: torch.Tensor) -> torch.Tensor:
        """Returns the logits of all heads side by side, or the means of continuous actions."""
        if self.config.random:
            return obs.new_zeros((*obs.shape[:2], self.heads.outputs))
        outputs: torch.Tensor = self._policy(obs)
        return outputs

    def saved_networks(self) -> dict[str, Any]:
        weights = {name: part.cpu() for name, part in self.networks.state_dict().items()}
        return {"design": self.networks.design, "weights": weights}

    def state_dict(self) -> dict[str, Any]:
        parts = {"optimiser": self.optimiser.state_dict(), "spread": self.return_stats.state_dict()}
        return self.saved_networks() | parts

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.networks.load_state_dict(state["weights"])
        self.optimiser.load_state_dict(state["optimiser"])
        self.return_stats.load_state_dict(state["spread"])


class Design(TypedDict):
    """What is needed to build an `ActorCritic`. A checkpoint stores it beside the weights."""

    inputs: int
    outputs: int
    hidden: int
    activation: str
    shared_layers: bool
    normalise: bool
    continuous: bool


class ActorCritic(nn.Module):
    """A policy and a critic, each with two hidden layers, which they may share."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design = design
        inputs, hidden, outputs = design["inputs"], design["hidden"], design["outputs"]

        def body() -> nn.Sequential:
            kind = _ACTIVATIONS[design["activation"]]
            return nn.Sequential(_linear(inputs, hidden), kind(), _linear(hidden, hidden), kind())

        self.normaliser = Normaliser(inputs) if design["normalise"] else None
        self.body, self.head = body(), _linear(hidden, outputs)
        self.value_body = None if design["shared_layers"] else body()
        self.value_head = _linear(hidden, 1)
        self.log_std = nn.Parameter(torch.full([outputs], -0.5)) if design["continuous"] else None

    def initialise(self, generator: torch.Generator) -> None:
        gains = {self.head: 0.01, self.value_head: 1.0}  # small logits: start nearly uniform
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight, gains.get(layer, math.sqrt(2)), generator)
                nn.init.zeros_(layer.bias)

    def policy(self) -> nn.Sequential:
        """Returns the policy alone, from observations to logits or means. It shares the weights."""
        return nn.Sequential(*filter(None, [self.normaliser]), *self.body, self.head)

    def value(self, obs: torch.Tensor) -> torch.Tensor:
        obs = self.normaliser(obs) if self.normaliser else obs
        values: torch.Tensor = self.value_head((self.value_body or self.body)(obs))
        return values.squeeze(-1)

    def forward(self, obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        obs = self.normaliser(obs) if self.normaliser else obs
        features = self.body(obs)
        value_features = self.value_body(obs) if self.value_body else features
        return self.head(features), self.value_head(value_features).squeeze(-1)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    """Makes a layer without setting its weights, so that no global generator is touched."""
    layer: nn.Linear = nn.utils.skip_init(nn.Linear, inputs, outputs)
    return layer


class Normaliser(nn.Module):
    """Standardises each column by the running mean and variance that `update` keeps."""

    count: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("variance", torch.ones(columns))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        scores = (rows - self.mean) * (self.variance + 1e-8).rsqrt()
        # Adding 0 × rows lets no infinity hide in the clamp.
        return scores.clamp(-_LARGEST_DEVIATIONS, _LARGEST_DEVIATIONS) + 0 * rows

    def update(self, rows: torch.Tensor, ranks: Ranks) -> None:
        """Adds a batch to the running moments. Every batch has the same weight."""
        mean, variance = moments(rows, ranks)
        self.count += 1
        shift, weight = mean - self.mean, 1 / self.count
        self.mean += weight * shift
        self.variance.copy_((1 - weight) * (self.variance + weight * shift**2) + weight * variance)


def moments(rows: torch.Tensor, ranks: Ranks) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and the variance along the first axis, over all ranks."""
    mean = rows.mean(0)
    ranks.average([mean], len(rows))
    variance = (rows - mean).square().mean(0)
    ranks.average([variance], len(rows))
    return mean, variance


class HeadGroup(NamedTuple):
    """Neighbouring heads of one size, which are drawn in one call."""

    heads: slice
    outputs: slice
    size: int

    def of(self, outputs: torch.Tensor) -> torch.Tensor:
        """Takes this group's part of [..., outputs], as [..., heads, size]."""
        return torch.unflatten(outputs[..., self.outputs], -1, (-1, self.size))


class Heads:
    """The layout of an action space: independent categorical heads, or one diagonal Gaussian."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.continuous = isinstance(space, spaces.Box)
        sizes = head_sizes(space)
        self.count = math.prod(space.shape or ())
        self.outputs = self.count if self.continuous else sum(sizes)
        self.groups: list[HeadGroup] = []
        head = output = 0
        for size, alike in itertools.groupby(sizes):
            count = len(list(alike))
            self.groups.append(
                HeadGroup(slice(head, head + count), slice(output, output + count * size), size)
            )
            head, output = head + count, output + count * size

    def log_tables(self, logits: torch.Tensor, mask: torch.Tensor | None) -> list[torch.Tensor]:
        """Every action's log-probability, for each group."""
        masked = logits if mask is None else logits.masked_fill(~mask, _MASKED_LOGIT)
        return [_log_softmax(group.of(masked)) for group in self.groups]

    def log_prob(self, tables: list[torch.Tensor], actions: torch.Tensor) -> torch.Tensor:
        """The log-probability of each row of actions: the sum over its heads."""
        parts = [
            table.gather(-1, actions[..., group.heads, None]).sum((-2, -1))
            for group, table in zip(self.groups, tables, strict=True)
        ]
        return sum(parts[1:], parts[0])

    def log_prob_and_entropy(
        self,
        outputs: torch.Tensor,
        log_std: torch.Tensor | None,
        mask: torch.Tensor | None,
        actions: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's log-probability, and the mean entropy."""
        if log_std is not None:
            normal = torch.distributions.Normal(outputs, log_std.exp(), validate_args=False)
            return normal.log_prob(actions).sum(-1), normal.entropy().sum(-1).mean()
        tables = self.log_tables(outputs, mask)
        parts = [-(table.exp() * table).sum() for table in tables]
        return self.log_prob(tables, actions), sum(parts[1:], parts[0]) / len(outputs)


def _log_softmax(logits: torch.Tensor) -> torch.Tensor:
    """Normalises the last axis. On a CPU, a short one is several times faster if it comes first."""
    if logits.is_cuda or logits.shape[-1] > 16:
        return logits.log_softmax(-1)
    return logits.movedim(-1, 0).contiguous().log_softmax(0).movedim(0, -1)


def load_start_weights(settings: PPOSettings, models: Mapping[str, RoleModel]) -> dict[str, Any]:
    """Loads the weights of the run in `start_from`, and returns its saved state, if it is set."""
    if not settings.start_from:
        return {}
    checkpoint = read_checkpoint(find_checkpoint(settings.start_from))
    saved, roles = checkpoint["settings"], checkpoint["agent"].get("roles", {})
    if roles.keys() != models.keys():
        theirs, ours = (
            f"the roles {', '.join(names)}" if any(names) else "no roles"
            for names in (roles, models)
        )
        raise SettingError(
            "start_from",
            f"it is from a run of {saved.get('env') or saved.get('preset')}, whose agents are "
            f"others: it has {theirs}, and this environment has {ours}.",
        )
    for name, asked in settings.environment[1].items() if settings.keeps_start_rules else ():
        if saved.get(name) != asked:
            raise _differs(name, saved.get(name), asked)
    for name, model in models.items():
        for part, asked in model.networks.design.items():
            if (found := roles[name]["design"].get(part)) != asked:
                raise _differs(f"{name} {part}".strip(), found, asked)
        model.networks.load_state_dict(roles[name]["weights"])
    return dict(checkpoint["agent"])


def _differs(what: str, saved: object, asked: object) -> SettingError:
    return SettingError(
        "start_from",
        f"it was saved with {what} = {saved}, not {asked}. "
        "`workbench train --from RUN` takes a run's settings along.",
    )
