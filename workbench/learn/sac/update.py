"""One SAC update: the temperature, the critics, the policy, and then the target critics."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench.core.common_checks import INF, NAN
from workbench.cuda.backend import Backend
from workbench.learn.sac.inputs import fault
from workbench.learn.sac.networks import Networks
from workbench.learn.sac.noise import UPDATING, Noise
from workbench.learn.sac.replay import Batch, Replay
from workbench.learn.sac.settings import AgentSettings

_DIVERGED_FIX = "Lower the learning rate, or normalise the states and rewards with a warm-up."


class Update:
    """SAC's optimisers and its update. The small methods are what `planted_bugs.py` overrides."""

    def __init__(
        self, networks: Networks, replay: Replay, settings: AgentSettings, backend: Backend
    ) -> None:
        self.networks, self.replay, self.settings = networks, replay, settings
        self.noise = Noise(backend, settings.seed, UPDATING)
        self.count = 0
        self._action_size = len(networks.actor.low)
        entropy = settings.target_entropy
        self._target_entropy = -self._action_size if entropy is None else entropy
        self._targets: list[Tensor] = list(networks.targets.parameters())
        self._weights: dict[str, list[Tensor]] = {
            "alpha": [networks.log_alpha],
            "critic": list(networks.critics.parameters()),
            "policy": [weight for weight in networks.actor.parameters() if weight.requires_grad],
        }
        self._optimisers = {
            name: torch.optim.Adam(weights, settings.learning_rate, fused=True)
            for name, weights in self._weights.items()
        }

    @property
    def alpha(self) -> Tensor:
        log_alpha = self.networks.log_alpha.detach()
        if self.settings.learn_alpha:
            return log_alpha.exp()
        return torch.full_like(log_alpha, self.settings.alpha)

    def run(self) -> dict[str, float]:
        """Updates on one batch from the replay buffer, and returns the metrics."""
        networks = self.networks
        batch = self.replay.batch(self.sample_indices(), networks.standardise_rewards)
        states = networks.actor.standardise(batch.states)
        squashed, log_prob = self.draw(states)
        mean_log_prob = log_prob.detach().mean()

        # The temperature's loss is −ln α × (mean ln p + target entropy).
        if self.settings.learn_alpha:
            networks.log_alpha.grad = -self._target_entropy - mean_log_prob
            self._require_finite("temperature", networks.log_alpha.grad)
            self._optimisers["alpha"].step()
        alpha = self.alpha

        # Each critic regresses on r + γ (the lowest target Q − α ln p), at the next state.
        with torch.no_grad():
            next_states = networks.actor.standardise(batch.next_states)
            next_squashed, next_log_prob = self.draw(next_states)
            next_values = networks.targets(next_states, next_squashed).amin(0)
            targets = self.targets(batch, next_values - alpha * next_log_prob)
        values = networks.critics(states, batch.squashed)
        critic_loss = self._step("critic", self.critic_loss(values, targets))

        # The policy maximises the lowest Q − α ln p, through its reparameterised actions.
        lowest = networks.critics(states, squashed).min(0).values
        policy_loss = self._step("policy", (alpha * log_prob - lowest).mean())

        # The target critics follow by Polyak averaging.
        with torch.no_grad():
            torch._foreach_lerp_(self._targets, self._weights["critic"], 1 - self.settings.rho)
            measured = torch.stack([alpha, mean_log_prob, values.mean()]).tolist()
        self.count += 1
        losses = {"policy_loss": policy_loss, "critic_loss": critic_loss}
        return losses | dict(zip(("alpha", "log_prob", "q"), measured, strict=True))

    def sample_indices(self) -> Tensor:
        return self.noise.below(self.replay.size, self.settings.batch_size)

    def draw(self, states: Tensor) -> tuple[Tensor, Tensor]:
        noise = self.noise.normal(torch.Size([len(states), self._action_size]))
        return self.networks.actor.draw(states, noise)

    def targets(self, batch: Batch, soft_values: Tensor) -> Tensor:
        return batch.rewards + batch.discounts * soft_values

    def critic_loss(self, values: Tensor, targets: Tensor) -> Tensor:
        """The sum of the critics' mean squared errors."""
        return functional.mse_loss(values, targets.expand_as(values)) * self.settings.num_critics

    def _step(self, name: str, loss: Tensor) -> float:
        """Steps one optimiser. Only its weights get gradients, so the policy moves no critic."""
        value, weights = self._require_finite(name, loss), self._weights[name]
        for weight in weights:
            weight.grad = None
        loss.backward(inputs=weights)
        self._optimisers[name].step()
        return value

    def _require_finite(self, name: str, loss: Tensor) -> float:
        value = loss.item()
        if not math.isfinite(value):
            raise fault(
                NAN if math.isnan(value) else INF,
                f"The {name} loss is {value} at update {self.count:,}, so its step was not taken.",
                _DIVERGED_FIX,
            )
        return value

    def state_dict(self) -> dict[str, Any]:
        saved = {name: optimiser.state_dict() for name, optimiser in self._optimisers.items()}
        return {"count": self.count, "noise": self.noise.state_dict(), **saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.noise.load_state_dict(state["noise"])
        for name, optimiser in self._optimisers.items():
            optimiser.load_state_dict(copy.deepcopy(state[name]))  # Adam would share its tensors.
