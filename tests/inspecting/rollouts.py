"""Rollouts, with advantages computed by plain loops: right, or with one slip."""

import numpy as np

GAMMA, LAMBDA = 0.98, 0.9


def collect(seed=0, steps=64, copies=8, rewards="dense", scale=1.0):
    rng = np.random.default_rng(seed)
    shape = (steps, copies)
    terminated = rng.random(shape) < 0.05
    truncated = (rng.random(shape) < 0.03) & ~terminated
    paid = {
        "dense": rng.normal(0.5, 1, shape),
        "constant": np.ones(shape),
        "sparse": terminated * 1.0,
    }
    floats = {
        "rewards": paid[rewards],
        "values": rng.normal(2, 1, shape) * scale,
        "last_values": rng.normal(2, 1, copies) * scale,
        "final_values": np.where(truncated, rng.normal(2, 1, shape) * scale, 0),
    }
    floats = {name: array.astype(np.float32) for name, array in floats.items()}
    return floats | {"terminated": terminated, "truncated": truncated}


def gae(data, on_value=GAMMA, on_trace=GAMMA * LAMBDA, carry_stops=None, **changes):
    data = data | changes
    values, terminated, truncated = data["values"], data["terminated"], data["truncated"]
    stops = terminated | truncated if carry_stops is None else carry_stops
    result, carried = np.zeros_like(values), 0
    for t in reversed(range(len(values))):
        following = values[t + 1] if t + 1 < len(values) else data["last_values"]
        following = np.where(truncated[t], data["final_values"][t], following) * ~terminated[t]
        delta = data["rewards"][t] + on_value * following - values[t]
        result[t] = carried = delta + on_trace * carried * ~stops[t]
    return result


def later(array, by=1):
    moved = np.roll(array, by, axis=0)
    moved[0 if by > 0 else -1] = 0
    return moved


def standardise(array, axis=None):
    return (array - array.mean(axis)) / (array.std(axis, ddof=1) + 1e-8)


def across_copies(data):
    result = gae(data, on_trace=0)
    for n in reversed(range(result.shape[1] - 1)):
        ended = data["terminated"][:, n] | data["truncated"][:, n]
        result[:, n] += GAMMA * LAMBDA * result[:, n + 1] * ~ended
    return result


def discounted_once(data):
    deltas, sums = gae(data, on_trace=0), gae(data, on_trace=1)
    return deltas + GAMMA * LAMBDA * (sums - deltas)


def shifted_flags(data, by):
    flags = {name: later(data[name], by) for name in ("terminated", "truncated", "final_values")}
    return gae(data, **flags)


def never(data):
    return np.zeros_like(data["terminated"])


def next_values(data):
    return np.vstack([data["values"][1:], data["last_values"]])


RETURNS, BOUNDARY = "rollout.returns", "rollout.boundary"
SLIPS = {
    "discount-once": (RETURNS, discounted_once),
    "wrong-axis": (RETURNS, across_copies),
    "rewards-late": (RETURNS, lambda d: gae(d, rewards=later(d["rewards"]))),
    "rewards-early": (RETURNS, lambda d: gae(d, rewards=later(d["rewards"], -1))),
    "no-baseline": (RETURNS, lambda d: gae(d) + d["values"]),
    "negated": (RETURNS, lambda d: -gae(d)),
    "no-bootstrap": (RETURNS, lambda d: gae(d, last_values=0 * d["last_values"])),
    "none": (RETURNS, lambda d: gae(d) + np.sin(d["values"] * 9) / 5),
    "flags-late": (BOUNDARY, lambda d: shifted_flags(d, 1)),
    "flags-early": (BOUNDARY, lambda d: shifted_flags(d, -1)),
    "flags-ignored": (BOUNDARY, lambda d: gae(d, terminated=never(d), truncated=never(d))),
    "sum-crosses": (BOUNDARY, lambda d: gae(d, carry_stops=d["terminated"])),
    "value-crosses": (BOUNDARY, lambda d: gae(d, final_values=next_values(d))),
}
