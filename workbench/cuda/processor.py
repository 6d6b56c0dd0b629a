"""Describes this machine's CPU, for labels and for the keys of native builds."""

import functools
import platform
from pathlib import Path

import torch

_LINUX_FACTS = Path("/proc/cpuinfo")
_LASTING = ("model name", "flags", "Features", "CPU implementer", "CPU part")


@functools.cache
def describe_processor() -> dict[str, object]:
    """Gives its `cpu_name`, `architecture` and instruction sets, but no counts or speeds."""
    if hasattr(torch.cpu, "get_capabilities"):
        facts = torch.cpu.get_capabilities().items()
        return {name: value for name, value in facts if type(value) is not int}
    text = _LINUX_FACTS.read_text(errors="replace") if _LINUX_FACTS.exists() else ""
    lines = (line.partition(":") for line in text.splitlines())
    found = {name.strip(): value.strip() for name, _, value in lines if name.strip() in _LASTING}
    name = found.pop("model name", None) or platform.processor()
    return {"cpu_name": name, "architecture": platform.machine(), **found}
