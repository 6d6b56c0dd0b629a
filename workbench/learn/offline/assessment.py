"""A learned policy's estimates, beside what it earns when it is run."""

from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np
import torch

from workbench.core.errors import InputError, SettingError
from workbench.core.findings import Finding
from workbench.envs.catch import are_boards
from workbench.envs.discrete import DiscreteEnv
from workbench.formats.datasets.dataset import Dataset
from workbench.formats.stored import Array
from workbench.inspecting.datasets.check import outcomes_are_fixed
from workbench.learn.offline.batches import Logs
from workbench.learn.offline.estimators import Episodes
from workbench.learn.offline.evaluation import estimate_all
from workbench.learn.offline.judging import OTHER_SEED, Behaviour, behaviour_of, ratios_of
from workbench.learn.offline.models import Critics, outputs, scores_of
from workbench.learn.offline.networks import Tempered, ValueNetwork
from workbench.learn.offline.policies import Logits, Policy, softmax
from workbench.learn.offline.recording import opened, record_dataset
from workbench.learn.offline.settings import CatchSettings, OfflineSettings
from workbench.learn.offline.source import Source, shaped_rewards
from workbench.learn.offline.truth import discounted_returns, require_fit, true_values

# While it trains, an assessment takes a part of the data.
_ROUGH_ROWS, _ROUGH_EPISODES = 20_000, 16
_CATCH_EPISODES = 2000  # They are cheap, and the true value should be surer than its estimates.
_GREEDY = 1e-9


class Assessor:
    """Nothing here touches the training's random streams."""

    def __init__(
        self,
        settings: OfflineSettings,
        source: Source,
        logs: Logs,
        q: ValueNetwork,
        critics: Critics | None,
    ) -> None:
        self._settings, self._source, self._logs = settings, source, logs
        self._q, self._critics = q, critics
        self._resources = ExitStack()
        self._least_episodes = _CATCH_EPISODES if settings.env == "catch" else 1
        self._env = self._open_env()

    def assess(self, final: bool) -> tuple[dict[str, Any], dict[str, float]]:
        """What joins the report's data, and what joins the curves."""
        settings, rows = self._settings, self._source.judged_rows
        if not final:
            ends = np.cumsum(self._source.dataset.take(rows).lengths)
            rows = rows[: ends[min(int(np.searchsorted(ends, _ROUGH_ROWS)), len(ends) - 1)]]
        judged, policy = self._source.dataset.take(rows), self._policy(settings.temperature)
        values = outputs(self._q, self._logs, judged.at)
        chances = softmax(values / settings.temperature, judged.masks)
        starts = Episodes(judged.lengths).starts
        q = {"predicted": float((values * chances).sum(1)[starts].mean()), **self._limits}
        data: dict[str, Any] = {"rough": not final, "q": q}
        metrics = {}
        if self._critics:
            behaviour, origin, refusal = self._behaviour
            data |= estimate_all(
                judged,
                ratios_of(judged, chances, None if behaviour is None else behaviour[rows]),
                origin,
                judged.step_discounts(settings.gamma, settings.discount_by_time),
                scores_of(judged, chances, *self._critics.predict(self._logs, judged.at)),
                refusal or ("training data" if self._may_flatter else None),
            )
            curves = {name: each["value"] for name, each in data["estimates"].items()}
            curves["effective_episodes"] = data["support"].get("effective_episodes")
            metrics = {k: v for k, v in curves.items() if v is not None and np.isfinite(v)}
        if self._env is not None:
            cheap = final or isinstance(self._env, DiscreteEnv)
            episodes = min(settings.eval_episodes, 10**9 if cheap else _ROUGH_EPISODES)
            greedy = self._play(self._policy(_GREEDY), episodes)
            played = self._play(policy, max(episodes, self._least_episodes))
            data["true"] = true_values(self._env, played, settings.gamma, judged, chances)
            q |= self._realised(played)
            metrics["return"] = float(greedy.rewards.sum() / episodes)
            metrics["realised_return"] = q["realised"]
        return data, metrics | {"predicted_q": q["predicted"]}

    def close(self) -> None:
        self._resources.close()

    @cached_property
    def _behaviour(self) -> Behaviour:
        source, settings = self._source, self._settings
        estimate, device = settings.estimate_behaviour, self._logs.device
        return behaviour_of(source.dataset, source.findings, estimate, settings.seed, device)

    @cached_property
    def _may_flatter(self) -> bool:
        """Whether the policy is judged on episodes whose lucky outcomes it may have learned."""
        source = self._source
        return not source.facts["held_out"] and not outcomes_are_fixed(source.dataset)

    @cached_property
    def _limits(self) -> dict[str, Any]:
        """The size of a logged return, and the most that any policy could earn."""
        settings, dataset = self._settings, self._source.dataset
        rewards = shaped_rewards(dataset, settings)
        returns = discounted_returns(dataset, settings.gamma, rewards)
        going, best = ~dataset.terminated, max(float(rewards.max()), 0)
        discounts = dataset.step_discounts(settings.gamma, settings.discount_by_time)
        reach, steady = float(discounts.max()), max(float(rewards[going].max(initial=0)), 0)
        return {
            "scale": float(max(np.sqrt((returns**2).mean()), np.abs(rewards).max())),
            "most": max(best, steady / (1 - reach)) if reach < 1 else None if steady else best,
        }

    def _realised(self, played: Dataset) -> dict[str, Any]:
        settings, first = self._settings, Episodes(played.lengths).starts
        returns = discounted_returns(played, settings.gamma, shaped_rewards(played, settings))
        # Q expects more after a time limit, so it is credited with that.
        cut = played.take(np.flatnonzero(played.ended))
        after = self._values(cut.next_observations).max(1) * cut.truncated
        returns += settings.gamma**played.lengths * after
        values = self._values(played.states[played.at[first]])
        return {
            "predicted": float(values[np.arange(len(first)), played.actions[first]].mean()),
            "realised": float(returns.mean()),
            "standard_error": float(returns.std() / len(returns) ** 0.5),
            "episodes": len(returns),
        }

    def _values(self, observations: Array) -> Array:
        with torch.no_grad():
            values: Array = self._q(self._logs.tensor(observations)).double().cpu().numpy()
        return values

    def _policy(self, temperature: float) -> Policy:
        return Policy(Logits(Tempered(self._q, temperature)), self._q.shape[2])

    def _play(self, policy: Policy, episodes: int) -> Dataset:
        seed = self._settings.seed ^ OTHER_SEED
        return record_dataset(self._env, policy, episodes=episodes, seed=seed)

    def _open_env(self) -> Any:
        settings, dataset = self._settings, self._source.dataset
        name, options = settings.env, {}
        if isinstance(settings, CatchSettings) and name == "catch":
            options = {"noise": settings.noise}
            if not are_boards(dataset.states[dataset.at[:1000]]):
                self._source.findings.append(_NOT_CATCH)
                return None
        if not name:
            return None
        copies = max(settings.eval_episodes, self._least_episodes)
        try:
            env = self._resources.enter_context(
                opened(name, copies, self._source.device, **options)
            )
            require_fit(env, dataset)
        except InputError as error:
            raise SettingError("env", str(error)) from error
        return env


_NOT_CATCH = Finding(
    "ope.no-truth",
    "note",
    "The dataset is not of Catch, so the policy was not run.",
    "Set env to its environment, for the true value. The preset offline-dqn suits it better.",
)
