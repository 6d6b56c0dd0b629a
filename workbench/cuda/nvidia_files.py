"""Finds NVRTC and CUDA's headers: in NVIDIA's wheels, which torch brings, or else in a toolkit."""

import importlib.util
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from workbench.core.errors import DeviceError

OLDEST_CUDA = 12
NEWEST_CUDA = 13
_ONE_FOLDER_FROM = 13  # Earlier wheels each have a folder of their own, and "-cu12" in their name.


def nvrtc_candidates(torch_folder: Path, torch_major: int, driver_major: int) -> Iterator[Path]:
    """The NVRTC libraries to try, those of torch's own CUDA first.

    None is of a later CUDA than both torch's and the driver's, which would refuse what it builds.
    """
    majors = range(max(torch_major, driver_major, OLDEST_CUDA), OLDEST_CUDA - 1, -1)
    roots = [torch_folder, *_wheels(), Path(sys.prefix), *_toolkits()]
    folders = [root / part for root in roots for part in ("lib", "lib64", "bin")]
    places = itertools.product([*folders, None], majors)
    for folder, major in sorted(places, key=lambda place: place[1] != torch_major):
        name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
        if folder:
            yield from folder.glob(name)
            # Some of torch's builds have a copy, with a digest in its name.
            yield from folder.glob(f"libnvrtc-{'[0-9a-f]' * 8}.so.{major}")
        else:
            yield Path(name)  # wherever the system keeps it


def include_folders(cuda_major: int = NEWEST_CUDA) -> list[Path]:
    """The include folders of NVIDIA's wheels, those of that CUDA first, and then of a toolkit."""
    wanted = cuda_major >= _ONE_FOLDER_FROM
    wheels = sorted(_wheels(), key=lambda root: root.name.removeprefix("cu").isdigit() != wanted)
    roots = [*wheels, *_toolkits()]
    folders = [root / part for root in roots for part in ("include", "include/cccl")]
    return [folder for folder in folders if folder.is_dir()]


def find_header(name: str, package: str = "nvidia-curand", cuda_major: int = NEWEST_CUDA) -> Path:
    for folder in include_folders(cuda_major):
        if (folder / name).is_file():
            return folder / name
    raise DeviceError(
        f"NVIDIA's {name} is not installed. Run `pip install {wheel_name(package, cuda_major)}`."
    )


def wheel_name(package: str, cuda_major: int) -> str:
    return package if cuda_major >= _ONE_FOLDER_FROM else f"{package}-cu{cuda_major}"


def _wheels() -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or []
    return [root for folder in folders for root in sorted(Path(folder).glob("*/"))]


def _toolkits() -> list[Path]:
    named = map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))
    return [Path(root) for root in (*named, "/usr/local/cuda", "/opt/cuda") if root]
