"""A GPU as the driver sees it."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int, c_void_p, create_string_buffer

from workbench.cuda.driver.library import call, fetch, library

# Values of CUdevice_attribute.
_SHARED_BYTES, _OPT_IN_SHARED_BYTES = 8, 97
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_OneHandle = c_void_p * 1


class Card:
    """One GPU and its primary context, which is the one that torch uses.

    Like torch, it keeps the context until the process ends.
    """

    def __init__(self, index: int) -> None:
        call("cuInit", 0)
        self.index, self._device = index, fetch("cuDeviceGet", c_int, index)
        call("cuDeviceGetName", name := create_string_buffer(256), len(name), self._device)
        self.name = name.value.decode(errors="replace")
        self.capability = self._attribute(_CAPABILITY_MAJOR), self._attribute(_CAPABILITY_MINOR)
        self.shared_bytes = max(map(self._attribute, (_SHARED_BYTES, _OPT_IN_SHARED_BYTES)))
        """The most shared memory that a block can opt in to."""
        self.context: int = fetch("cuDevicePrimaryCtxRetain", c_void_p, self._device).value
        self._get_current = library().cuCtxGetCurrent

    def current_context(self) -> int | None:
        """This thread's context, of whichever card. Every launch asks, so it is kept short."""
        self._get_current(current := _OneHandle())
        return current[0]

    def make_current(self) -> None:
        """Gives this thread the context for good."""
        call("cuCtxSetCurrent", c_void_p(self.context))

    @contextmanager
    def pushed(self) -> Iterator[None]:
        """Gives this thread the context for a while."""
        call("cuCtxPushCurrent_v2", c_void_p(self.context))
        try:
            yield
        finally:
            fetch("cuCtxPopCurrent_v2", c_void_p)

    def wait(self) -> None:
        """Waits for all work on the card, and raises the error of a kernel that crashed."""
        with self.pushed():
            call("cuCtxSynchronize")

    def _attribute(self, attribute: int) -> int:
        return int(fetch("cuDeviceGetAttribute", c_int, attribute, self._device).value)
