"""Whether logged data supports the off-policy estimates, judged from a report's data.

The page imports the codes, so this module must not import torch.
"""

from typing import Any

import numpy as np

from workbench.core.checks import Check
from workbench.core.findings import Finding
from workbench.learn.offline import intervals
from workbench.learn.offline.intervals import ENOUGH_EPISODES, NoInterval
from workbench.reporting.words import figure

_NO_ESTIMATES = """
    No estimates were made, the dataset has errors or no action probabilities, or the run has not
    finished: only its final policy is judged.
"""

SUPPORT = Check(
    code="ope.support",
    severities=("warning",),
    commands=("inspect", "train"),
    summary="The importance weights do not average 1, or running the policy contradicts the logs.",
    explanation="""
        The ratio ρ of the policy's probability of a logged action to the logged one averages 1 if
        the logs try all that the policy does. It is a warning when:

        - the mean of ρ is below 0.97 by four standard errors, or over 10% of the policy's episodes
          take an action that the logs do not try, so that every estimate guesses there;
        - the mean of ρ is above 1.03 by four standard errors, or the logged probabilities do not
          fit the logged actions, so that the weighted estimates are wrong;
        - the policy was also run, and its return differs from weighted DR by over 2.5 times their
          intervals' combined half-width.

        Any `ope` warning makes `evaluate_offline` inconclusive. A training run's verdict is about
        the training, so it stays a pass.
    """,
    bad="logs = workbench.record_dataset(env, expert)  # never tries the other actions",
    good="logs = workbench.record_dataset(env, expert, epsilon=0.3)",
    unchecked=_NO_ESTIMATES,
)

FEW_EPISODES = Check(
    code="ope.few-episodes",
    severities=("warning",),
    commands=("inspect", "train"),
    summary="The effective sample size is below 30.",
    explanation="""
        Weighted by how well they follow the policy, the logged episodes count as fewer than 30, so
        the estimates rest on the models, and have no intervals. Both Kish's effective size and the
        one expected from each step's spread of ratios must reach 30, also at the steps where the
        rewards come. Shuffled rows are counted as transitions, and one step's reward also needs
        10 episodes.
    """,
    bad='logs = workbench.record_dataset("catch", episodes=20)',
    good='logs = workbench.record_dataset("catch", policy, episodes=2000, epsilon=0.2)',
    unchecked=_NO_ESTIMATES,
)

NO_INTERVAL = Check(
    code="ope.no-interval",
    severities=("warning", "note"),
    commands=("inspect", "train"),
    summary="The data cannot support an interval.",
    explanation="""
        It goes by the reward's weighted DR, or by DR if the rows are shuffled, whose `no_interval`
        gives the reason. These are warnings:

        - `rare rewards`: all but 4 or fewer returns are 0, or the same cost;
        - `cut early`: episodes that are cut earlier than others lack over 10% of the rewards;
        - `overflow`: the estimate or its error is not finite.

        `training data` is a note: a run has no `holdout`, and a state and an action do not fix the
        outcome, so the policy may have learned the luck of the episodes that evaluate it.
    """,
    language="sh",
    bad="workbench train catch-offline --set noise=0.2",
    good="workbench train catch-offline --set noise=0.2 --set holdout=0.2",
    unchecked=_NO_ESTIMATES,
)

OVERESTIMATE = Check(
    code="ope.overestimate",
    severities=("warning",),
    commands=("train",),
    summary="Q exceeds the returns that are realised, or possible.",
    explanation="""
        The maximum in DQN's target picks up the errors of rarely logged actions. Q at the first
        states is held against the discounted return of running the policy, allowing for its
        noise, or else against the most that the logged rewards allow. It is a warning if Q is
        higher by 30% of a return's size.
    """,
    language="sh",
    bad="workbench train catch-offline --set epsilon=0.02  # little exploration in the logs",
    good="workbench train catch-offline --set epsilon=1",
    unchecked="The run has not finished, or the policy was not run and at γ = 1 has no bound.",
)

NO_PROBABILITIES = Check(
    code="ope.no-probabilities",
    severities=("warning",),
    commands=("inspect", "train"),
    summary="Without logged probabilities, only the direct methods apply.",
    explanation="""
        The dataset has no action probabilities, or they have errors. Only DM and episode DM are
        given, which trust the models, and nothing tests them. `estimate_behaviour` has the
        probabilities estimated from the data instead.
    """,
    bad='np.savez("logs.npz", **transitions)',
    good='np.savez("logs.npz", **transitions, action_probabilities=probs_of_the_actions_taken)',
)

