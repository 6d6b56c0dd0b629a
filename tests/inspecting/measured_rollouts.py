"""Random rollouts as `watch` measures them, with a script's float32 results: right, or with a slip.

`python -m tests.inspecting.measured_rollouts 200` counts the verdicts on 200 of each kind.
"""

import sys
import time
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from workbench.inspecting.rollouts.measured import Measured, explain

F = np.float32
SHAPES = ((128, 4), (64, 8), (24, 64), (512, 1), (32, 16), (5, 64), (200, 2))
SMALL_SHAPES = ((5, 1), (10, 1), (20, 1), (40, 1), (5, 4), (16, 2), (32, 4), (128, 2))


@dataclass
class World:
    """What happened, and the settings of the script that learns from it."""

    rng: np.random.Generator
    r: np.ndarray
    v: np.ndarray
    returned: np.ndarray
    final: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    resets: np.ndarray
    gamma: float
    lam: float
    kind: str

    @property
    def ended(self):
        return self.terminated | self.truncated

    @property
    def ahead(self):
        return np.vstack([self.v[1:], self.returned[-1:]])


def world(seed, shape=None, rewards=None, critic=None, autoreset=None, kind=None):
    """A smooth state drifts until it ends, and a small network gives its value."""
    rng = np.random.default_rng(seed)
    steps, envs = shape or SHAPES[rng.integers(len(SHAPES))]
    rewards = rewards or rng.choice(["constant", "dense", "smooth", "sparse"])
    critic = critic or rng.choice(["fresh", "trained", "flat"], p=[0.45, 0.45, 0.1])
    autoreset = autoreset or rng.choice(["same", "next", "manual"])
    size, mean = {"fresh": (0.1, 0.05), "trained": (5, 20), "flat": (1e-3, 0.1)}[critic]
    first, second = rng.normal(size=(3, 8)), rng.normal(size=8) / 3

    def value(state):
        return (np.tanh(state @ first) @ second * size + mean).astype(F)

    state, age = rng.normal(0, 0.3, (envs, 3)), rng.integers(0, 30, envs)
    resetting, rows = np.zeros(envs, bool), []
    for _ in range(steps):
        after, fresh = state + rng.normal(0, 0.1, state.shape), rng.normal(0, 0.05, state.shape)
        age = age + 1
        terminated = (rng.random(envs) < 0.04) & (age > 4) & ~resetting
        truncated = (age >= 30) & ~terminated & ~resetting
        ended = terminated | truncated
        paid = {
            "constant": np.ones(envs),
            "dense": rng.normal(0.5, 1, envs),
            "smooth": -(state**2).sum(1) * 4,
            "sparse": terminated * (rng.random(envs) < 0.7),
        }[rewards] * ~resetting
        starts = resetting if autoreset == "next" else ended
        following = np.where(starts[:, None], fresh, after)
        returned = value(after if autoreset == "manual" else following)
        rows.append((paid.astype(F), value(state), returned, value(after)))
        rows[-1] += (terminated, truncated, resetting)
        state, age, resetting = following, age * ~starts, ended & (autoreset == "next")
    gamma, lam = rng.choice([0.99, 0.98, 0.9, 0.997]), rng.choice([0.95, 0.9, 0.8])
    kind = kind or rng.choice(["targets", "weights"])
    return World(rng, *map(np.array, zip(*rows, strict=True)), float(gamma), float(lam), str(kind))


def summed(own, carried):
    result, later = np.zeros_like(own), F(0)
    carried = np.broadcast_to(carried, own.shape).astype(F)
    for t in reversed(range(len(own))):
        result[t] = later = own[t] + carried[t] * later
    return result


def deltas(w, ahead=None, on_value=None):
    if ahead is None:
        ahead = np.where(w.truncated, w.final, w.ahead) * ~w.terminated
    return w.r + F(w.gamma if on_value is None else on_value) * ahead - w.v


def gae(w, ahead=None, stops=None, trace=None, on_value=None):
    trace = w.gamma * w.lam if trace is None else trace
    return summed(deltas(w, ahead, on_value), trace * ~(w.ended if stops is None else stops))


