import time

from hypothesis import settings

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def wait_until(condition, seconds=90):
    """Generous on purpose: no test passes or fails by speed."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result