ESTIMATED_BEHAVIOUR = Check(
    code="ope.estimated-behaviour",
    severities=("note",),
    commands=("inspect", "train"),
    summary="The logging policy's probabilities are estimates.",
    explanation="""
        They are counted where states repeat, and otherwise come from a network, in which case the
        estimates get no intervals. The weighted estimates are biased if the logging policy saw
        anything that the observations leave out.
    """,
    bad="report = workbench.evaluate_offline(policy, logs, estimate_behaviour=True)",
    good="report = workbench.evaluate_offline(policy, logs_with_probabilities)",
)

TIME_LIMIT = Check(
    code="ope.time-limit",
    severities=("note",),
    commands=("inspect", "train"),
    summary="Some estimates count rewards past the time limit.",
    explanation="""
        On average over 0.05 of the discount is left where episodes are cut, and the value model is
        a network, which does not stop there as a table does. So episode DM, and in part MAGIC,
        count rewards past the cut, while the other estimates and the true value do not.
    """,
    bad="report = workbench.evaluate_offline(policy, logs, gamma=0.99)  # cut after 50 steps",
    good="report = workbench.evaluate_offline(policy, logs, gamma=0.9)",
)

NO_TRUTH = Check(
    code="ope.no-truth",
    severities=("note",),
    commands=("train",),
    summary="A Catch preset got other data, so the true value is not known.",
    explanation="""
        The Catch presets run their policy in Catch for its true value. The given dataset's
        observations are not Catch's boards, so the policy was not run.
    """,
    language="sh",
    bad="workbench train catch-offline --set dataset=cartpole.npz",
    good="workbench train offline-dqn --set dataset=cartpole.npz --set env=cartpole",
)

UNUSED_ROWS = Check(
    code="dataset.unused",
    severities=("note",),
    commands=("train",),
    summary="Some rows have no next action for SARSA.",
    explanation="""
        SARSA's target takes the action that was logged next. Rows without one, such as the last of
        an episode that was cut, are left out of training, and the finding counts them. Logging
        `next_actions` keeps them.
    """,
    language="sh",
    bad="workbench train offline-dqn --set dataset=cut_episodes.npz --set backup=sarsa",
    good="workbench train offline-dqn --set dataset=cut_episodes.npz --set backup=double",
)

ESTIMATE_CODES = (SUPPORT.code, FEW_EPISODES.code, NO_INTERVAL.code)
_CONTRADICTION = 2.5  # half-widths of a 90% interval: over 4 standard errors
_TOLERATED_EXCESS = 0.3  # of a return's usual size


def findings_about(data: dict[str, Any]) -> list[Finding]:
    """Finds the reasons not to believe the estimates in a report's data, or its Q-values."""
    found = _overestimate(data["q"]) if "q" in data else []
    if "support" not in data:
        return found
    blind = data.get("models") != "table" and data["support"].get("beyond_cuts", 0) > 0.05
    guessed = data["support"]["probabilities"] == "estimated"
    found += (
        _support(data["support"]) or _missing_interval(data["estimates"]) or _contradiction(data)
    )
    return found + [_ESTIMATED] * guessed + [_PAST_THE_LIMIT] * blind


def not_checked(data: dict[str, Any]) -> dict[str, str]:
    """The checks that a report's data did not allow, each with the reason."""
    skipped = {}
    if "support" not in data:
        skipped = dict.fromkeys(ESTIMATE_CODES, "no estimates were made")
    elif data["support"]["probabilities"] == "absent":
        skipped = dict.fromkeys(ESTIMATE_CODES, "there are no action probabilities")
    if "q" in data and "realised" not in data["q"] and data["q"]["most"] is None:
        skipped[OVERESTIMATE.code] = "the policy was not run, and at gamma 1 returns have no bound"
    return skipped


def ratio_fault(support: dict[str, Any]) -> NoInterval | None:
    """Tests the ratios' mean, which is the policy's probability on actions that could be logged."""
    covered, noise = support["mean_ratio"], 4 * support["mean_ratio_error"]
    if covered + noise < 0.97:
        return "unsupported actions"
    too_high = support["probabilities"] == "logged" and covered - noise > 1.03
    return "wrong probabilities" if too_high else None


def effective_sample_size(support: dict[str, Any]) -> float:
    """The effective number of episodes, or of transitions if those are not in order."""
    if support["episodes"] is None:
        return float(support["effective_transitions"])
    seen, expected = support["effective_episodes"], support.get("expected_effective_episodes")
    return float(seen if seen < ENOUGH_EPISODES or expected is None else expected)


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
    message = f"Q predicts a discounted return of {figure(q['predicted'])}, but {against}."
    fix = (
        "The maximum in the target picks up the errors of rarely logged actions. Log with more "
        "exploration, or try backup=sarsa."
    )
    return [OVERESTIMATE.warning(message, fix, evidence=q)]


