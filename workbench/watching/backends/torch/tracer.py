"""A dispatch mode that writes torch's operations on the tape, and examines them in batches."""

import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)

from workbench.watching.findings import Findings
from workbench.watching.sites import Site, site_of
from workbench.watching.backends.torch.tensors import capturing, unobserved
from workbench.watching.backends.torch.taint import Taints
from workbench.watching.backends.torch.tape import OPS, Entry, Tape, op_of, tensors_in

BATCH = 1000
"""Operations between two looks at their results: on a GPU, between two waits."""
_KEPT_NODES = 200_000
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_MODE_KEYS = [getattr(torch._C.DispatchKey, name) for name in ("Python", "PythonTLSSnapshot")]
_next_node_number = torch._C._autograd._get_sequence_nr


class Tracer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, findings: Findings, taints: Taints) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape, self.taints = Tape(), taints
        self.count = 0
        self.count_at_last_graph = 0
        """When an operation last added to autograd's graph."""
        self.count_at_last_own = 0
        """When the user's own line last ran one, with no library in between."""
        self.failure: tuple[BaseException, Entry] | None = None
        self.on_batch: list[Callable[[list[Entry]], None]] = []
        self.on_draw: list[Callable[[Entry], None]] = []
        self.on_progress: Callable[[], None] = lambda: None
        self.guard = findings.guard("tracing operations")
        self.owner: int | None = None
        """The thread whose operations are being recorded."""
        self._fresh: list[Entry] = []
        self._progress_at = 1
        self._nodes: dict[int, tuple[Site, int]] = {}
        self._node_number = -1

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile would quietly stop compiling.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Its wrapper costs a third of an operation; see compiler.py.

    @property
    def recording(self) -> bool:
        return self.owner == get_ident() and self.stacked

    @property
    def stacked(self) -> bool:
        """In this thread. Inside an operation torch has taken the mode off for the moment."""
        return (
            torch._C._len_torch_dispatch_stack() > 0 and self in _get_current_dispatch_mode_stack()
        )

    def switch(self, on: bool) -> None:
        """Never from inside an operation. A mode of the script's own must be left on top."""
        # Not `__enter__`: it sets flags for the whole process, which a thread that ends leaves set.
        modes = _get_current_dispatch_mode_stack()
        if on and not modes:
            _push_mode(self)
        elif not on and modes and modes[-1] is self:
            _pop_mode()
        self.owner = get_ident() if on and self.stacked else None

    def mute(self) -> None:
        """The next best to switching off, from inside an operation."""
        self.owner = None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Written out in one function: it runs for every operation. `types` are tensor subclasses.
        kwargs = kwargs or {}
        if types or self.owner != get_ident():
            return func(*args, **kwargs)
        try:
            op = OPS.get(id(func)) or op_of(func)
            entry = Entry(self.count, op, args, kwargs, site_of(sys._getframe(1), _MODULE_CALL))
            # Autograd makes an operation's node just before the operation gets here.
            if (number := _next_node_number() - 1) != self._node_number:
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
            if type(result) is torch.Tensor and not op.writes:
                entry.outputs = [result]
            else:
                entry.outputs = entry.targets if op.writes else tensors_in([result])
            self.count += 1
            self.tape.add(entry)
            self._fresh.append(entry)
            if op.draws:
                for see in self.on_draw:
                    see(entry)
            if self.count >= self._progress_at or self.tape.overfull:
                self._progress_at = self.count + min(3 * self.count, BATCH)
                self.examine()
                self.on_progress()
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
            for see in self.on_batch:
                see(fresh)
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
        site, index = self._nodes.get(node._sequence_nr(), (None, -1))
        entries = self.tape.entries
        first = index - entries[0].index if entries else -1
        if site is None or not 0 <= first < len(entries):
            return site, None
        # Autograd may first detach what it saves for the backward pass.
        near = entries[first : first + 4]
        return site, next((entry for entry in near if entry.op.name != "detach"), None)


def restore_mode_keys() -> None:
    """Leaving inference mode restores the keys of its start, though the trace may have switched."""
    stacked = torch._C._len_torch_dispatch_stack() > 0
    for key in _MODE_KEYS:
        torch._C._dispatch_tls_set_dispatch_key_included(key, stacked)
