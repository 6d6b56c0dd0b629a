"""Derives independent seeds from a run's seed."""

import hashlib


def derived_seed(seed: int, *labels: object) -> int:
    """Hashes the labels into a 63-bit seed. Seeded results depend on it, so it must not change."""
    digest = hashlib.blake2b(repr((seed, *labels)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
