"""DQN from logs, with the reward and evaluation networks that its estimates need."""

import copy
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from workbench.core.errors import InputError, SettingError
from workbench.core.findings import Finding, by_severity
from workbench.core.snapshots import Focus
from workbench.cuda.memory import require_memory
from workbench.inspecting import datasets as dataset_checks
from workbench.learn.checks import UNSOLVED
from workbench.learn.job import TrainingJob
from workbench.learn.learner import Learner
from workbench.learn.offline import checks
from workbench.learn.offline.data import (
    DeviceDataset,
    RowSampler,
    TrainingData,
    Transitions,
    multi_step,
    shaped_rewards,
)
from workbench.learn.offline.evaluation import PolicyEvaluator
from workbench.learn.offline.models import (
    Critics,
    Loss,
    NetworkMaker,
    Tempered,
    ValueNetwork,
    polyak_update,
)
from workbench.learn.offline.settings import HISTORY, OfflineSettings, OfflineSnapshot
from workbench.runs.folder import DATASET

_LOSSES: dict[str, Loss] = {"mse": nn.functional.mse_loss, "huber": nn.functional.huber_loss}
_METRICS = ("td_loss", "mean_q", "reward_loss", "evaluation_loss")
_ILLEGAL = -1e9
_MOST_UPDATES_A_SLICE, _PRODUCTS_A_SLICE = 50, 200_000_000
_MOST_HISTORY = 400


