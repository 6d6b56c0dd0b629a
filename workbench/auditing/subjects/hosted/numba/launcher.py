"""Runs the launches of host code, and refuses whatever else would need the driver."""

import ctypes
import functools
import math
import sys
import threading
import traceback
from typing import Any, NoReturn

import numpy as np
from numba import cuda
from numba.cuda import dispatcher, random, vectorizers
from numba.cuda.cudadrv import driver, nvvm
from numba.cuda.errors import normalize_kernel_dimensions

from workbench.auditing.subjects.hosted.host import Library
from workbench.auditing.subjects.hosted.launch import KernelLaunch
from workbench.auditing.subjects.hosted.numba import host_api, threads, xoroshiro
from workbench.auditing.subjects.hosted.numba.arguments import Arguments
from workbench.auditing.subjects.hosted.numba.compiler import Compilation, definition
from workbench.auditing.subjects.hosted.numba.faults import FaultReporter, refused_launch
from workbench.auditing.subjects.hosted.numba.seeding import SeedingLog
from workbench.auditing.subjects.hosted.numba.state import (
    MOST_ARRAYS,
    MOST_WORDS,
    SHARED,
    STATE,
    Program,
)
from workbench.auditing.subjects.numbers import WORDS, Replaced
from workbench.core.common_checks import RACE
from workbench.cuda.machine import MAX_BLOCK, UNWRITTEN
from workbench.samplers.loading import calling_line

_ONE_AT_A_TIME = threading.Lock()
_ABOUT_GPU_CODE = (
    "get_regs_per_thread get_shared_mem_per_block get_local_mem_per_thread get_const_mem_size "
    "get_max_threads_per_block inspect_asm inspect_llvm inspect_sass"
)


