"""What host code gets from `torch.cuda`. Whatever else needs a GPU there is refused by name."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from workbench.auditing.subjects.hosted import device
from workbench.auditing.subjects.hosted.stand_ins import ignored


class _Stream(device.Event):
    """A stream or an event."""

    cuda_stream = 0
    wait = wait_stream = staticmethod(ignored)
    record_event, elapsed_time = device.Event.record, device.Event.time_till


class _Properties:
    name, total_memory = device.NAME, device.memory_info()[1]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return device.ATTRIBUTES[name]


def stand_ins() -> Iterator[tuple[Any, str, Any]]:
    """Yields each as the owner, the name and the new value."""
    answers = {
        **dict.fromkeys(("is_available", "is_bf16_supported"), True),
        **dict.fromkeys(("set_device", "synchronize", "init", "reset_peak_memory_stats")),
        **dict.fromkeys(("current_stream", "default_stream"), _Stream()),
        **dict.fromkeys(("stream", "device", "device_of"), contextlib.nullcontext()),
        "device_count": 1,
        "current_device": 0,
        "is_current_stream_capturing": False,
        "get_device_name": device.NAME,
        "get_device_capability": device.CAPABILITY,
        "get_device_properties": _Properties(),
        "mem_get_info": device.memory_info(),
    }
    calls = {
        **{name: _answering(answer) for name, answer in answers.items()},
        **dict.fromkeys(("Stream", "ExternalStream", "Event"), _Stream),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), torch.default_generator.manual_seed),
    }
    yield from ((torch.cuda, name, call) for name, call in calls.items())
    yield from ((torch.cuda.nvtx, name, ignored) for name in ("range_push", "range_pop", "mark"))
    yield torch.Tensor, "record_stream", ignored
    yield torch.cuda.nvtx, "range", _marked_range


@contextlib.contextmanager
def _marked_range(*_: Any, **__: Any) -> Iterator[None]:
    yield


def _answering(answer: Any) -> Any:
    return lambda *_, **__: answer