class DQN(Learner):
    """Learns Q from a fixed dataset. `update` and `losses` are the algorithm."""

    settings: OfflineSettings
    checked = (*dataset_checks.ROW_CODES, *checks.ESTIMATE_CODES, checks.OVERESTIMATE.code)

    def __init__(self, settings: OfflineSettings) -> None:
        super().__init__(settings)
        self.data = data = TrainingData(settings, self.backend)
        dataset, device = data.dataset, self.backend.device
        second_relu = settings.network == "relu"
        maker = NetworkMaker(
            dataset, settings.hidden, settings.normalise, second_relu, settings.seed
        )
        self._require_memory(maker)
        self.q = maker.make(maker.sizes[:1]).to(device)
        self.q_target = copy.deepcopy(self.q).requires_grad_(False)
        self.critics = Critics(maker).to(device) if settings.estimates else None
        # Adam treats each weight by itself, so this is the same as an optimiser for each network.
        trained = [*self.q.parameters(), *(self.critics.parameters() if self.critics else ())]
        self._weights: list[torch.Tensor] = [weight for weight in trained if weight.requires_grad]
        self.optimiser = torch.optim.Adam(self._weights, settings.learning_rate, fused=True)

        self.logs = DeviceDataset(dataset, device)
        self._notes: list[Finding] = []
        discounts = dataset.step_discounts(settings.gamma, settings.discount_by_time)
        self._one_step = self.logs.transitions(dataset.quantities, discounts)
        *summed, last = multi_step(
            dataset, shaped_rewards(dataset, settings), discounts, settings.multi_steps
        )
        self._q_steps = self.logs.transitions(summed[0], summed[1], last)
        self.picker = RowSampler(self._usable_rows(last), settings.seed, settings.buffers)

        self._evaluator = PolicyEvaluator(settings, data, self.logs, self.q, self.critics)
        self._latest: dict[str, Any] = {}
        self._finished = False
        self.history: list[dict[str, float]] = []

    @property
    def mean_return(self) -> float | None:
        return self.history[-1].get("return") if self.history else None

    @property
    def weights(self) -> list[torch.Tensor]:
        return [*self._weights]

    def iterate(self) -> dict[str, float]:
        settings = self.settings
        products = settings.batch_size * settings.accumulate * sum(map(torch.numel, self._weights))
        updates = min(
            max(1, min(_MOST_UPDATES_A_SLICE, _PRODUCTS_A_SLICE // products)),
            settings.total_steps - self.step,
            settings.evaluate_every - self.step % settings.evaluate_every,
        )
        measured = [self.update() for _ in range(updates)]
        metrics = dict(zip(_METRICS, torch.stack(measured).mean(0).tolist(), strict=False))
        if self.step % settings.evaluate_every == 0 and all(map(math.isfinite, metrics.values())):
            metrics |= self._evaluate(final=False)
        return metrics

    def update(self) -> torch.Tensor:
        """Takes one optimiser step. The metrics stay on the device, so nothing waits for it."""
        settings, measured = self.settings, []
        self.optimiser.zero_grad()
        for rows in self.picker.pick(settings.accumulate, settings.batch_size).to(self.logs.device):
            td_loss, mean_q, *others = self.losses(rows)
            (sum(others, td_loss) / settings.accumulate).backward()
            measured.append(torch.stack([td_loss, mean_q, *others]).detach())
        self.optimiser.step()
        if not settings.target_period or self.step % settings.target_period == 0:
            tau = 1.0 if settings.target_period else settings.tau
            polyak_update(self.q_target, self.q, tau)
            if self.critics:
                polyak_update(self.critics.target, self.critics.value, tau)
        self.step += 1
        return torch.stack(measured).mean(0)

    def losses(self, rows: torch.Tensor) -> list[torch.Tensor]:
        """Returns the TD loss, the mean Q, and the losses of the reward and evaluation networks."""
        logs, loss = self.logs, _LOSSES[self.settings.loss]
        steps = self._q_steps.take(rows)
        # The target network values the next action. Double DQN lets the online network choose it.
        with torch.no_grad():
            target_q = self.q_target(logs.states[steps.next_at])
            online = self._next_values(steps)
            ranked = self._legal(target_q, steps) if self.settings.backup == "max" else online
            next_value = target_q.gather(1, ranked.argmax(1, True))[:, 0]
            target = steps.rewards + steps.discounts * next_value
        values = self.q(logs.states[logs.at[rows]]).gather(1, logs.actions[rows, None])[:, 0]
        losses = [loss(values, target), values.mean()]
        if self.critics:
            # Always one step: rewards further on follow the logged policy, not the learned one.
            steps = self._one_step.take(rows)
            online = online if self.settings.multi_steps == 1 else self._next_values(steps)
            probs = ((online - online.amax(1, True)) / self.settings.temperature).softmax(1)
            probs = probs * steps.next_masks.any(1, True)
            losses += self.critics.losses(logs, rows, steps, probs, loss)
        return losses

    @torch.no_grad()
    def _next_values(self, steps: Transitions) -> torch.Tensor:
        return self._legal(self.q(self.logs.states[steps.next_at]), steps)

    def _legal(self, values: torch.Tensor, steps: Transitions) -> torch.Tensor:
        masks = steps.next_masks
        if self.settings.backup == "sarsa":
            masks = steps.next_actions[:, None] == torch.arange(
                values.shape[1], device=values.device
            )
        return torch.where(masks, values, values + _ILLEGAL)

    def evaluate(self) -> float | None:
        self._finished = self.step >= self.settings.total_steps
        return self._evaluate(self._finished).get("return")

    def _evaluate(self, final: bool) -> dict[str, float]:
        self._latest, metrics = self._evaluator.evaluate(final)
        kept = [point for point in self.history if point["step"] != self.step]
        self.history = [*kept[:: 1 + (len(kept) >= _MOST_HISTORY)], {"step": self.step, **metrics}]
        return metrics

    def findings(self) -> list[Finding]:
        """The findings so far. The estimates are judged only once the policy is final."""
        found = checks.findings_about(self._latest) if self._finished else []
        return [*self.data.findings, *self._notes, *found]

    def not_checked(self) -> dict[str, str]:
        skipped = dataset_checks.not_checked(self.data.dataset, self.data.findings)
        if not self._finished:
            codes = (*checks.ESTIMATE_CODES, checks.OVERESTIMATE.code, UNSOLVED.code)
            return skipped | dict.fromkeys(codes, "only the final policy is judged")
        if self.mean_return is None:
            skipped[UNSOLVED.code] = "the policy was not run"
        return skipped | checks.not_checked(self._latest)

    def results(self) -> dict[str, Any]:
        return {"dataset": self.data.facts, "gamma": self.settings.gamma, **self._latest}

    def documents(self) -> dict[str, dict[str, Any]]:
        return {HISTORY: {"history": self.history}}

    def files(self, final: bool) -> dict[str, bytes]:
        return {DATASET: self.data.npz()} if final and not self.settings.dataset else {}

    def close(self) -> None:
        self._evaluator.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            **{name: part.state_dict() for name, part in self._parts().items()},
            "shape": self.q.shape,
            "temperature": self.settings.temperature,
            "checksum": self.data.checksum,
            "latest": self._latest,
            "history": self.history,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["checksum"] != self.data.checksum:
            raise InputError(f"{self.settings.subject} has changed since the run was saved.")
        self.step, self._latest, self.history = state["step"], state["latest"], state["history"]
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    @staticmethod
    def saved_policy(state: dict[str, Any], role: str | None) -> nn.Module:
        if role is not None:
            raise InputError(f"An offline run has one policy, and no role {role!r}.")
        network = ValueNetwork(*state["shape"])
        network.load_state_dict(state["q"])
        return Tempered(network, state["temperature"])

    def _parts(self) -> dict[str, Any]:
        names = ("q", "q_target", "critics", "optimiser", "picker")
        return {name: part for name in names if (part := getattr(self, name)) is not None}

    def _usable_rows(self, last: np.ndarray) -> np.ndarray:
        dataset, rows = self.data.dataset, self.data.training_rows
        if self.settings.backup != "sarsa":
            return rows
        following = dataset.following_actions()
        known = dataset.terminated | ((following >= 0) & (following < (dataset.action_count or 0)))
        usable: np.ndarray = rows[known[last[rows]]]
        if not len(usable) or (dataset.next_actions is None and not dataset.ordered):
            raise SettingError("backup", "SARSA needs the next actions, which the dataset lacks.")
        if count := len(rows) - len(usable):
            message = f"SARSA leaves out {count:,} rows whose next action was not logged."
            self._notes.append(checks.UNUSED_ROWS.note(message, evidence={"count": count}))
        return usable

    def _require_memory(self, maker: NetworkMaker) -> None:
        settings, dataset = self.settings, self.data.dataset
        inputs = maker.categories or dataset.states[0].size
        outputs = len(maker.sizes) * (dataset.action_count or 0)
        needs = {
            # Three networks, with targets, gradients, Adam's moments and a checkpoint's copy.
            "hidden": 120 * settings.hidden * (inputs + settings.hidden + outputs),
            "batch_size": 48 * settings.batch_size * (inputs + settings.hidden + outputs),
            "dataset": dataset.states.nbytes + len(dataset) * (300 + 64 * outputs),
        }
        what, total = f"Learning from {len(dataset):,} transitions", sum(needs.values())
        largest = max(needs, key=lambda name: needs[name])
        require_memory(self.backend, total, what, largest)
        if settings.max_megabytes and total > 4e6 * settings.max_megabytes:
            limit = f"the limit is {4 * settings.max_megabytes:,} MB"
            raise SettingError(largest, f"{what} would need {total / 1e6:,.0f} MB; {limit}.")


class OfflineJob(TrainingJob):
    """The job behind the Offline view: a training run that shows its dataset before it starts."""

    _learner: DQN

    def __init__(self, settings: OfflineSettings, resume: Path | None = None) -> None:
        super().__init__(settings, resume)
        if not self._learner.history:  # So that the view opens on the untrained policy's estimates.
            self._learner.evaluate()

    def snapshot(self, focus: Focus = (0, 0)) -> OfflineSnapshot:
        plain, results = super().snapshot(focus), self._learner.results()
        # The run records findings about its last policy only. The page shows them as they stand.
        found = checks.findings_about(results) if plain.step else []
        known = [*plain.report.findings, *self._learner.findings(), *found]
        findings = by_severity([*{each.message: each for each in known}.values()])
        shown = replace(plain, report=replace(plain.report, findings=findings))
        return OfflineSnapshot(**vars(shown), results=results, history=self._learner.history)
