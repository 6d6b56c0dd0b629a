"""Every estimate of one policy, and whether the data can support them."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from workbench.core.findings import Finding
from workbench.formats.datasets.dataset import Dataset
from workbench.formats.stored import Array
from workbench.learn.offline import estimators, intervals
from workbench.learn.offline.estimators import Episodes, Scores
from workbench.learn.offline.intervals import ENOUGH_EPISODES, Allowance, Refusal

CODES = ("ope.support", "ope.few-episodes", "ope.no-interval")
_NEGLIGIBLE_DISCOUNT = 0.05
_CONTRADICTION = 2.5  # half-widths of a 90% interval: over 4 standard errors
_TOLERATED_EXCESS = 0.3  # of a return's usual size

Origin = Literal["logged", "estimated", "absent"]


def estimate_all(
    dataset: Dataset,
    ratios: Array | None,
    origin: Origin,
    step_discounts: Array,
    scores: Sequence[Scores],
    refusal: Refusal | None = None,
) -> dict[str, Any]:
    """Every estimate and its support, as a report's data has them.

    `scores` has the reward's, then each metric's. A `refusal` is a reason to give no intervals
    that these numbers cannot show.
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

    def allowance(per: str, rewards: Array) -> Allowance | Refusal:
        if ratios is None:
            return "model only"
        if fault := _ratio_fault(support):
            return fault
        if per == "step":
            found = intervals.step_allowance(episodes, ratios, rewards)
        elif _effective(support) < ENOUGH_EPISODES:
            return "few episodes"
        else:
            found = intervals.episode_allowance(dataset, episodes, ratios, discounts, rewards)
        return found if isinstance(found, str) else refusal or found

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
        "confidence": intervals.CONFIDENCE,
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


def _ratio_fault(support: dict[str, Any]) -> Refusal | None:
    """The ratios' mean is the share of the policy's probability on actions that could be logged."""
    covered, noise = support["mean_ratio"], 4 * support["mean_ratio_error"]
    if covered + noise < 0.97:
        return "unsupported actions"
    too_high = support["probabilities"] == "logged" and covered - noise > 1.03
    return "wrong probabilities" if too_high else None


def _effective(support: dict[str, Any]) -> float:
    """The effective number of episodes, or of transitions if those are not in order."""
    if support["episodes"] is None:
        return float(support["effective_transitions"])
    seen, expected = support["effective_episodes"], support.get("expected_effective_episodes")
    return float(seen if seen < ENOUGH_EPISODES or expected is None else expected)


def doubts_about(data: dict[str, Any]) -> list[Finding]:
    """Why the estimates in a report's data, or its Q-values, should not be believed."""
    found = _overestimate(data["q"]) if "q" in data else []
    if "support" not in data:
        return found
    blind = data.get("models") != "table" and data["support"].get("beyond_cuts", 0) > 0.05
    guessed = data["support"]["probabilities"] == "estimated"
    found += _support(data["support"]) or _refusals(data["estimates"]) or _contradiction(data)
    return found + [_ESTIMATED] * guessed + [_PAST_THE_LIMIT] * blind


def _overestimate(q: dict[str, Any]) -> list[Finding]:
    if "realised" in q:
        # A few episodes may all miss an outcome, and then their spread does not show it.
        unseen = 3 * q["scale"] / q.get("episodes", np.inf)
        actual, noise = q["realised"], 4 * q["standard_error"] + unseen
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
    found, fault, covered = [], _ratio_fault(support), support["mean_ratio"]
    if fault == "unsupported actions":
        message = (
            f"The data cannot support this policy: about {1 - covered:.0%} of its probability is "
            "on actions that the logs do not try in those states. Every estimate guesses there."
        )
        found.append(Finding("ope.support", "warning", message, _EXPLORE, evidence=support))
    elif fault:
        message = (
            f"The ratios of the policy's probabilities to the logged ones average {covered:.3g}, "
            "but true ones average at most 1. The weighted estimates are wrong."
        )
        fix = "Log the probability of the action that was taken, in that action's own row."
        found.append(Finding("ope.support", "warning", message, fix, evidence=support))
    noun = "transitions" if support["episodes"] is None else "episodes"
    if (effective := _effective(support)) < ENOUGH_EPISODES:
        message = (
            f"The data can hardly test this policy: weighted by how well they follow it, "
            f"{support[noun]:,} {noun} count as {effective:.1f}. The estimates of its "
            f"{'return' if noun == 'episodes' else 'reward'} rest on the models, and have no "
            "intervals."
        )
        found.append(Finding("ope.few-episodes", "warning", message, _LOG_MORE, evidence=support))
    return found


