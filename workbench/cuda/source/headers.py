"""Finding NVIDIA's headers."""

import importlib.util
import os
import re
from pathlib import Path

from workbench.core.errors import DeviceError

_LIBRARIES = r"[\w/]+$|(torch|ATen|c10|pybind11|thrust|cub|sys)/|cuda|curand|device_|cooperative"


def nvidia_folders() -> list[Path]:
    """The include folders of NVIDIA's wheels, and then of a CUDA toolkit."""
    spec = importlib.util.find_spec("nvidia")
    wheels = (spec and spec.submodule_search_locations) or []
    roots = [root for wheel in wheels for root in sorted(Path(wheel).glob("*/"))]
    roots += map(Path, filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/opt/cuda"]))
    folders = [root / part for root in roots for part in ("include", "include/cccl")]
    return [folder for folder in folders if folder.is_dir()]


def is_a_library_header(name: str) -> bool:
    folders = [Path("/usr/include"), *nvidia_folders()]
    known = re.match(_LIBRARIES, name) or name in ("float.h", "stddef.h", "stdarg.h", "stdbool.h")
    return bool(known) or any((folder / name).is_file() for folder in folders)


def find_header(name: str, package: str = "nvidia-curand") -> Path:
    for folder in nvidia_folders():
        if (folder / name).is_file():
            return folder / name
    raise DeviceError(f"NVIDIA's {name} is not installed. Run `pip install {package}`.")