def result(w, advantages):
    return advantages + w.v if w.kind == "targets" else advantages


def standardised(array, axis=None):
    return (array - array.mean(axis)) / (array.std(axis) + F(1e-8))


def measure(w, theirs, unknown=None, standardise=None, normalise=None):
    """Hides some rows, standardises some weights, and normalises some critics."""
    rng = w.rng
    unknown = rng.choice([0, 0, 0.3, 0.7]) if unknown is None else unknown
    if w.kind == "weights" and (rng.random() < 0.6 if standardise is None else standardise):
        theirs = standardised(theirs)
    values = [w.v, w.returned, np.where(w.truncated, w.final, np.nan)]
    if rng.random() < 0.15 if normalise is None else normalise:
        mean, spread = w.v.mean(), w.v.std() + F(0.5)
        values = [(each - mean) / spread for each in values]
        if w.kind == "targets":  # The statistics may have moved since the values were made.
            theirs = (theirs - mean) / (spread * F(rng.choice([1, 1.1, 0.8])))
    hidden = (rng.random(theirs.shape) < unknown) | (w.resets & (rng.random() < 0.5))
    theirs = np.where(hidden, np.nan, theirs)
    return Measured(w.r, w.terminated, w.truncated, w.resets, theirs, w.kind, *values)


def rolled(array, by):
    moved = np.roll(array, by, axis=0)
    moved[0 if by > 0 else -1] = 0
    return moved


def paid(w, rewards):
    return result(w, gae(replace(w, r=rewards.astype(F))))


def plain_returns(w):
    return gae(w, trace=w.gamma) + w.v


def windows(w, n):
    total, reach, errors = np.zeros_like(w.r), np.ones_like(w.r), deltas(w)
    ended = w.ended
    for _ in range(n):
        total, reach = total + reach * errors, reach * F(w.gamma) * ~ended
        errors, ended = rolled(errors, -1), rolled(ended, -1)
    return result(w, total)


def v_trace(w, spread):
    ratios = np.minimum(1, np.exp(w.rng.normal(0, spread, w.r.shape))).astype(F)
    return result(w, summed(ratios * deltas(w), w.gamma * w.lam * ratios * ~w.ended))


def running_scale(w):
    seen = w.rng.choice([1, 1e3, 1e6]) + np.arange(len(w.r))[:, None]
    return paid(w, w.r / np.sqrt(1 + 30 / seen))


def by_minibatch(w):
    advantages, group = gae(w), w.rng.integers(4, size=w.r.shape)
    for each in np.unique(group):
        advantages[group == each] = standardised(advantages[group == each])
    return advantages if w.kind == "weights" else plain_returns(w)


def other_critic(w, share):
    other = [each * F(1 - share) + F(share * 0.1) * np.sin(40 * each) for each in (w.v, w.returned)]
    final = w.final * F(1 - share) + F(share * 0.1) * np.sin(40 * w.final)
    w = replace(w, v=other[0], returned=other[1], final=final)
    return result(w, gae(w))


def clipped(w):
    advantages = gae(w)
    return result(w, advantages.clip(*np.quantile(advantages, [0.05, w.rng.choice([0.4, 0.95])])))


def whole_episodes(w):
    totals = summed(w.r, ~w.ended)
    for t in range(1, len(totals)):
        totals[t] = np.where(w.ended[t - 1], totals[t], totals[t - 1])
    return totals if w.kind == "weights" else plain_returns(w)


def with_own_ends(w):
    lost = (w.rng.random(w.r.shape) < 0.03) & ~w.ended
    return result(w, gae(replace(w, terminated=w.terminated | lost)))


