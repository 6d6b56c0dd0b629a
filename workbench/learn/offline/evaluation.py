"""Off-policy evaluation: estimates a policy's value from logs, and measures it if it can run."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from workbench.core.errors import InputError, SettingError
from workbench.core.findings import Finding, Report, by_severity
from workbench.cuda.devices import choose_device
from workbench.cuda.launch import require_count
from workbench.cuda.memory import require_memory
from workbench.cuda.seeds import require_seed
from workbench.envs.batch import EnvBatch
from workbench.envs.catch import are_boards
from workbench.envs.vector import DiscreteEnv
from workbench.formats.datasets.dataset import Dataset
from workbench.formats.datasets.loading import DatasetLike, load_dataset
from workbench.formats.stored import Array
from workbench.inspecting import datasets as dataset_checks
from workbench.inspecting.datasets import PROBABILITY, outcomes_are_fixed
from workbench.inspecting.files import ranked
from workbench.learn.offline import checks, estimators, intervals
from workbench.learn.offline.data import (
    DeviceDataset,
    TrainingData,
    blocking_errors,
    require_discrete,
    shaped_rewards,
)
from workbench.learn.offline.estimators import Episodes, Scores
from workbench.learn.offline.intervals import (
    ENOUGH_EPISODES,
    Allowance,
    NoInterval,
    mean_with_interval,
)
from workbench.learn.offline.models import (
    Critics,
    Tempered,
    ValueNetwork,
    cross_fitted,
    estimated_behaviour,
    outputs,
    scores_of,
)
from workbench.learn.offline.policies import MORE_ACTIONS, Logits, Policy, softmax
from workbench.learn.offline.recording import opened, record_dataset
from workbench.learn.offline.settings import CatchSettings, OfflineSettings

_OTHER_SEED = 0x9E3779B97F4A7C15  # so that no episode is one of those recorded with the same seed
_NEGLIGIBLE_DISCOUNT = 0.05
# While it trains, an evaluation takes a part of the data.
_ROUGH_ROWS, _ROUGH_EPISODES = 20_000, 16
_CATCH_EPISODES = 2000  # They are cheap, and the true value should be surer than its estimates.
_GREEDY = 1e-9

ProbabilitySource = Literal["logged", "estimated", "absent"]


def evaluate_offline(
    policy: Any,
    dataset: DatasetLike,
    *,
    gamma: float = 0.99,
    estimate_behaviour: bool = False,
    env: Any = None,
    episodes: int = 1000,
    updates: int = 2000,
    seed: int = 0,
    device: str | torch.device = "auto",
) -> Report:
    """Estimates the policy's reward and discounted return, in `data["estimates"]`.

    Where the data cannot support an interval, its ends are NaN, and `no_interval` says why.
    With an `env`, it also plays `episodes` there, for `data["true"]`. Where states do not repeat,
    the models are networks, which are fitted for `updates` steps.
    """
    if not (isinstance(gamma, int | float | np.floating) and 0 <= gamma <= 1):
        raise InputError(f"gamma must be a number from 0 to 1, not {gamma!r}.")
    updates, episodes = require_count("updates", updates), require_count("episodes", episodes)
    seed, logged, backend = require_seed(seed), load_dataset(dataset), choose_device(device).backend
    asked = Policy(policy, require_discrete(logged), logged.states.shape[1:])
    report = Report("evaluate", logged.name, backend.kind, dataset_checks.check_dataset(logged))
    report.not_checked = dataset_checks.not_checked(logged, report.findings)
    report.checked = [code for code in dataset_checks.CODES if code not in report.not_checked]
    report.data = {"dataset": dataset_checks.describe_dataset(logged), "gamma": float(gamma)}
    if blocking_errors(report.findings):
        report.not_checked |= dict.fromkeys(checks.ESTIMATE_CODES, "the dataset has errors")
        return report
    needed = 3 * logged.states.nbytes + 64 * logged.quantities.size * asked.action_count
    require_memory(backend, needed, f"{len(logged):,} transitions", "dataset")

    probs = asked(logged.observations, logged.masks)
    going, masks = ~logged.terminated, logged.following_masks()
    next_probs = np.zeros_like(probs)
    next_probs[going] = asked(
        logged.states[logged.next_at[going]], None if masks is None else masks[going]
    )
    if asked.draws:
        raise InputError(
            "The policy returns different actions for the same observations. Have it return each "
            "action's probability instead, or make it deterministic."
        )
    if env is not None:
        with opened(env, episodes, backend.name) as batch:
            require_fit(batch, logged)
            played = record_dataset(batch, asked, episodes=episodes, seed=seed ^ _OTHER_SEED)
            report.data["true"] = true_values(batch, played, gamma, logged, probs)

    discounts = logged.step_discounts(gamma)
    *models, kind = cross_fitted(logged, next_probs, discounts, updates, seed, backend.device)
    behaviour = behaviour_of(logged, report.findings, estimate_behaviour, seed, backend.device)
    ratios, scores = (
        ratios_of(logged, probs, behaviour.taken),
        scores_of(logged, probs, *models),
    )
    report.data["models"] = kind
    report.data |= estimate_all(
        logged, ratios, behaviour.origin, discounts, scores, behaviour.no_interval
    )
    found = checks.findings_about(report.data)
    report.findings = by_severity([*report.findings, *found])
    report.reason = next((finding.message for finding in found if finding.severity != "note"), "")
    report.not_checked |= checks.not_checked(report.data)
    report.checked += [code for code in checks.ESTIMATE_CODES if code not in report.not_checked]
    return report


def add_estimates(
    report: Report, dataset: Dataset | None, policy: str, gamma: float | None, estimate: bool
) -> None:
    """Adds what an inspected dataset says of a policy to its report, for `inspect --policy`."""
    if dataset is None:
        why = report.not_checked.get(dataset_checks.ACTION.code, "it lacks the arrays of one")
        raise InputError(f"--policy needs a dataset, and {report.target} is none: {why}.")
    stated: dict[str, Any] = {} if gamma is None else {"gamma": gamma}
    judged = evaluate_offline(policy, dataset, estimate_behaviour=estimate, **stated)
    doubts = [finding for finding in judged.findings if finding.code.startswith("ope.")]
    report.findings = ranked([*report.findings, *doubts])
    report.checked = list(dict.fromkeys([*report.checked, *judged.checked]))
    report.not_checked |= judged.not_checked
    report.data |= judged.data
    report.device, report.reason = judged.device, judged.reason


class Behaviour(NamedTuple):
    """What is known of the policy that made the logs."""

    taken: Array | None
    """Its probability of each logged action."""
    origin: ProbabilitySource
    no_interval: NoInterval | None = None
    """Why these probabilities allow no intervals."""


def behaviour_of(
    dataset: Dataset, findings: list[Finding], estimate: bool, seed: int, device: torch.device
) -> Behaviour:
    if estimate:
        taken, kind = estimated_behaviour(dataset, seed, device)
        # A network's misfit biases every weight, and no spread of episodes shows that.
        return Behaviour(taken, "estimated", "estimated behaviour" if kind == "network" else None)
    if dataset.probabilities is None or any(f.severity == "error" for f in findings):
        return Behaviour(None, "absent")
    wrong = any(f.code == PROBABILITY.code for f in findings)
    return Behaviour(dataset.probabilities, "logged", "wrong probabilities" if wrong else None)


def ratios_of(dataset: Dataset, probs: Array, behaviour: Array | None) -> Array | None:
    taken = probs[np.arange(len(dataset)), dataset.actions]
    return None if behaviour is None else taken / behaviour


def estimate_all(
    dataset: Dataset,
    ratios: Array | None,
    origin: ProbabilitySource,
    step_discounts: Array,
    scores: Sequence[Scores],
    no_interval: NoInterval | None = None,
) -> dict[str, Any]:
    """Every estimate and its support, as a report's data has them.

    `scores` has the reward's, then each metric's. `no_interval` is a reason to give no intervals
    that does not show in these numbers.
    """
    episodes = Episodes(dataset.lengths)
    discounts, cut = episodes.discounts(step_discounts), dataset.truncated & dataset.ordered
    support = {
        "probabilities": origin,
        "transitions": len(dataset),
        "episodes": episodes.count if dataset.ordered else None,
        "beyond_cuts": float((discounts * step_discounts)[cut].sum() / episodes.count),
        **({} if ratios is None else _weights(episodes, ratios, discounts, dataset.ordered)),
    }

    def allowance(per: str, rewards: Array) -> Allowance | NoInterval:
        if ratios is None:
            return "model only"
        if fault := checks.ratio_fault(support):
            return fault
        if per == "step":
            found = intervals.step_allowance(episodes, ratios, rewards)
        elif checks.effective_sample_size(support) < ENOUGH_EPISODES:
            return "few episodes"
        else:
            found = intervals.episode_allowance(dataset, episodes, ratios, discounts, rewards)
        return found if isinstance(found, str) else no_interval or found

    parts = []
    for each in scores:
        logged = {"step": float(each.rewards.mean())}
        found = {"step": estimators.step_estimates(episodes, ratios, each)}
        if dataset.ordered:
            logged["episode"] = float(episodes.sums(discounts * each.rewards).mean())
            found["episode"] = estimators.episode_estimates(episodes, ratios, discounts, each)
        described = {}
        for per, estimates in found.items():
            allowed = allowance(per, each.rewards)
            for name, estimate in estimates.items():
                # A ratio to a baseline at or below 0 would rank policies backwards.
                normalised = estimate.value / logged[per] if logged[per] > 1e-6 else None
                bounded = intervals.with_interval(estimate, allowed)
                described[name] = {**bounded, "per": per, "normalised": normalised}
        parts.append({"estimates": described, "logged": logged})
    return {
        **parts[0],
        "metrics": dict(zip(dataset.metrics, parts[1:], strict=True)),
        "confidence": estimators.CONFIDENCE,
        "support": support,
    }


@np.errstate(all="ignore")
def _weights(episodes: Episodes, ratios: Array, discounts: Array, ordered: bool) -> dict[str, Any]:
    counted = episodes.sums(matters := discounts >= _NEGLIGIBLE_DISCOUNT).astype(int)
    logs = episodes.log_products(ratios)[episodes.starts + counted - 1]
    expected = estimators.expected_effective_sizes(episodes, np.where(matters, ratios, 1))
    return {
        "mean_ratio": float(ratios.mean()),
        "mean_ratio_error": float(ratios.std() / len(ratios) ** 0.5),
        "effective_transitions": estimators.effective_size(np.log(ratios)),
        "effective_episodes": estimators.effective_size(logs) if ordered else None,
        "expected_effective_episodes": float(expected[-1]) if ordered else None,
    }


def require_fit(batch: EnvBatch, dataset: Dataset) -> None:
    theirs = (list(batch.obs_shape), int(batch.action_space.n))
    ours = (list(dataset.states.shape[1:]), dataset.action_count or 0)
    if np.prod(theirs[0]) != np.prod(ours[0]) or theirs[1] != ours[1]:
        raise InputError(
            f"The environment has observations {theirs[0]} and {theirs[1]} actions, but the "
            f"dataset has {ours[0]} and {ours[1]}." + f" {MORE_ACTIONS}" * (theirs[1] > ours[1])
        )


def discounted_returns(played: Dataset, gamma: float, rewards: Array | None = None) -> Array:
    episodes = Episodes(played.lengths)
    discounts = episodes.discounts(played.step_discounts(gamma))
    return episodes.sums(discounts * (played.rewards if rewards is None else rewards))


def true_values(
    batch: EnvBatch, played: Dataset, gamma: float, logged: Dataset, probs: Array
) -> dict[str, Any]:
    """Measures what the estimators estimate, from the episodes that the policy `played`.

    `probs` are its probabilities at the logged rows. The per-step value needs an environment
    that can be put in each logged state.
    """
    returns = discounted_returns(played, gamma)
    error = float(returns.std() / max(len(returns) - 1, 1) ** 0.5)
    true = {"episode": mean_with_interval(returns) | {"standard_error": error}}
    if isinstance(batch.env, DiscreteEnv):
        value = float(_rewards_at(batch.env, logged, probs).mean())
        true["step"] = {"value": value, "standard_error": 0.0}
    return true


def _rewards_at(env: DiscreteEnv, logged: Dataset, probs: Array) -> Array:
    rewards = np.zeros(len(logged))
    for start in range(0, len(logged), env.num_envs):
        rows = np.arange(start, min(start + env.num_envs, len(logged)))
        observations = logged.states[logged.at[np.resize(rows, env.num_envs)]]
        state = env.state_showing(torch.tensor(observations, dtype=torch.float32))
        for action in range(env.action_count):
            env.state = state
            reward = env.step(np.full(env.num_envs, action))[1].cpu().numpy()
            rewards[rows] += probs[rows, action] * reward[: len(rows)]
    return rewards


class PolicyEvaluator:
    """Evaluates a DQN run's current policy, without touching the training's random streams."""

    def __init__(
        self,
        settings: OfflineSettings,
        data: TrainingData,
        logs: DeviceDataset,
        q: ValueNetwork,
        critics: Critics | None,
    ) -> None:
        self._settings, self._data, self._logs = settings, data, logs
        self._q, self._critics = q, critics
        self._resources = ExitStack()
        self._least_episodes = _CATCH_EPISODES if settings.env == "catch" else 1
        self._env = self._open_env()

    def evaluate(self, final: bool) -> tuple[dict[str, Any], dict[str, float]]:
        """Returns the entries for the report's data, and the metrics for the curves."""
        settings, rows = self._settings, self._data.evaluation_rows
        if not final:
            ends = np.cumsum(self._data.dataset.take(rows).lengths)
            rows = rows[: ends[min(int(np.searchsorted(ends, _ROUGH_ROWS)), len(ends) - 1)]]
        evaluated, policy = self._data.dataset.take(rows), self._policy(settings.temperature)
        values = outputs(self._q, self._logs, evaluated.at)
        probs = softmax(values / settings.temperature, evaluated.masks)
        starts = Episodes(evaluated.lengths).starts
        q = {"predicted": float((values * probs).sum(1)[starts].mean()), **self._limits}
        results: dict[str, Any] = {"rough": not final, "q": q}
        metrics = {}
        if self._critics:
            behaviour, origin, no_interval = self._behaviour
            results |= estimate_all(
                evaluated,
                ratios_of(evaluated, probs, None if behaviour is None else behaviour[rows]),
                origin,
                evaluated.step_discounts(settings.gamma, settings.discount_by_time),
                scores_of(evaluated, probs, *self._critics.predict(self._logs, evaluated.at)),
                no_interval or ("training data" if self._may_flatter else None),
            )
            curves = {name: each["value"] for name, each in results["estimates"].items()}
            curves["effective_episodes"] = results["support"].get("effective_episodes")
            metrics = {k: v for k, v in curves.items() if v is not None and np.isfinite(v)}
        if self._env is not None:
            cheap = final or isinstance(self._env.env, DiscreteEnv)
            episodes = min(settings.eval_episodes, 10**9 if cheap else _ROUGH_EPISODES)
            greedy = self._play(self._policy(_GREEDY), episodes)
            played = self._play(policy, max(episodes, self._least_episodes))
            results["true"] = true_values(self._env, played, settings.gamma, evaluated, probs)
            q |= self._realised(played)
            metrics["return"] = float(greedy.rewards.sum() / episodes)
            metrics["realised_return"] = q["realised"]
        return results, metrics | {"predicted_q": q["predicted"]}

    def close(self) -> None:
        self._resources.close()

    @cached_property
    def _behaviour(self) -> Behaviour:
        data, settings = self._data, self._settings
        estimate, device = settings.estimate_behaviour, self._logs.device
        return behaviour_of(data.dataset, data.findings, estimate, settings.seed, device)

    @cached_property
    def _may_flatter(self) -> bool:
        """Whether the policy may have overfitted the episodes on which it is evaluated."""
        data = self._data
        return not data.facts["held_out"] and not outcomes_are_fixed(data.dataset)

    @cached_property
    def _limits(self) -> dict[str, Any]:
        """The size of a logged return, and the most that any policy could earn."""
        settings, dataset = self._settings, self._data.dataset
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
        seed = self._settings.seed ^ _OTHER_SEED
        return record_dataset(self._env, policy, episodes=episodes, seed=seed)

    def _open_env(self) -> Any:
        settings, dataset = self._settings, self._data.dataset
        name, options = settings.env, {}
        if isinstance(settings, CatchSettings) and name == "catch":
            options = {"noise": settings.noise}
            if not are_boards(dataset.states[dataset.at[:1000]]):
                self._data.findings.append(checks.NOT_CATCH)
                return None
        if not name:
            return None
        episodes = max(settings.eval_episodes, self._least_episodes)
        try:
            env = self._resources.enter_context(
                opened(name, episodes, self._data.device, **options)
            )
            require_fit(env, dataset)
        except InputError as error:
            raise SettingError("env", str(error)) from error
        return env
