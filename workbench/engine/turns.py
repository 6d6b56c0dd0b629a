"""Which kind of worker a job needs, and whose turn it is there."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal
from weakref import WeakKeyDictionary

from workbench.core.settings import Settings
from workbench.engine.handle import JobHandle
from workbench.engine.quota import Account

Lane = Literal["live", "long", "files", "own"]

_HEAD_START_SECONDS = 0.25
_NOBODY = Account(address="nobody")


def lane_of(settings: Settings, account: Account) -> Lane:
    """The kind of worker that a job needs.

    Short slices are kept apart from long ones, and both from code that might end its process.
    """
    if settings.names_server_files:
        return "files" if account.guest else "own"
    if settings.is_live:
        return "live"
    return "long"


def payer_of(job: JobHandle) -> Account:
    """Whose turns a job uses. All runs that no tab shows share those of one tab."""
    return job.account if job.left_at is None else _NOBODY


class Turns:
    """Shares one worker's time fairly: the tab that has had the least goes next."""

    def __init__(self) -> None:
        self._spent: WeakKeyDictionary[Account, float] = WeakKeyDictionary()
        self._clock = 0.0  # A tab that is new, or was idle, starts from here: it saves nothing up.

    def choose(self, ready: Sequence[JobHandle]) -> JobHandle:
        def place(job: JobHandle) -> tuple[bool, float, float]:
            head_start = _HEAD_START_SECONDS * job.answers_a_control
            return not job.closed, self._had(payer_of(job)) - head_start, job.due

        self._clock = min(self._had(payer_of(job)) for job in ready)
        return min(ready, key=place)

    def charge(self, account: Account, seconds: float, active: Sequence[JobHandle]) -> None:
        """Tabs at one address pay for each other, so opening more of them gains nothing."""
        tabs = Counter(other.address for other in {account, *map(payer_of, active)})
        weight = tabs[account.address] if len(tabs) > 1 else 1
        self._spent[account] = self._had(account) + seconds * weight

    def _had(self, account: Account) -> float:
        return max(self._spent.get(account, 0), self._clock)