UNDERSTOOD = {
    "gae": lambda w: result(w, gae(w)),
    "scaled": lambda w: paid(w, w.r * 0.1),
    "cost": lambda w: paid(w, -w.r),
    "shifted": lambda w: paid(w, (w.r + 8) / 8),
    "clipped-rewards": lambda w: paid(w, w.r.clip(-1, 1)),
    "signs": lambda w: paid(w, np.sign(w.r)),
    "penalty": lambda w: paid(w, np.where(w.terminated, -10, w.r)),
    "td": lambda w: result(w, deltas(w)),
    "returns": plain_returns,
    "returns-less-values": lambda w: result(w, gae(w, trace=w.gamma)),
    "undiscounted": lambda w: result(w, gae(replace(w, gamma=1.0))),
    "own-value": lambda w: result(w, gae(replace(w, final=w.v))),
    "whole-episodes": whole_episodes,
}
FOREIGN = {
    "intrinsic": lambda w: paid(w, w.r + w.rng.random(w.r.shape) * w.rng.choice([1, 1e-2, 1e-4])),
    "shaped": lambda w: paid(w, w.r + w.gamma * np.cos(w.ahead) * ~w.ended - np.cos(w.v)),
    "running-scale": running_scale,
    "v-trace": lambda w: v_trace(w, w.rng.choice([0.3, 1e-2, 1e-4])),
    "windows": lambda w: windows(w, w.rng.choice([2, 3, 5, 20])),
    "clipped": clipped,
    "by-minibatch": by_minibatch,
    "by-environment": lambda w: (
        standardised(gae(w), 0) if w.kind == "weights" else plain_returns(w)
    ),
    "other-critic": lambda w: other_critic(w, 1),
    "two-critics": lambda w: other_critic(w, 0.5),
    "own-ends": with_own_ends,
    "two-players": lambda w: result(w, gae(replace(w, gamma=-w.gamma))),
}


def shifted_flags(w, by):
    flags = {name: rolled(getattr(w, name), by) for name in ("terminated", "truncated")}
    return result(w, gae(replace(w, **flags)))


def as_returns(w, returns):
    return returns if w.kind == "targets" else returns - w.v


def last_step(w, value):
    ahead = np.vstack([w.v[1:], value[None]])
    return result(w, gae(w, np.where(w.truncated, w.final, ahead) * ~w.terminated))


def last_zero(w):
    errors = deltas(w)
    errors[-1] = 0
    return result(w, summed(errors, w.gamma * w.lam * ~w.ended))


def discounted_once(w):
    return result(w, deltas(w) + F(w.gamma * w.lam) * (gae(w, trace=1) - deltas(w)))


def from_start(w):
    weights = (w.gamma ** np.arange(len(w.r))[:, None]).astype(F)
    return as_returns(w, summed(w.r * weights, ~w.ended))


def other_ends(w):
    return result(w, gae(replace(w, terminated=w.terminated | w.terminated[:, :1])))


def of_errors(w, errors):
    return result(w, summed(errors, w.gamma * w.lam * ~w.ended))


def following(w):
    return np.where(w.truncated, w.final, w.ahead) * ~w.terminated


def not_reset(w):
    """One loop after another, for each environment, shares the running sum."""
    errors, carried = deltas(w), F(w.gamma * w.lam) * ~w.ended
    for env in range(1, errors.shape[1]):
        errors[-1, env] += carried[-1, env] * summed(errors[:, env - 1], carried[:, env - 1])[0]
    return of_errors(w, errors)


def by_kind(targets, weights):
    return lambda w: (targets if w.kind == "targets" else weights)(w)