class Launcher:
    """Compiles and runs the kernels of one host. Kernels stay Numba's own objects."""

    def __init__(self, library: Library) -> None:
        self._library, self._host = library, library.host
        self.seedings = SeedingLog()
        for name, stand_in in host_api.stand_ins(self._host).items():
            self._host.replace_imported(cuda, name, stand_in)
            if hasattr(cuda, f"{name}_like"):  # That calls it where both are defined.
                self._host.replace(cuda.api, name, stand_in)
        for owner, name, stand_in in self._private_replacements():
            self._host.replace(owner, name, stand_in)

    def _private_replacements(self) -> list[tuple[Any, str, Any]]:
        """Lists every private part of `numba.cuda` that emulation takes over."""

        def configure(
            kernel: Any, griddim: Any, blockdim: Any, stream: Any = 0, sharedmem: int = 0
        ) -> Any:
            grid, block = normalize_kernel_dimensions(griddim, blockdim)
            return functools.partial(self._launch, kernel, grid, block, sharedmem)

        def launch_configured(made: Any, *args: Any) -> None:
            self._launch(made.dispatcher, made.griddim, made.blockdim, made.sharedmem, *args)

        def launch_for_all(made: Any, *args: Any) -> None:
            if made.ntasks:
                block = made.thread_per_block or MAX_BLOCK
                made.dispatcher[-(-made.ntasks // block), block, 0, made.sharedmem](*args)

        def refusing(name: str) -> Any:
            return lambda *_, **__: self._host.refuse(f"Numba's {name}")

        kernel = dispatcher.CUDADispatcher
        return [
            (kernel, "configure", configure),
            (kernel, "specialize", lambda kernel, *_: kernel),
            *((kernel, name, refusing(name)) for name in _ABOUT_GPU_CODE.split()),
            (dispatcher._LaunchConfiguration, "__call__", launch_configured),
            (dispatcher.ForAll, "__call__", launch_for_all),
            (vectorizers.CUDAVectorize, "add", refusing("vectorize for CUDA")),
            (vectorizers.CUDAGUFuncVectorize, "add", refusing("guvectorize for CUDA")),
            (random, "init_xoroshiro128p_states_cpu", self._seed),
            (driver.Driver, "ensure_initialized", self._refuse_driver),
            (nvvm.NVVM, "__new__", self._refuse_driver),
        ]

    def _launch(self, kernel: Any, grid: Any, block: Any, dynamic_bytes: int, *given: Any) -> None:
        host = self._host
        grid, block = (tuple(map(int, sizes)) for sizes in (grid, block))
        launch = KernelLaunch(kernel.py_func.__name__, definition(kernel), grid, block)
        host.launching(self._library, launch)
        arguments, line = Arguments(host, kernel, given), calling_line()
        if len(arguments.words) > MOST_WORDS or len(arguments.arrays) > MOST_ARRAYS:
            host.refuse("a launch with more than 4 KB of arguments")
        program = self._compiled(kernel, arguments.kinds)
        if error := refused_launch(launch, program, dynamic_bytes, line):
            host.stop(error)
        if program.fences:
            why = "only in part: a race across a fence or a lock is not seen."
            self._library.unwatched = {RACE: why}
        states = [
            (array.name, array.values, array.values.flat[0].tobytes())
            for array in arguments.arrays
            if array.values.dtype.names == ("s0", "s1") and array.values.size
        ]
        with _ONE_AT_A_TIME:
            self._prepare(launch, arguments, dynamic_bytes)
            threads.run(program, host.timeout)
            self._count_numbers(program)
            if states and (STATE["drawn"] or not STATE["seeding_site"]):  # It is no set-up kernel.
                self.seedings.used(line, *states[0])
            if STATE["site"] or STATE["noticed"]:
                self._report(FaultReporter(launch, program, arguments.arrays, host.timeout))

    def _compiled(self, kernel: Any, kinds: tuple[Any, ...]) -> Program:
        versions: dict[Any, Compilation] = vars(kernel).setdefault("_emulated_versions", {})
        if kinds not in versions:
            versions[kinds] = Compilation(kernel, kinds)
        if error := versions[kinds].error:
            self._host.stop(error)
        return versions[kinds].program

    def _prepare(self, launch: KernelLaunch, arguments: Arguments, dynamic_bytes: int) -> None:
        STATE["grid"], STATE["block"] = launch.grid, launch.block
        STATE["blocks"] = blocks = math.prod(launch.grid)
        STATE["block_size"], STATE["dynamic_bytes"] = launch.threads // blocks, dynamic_bytes
        STATE["arguments"][: len(arguments.words)] = arguments.words
        STATE["launched_at"] = STATE["now"] = STATE["now"] + 1
        STATE["careful"], STATE["array_count"] = self._host.careful, len(arguments.arrays)
        if self._host.careful and arguments.arrays:
            bounds = [(array.start, array.end) for array in arguments.arrays]
            STATE["array_bounds"][: len(bounds)] = bounds
        if STATE["noticed"]:
            STATE["notices"] = 0
        for name in ("site", "noticed", "drawn", "chosen_site", "seeding_site"):
            STATE[name] = 0
        SHARED.fill(UNWRITTEN)
        numbers, STATE["chosen"] = self._host.numbers, -1
        if numbers.chosen:
            word = numbers.chosen.word
            STATE["chosen"] = numbers.chosen.number - numbers.drawn
            STATE["chosen_bits"] = -1 if word == WORDS - 1 else ctypes.c_int64(word << 32).value

    def _count_numbers(self, program: Program) -> None:
        numbers = self._host.numbers
        numbers.take(int(STATE["drawn"]))
        if STATE["chosen_site"]:
            site = program.sites[STATE["chosen_site"]]
            value = xoroshiro.returned(site.name, int(STATE["chosen_bits"]) % 2**64)
            numbers.replaced = Replaced(site.name, value, site.where, bits=53)
        if STATE["seeding_site"]:
            self.seedings.seeded(program.sites[STATE["seeding_site"]].where)

    def _report(self, reporter: FaultReporter) -> None:
        if error := reporter.fault():
            self._host.stop(error)
        for kind, warning in reporter.warnings():
            self._host.warnings.setdefault(kind, warning)

    def _seed(self, states: Any, seed: Any, subsequence_start: Any) -> None:
        seed, first = int(seed), int(subsequence_start)
        how = f", with seed {seed}" + f" from subsequence {first}" * bool(first)
        self.seedings.seeded(calling_line(), how)
        states.view(np.uint64)[:] = xoroshiro.seeded_states(len(states), seed, first).ravel()

    def _refuse_driver(self, *_: Any, **__: Any) -> NoReturn:
        """Names the function of Numba's that host code has called."""
        name = "the driver"
        for frame, _line in traceback.walk_stack(sys._getframe(1)):
            if self._host.is_host_code(frame):
                break
            if not frame.f_code.co_name.startswith(("_", "<")):
                name = frame.f_code.co_name
        self._host.refuse(f"Numba's {name}")
