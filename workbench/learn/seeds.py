"""Independent seeds from one."""

import hashlib


def derived_seed(seed: int, *labels: object) -> int:
    """63 bits. Seeded results depend on this, so it must never change."""
    digest = hashlib.blake2b(repr((seed, *labels)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