def _refusals(estimates: dict[str, Any]) -> list[Finding]:
    """The finding for the reason that the return, or else a step's reward, has no interval."""
    reason = (estimates.get("weighted_dr") or estimates["dr"]).get("no_interval")
    return [_FOR_REFUSAL[reason]] if reason in _FOR_REFUSAL else []


def _contradiction(data: dict[str, Any]) -> list[Finding]:
    """Where the policy was also run, a gap far beyond both intervals shows misleading logs."""
    pair = data["estimates"].get("weighted_dr", {}), data.get("true", {}).get("episode", {})
    noise = _CONTRADICTION * np.hypot(
        *(each.get("high", np.nan) - each.get("value", 0) for each in pair)
    )
    if np.isnan(noise) or abs(pair[0]["value"] - pair[1]["value"]) <= noise:
        return []
    message = (
        f"Weighted DR says {pair[0]['value']:.3g}, but running the policy earns "
        f"{pair[1]['value']:.3g}, far outside its interval. The logs do not fit this environment."
    )
    fix = "Compare their time limits, first states and rewards, and check the logged probabilities."
    return [Finding("ope.support", "warning", message, fix)]


def not_checked(data: dict[str, Any]) -> dict[str, str]:
    """By code, why the data of a report did not allow that check."""
    skipped = {}
    if "support" not in data:
        skipped = dict.fromkeys(CODES, "no estimates were made")
    elif data["support"]["probabilities"] == "absent":
        skipped = dict.fromkeys(CODES, "there are no action probabilities")
    if "q" in data and "realised" not in data["q"] and data["q"]["most"] is None:
        skipped["ope.overestimate"] = "the policy was not run, and at gamma 1 returns have no bound"
    return skipped


_EXPLORE = "Log with more exploration, or keep the policy nearer to the logged one."
_LOG_MORE = "Log more episodes, or log with a policy that is nearer to this one."
_FOR_REFUSAL: dict[Refusal, Finding] = {
    "unsupported actions": Finding(
        "ope.support",
        "warning",
        "The data cannot support an interval for this policy's return: over "
        f"{intervals.MOST_MISSING:.0%} of its episodes take an action that the logs do not try.",
        _EXPLORE,
    ),
    "wrong probabilities": Finding(
        "ope.support",
        "warning",
        "The logged probabilities do not fit the logged actions, so the weighted estimates are "
        "wrong, and have no intervals.",
        "Mend the probabilities, or set estimate_behaviour to have them estimated from the data.",
    ),
    "few episodes": Finding(
        "ope.few-episodes",
        "warning",
        "The data cannot support an interval: too few logged episodes follow this policy as far "
        "as their rewards.",
        _LOG_MORE,
    ),
    "rare rewards": Finding(
        "ope.no-interval",
        "warning",
        f"The data cannot support an interval: fewer than {intervals.LEAST_REWARDED} logged "
        "episodes earn a reward that sets them apart, so they hardly show what can be earned.",
        "Log more episodes, or log with a policy that reaches the reward more often.",
    ),
    "cut early": Finding(
        "ope.no-interval",
        "warning",
        "The data cannot support an interval for the return: episodes that are cut earlier than "
        f"others lack over {intervals.MOST_MISSING:.0%} of the rewards, which count as 0.",
        "Log each episode to its end, or to one time limit.",
    ),
    "overflow": Finding(
        "ope.no-interval",
        "warning",
        "An estimate or its error is not finite, so it has no interval.",
        "Scale the rewards down, and look for a model that has diverged.",
    ),
    "training data": Finding(
        "ope.no-interval",
        "note",
        "The policy learned from the episodes that judge it, luck included, so the estimates may "
        "flatter it, and have no intervals.",
        "Set holdout above 0.",
    ),
}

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
