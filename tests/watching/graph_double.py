"""A stand-in for CUDA graphs on the CPU, under torch's own code for capturing them.

As on a GPU, a capture changes nothing, and a replay runs no Python of the script's: it repeats
each operation on the same memory, unseen by modes and by autograd.
"""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from workbench.watching.backends.torch import private
from workbench.watching.backends.torch.tape import memory_of, tensors_in
from workbench.watching.backends.torch.tensors import unobserved


class Recording(private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.before, self.made = [], {}, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert func is not torch.ops.aten._local_scalar_dense.default, "a wait during a capture"
        given = tensors_in([*args, *kwargs.values()])
        for tensor in given:
            if (memory := memory_of(tensor)) not in self.made and memory not in self.before:
                self.before[memory] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        result = func(*args, **kwargs)
        new = [t for t in tensors_in([result]) if memory_of(t) not in set(map(memory_of, given))]
        self.made.update(map(memory_of, new))
        if new or func._schema.is_mutable:
            # Aliases, since autograd copies a gradient that something else refers to.
            args, kwargs, new = torch.utils._pytree.tree_map_only(
                torch.Tensor, torch.Tensor.detach, (args, kwargs, new)
            )
            self.calls.append((func, args, kwargs, new))
        return result


class Graph:
    def __init__(self, *args, **kwargs):
        self.recording = Recording()

    def capture_begin(self, *args, **kwargs):
        with unobserved():
            self.generator = torch.get_rng_state()
        private.push_mode(self.recording)

    def capture_end(self):
        assert private.pop_mode() is self.recording
        with unobserved():
            torch.set_rng_state(self.generator)
            for memory, before in self.recording.before.values():
                memory.copy_(before)

    def replay(self):
        sys._getframe().f_trace = None  # The watcher may be stepping through the script's lines.
        with unobserved(), torch._C._AutoDispatchBelowADInplaceOrView():
            for func, args, kwargs, outputs in self.recording.calls:
                for output, result in zip(
                    outputs, tensors_in([func(*args, **kwargs)]), strict=False
                ):
                    output.copy_(result)


class Capturing:
    """As `torch.cuda.graph`, without its streams."""

    def __init__(self, graph, **options):
        self.graph = graph

    def __enter__(self):
        self.graph.capture_begin()

    def __exit__(self, *error):
        self.graph.capture_end()


def install(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda other: None)
    replacements = {
        "CUDAGraph": Graph,
        "graph": Capturing,
        "synchronize": lambda *device: None,
        "Stream": lambda *device: stream,
        "current_stream": lambda *device: stream,
        "stream": nullcontext,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch.cuda.graphs, "graph_pool_handle", lambda: None)
