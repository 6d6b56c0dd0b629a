"""`workbench.SAC`: one policy for any number of agents, driven from the caller's own loop."""

import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import Self

from workbench.core.common_checks import NAN
from workbench.core.errors import InputError, InputTypeError, require_known_format
from workbench.core.files import saving, user_path
from workbench.core.findings import Finding
from workbench.cuda.copying import Independent
from workbench.cuda.devices import choose_device
from workbench.cuda.eager import eager
from workbench.cuda.launch import require_count
from workbench.cuda.memory import require_memory
from workbench.cuda.seeds import system_seed
from workbench.learn.checkpoint import checkpoint_bytes, read_checkpoint
from workbench.learn.sac.inputs import (
    NAN_FIX,
    AliasingCheck,
    InputChecker,
    fault,
    read_bounds,
    require_within,
)
from workbench.learn.sac.networks import Actor, Critics, GaussianNetwork, Networks, torchscript
from workbench.learn.sac.noise import EXPLORING, Noise
from workbench.learn.sac.replay import Replay
from workbench.learn.sac.settings import AgentSettings
from workbench.learn.sac.update import Update
from workbench.runs.folder import CHECKPOINT

FORMAT = 1


class SAC(Independent):
    """Soft actor-critic. States are [E, state_size] and actions [E, action_size], for E agents.

    Arrays may be NumPy's or torch's, and results come back as the states came. `policy` replaces
    the built-in network: a module from normalised states to the mean and ln σ, each [E, A].
    The other keywords are the settings in docs/training.md.
    """

    _update_type = Update

    def __init__(
        self,
        state_size: int,
        action_size: int,
        low: Any = -1.0,
        high: Any = 1.0,
        *,
        seed: int | None = None,
        device: str | torch.device = "auto",
        policy: nn.Module | None = None,
        **settings: Any,
    ) -> None:
        self.state_size = require_count("state_size", state_size)
        self.action_size = require_count("action_size", action_size)
        if not isinstance(policy, nn.Module | None):
            raise InputTypeError(f"policy must be a torch module, not a {type(policy).__name__}.")
        settings["seed"] = system_seed() if seed is None else seed
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in settings.items()}
        self._settings = AgentSettings.from_values(plain)
        self._backend, self.why_not_gpu = choose_device(device)
        self.device = self._backend.device
        self._own_policy = policy is not None
        self._require_memory()
        self._low, self._high = read_bounds(low, high, self.action_size)
        with torch.inference_mode(False):
            self._networks = self._new_networks(policy).to(self.device).eval()
        self._warned: dict[str, Finding] = {}
        methods = ("warm_up", "predict", "explore", "value", "store")
        self._inputs = {name: InputChecker(self.device, self._warned) for name in methods}
        self._aliasing = AliasingCheck(self._warned)
        self._noise = Noise(self._backend, self._settings.seed, EXPLORING)
        self._replay = Replay(self._backend, self.state_size, self.action_size, self._settings)
        self._update = self._update_type(
            self._networks, self._replay, self._settings, self._backend
        )
        if seed is None:
            self._noise.mark_unseeded()
            self._update.noise.mark_unseeded()

    @property
    def policy(self) -> Actor:
        """The live module behind `predict`: float32 states to actions, unchecked."""
        return self._networks.actor

    @property
    def ready(self) -> bool:
        """Whether enough is stored for `train`."""
        return self._replay.steps >= self._replay.steps_needed

    @property
    def updates(self) -> int:
        return self._update.count

    @property
    def findings(self) -> list[Finding]:
        """The findings about its inputs, each of which was also given as a warning."""
        return list(self._warned.values())

    def warm_up(self, states: Any = None, rewards: Any = None) -> None:
        """Adds to the means and deviations that normalise whichever is given."""
        if self.updates:
            raise InputError("The normalisation is frozen: warm_up() comes before any train().")
        inputs = self._inputs["warm_up"]
        rows = None if states is None else inputs.rows("states", states, self.state_size)
        if rewards is not None:
            column = inputs.rewards(rewards, None if rows is None else len(rows))[:, None]
            self._networks.standardise_rewards.update(column)
        if rows is not None:
            self.policy.standardise.update(rows)

    def predict(self, states: Any) -> Any:
        """Returns the deterministic actions: the squashed mean."""
        rows = self._inputs["predict"].rows("states", states, self.state_size)
        with torch.no_grad():
            return self._as_actions(self.policy(rows), states)

    @eager
    def explore(self, states: Any) -> Any:
        """Returns a squashed sample, independent for each agent."""
        rows = self._inputs["explore"].rows("states", states, self.state_size)
        noise = self._noise.normal(torch.Size([len(rows), self.action_size]))
        with torch.no_grad():
            return self._as_actions(self.policy.explore(rows, noise), states)

    def value(self, states: Any, actions: Any) -> Any:
        """Returns the first critic's Q [E]."""
        inputs = self._inputs["value"]
        rows = inputs.rows("states", states, self.state_size)
        squashed = self._squashed(inputs.rows("actions", actions, self.action_size, len(rows)))
        with torch.no_grad():
            values = self._networks.critics(self.policy.standardise(rows), squashed)
        return _like(values[0], states)

    def store(
        self,
        states: Any,
        actions: Any,
        next_states: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any = False,
    ) -> None:
        """Copies one step of all agents. `next_states` is where the actions led, before any reset.

        A time limit is `truncated`, not `terminated`. A refused step stores nothing.
        """
        inputs = self._inputs["store"]
        rows = inputs.rows("states", states, self.state_size, self._replay.agents)
        agents = len(rows)
        squashed = self._squashed(inputs.rows("actions", actions, self.action_size, agents))
        following = inputs.rows("next_states", next_states, self.state_size, agents)
        earned = inputs.rewards(rewards, agents)
        terminal = inputs.flags("terminated", terminated, agents)
        cut = inputs.flags("truncated", truncated, agents)
        if self._settings.gamma:  # At 0 the next states are never used.
            self._aliasing.update(rows, following, terminal + cut)
        self._replay.add(rows, squashed, following, earned, terminal, cut)

    @eager
    def train(self) -> dict[str, float]:
        """Updates once. Returns policy_loss, critic_loss, alpha, and the mean log_prob and q."""
        if not self.ready:
            raise InputError(
                f"The agent is not ready: {self._replay.size:,} transitions are stored, and "
                f"min_buffer_size is {self._settings.min_buffer_size:,}. Ask `if agent.ready`."
            )
        with torch.inference_mode(False), torch.enable_grad():
            return self._update.run()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves everything, with the buffer. The file is replaced atomically."""
        state = {"settings": self._settings.values(), "agent": {"sac": self.state_dict()}}
        _write_file(path, checkpoint_bytes(state))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: str | torch.device = "auto",
        policy: nn.Module | None = None,
    ) -> Self:
        """Loads `save`'s file, or a SAC run's folder, and carries on exactly where that was."""
        return cls.from_state_dict(_read_agent(path), device, policy)

    def load_weights(self, path: str | os.PathLike[str]) -> None:
        """Loads only the networks and their normalisation. The targets copy the critics."""
        own = self._networks.state_dict()
        saved = _read_agent(path)["networks"]
        saved |= {name: own[name] for name in ("log_alpha", "actor.low", "actor.high")}
        self._load_networks(saved)
        self._networks.targets.load_state_dict(self._networks.critics.state_dict())

    def export(self, path: str | os.PathLike[str]) -> None:
        """Saves `predict` as TorchScript, with the normalisation and the bounds inside."""
        _write_file(path, torchscript(self.policy))

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "sizes": [self.state_size, self.action_size],
            "bounds": [self._low.tolist(), self._high.tolist()],
            "settings": {k: v for k, v in self._settings.values().items() if k != "device"},
            "own_policy": self._own_policy,
            **{name: part.state_dict() for name, part in self._parts().items()},
            "networks": self._networks.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_networks(state["networks"])
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    @classmethod
    def from_state_dict(
        cls, state: dict[str, Any], device: str | torch.device, policy: nn.Module | None = None
    ) -> Self:
        if state["own_policy"] and policy is None:
            raise InputError("This agent has a policy of your own. Pass a like one as policy=.")
        agent = cls(
            *state["sizes"], *state["bounds"], device=device, policy=policy, **state["settings"]
        )
        agent.load_state_dict(state)
        return agent

    def _parts(self) -> dict[str, Any]:
        return {"noise": self._noise, "replay": self._replay, "update": self._update}

    def _load_networks(self, saved: dict[str, Tensor]) -> None:
        """Checks the shapes first, since torch would load those that fit before it complained."""
        ours, theirs = (
            {name: list(tensor.shape) for name, tensor in tensors.items()}
            for tensors in (self._networks.state_dict(), saved)
        )
        for name in sorted(ours | theirs):
            if ours.get(name) != theirs.get(name):
                raise InputError(
                    f"The saved networks do not fit: {name} is {theirs.get(name, 'absent')} there, "
                    f"and {ours.get(name, 'absent')} here."
                )
        self._networks.load_state_dict(saved)

    def _new_networks(self, policy: nn.Module | None) -> Networks:
        settings = self._settings
        generator = torch.Generator().manual_seed(settings.seed)
        hidden = [settings.hidden] * settings.layers
        if policy is None:
            policy = GaussianNetwork([self.state_size, *hidden, self.action_size], generator)
        elif not any(weight.requires_grad for weight in policy.parameters()):
            raise InputError("policy has no weights to learn.")
        elif odd := {weight.dtype for weight in policy.parameters()} - {torch.float32}:
            raise InputTypeError(f"policy has {odd.pop()} weights; expected float32.")
        actor = Actor(policy, self.state_size, self._low, self._high, settings.squash)
        sizes = [self.state_size + self.action_size, *hidden]
        return Networks(actor, Critics(settings.num_critics, sizes, generator), settings.alpha)

    def _require_memory(self) -> None:
        settings = self._settings
        width = self.state_size + self.action_size + settings.layers * settings.hidden
        # Weights come with gradients, Adam's moments, a target and a checkpoint's copy.
        weights = (settings.num_critics + 1) * width * settings.hidden * 4 * 8
        batch = settings.batch_size * (
            (settings.num_critics + 1) * width * 12 + settings.nstep * 64
        )
        what = f"batches of {settings.batch_size:,} with {settings.hidden:,} hidden units"
        largest = "hidden" if weights > batch else "batch_size"
        require_memory(self._backend, weights + batch, what, largest)

    def _squashed(self, actions: Tensor) -> Tensor:
        """Scales actions to ±1, which is how the critics take them."""
        require_within(actions, self.policy.low, self.policy.high)
        return self.policy.squashed(actions)

    def _as_actions(self, actions: Tensor, states: Any) -> Any:
        if actions.sum().isnan():
            agents = actions.isnan().any(-1).nonzero()
            raise fault(
                NAN,
                f"The policy gave NaN for {len(agents):,} of {len(actions):,} agents, first for "
                f"agent {int(agents[0])}, although their states are finite.",
                NAN_FIX,
            )
        return _like(actions, states, (self._low, self._high))


def _like(result: Tensor, states: Any, bounds: tuple[Tensor, Tensor] | None = None) -> Any:
    """Converts a result to the library, precision, device and number of axes of `states`."""
    given = states if isinstance(states, Tensor) else np.asarray(states)
    if given.dtype.itemsize == 8:
        result = result.double()
        if bounds:  # 1.1 in float32 is above 1.1.
            result = result.clamp(*(bound.to(result.device) for bound in bounds))
    result = result[0] if given.ndim <= 1 else result
    return result.to(given.device) if isinstance(given, Tensor) else result.cpu().numpy()


def _write_file(path: str | os.PathLike[str], content: bytes) -> None:
    with saving(user_path(path)) as file:
        file.write(content)


def _is_torchscript(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return any(name.endswith("/constants.pkl") for name in archive.namelist())
    except Exception:  # read_checkpoint names the damage.
        return False


def _read_agent(path: str | os.PathLike[str]) -> dict[str, Any]:
    file = user_path(path)
    file = file / CHECKPOINT if file.is_dir() else file
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    if _is_torchscript(file):
        raise InputError(
            f"{file} is an exported policy, which torch.jit.load reads. Name save()'s file instead."
        )
    state: dict[str, Any] | None = read_checkpoint(file)["agent"].get("sac")
    if state is None:
        raise InputError(f"{file} holds another kind of agent than SAC.")
    require_known_format(state["format"], FORMAT, file)
    return state
