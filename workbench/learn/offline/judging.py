"""`workbench.evaluate_offline`: what logs say of a policy that did not make them."""

from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.core.errors import InputError
from workbench.core.findings import Finding, Report, by_severity
from workbench.cuda.devices import choose_device
from workbench.cuda.launch import require_count
from workbench.cuda.memory import require_memory
from workbench.cuda.seeds import require_seed
from workbench.formats.datasets.dataset import Dataset
from workbench.formats.datasets.loading import DatasetLike, load_dataset
from workbench.formats.stored import Array
from workbench.inspecting.datasets import check as dataset_checks
from workbench.learn.offline import evaluation
from workbench.learn.offline.evaluation import Origin, doubts_about, estimate_all
from workbench.learn.offline.intervals import Refusal
from workbench.learn.offline.models import cross_fitted, estimated_behaviour, scores_of
from workbench.learn.offline.policies import Policy
from workbench.learn.offline.recording import opened, record_dataset
from workbench.learn.offline.truth import require_fit, true_values

OTHER_SEED = 0x9E3779B97F4A7C15  # so that no episode is one of those recorded with the same seed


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
    seed, logged, target = require_seed(seed), load_dataset(dataset), choose_device(device).target
    asked = Policy(policy, require_discrete(logged), logged.states.shape[1:])
    report = Report("evaluate", logged.name, target.kind, dataset_checks.check_dataset(logged))
    report.not_checked = dataset_checks.not_checked(logged, report.findings)
    report.checked = [code for code in dataset_checks.CODES if code not in report.not_checked]
    report.data = {"dataset": dataset_checks.describe_dataset(logged), "gamma": float(gamma)}
    if unusable(report.findings):
        report.not_checked |= dict.fromkeys(evaluation.CODES, "the dataset has errors")
        return report
    needed = 3 * logged.states.nbytes + 64 * logged.quantities.size * asked.action_count
    require_memory(target, needed, f"{len(logged):,} transitions", "dataset")

    chances = asked(logged.observations, logged.masks)
    going, masks = ~logged.terminated, logged.following_masks()
    next_chances = np.zeros_like(chances)
    next_chances[going] = asked(
        logged.states[logged.next_at[going]], None if masks is None else masks[going]
    )
    if asked.draws:
        raise InputError(
            "The policy returns different actions for the same observations. Have it return each "
            "action's probability instead, or make it deterministic."
        )
    if env is not None:
        with opened(env, episodes, target.name) as copies:
            require_fit(copies, logged)
            played = record_dataset(copies, asked, episodes=episodes, seed=seed ^ OTHER_SEED)
            report.data["true"] = true_values(copies, played, gamma, logged, chances)

    discounts = logged.step_discounts(gamma)
    *models, kind = cross_fitted(logged, next_chances, discounts, updates, seed, target.device)
    behaviour = behaviour_of(logged, report.findings, estimate_behaviour, seed, target.device)
    ratios, scores = (
        ratios_of(logged, chances, behaviour.taken),
        scores_of(logged, chances, *models),
    )
    report.data["models"] = kind
    report.data |= estimate_all(
        logged, ratios, behaviour.origin, discounts, scores, behaviour.refusal
    )
    doubts = doubts_about(report.data)
    report.findings = by_severity([*report.findings, *doubts])
    report.reason = next((doubt.message for doubt in doubts if doubt.severity != "note"), "")
    report.not_checked |= evaluation.not_checked(report.data)
    report.checked += [code for code in evaluation.CODES if code not in report.not_checked]
    return report


def require_discrete(dataset: Dataset) -> int:
    if dataset.action_count is None:
        raise InputError(
            f"{dataset.name}: its actions are continuous, or are not whole numbers from 0. DQN and "
            "the estimators need one index for each row."
        )
    return dataset.action_count


def unusable(findings: list[Finding]) -> list[Finding]:
    """Wrong probabilities only rule out the estimates that use them."""
    return [f for f in findings if f.severity == "error" and f.code != "dataset.probability"]


class Behaviour(NamedTuple):
    """What is known of the policy that made the logs."""

    taken: Array | None
    """Its probability of each logged action."""
    origin: Origin
    refusal: Refusal | None = None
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
    wrong = any(f.code == "dataset.probability" for f in findings)
    return Behaviour(dataset.probabilities, "logged", "wrong probabilities" if wrong else None)


def ratios_of(dataset: Dataset, chances: Array, behaviour: Array | None) -> Array | None:
    taken = chances[np.arange(len(dataset)), dataset.actions]
    return None if behaviour is None else taken / behaviour
