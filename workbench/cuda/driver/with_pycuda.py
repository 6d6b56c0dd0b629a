"""Launches through PyCUDA, which takes no stream of torch's but the default one."""

import atexit
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pycuda import driver
from torch import cuda as torch_cuda

from workbench.cuda.driver.card import Card
from workbench.cuda.driver.launcher import Shape, Start
from workbench.cuda.driver.library import UNKNOWN, DriverError, error_text

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: no implicit wait on stream 0, which capture forbids


class Launcher:
    """The `Launcher` of PyCUDA, which must make and free its objects under its own push."""

    def __init__(self, card: Card) -> None:
        self._index = card.index
        self.modules: set[_Module] = set()
        with _translated():
            self._context = driver.Device(card.index).retain_primary_context()
        # A stream that joins a capture stays in it to its end, so captures get one of their own.
        with self.pushed():
            self._streams = [driver.Stream(_NON_BLOCKING) for _ in range(2)]
        self._streams_in_torch = [
            torch_cuda.ExternalStream(stream.handle, card.index) for stream in self._streams
        ]
        atexit.register(self._close)

    def load(self, cubin: bytes, names: Sequence[str]) -> "_Module":
        with self.pushed():
            # One statement, so that a failure frees the module while the context is pushed.
            functions = list(map(driver.module_from_buffer(cubin).get_function, names))
        self.modules.add(module := _Module(self, functions))
        return module

    @contextmanager
    def pushed(self) -> Iterator[None]:
        """Pushes the context for a while. PyCUDA aborts if a thread ends with one pushed."""
        with _translated():
            self._context.push()
            try:
                yield
            finally:
                self._context.pop()

    def launch_spliced(self, function: Any, shape: Shape, values: Sequence[float]) -> None:
        """Launches on a stream of ours, which waits for torch's and is then waited for by it."""
        which = int(torch_cuda.is_current_stream_capturing())
        ours, theirs = self._streams_in_torch[which], torch_cuda.current_stream(self._index)
        ours.wait_stream(theirs)
        try:
            grid, block, shared = shape
            function.prepared_async_call(
                grid, block, self._streams[which], *values, shared_size=shared
            )
        finally:
            theirs.wait_stream(ours)

    def _close(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A context broken earlier was reported then.
            with suppress(DriverError), self.pushed():
                self._context.synchronize()
                for module in list(self.modules):
                    module.unload()
                self._streams.clear()
            self._context.detach()


class _Module:
    """Holds the only references to a module's functions. PyCUDA unloads it when they go."""

    def __init__(self, launcher: Launcher, functions: list[Any]) -> None:
        self._launcher, self._functions = launcher, functions

    def bind(self, entry: int, layout: str, shape: Shape) -> Start:
        functions, spliced = self._functions, self._launcher.launch_spliced
        grid, block, shared = shape
        sizes = grid[:1] if grid[1:] == (1, 1) else grid  # PyCUDA is slow to read each.
        functions[entry].prepare(layout)

        def start(stream: int, values: Sequence[float]) -> None:
            try:
                if stream:
                    spliced(functions[entry], shape, values)
                else:
                    functions[entry].prepared_async_call(
                        sizes, block, None, *values, shared_size=shared
                    )
            except driver.Error as error:
                raise _driver_error(error) from None

        return start

    def static_shared_bytes(self, entry: int) -> int:
        attribute = driver.function_attribute.SHARED_SIZE_BYTES
        with self._launcher.pushed():
            return int(self._functions[entry].get_attribute(attribute))

    def allow_shared_bytes(self, entry: int, dynamic_bytes: int) -> None:
        attribute = driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._launcher.pushed():
            self._functions[entry].set_attribute(attribute, dynamic_bytes)

    def unload(self) -> None:
        self._launcher.modules.discard(self)
        with self._launcher.pushed():
            self._functions.clear()


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except driver.Error as error:
        raise _driver_error(error) from None


def _driver_error(error: Exception) -> DriverError:
    """PyCUDA keeps no code, only the driver's words for it. The driver says whose they are."""
    # Its frames hold PyCUDA's function, which would then be freed without a context.
    error.__traceback__ = None
    routine, _, said = str(error).partition(" failed: ")
    codes = (
        code for code in range(1, UNKNOWN) if f"{said} - ".startswith(f"{error_text(code)} - ")
    )
    return DriverError(routine, next(codes, UNKNOWN))
