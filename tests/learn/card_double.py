"""The CPU, posing as a GPU that captures graphs.

As on a card, a kernel that is launched during a capture does not run. A replay launches it with the
very addresses and numbers that it was given, and its faults become known late.
"""

import ctypes

import torch

from tests.watching import graph_double
from workbench.cuda import caller, devices
from workbench.cuda.backend import NO_FAULT
from workbench.cuda.cpu import CpuBackend

_MAILBOX = 4  # its place among a Control's words


class Card(CpuBackend):
    def __init__(self):
        super().__init__()
        self.kind, self.label = "cuda", "a double, not a GPU"
        self.capturing = None
        self.launches = self.waits = 0

    def runner(self, kernel, count):
        run = super().runner(kernel, count)

        def execute(count, control, *values):
            if (fault := run(count, control, *values)) != NO_FAULT:
                address = (ctypes.c_int64 * (_MAILBOX + 1)).from_address(control)[_MAILBOX]
                mailbox = (ctypes.c_int64 * 2).from_address(address)
                if mailbox[0] == NO_FAULT:
                    mailbox[:] = fault, count

        def launch(*values):
            self.launches += 1
            if self.capturing:
                self.capturing.recording.calls.append((execute, values, {}, []))
            else:
                execute(*values)
            return NO_FAULT

        return launch

    def new_mailbox(self):
        return torch.full([2], NO_FAULT)

    def synchronize(self):
        assert not self.capturing, "a wait during a capture"
        self.waits += 1


def install(monkeypatch):
    """From now on, the device "cpu" is the card that this returns."""
    card = Card()

    class Graph(graph_double.Graph):
        def capture_begin(self):
            super().capture_begin()
            card.capturing = self

        def capture_end(self):
            card.capturing = None
            super().capture_end()
            for *_, results in self.recording.calls:  # They hold nothing until the first replay.
                for result in results:
                    result.untyped_storage().fill_(0x7F)

    graph_double.install(monkeypatch)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(card.capturing))
    monkeypatch.setattr(devices, "cpu_backend", lambda: card)
    # As on a card, results are allocated by an operation, and so belong to the graph.
    monkeypatch.setattr(caller, "_EMPTY_ON_CPU", None)
    return card
