"""Runs the GPU path without a GPU: the real NVRTC and launchers, on a double of the driver.

The double replaces the process's driver for good, so tests use it from a subprocess.
Tensors stay in host memory, and torch's CUDA side is a small fake.
"""

import atexit
import ctypes
import importlib.util
import os
import re
import struct
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from workbench.cuda import gpu
from workbench.cuda.cache import cache_folder
from workbench.cuda.nvidia_files import find_header
from workbench.cuda.signature import KERNEL_FOLDER

HERE = Path(__file__).parent
FOLDER_VARIABLE = "DRIVER_DOUBLE"
PLAIN_FOLDERS = [HERE, KERNEL_FOLDER / "../emulation/device", KERNEL_FOLDER / "../source"]
NOT_SUPPORTED = 801
ILLEGAL_ADDRESS = 700


def pycuda_extension():
    spec = importlib.util.find_spec("pycuda")
    return spec and next(Path(spec.origin).parent.glob("_driver*.so"), None)


def build(folder):
    """Every driver function that PyCUDA imports must exist. Those not written here refuse."""
    extension = pycuda_extension()
    listing = subprocess.check_output(["nm", "-D", "-u", extension], text=True) if extension else ""
    names = [line.split()[-1] for line in listing.splitlines() if " cu" in line]
    stub = "__attribute__((weak)) int {}() {{ return %d; }}\n" % NOT_SUPPORTED  # noqa: UP031
    (folder / "rest.cpp").write_text('extern "C" {\n' + "".join(map(stub.format, names)) + "}")
    sources = [HERE / "driver.cpp", folder / "rest.cpp"]
    flags = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    flags.append(f"-I{find_header('cuda.h', 'nvidia-cuda-runtime').parent}")
    subprocess.run(["g++", *flags, *sources, "-ldl", "-o", folder / "libcuda.so.1"], check=True)


class Double:
    def __init__(self):
        self.folder = Path(os.environ[FOLDER_VARIABLE])
        self.library = ctypes.CDLL(str(self.folder / "libcuda.so.1"), ctypes.RTLD_GLOBAL)
        self._callback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(self._find_twin)
        address = ctypes.cast(self._callback, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(self.library, "double_find_twin").value = address
        self.torch = gpu.torch_cuda = FakeTorchCuda()
        if pycuda_extension():
            importlib.import_module("workbench.cuda.driver.with_pycuda").torch_cuda = self.torch
        gpu._tensor_device = lambda index: torch.device("cpu")
        gpu._stream_handle = lambda index: self.torch.current_stream(index).cuda_stream
        torch.Tensor.pin_memory = lambda tensor: tensor
        atexit.register(self._say_what_is_left)  # It runs after the launchers' own.

    def counter(self, name):
        return ctypes.c_long.in_dll(self.library, f"double_{name}")

    def calls(self):
        """How often each of the driver's routines was called since the last time."""
        self.library.double_take_calls.restype = ctypes.c_char_p
        lines = map(str.split, self.library.double_take_calls().decode().splitlines())
        return {name.removesuffix("_v2"): int(count) for name, count in lines if int(count)}

    def _say_what_is_left(self):
        """PyCUDA's objects must go before its context does."""
        modules, streams = (self.counter(name).value for name in ("pycuda_modules", "streams"))
        print(f"double: {modules} modules and {streams} streams are left", file=sys.stderr)

    def _find_twin(self, image):
        """The cache keeps each cubin's source beside it."""
        for cubin in (cache_folder() / "kernels").glob("*.cubin"):
            content = cubin.read_bytes()
            same = all(
                ctypes.string_at(image, size) == content[:size] for size in (64, len(content))
            )
            if same and architecture_of(content) == f"sm_{self.counter('capability').value}":
                self._path = ctypes.create_string_buffer(os.fsencode(self._build_twin(cubin)))
                return ctypes.addressof(self._path)
        return None

    def _build_twin(self, cubin):
        twin = self.folder / f"{cubin.stem}.so"
        if not twin.exists():
            source = cubin.with_suffix(".cu").read_text()
            flags = ["-std=c++17", "-O1", "-w", "-ffp-contract=off", "-shared", "-fPIC"]
            headers = ["-include", HERE / "threads.h", f"-I{KERNEL_FOLDER}"]
            if kernels := re.findall(r"typedef decltype\(&(.*)\) wb_entry_", source):
                names = next(cubin.parent.glob(f"{cubin.stem.rpartition('-')[0]}-*.names"))
                pairs = zip(names.read_text().split(), kernels, strict=True)
                source += "".join(f"TWIN_OF({name}, {kernel})" for name, kernel in pairs)
                source += "TWIN(wb_describe)"
                source = re.sub(r"extern __shared__ (\w+ \w+)\[\]", r"static \1[1 << 18]", source)
                folders = *PLAIN_FOLDERS, find_header("curand_kernel.h").parent
                headers = ["-include", HERE / "plain.h", *(f"-I{path}" for path in folders)]
            else:
                source += "TWIN(wb_entry)"
            command = ["g++", *flags, *headers, "-x", "c++", "-", "-o", twin]
            subprocess.run(command, input=source.encode(), check=True)
        return twin


def architecture_of(cubin):
    assert cubin[:4] == b"\x7fELF"
    assert struct.unpack_from("<H", cubin, 18) == (190,)  # EM_CUDA
    (flags,) = struct.unpack_from("<I", cubin, 48)
    return f"sm_{flags >> 8 & 0xFF if cubin[8] >= 8 else flags & 0xFF}"


class FakeTorchCuda:
    """Records how streams were made to wait for each other."""

    def __init__(self):
        self.waits = []
        self.synchronizations = 0
        self.current = self.ExternalStream(0)
        self.capturing = False

    def ExternalStream(self, handle, device=None):  # noqa: N802
        def wait_stream(other):
            self.waits.append((handle, other.cuda_stream))

        return SimpleNamespace(cuda_stream=handle, wait_stream=wait_stream)

    def Event(self, enable_timing):  # noqa: N802
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda stream: setattr(event, "at", time.perf_counter())
        event.elapsed_time = lambda end: 1000 * (end.at - event.at)
        return event

    def synchronize(self, device):
        self.synchronizations += 1

    def current_stream(self, device):
        return self.current

    def is_current_stream_capturing(self):
        return self.capturing

    def is_available(self):
        return True

    def device_count(self):
        return 2

    def current_device(self):
        return 0

    def mem_get_info(self, device):
        return 2**33, 2**33

    def memory_reserved(self, device):
        return 0

    memory_allocated = memory_reserved
