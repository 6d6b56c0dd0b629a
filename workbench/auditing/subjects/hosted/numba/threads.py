"""Runs a kernel's threads in turn, and stops those that never end.

A thread that waits for others keeps a stack of its own, a *fiber*, and is resumed later. A kernel
that never waits needs none: it is compiled inside a plain loop.
"""

import ctypes
import functools
import mmap
import platform
import sys
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from workbench.auditing.subjects.hosted.numba.state import (
    ABSENT_LANE,
    AT_BARRIER,
    BALLOT,
    DIVERGED,
    ENDED,
    IN_WARP,
    MATCH,
    PRESENT,
    READY,
    SPARE,
    STATE,
    STATE_TYPE,
    STATES,
    WARP,
    Program,
    notice,
)
from workbench.cuda.machine import MAX_BLOCK

HAS_FIBERS = platform.machine() == "x86_64"

_TICKS_PER_SECOND = 1000 if sys.platform == "win32" else 10**6
_FUEL = 2**18
_STACK_BYTES = 64 << 10
_STAGGER = 448  # so that the stacks do not compete for the same cache lines
_SWITCH = (
    "leaq 1f(%rip), %rax; movq %rax, (%rdi); movq %rsp, 8(%rdi); movq %rbp, 16(%rdi);"
    "movq 8(%rsi), %rsp; movq 16(%rsi), %rbp; jmpq *(%rsi); 1:"
)
_LOST_IN_A_SWITCH = [
    *("rax", "rbx", "rcx", "rdx", "memory", "flags"),
    *(f"r{n}" for n in range(8, 16)),
    *(f"xmm{n}" for n in range(32)),
    *(f"k{n}" for n in range(8)),
]
_clock = types.ExternalFunction("clock", types.long_())


def run(program: Program, timeout: float) -> None:
    """Runs the launch that `STATE` describes, up to its first fault."""
    STATE["fuel"], STATE["timed_block"] = _FUEL, -1
    STATE["patience"] = min(timeout * _TICKS_PER_SECOND, 2**62)
    if not program.waits:
        ctypes.CFUNCTYPE(None)(program.entry)()
        return
    size = (_STACK_BYTES + 4 * program.local_bytes) // 4096 * 4096 + _STAGGER
    contexts = STATE["threads"]["context"]
    contexts[:, 0], contexts[:, 1] = program.entry, _stacks(size)[1]
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled(_run_blocks, 0).address)(STATES.ctypes.data)


@functools.cache
def compiled(function: Any, words: int) -> Any:
    """Compiles a function of the state and that many integers into a C function."""
    signature = types.int64(STATE_TYPE, *[types.int64] * words)
    return numba.cfunc(signature, error_model="numpy", _nrt=False)(function)


