"""Build a PyCUDA wheel, once, and print its path.

PyCUDA has no wheel on PyPI, and its own set-up needs a driver to link against and often
guesses the toolkit's location wrongly. This needs only a C++ compiler and Python's headers.
"""

import argparse
import ctypes.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

VERSION = "2026.1"
HEADER_WHEELS = [
    "nvidia-cuda-runtime==13.0.*",
    "nvidia-cuda-crt==13.0.*",
    "nvidia-cuda-profiler-api==13.0.*",
]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def run(command: list[str], folder: Path) -> None:
    # Standard output is kept for the wheel's path.
    subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)


def find_toolkit() -> Path | None:
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    if nvcc := shutil.which("nvcc"):
        roots.append(str(Path(nvcc).resolve().parents[1]))
    roots += ["/usr/local/cuda", "/opt/cuda"]
    return next((Path(r) for r in roots if r and Path(r, "include", "cuda.h").is_file()), None)


def cuda_version(toolkit: Path | None) -> str:
    if toolkit is None:
        return "13000"
    header = (toolkit / "include" / "cuda.h").read_text(errors="replace")
    return str(re.findall(r"#define CUDA_VERSION\s+(\d+)", header)[0])


def download_headers(work: Path) -> Path:
    run([*PIP, "install", "--no-deps", "--target", "headers", *HEADER_WHEELS], work)
    return work / "headers" / "nvidia" / "cu13"


def download_source(folder: Path) -> Path:
    run([*PIP, "download", "--no-deps", "--no-build-isolation", f"pycuda=={VERSION}"], folder)
    return folder / f"pycuda-{VERSION}.tar.gz"


def build(source: Path, toolkit: Path, optimise: str, work: Path) -> Path:
    with tarfile.open(source) as archive:
        archive.extractall(work, filter="data")
    tree = work / f"pycuda-{VERSION}"
    # The linker needs only the driver's name; the real library is found at run time.
    (work / "empty.c").write_text("")
    run(["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so", "empty.c"], work)
    options = [
        f"--cuda-root={toolkit}",
        "--no-cuda-enable-curand",
        f"--cudadrv-lib-dir={work}",
        f"--cxxflags={optimise},-g0,-w",
    ]
    run([sys.executable, "configure.py", *options], tree)
    with (tree / "siteconf.py").open("a") as siteconf:
        # Some linkers drop a library that supplies no symbol, as the empty one does not.
        siteconf.write(f"\nLDFLAGS = {['-Wl,--no-as-needed', str(work / 'libcuda.so')]!r}\n")
    run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", str(work), "."], tree)
    return next(work.glob("pycuda-*.whl"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="PyCUDA's .tar.gz, for an offline build")
    parser.add_argument("--if-toolkit", action="store_true", help="do nothing without a toolkit")
    parser.add_argument("--install", action="store_true", help="also install the wheel")
    options = parser.parse_args()

    toolkit = find_toolkit()
    if toolkit is None and options.if_toolkit:
        print("No CUDA toolkit found: PyCUDA is not built.", file=sys.stderr)
        return
    # Without a driver only the tests use PyCUDA, so the quickest build will do.
    optimise = "-O1" if ctypes.util.find_library("cuda") else "-O0"
    name = f"{VERSION}-{sysconfig.get_config_var('SOABI')}-cuda{cuda_version(toolkit)}{optimise}"
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = root / "rl-workbench" / "pycuda" / name
    if not any(cache.glob("*.whl")):
        print("Building PyCUDA; this takes a few minutes, once.", file=sys.stderr)
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            work = Path(folder)
            source = options.source or download_source(work)
            wheel = build(source, toolkit or download_headers(work), optimise, work)
            shutil.copy(wheel, cache / "partial")
            (cache / "partial").replace(cache / wheel.name)
    wheel = next(cache.glob("*.whl"))
    if options.install:
        pins = Path(__file__).resolve().parents[1] / "constraints.txt"
        run([*PIP, "install", "--constraint", str(pins), str(wheel)], cache)
    print(wheel)


if __name__ == "__main__":
    try:
        main()
    except (subprocess.CalledProcessError, OSError) as error:
        sys.exit(f"PyCUDA was not built ({error}). It needs g++ and Python's headers.")
