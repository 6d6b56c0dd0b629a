"""Independent NumPy versions of the kernels."""

import numpy as np

LOW = np.uint64(0xFFFFFFFF)
HALF = np.uint64(32)


def philox(counter, key):
    """Four counter words (arrays or numbers) and two key words, to [..., 4]."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, dtype=np.uint64) for word in counter))
    first, second = (np.uint64(word) for word in key)
    for _ in range(10):
        p, q = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (q >> HALF) ^ b ^ first, q & LOW, (p >> HALF) ^ d ^ second, p & LOW
        first, second = (
            (first + np.uint64(0x9E3779B9)) & LOW,
            (second + np.uint64(0xBB67AE85)) & LOW,
        )
    return np.stack([a, b, c, d], axis=-1)


def words(count, seed, launch=0, purpose=0):
    counter = (np.arange(-(-count // 4)), purpose, launch % 2**32, launch >> 32)
    return philox(counter, (seed % 2**32, seed >> 32)).ravel()[:count]


def assert_inverse_cdf(actions, weights, random_words, slack=3e-6):
    """Each action owns its word's place in the float64 distribution, give or take rounding."""
    weights = np.asarray(weights, dtype=np.float64).reshape(len(random_words), -1)
    weights = weights / weights.max(-1, keepdims=True)
    ends = np.cumsum(weights / weights.sum(-1, keepdims=True), axis=-1)
    chosen = np.arange(len(weights)), np.asarray(actions).ravel()
    starts = np.concatenate([np.zeros((len(ends), 1)), ends[:, :-1]], axis=1)
    uniforms = np.asarray(random_words) / 2**32
    assert (chosen[1] >= 0).all()
    assert (weights[chosen] > 0).all()
    assert (starts[chosen] - slack <= uniforms).all()
    assert (uniforms <= ends[chosen] + slack).all()


def advantages(rewards, values, next_values, terminated, truncated, gamma, gae_lambda):
    """The definition, as an explicit sum over each episode's remaining steps."""
    errors = rewards + gamma * next_values * ~terminated - values
    result = np.zeros_like(errors)
    for start, copy in np.ndindex(errors.shape):
        for step in range(start, len(errors)):
            result[start, copy] += (gamma * gae_lambda) ** (step - start) * errors[step, copy]
            if terminated[step, copy] or truncated[step, copy]:
                break
    return result