def is_overdue(state: Any, counts: int) -> int:
    """Whether the block has had its time. A loop calls it, compiled, when the fuel runs out.

    A loop that `counts` through a range gets a little longer, so that an endless one around it
    takes the blame.
    """
    now = _clock()
    if state.timed_block != state.block_number:
        state.timed_block, state.timed_from = state.block_number, now
    late = now - state.timed_from - state.patience
    if late < 0:
        state.fuel, state.polled = _FUEL, 0
    return int(late >= counts * state.patience // 16)


def emit_switch(builder: Any, here: Any, there: Any) -> None:
    """Saves the running fiber in one context and resumes another, given their addresses."""
    llvmlite.binding.initialize_native_asmparser()
    word = ir.IntType(64)
    kind = ir.FunctionType(ir.LiteralStructType([word, word]), [word, word])
    lost = ",".join(f"~{{{name}}}" for name in _LOST_IN_A_SWITCH)
    builder.asm(kind, _SWITCH, f"={{rdi}},={{rsi}},0,1,{lost}", [here, there], side_effect=True)


@functools.lru_cache(maxsize=4)
def _stacks(size: int) -> tuple[mmap.mmap, Any]:
    """Returns memory for a block's stacks, and each one's top, aligned as after a call."""
    memory = mmap.mmap(-1, size * MAX_BLOCK, mmap.MAP_PRIVATE)
    start = np.frombuffer(memory, np.uint8).ctypes.data
    return memory, start + size * np.arange(1, MAX_BLOCK + 1) - 8


@intrinsic
def _switch(_: Any, here: Any, there: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        arrays = (context.make_array(here)(context, builder, arg) for arg in args)
        emit_switch(builder, *(builder.ptrtoint(array.data, ir.IntType(64)) for array in arrays))

    return types.none(here, there), emit


def _run_blocks(state: Any) -> int:
    for block in range(state.blocks):
        state.block_number = block
        for number in range(state.block_size):
            thread = state.threads[number]
            thread.status, thread.wrote = READY, 0
        in_warps = 0
        while True:
            for number in range(state.block_size):
                thread = state.threads[number]
                if thread.status == READY:
                    state.thread, state.line, state.wrote = number, thread.line, thread.wrote
                    _switch(state.scheduler, thread.context)
                    thread.line, thread.wrote = state.line, state.wrote
                    in_warps += thread.status == IN_WARP
                    if state.site:
                        return 0
            state.now += 1
            released = _release_warps(state) if in_warps else 0
            in_warps -= released
            if not released and not _release_barrier(state):
                break
        if state.notices[DIVERGED].site:
            break
    return 0


@register_jitable
def _release_warps(state: Any) -> int:
    """Completes the warp operations whose lanes have all come, or ended, or do not exist.

    Returns how many threads may go on.
    """
    released = 0
    for number in range(state.block_size):
        leader = state.threads[number]
        if leader.status != IN_WARP:
            continue
        first, present, ballot, awaited = number - number % WARP, 0, 0, 0
        for lane in range(WARP if first + WARP < state.block_size else state.block_size - first):
            other = state.threads[first + lane]
            same = other.mask == leader.mask and (leader.mask != 0 or other.site == leader.site)
            if other.status == IN_WARP and same:
                present |= 1 << lane
                ballot |= (other.value != 0) << lane
            elif other.status != ENDED:
                awaited |= leader.mask & 1 << lane
        if awaited:
            continue
        for lane in range(WARP):
            if not present >> lane & 1:
                continue
            thread = state.threads[first + lane]
            if thread.source == BALLOT:
                thread.result = ballot
            elif thread.source == PRESENT:
                thread.result = present
            elif thread.source == MATCH:
                thread.result = 0
                for peer in range(WARP):
                    same = state.threads[first + peer].value == thread.value
                    thread.result |= present & same << peer
            elif present >> thread.source & 1:
                thread.result = state.threads[first + thread.source].value
            else:
                thread.result = thread.value
                who = state.block_number * state.block_size + first + lane
                notice(state, ABSENT_LANE, thread.site, who, (0, 0), thread.source)
            thread.status, thread.present, released = READY, present, released + 1
            if thread.mask:
                thread.warp_met_at = state.now
    return released


@register_jitable
def _release_barrier(state: Any) -> bool:
    """Lets the block pass a barrier. Returns False if it has ended, or can never go on."""
    leading = 0
    while state.threads[leading].status == ENDED:
        leading += 1
        if leading == state.block_size:
            return False
    leader, arrived, votes, spare, absent = state.threads[leading], 0, 0, -1, -1
    for number in range(state.block_size - 1, -1, -1):
        thread = state.threads[number]
        if thread.status == leader.status and thread.site == leader.site:
            arrived, votes = arrived + 1, votes + thread.value
        elif thread.status == ENDED and (thread.line < leader.line or not thread.wrote):
            spare = number  # It returned early, or had no work.
        else:
            absent = number
    first = state.block_number * state.block_size
    if absent >= 0:
        thread = state.threads[absent]
        elsewhere = 0 if thread.status == ENDED else thread.site
        notice(state, DIVERGED, leader.site, first + absent, (elsewhere, 0), arrived)
        return False
    if leader.status != AT_BARRIER:  # Its lanes disagree about the mask.
        notice(state, DIVERGED, leader.site, first + leading, (leader.site, 0), arrived)
        return False
    if spare >= 0:
        notice(state, SPARE, leader.site, first + spare, (0, 0), arrived)
    for number in range(state.block_size):
        thread = state.threads[number]
        if thread.status == AT_BARRIER:
            thread.status, thread.result, thread.present = READY, votes, arrived
    state.block_met_at = state.now
    return True
