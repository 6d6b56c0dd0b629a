import time
from contextlib import suppress

import psutil
from hypothesis import settings

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def wait_until(condition, seconds=90):
    """Generous on purpose: no test passes or fails by speed."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def lives(process):
    """It shows as a zombie once its first thread has ended, but its last one holds its locks."""
    with suppress(psutil.NoSuchProcess):
        ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return process.is_running() and not ended
    return False
