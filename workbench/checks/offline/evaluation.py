"""Every estimate of one policy, and whether the data can support them."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from workbench.checks.offline import estimators
from workbench.checks.offline.estimators import Episodes, Estimate, Scores
from workbench.findings import Finding
from workbench.formats.datasets.dataset import Dataset
from workbench.formats.stored import Array

CODES = ("ope.support", "ope.few-episodes")
ENOUGH_EPISODES = 30
_NEGLIGIBLE_DISCOUNT = 0.05
_TOLERATED_EXCESS = 0.3  # of a return's usual size

Origin = Literal["logged", "estimated", "absent"]


def estimate_all(
    dataset: Dataset,
    ratios: Array | None,
    origin: Origin,
    step_discounts: Array,
    scores: Sequence[Scores],
    seed: int,
    resamples: int = estimators.RESAMPLES,
) -> dict[str, Any]:
    """`scores` has the reward's, then each metric's. The result goes in a report's data."""
    episodes, random = Episodes(dataset.lengths), np.random.default_rng(seed)
    discounts, parts = episodes.discounts(step_discounts), []
    for each in scores:
        logged = {"step": float(each.rewards.mean())}
        found = {"step": estimators.step_estimates(episodes, ratios, each, random, resamples)}
        if dataset.ordered:
            logged["episode"] = float(episodes.sums(discounts * each.rewards).mean())
            found["episode"] = estimators.episode_estimates(
                episodes, ratios, discounts, each, random, resamples
            )
        described = {
            name: _described(estimate, unit, logged[unit])
            for unit, estimates in found.items()
            for name, estimate in estimates.items()
        }
        parts.append({"estimates": described, "logged": logged})
    cut = dataset.truncated & dataset.ordered
    return {
        **parts[0],
        "metrics": dict(zip(dataset.metrics, parts[1:], strict=True)),
        "confidence": estimators.CONFIDENCE,
        "support": {
            "probabilities": origin,
            "transitions": len(dataset),
            "episodes": episodes.count if dataset.ordered else None,
            "beyond_cuts": float((discounts * step_discounts)[cut].sum() / episodes.count),
            **({} if ratios is None else _weights(episodes, ratios, discounts, dataset.ordered)),
        },
    }


def _described(estimate: Estimate, unit: str, logged: float) -> dict[str, Any]:
    # A ratio to a baseline at or below 0 would rank policies backwards.
    normalised = estimate.value / logged if logged > 1e-6 else None
    return {**estimate._asdict(), "per": unit, "normalised": normalised}


@np.errstate(all="ignore")
def _weights(episodes: Episodes, ratios: Array, discounts: Array, ordered: bool) -> dict[str, Any]:
    counted = episodes.sums(matters := discounts >= _NEGLIGIBLE_DISCOUNT).astype(int)
    logs = episodes.log_products(ratios)[episodes.starts + counted - 1]
    expected = estimators.expected_effective_size(episodes, np.where(matters, ratios, 1))
    return {
        "mean_ratio": float(ratios.mean()),
        "mean_ratio_error": float(ratios.std() / len(ratios) ** 0.5),
        "effective_transitions": estimators.effective_size(np.log(ratios)),
        "effective_episodes": estimators.effective_size(logs) if ordered else None,
        "expected_effective_episodes": expected if ordered else None,
    }


def doubts_about(data: dict[str, Any]) -> list[Finding]:
    """Why the estimates in a report's data, or its Q-values, should not be believed."""
    found = _overestimate(data["q"]) if "q" in data else []
    if "support" not in data:
        return found
    blind = data.get("models") != "table" and data["support"].get("beyond_cuts", 0) > 0.05
    return found + _support(data["support"]) + [_PAST_THE_LIMIT] * blind


def _overestimate(q: dict[str, Any]) -> list[Finding]:
    if "realised" in q:
        actual, noise = q["realised"], 4 * q["standard_error"]
        against = f"running the policy earns {actual:.3g}"
    elif q["most"] is not None:
        actual, noise = q["most"], 0
        against = f"the logged rewards allow at most {actual:.3g}"
    else:
        return []
    if not q["predicted"] - actual > noise + _TOLERATED_EXCESS * max(q["scale"], abs(actual)):
        return []
    message = f"Q predicts a discounted return of {q['predicted']:.3g}, but {against}."
    fix = (
        "The maximum in the target picks up the errors of rarely logged actions. Log with more "
        "exploration, or try backup=sarsa."
    )
    return [Finding("ope.overestimate", "warning", message, fix, evidence=q)]


def _support(support: dict[str, Any]) -> list[Finding]:
    if support["probabilities"] == "absent":
        return [_NO_PROBABILITIES]
    found = []
    # The ratios' mean is the share of the policy's probability on actions that could be logged.
    if (covered := support["mean_ratio"]) + 4 * support["mean_ratio_error"] < 0.97:
        message = (
            f"The data cannot support this policy: about {1 - covered:.0%} of its probability is "
            "on actions that the logs do not try in those states. Every estimate guesses there."
        )
        fix = "Log with more exploration, or keep the policy nearer to the logged one."
        found.append(Finding("ope.support", "warning", message, fix, evidence=support))
    elif support["probabilities"] == "logged" and covered - 4 * support["mean_ratio_error"] > 1.03:
        message = (
            f"The ratios of the policy's probabilities to the logged ones average {covered:.3g}, "
            "but true ones average at most 1. The weighted estimates are wrong."
        )
        fix = "Log the probability of the action that was taken, in that action's own row."
        found.append(Finding("ope.support", "warning", message, fix, evidence=support))
    noun = "transitions" if support["episodes"] is None else "episodes"
    effective = support[f"effective_{noun}"]
    if effective >= ENOUGH_EPISODES and support.get("expected_effective_episodes") is not None:
        effective = support["expected_effective_episodes"]
    if effective < ENOUGH_EPISODES:
        message = (
            f"The data can hardly test this policy: weighted by how well they follow it, "
            f"{support[noun]:,} {noun} count as {effective:.1f}. The estimates of its "
            f"{'return' if noun == 'episodes' else 'reward'} rest on the models, and their "
            "intervals leave out the models' error."
        )
        fix = "Log more episodes, or log with a policy that is nearer to this one."
        found.append(Finding("ope.few-episodes", "warning", message, fix, evidence=support))
    return found + [_ESTIMATED] * (support["probabilities"] == "estimated")


_NO_PROBABILITIES = Finding(
    "ope.no-probabilities",
    "warning",
    "The dataset has no usable action probabilities, so only the models' own estimates are given, "
    "and nothing tests them.",
    "Log `action_probabilities`, or set estimate_behaviour to have them estimated from the data.",
)
_PAST_THE_LIMIT = Finding(
    "ope.time-limit",
    "note",
    "Episodes are cut short while much of the discount is left. Episode DM, and in part MAGIC, "
    "count rewards past the cut; the other estimates and the true value stop there.",
    "Go by weighted DR, or lower gamma.",
)
_ESTIMATED = Finding(
    "ope.estimated-behaviour",
    "note",
    "The behaviour policy is estimated from the data, not logged. The weighted estimates are "
    "biased if it saw anything that the observations leave out.",
)
