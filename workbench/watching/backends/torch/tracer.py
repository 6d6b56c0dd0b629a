"""A dispatch mode that writes torch's operations on the tape, and examines them in batches."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch

from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.releases import OldViews, mend_subclassing
from workbench.watching.backends.torch.taint import Taints
from workbench.watching.backends.torch.tape import OPS, Entry, Tape, op_of, tensors_in
from workbench.watching.backends.torch.tensors import capturing, unobserved
from workbench.watching.context import Context
from workbench.watching.events import Operations, RandomOperation, Repeated
from workbench.watching.sites import Site, site_of

if TYPE_CHECKING:
    from workbench.watching.backends.torch.capture import Capture

BATCH = 1000
"""Operations between two looks at their results: on a GPU, between two waits."""
_KEPT_NODES = 200_000


class Tracer(private.DispatchMode):
    """Sees torch's operations in one thread, and emits `Operations` and `RandomOperation`."""

    def __init__(self, context: Context, taints: Taints, on_progress: Callable[[], None]) -> None:
        """`on_progress` is called after each batch, from inside an operation."""
        super().__init__()
        self._emit, self._on_progress = context.events.emit, on_progress
        self.tape, self.taints = Tape(), taints
        self.count = 0
        self.count_at_last_graph = 0
        """When an operation last added to autograd's graph."""
        self.count_at_last_own = 0
        """When the user's own line last ran one, with no library in between."""
        self.failure: tuple[BaseException, Entry] | None = None
        self.guard = context.findings.guard("tracing operations")
        self.owner: int | None = None
        """The thread whose operations are being recorded."""
        self.module: Any = None
        """While compiled code is repeated: the module that the present operation belongs to."""
        self.capture: Capture | None = None
        """While a CUDA graph is captured: what takes the operations in place of the tape."""
        self.on_switch: Callable[[], None] = lambda: None
        self._aside: dict[int, bool] = {}
        """The threads in which it stands aside, and whether it is on in each."""
        self._fresh: list[Entry] = []
        self._progress_at = 1
        self._nodes: dict[int, tuple[Site, int]] = {}
        self._node_number = -1
        self._old_views: OldViews | None = None
        if not private.lacks(private.Feature.TRACING):
            mend_subclassing(context.patches)
            self._old_views = views if (views := OldViews()).apply else None

    @property
    def recording(self) -> bool:
        return self.owner == get_ident() and self.stacked

    @property
    def stacked(self) -> bool:
        """Whether it is among this thread's modes. Inside an operation, torch has taken it off."""
        if self._aside and self._aside.get(get_ident()):
            return True
        return private.count_modes() > 0 and self in private.mode_stack()

    def switch(self, on: bool) -> None:
        """Switches it, unless the script has a mode of its own. Never inside an operation."""
        # Not `__enter__`: it sets flags for the whole process, which a thread that ends leaves set.
        modes = private.mode_stack()
        if get_ident() in self._aside:
            self._aside[get_ident()] = on
        elif on and (not modes or (self.capture and self not in modes)):
            private.push_mode(self)
        elif not on and modes and modes[-1] is self:
            private.pop_mode()
        if on or self.owner in (None, get_ident()):  # Else another thread has its turn.
            self.owner = get_ident() if on and self.stacked else None
            self.on_switch()

    def stand_aside(self, aside: bool) -> None:
        """Takes it off this thread's modes for a while, though it counts as on."""
        if aside and get_ident() not in self._aside:
            self._aside[get_ident()] = is_on = private.mode_stack()[-1:] == [self]
            if is_on:
                private.pop_mode()
        elif not aside and self._aside.pop(get_ident(), False):
            private.push_mode(self)

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Its body stands in for hidden code. No batch ends inside it, unless the tape is full."""
        due, self._progress_at, first = self._progress_at, sys.maxsize, self.count
        try:
            yield
            self._emit(Repeated(self._fresh[max(0, len(self._fresh) - (self.count - first)) :]))
        finally:
            self.module, self._progress_at = None, min(due, self._progress_at)

    def note(self, operator: Any, args: Any, output: torch.Tensor, site: Site) -> None:
        """Writes an operation on the tape as if it had just run."""
        if self.recording:
            entry = Entry(self.count, OPS.get(id(operator)) or op_of(operator), args, {}, site)
            entry.outputs = [output]
            self._node_number = private.next_node_number() - 1
            self._nodes.setdefault(self._node_number, (site, self.count))
            self.count += 1
            self.tape.add(entry)
            self._fresh.append(entry)
            self._emit(Repeated([entry]))

    def mute(self) -> None:
        """Stops recording from inside an operation, where the mode cannot be switched off."""
        self.owner = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Written out in one function: it runs for every operation. `types` are tensor subclasses.
        kwargs = kwargs or {}
        if types or self.owner != get_ident():
            result = func(*args, **kwargs)
            if self._old_views and types:
                self._old_views.finish_detach(args, result, self.tape)
            return result
        if self.capture:
            return self.capture.operation(func, args, kwargs)
        try:
            op = OPS.get(id(func)) or op_of(func)
            entry = Entry(
                self.count, op, args, kwargs, site_of(sys._getframe(1), private.MODULE_CALL)
            )
            if self.module is not None:
                entry.site = entry.site._replace(module=self.module)
            # Autograd makes an operation's node just before the operation gets here.
            if (number := private.next_node_number() - 1) != self._node_number:
                self._node_number, self.count_at_last_graph = number, self.count
                self._nodes[number] = entry.site, self.count
            if entry.site.library is None:
                self.count_at_last_own = self.count
            if op.writes and not capturing():
                self.tape.copied_bytes += entry.keep_what_it_overwrites()
        except Exception:
            with self.guard:
                raise
            return func(*args, **kwargs)
        try:
            result = op.run(*args, **kwargs)
        except Exception as error:
            self.failure = error, entry
            raise
        try:
            if self._old_views:
                self._old_views.respell(entry, self.tape)
            if type(result) is torch.Tensor and not op.writes:
                entry.outputs = [result]
            else:
                entry.outputs = entry.targets if op.writes else tensors_in([result])
            self.count += 1
            self.tape.add(entry)
            self._fresh.append(entry)
            if op.draws:
                self._emit(RandomOperation(entry))
            # Not between the two halves of an older release's `detach`.
            if (self.count >= self._progress_at or self.tape.overfull) and op.name != "detach":
                self._progress_at = self.count + min(3 * self.count, BATCH)
                self.examine()
                self._on_progress()
        except Exception:
            with self.guard:
                raise
        return result

    def examine(self) -> None:
        """Brings the knowledge of non-finite values up to date."""
        fresh, self._fresh = self._fresh, []
        if not fresh:
            return
        if capturing():
            self.tape.clear()
            return
        with self.guard, unobserved():
            self.tape.evidence_bytes += self.taints.examine(fresh)
            self._emit(Operations(fresh, self.tape))
        with self.guard, unobserved():
            if not self.tape.trim(fresh):  # A line's module would keep a dropped network alive.
                self._nodes = {n: (s._replace(module=None), i) for n, (s, i) in self._nodes.items()}
            if len(self._nodes) > 2 * _KEPT_NODES:
                self._nodes = dict(list(self._nodes.items())[-_KEPT_NODES:])

    def forget(self) -> None:
        """Lets go of the script's tensors at the end of a traced window."""
        self.tape.clear()
        self._fresh, self._nodes, self.failure = [], {}, None

    def forward_of(self, node: Any) -> tuple[Site | None, Entry | None]:
        """Where a node of autograd's graph was made and, if it is still on the tape, by what."""
        site, index = self._nodes.get(private.node_number(node), (None, -1))
        entries = self.tape.entries
        first = index - entries[0].index if entries else -1
        if site is None or not 0 <= first < len(entries):
            return site, None
        # Autograd may first detach what it saves for the backward pass.
        near = entries[first : first + 4]
        return site, next((entry for entry in near if entry.op.name != "detach"), None)