def _support(support: dict[str, Any]) -> list[Finding]:
    if support["probabilities"] == "absent":
        return [_MODELS_ONLY]
    found, fault, covered = [], ratio_fault(support), support["mean_ratio"]
    if fault == "unsupported actions":
        message = (
            f"The data cannot support this policy: about {1 - covered:.0%} of its probability is "
            "on actions that the logs do not try in those states. Every estimate guesses there."
        )
        found.append(SUPPORT.warning(message, _EXPLORE, evidence=support))
    elif fault:
        message = (
            f"The ratios of the policy's probabilities to the logged ones average "
            f"{figure(covered)}, but true ones average at most 1. "
            "The weighted estimates are wrong."
        )
        fix = "Log the probability of the action that was taken, in that action's own row."
        found.append(SUPPORT.warning(message, fix, evidence=support))
    noun = "transitions" if support["episodes"] is None else "episodes"
    if (effective := effective_sample_size(support)) < ENOUGH_EPISODES:
        message = (
            f"The data can hardly test this policy: weighted by how well they follow it, "
            f"{support[noun]:,} {noun} count as {effective:.1f}. The estimates of its "
            f"{'return' if noun == 'episodes' else 'reward'} rest on the models, and have no "
            "intervals."
        )
        found.append(FEW_EPISODES.warning(message, _LOG_MORE, evidence=support))
    return found


def _missing_interval(estimates: dict[str, Any]) -> list[Finding]:
    """The finding for the reason that the return, or else a step's reward, has no interval."""
    reason = (estimates.get("weighted_dr") or estimates["dr"]).get("no_interval")
    return [_FOR_NO_INTERVAL[reason]] if reason in _FOR_NO_INTERVAL else []


def _contradiction(data: dict[str, Any]) -> list[Finding]:
    """Warns if the policy was also run, and its return is far beyond both intervals."""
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
    return [SUPPORT.warning(message, fix)]


_EXPLORE = "Log with more exploration, or keep the policy nearer to the logged one."
_LOG_MORE = "Log more episodes, or log with a policy that is nearer to this one."
_FOR_NO_INTERVAL: dict[NoInterval, Finding] = {
    "unsupported actions": SUPPORT.warning(
        "The data cannot support an interval for this policy's return: over "
        f"{intervals.MOST_MISSING:.0%} of its episodes take an action that the logs do not try.",
        _EXPLORE,
    ),
    "wrong probabilities": SUPPORT.warning(
        "The logged probabilities do not fit the logged actions, so the weighted estimates are "
        "wrong, and have no intervals.",
        "Mend the probabilities, or set estimate_behaviour to have them estimated from the data.",
    ),
    "few episodes": FEW_EPISODES.warning(
        "The data cannot support an interval: too few logged episodes follow this policy as far "
        "as their rewards.",
        _LOG_MORE,
    ),
    "rare rewards": NO_INTERVAL.warning(
        f"The data cannot support an interval: fewer than {intervals.LEAST_REWARDED} logged "
        "episodes earn a reward that sets them apart, so they hardly show what can be earned.",
        "Log more episodes, or log with a policy that reaches the reward more often.",
    ),
    "cut early": NO_INTERVAL.warning(
        "The data cannot support an interval for the return: episodes that are cut earlier than "
        f"others lack over {intervals.MOST_MISSING:.0%} of the rewards, which count as 0.",
        "Log each episode to its end, or to one time limit.",
    ),
    "overflow": NO_INTERVAL.warning(
        "An estimate or its error is not finite, so it has no interval.",
        "Scale the rewards down, and look for a model that has diverged.",
    ),
    "training data": NO_INTERVAL.note(
        "The policy learned from the episodes that evaluate it, luck included, so the estimates "
        "may flatter it, and have no intervals.",
        "Set holdout above 0.",
    ),
}

_MODELS_ONLY = NO_PROBABILITIES.warning(
    "The dataset has no usable action probabilities, so only the models' own estimates are given, "
    "and nothing tests them.",
    "Log `action_probabilities`, or set estimate_behaviour to have them estimated from the data.",
)
_PAST_THE_LIMIT = TIME_LIMIT.note(
    "Episodes are cut short while much of the discount is left. Episode DM, and in part MAGIC, "
    "count rewards past the cut; the other estimates and the true value stop there.",
    "Go by weighted DR, or lower gamma.",
)
_ESTIMATED = ESTIMATED_BEHAVIOUR.note(
    "The behaviour policy is estimated from the data, not logged. The weighted estimates are "
    "biased if it saw anything that the observations leave out.",
)
NOT_CATCH = NO_TRUTH.note(
    "The dataset is not of Catch, so the policy was not run.",
    "Set env to its environment, for the true value. The preset offline-dqn suits it better.",
)