SLIPS = {
    "flags-ignored": lambda w: result(w, gae(w, w.ahead, w.ended & False)),
    "flags-inverted": lambda w: result(w, gae(w, w.ahead * w.ended, ~w.ended)),
    "flags-late": lambda w: shifted_flags(w, 1),
    "flags-early": lambda w: shifted_flags(w, -1),
    "value-crosses": lambda w: result(w, gae(w, w.ahead)),
    "sum-crosses": lambda w: result(w, gae(w, stops=w.ended & False)),
    "terminal-bootstrap": lambda w: result(w, gae(w, np.where(w.ended, w.final, w.ahead))),
    "truncation-as-termination": lambda w: result(w, gae(w, w.ahead * ~w.ended)),
    "false-ends": other_ends,
    "no-bootstrap": lambda w: last_step(w, 0 * w.v[-1]),
    "own-bootstrap": lambda w: last_step(w, w.v[-1]),
    "last-zero": last_zero,
    "rewards-late": lambda w: paid(w, rolled(w.r, 1)),
    "rewards-early": lambda w: paid(w, rolled(w.r, -1)),
    "reversed": lambda w: result(w, gae(w))[::-1],
    "misordered": lambda w: result(w, gae(w)).T.reshape(w.r.shape),
    "forwards": lambda w: result(
        w, summed(deltas(w)[::-1], w.gamma * w.lam * ~w.ended[::-1])[::-1]
    ),
    "wrong-axis": lambda w: result(w, summed(deltas(w).T, w.gamma * w.lam * ~w.ended.T).T),
    "discount-once": discounted_once,
    "discount-from-start": from_start,
    "discounted-present": lambda w: as_returns(w, summed(F(w.gamma) * w.r, w.gamma * ~w.ended)),
    "same-value": lambda w: result(w, gae(w, w.v * ~w.terminated)),
    "negated": lambda w: result(w, -gae(w)),
    "no-values-added": gae,
    "no-baseline": lambda w: gae(w) + w.v,
    "standardised-returns": lambda w: standardised(gae(w)) + w.v,
    "wrong-delta": lambda w: of_errors(w, w.r + F(w.gamma) * w.v - following(w)),
    "values-subtracted": lambda w: gae(w) - w.v,
    "values-late": lambda w: result(w := replace(w, v=rolled(w.v, 1), returned=w.v), gae(w)),
    "first-bootstrap": lambda w: last_step(w, w.v[0]),
    "fixed-bootstrap": lambda w: result(w, gae(w, w.returned[-1] * ~w.ended)),
    "sum-not-reset": not_reset,
    "value-masked": lambda w: of_errors(w, deltas(w) + w.v * w.terminated),
    "reward-masked": lambda w: paid(w, w.r * ~w.terminated),
    "rewards-of-others": lambda w: paid(w, w.r[:, :1] + 0 * w.r),
    "rewards-summed": lambda w: paid(w, summed(w.r[::-1], ~rolled(w.ended, 1)[::-1])[::-1]),
    "misplaced": lambda w: result(w, gae(w, on_value=1) if w.lam > 0.9 else gae(w, trace=1)),
}
_KINDS = {"no-values-added": "targets", "standardised-returns": "targets", "no-baseline": "weights"}
_KINDS["values-subtracted"] = "targets"


def healthy_case(name, seed, **options):
    w = world(seed, **options)
    return measure(w, (UNDERSTOOD | FOREIGN)[name](w))


def scant_case(name, seed):
    """Returns a healthy rollout that is short, or of whose values little is known."""
    rng = np.random.default_rng([seed, 1])
    measured = healthy_case(name, seed, shape=SMALL_SHAPES[rng.integers(len(SMALL_SHAPES))])
    unknown = ((), ("final_values",), ("next_values", "final_values"))[rng.integers(3)]
    unknown = ("values", "next_values", "final_values") if rng.random() < 0.2 else unknown
    return replace(measured, **dict.fromkeys(unknown))


def broken_case(name, seed, **options):
    """Returns None where the slip changes none of the rows that are judged."""
    w = world(seed, **{"kind": _KINDS.get(name)} | options)
    theirs = SLIPS[name](w)
    measured = measure(w, theirs)
    changed = ~np.isclose(theirs, result(w, gae(w)), 1e-4, 1e-4)
    return measured if (changed & np.isfinite(measured.theirs) & ~w.resets).any() else None


def main(count):
    for name in (*UNDERSTOOD, *FOREIGN, *SLIPS):
        cases = [broken_case] if name in SLIPS else [healthy_case, scant_case]
        verdicts, spent = Counter(), 0.0
        for measured in filter(None, (case(name, seed) for case in cases for seed in range(count))):
            start = time.process_time()
            found = explain(measured)
            spent += time.process_time() - start
            verdicts[found.formula if found else "not understood"] += 1
        milliseconds = 1000 * spent / verdicts.total()
        print(f"{name:26} {milliseconds:4.0f} ms  {dict(verdicts.most_common())}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
