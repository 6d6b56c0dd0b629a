"""A small PTX interpreter. What it does not know, it refuses.

All threads run at once, as NumPy arrays. Where they part, those furthest behind run first,
unless they wait at a barrier.
"""

import ctypes
import operator
import re
from typing import NamedTuple

import numpy as np

_TYPES = {f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "ub" for size in (1, 2, 4, 8)}
_TYPES |= {f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
_TYPES |= {"f32": np.dtype("f4"), "f64": np.dtype("f8"), "pred": np.dtype("?")}
_ARITHMETIC = {
    "mov": lambda a: a,
    "cvta.to.global": lambda a: a,
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt.rn": np.sqrt,
    "rcp.rn": np.reciprocal,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "add": operator.add,
    "add.rn": operator.add,
    "sub": operator.sub,
    "sub.rn": operator.sub,
    "mul.lo": operator.mul,
    "mul.rn": operator.mul,
    "mad.lo": lambda a, b, c: a * b + c,
    "div.rn": operator.truediv,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "min": np.fmin,
    "max": np.fmax,
}
_BARRIERS = {"bar.warp.sync": 1, "bar.sync": 2}  # A warp's lets its threads go first.
_MOVE = re.compile(r"(ld|st)(?:\.volatile)?(?:\.(global|shared))?(?:\.nc)?(?:\.v[24])?\.([a-z]\d+)")
_ATOMICS = {"atom.global.min": np.minimum, "atom.global.add": np.add}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
_COMPARISONS |= {"ne": lambda a, b: (a < b) | (a > b), "nan": lambda a, b: False}


class PtxError(Exception):
    pass


class Access(NamedTuple):
    """One load or store of all the threads that ran it."""

    action: str
    """Such as "ld.global"."""
    threads: np.ndarray
    addresses: np.ndarray
    width: int


class SharedMemory:
    """That of every block. It refuses races, and reads of what was never written."""

    def __init__(self, blocks):
        self._blocks, self.size = blocks, 0

    def declare(self, alignment, size):
        """Returns the address of a new array."""
        start = -(-self.size // alignment) * alignment
        self.size = start + size
        self._bytes = np.full(self._blocks * self.size, -1, np.int16)
        self._writers, self._readers = np.full((2, len(self._bytes)), -1)  # since their barrier
        return start

    def access(self, threads, blocks, addresses, kind, value):
        if addresses.min() < 0 or addresses.max() + kind.itemsize > self.size:
            raise PtxError("an address lies outside shared memory")
        at = (blocks.astype(int) * self.size + addresses)[:, None] + range(kind.itemsize)
        own = threads.astype(int)[:, None]
        for others in [self._writers] + [self._readers] * (value is not None):
            if ((others[at] >= 0) & (others[at] != own)).any():
                raise PtxError("two threads race in shared memory")
        if value is not None:
            self._bytes[at], self._writers[at] = value[:, None].view(np.uint8), own
        elif (self._bytes[at] < 0).any():
            raise PtxError("shared memory is read before it is written")
        else:
            self._readers[at] = own
        return self._bytes[at].astype(np.uint8).view(kind)[:, 0]

    def synchronise(self, threads):
        for others in (self._writers, self._readers) if self.size else ():
            others[np.isin(others, threads.astype(int))] = -1


def parse(ptx):
    """Each entry's instructions, as (guard, opcode, operands), and its labels."""
    entries = {}
    for name, body in re.findall(
        r"(?ms)\.entry (\w+)\(.*?\)\s*\{$(.*?)^\}\s*?$(?=\s*(?://|\.|\Z))", ptx
    ):
        code, labels = entries[name] = [], {}
        for line in re.sub(r"//.*", "", body).splitlines():
            line = line.strip().removesuffix(";")
            if line.endswith(":"):
                labels[line[:-1]] = len(code)
            elif line and not line.startswith((".reg", ".pragma")) and line not in "{}":
                guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", line).groups()
                code.append((guard, opcode, re.findall(r"\{.*?\}|[^,\s]+", rest)))
    return entries


class Grid:
    """`spans` are the (address, bytes) that the kernel may touch; `arguments` are NumPy scalars."""

    def __init__(self, blocks, block, arguments, spans):
        ids = np.arange(blocks * block, dtype=np.uint64)
        self._registers = {
            "%tid.x": ids % block,
            "%ctaid.x": ids // block,
            "%ntid.x": 0 * ids + block,
            "%nctaid.x": 0 * ids + blocks,
        }
        self._arguments, self._spans, self._on = arguments, spans, ids
        self.shared, self.accesses = SharedMemory(blocks), []

    def run(self, code, labels):
        waiting = {0: self._on}  # threads, by their next instruction
        with np.errstate(all="ignore"):
            while waiting:
                at = min(waiting, key=lambda at: (_BARRIERS.get(code[at][1], 0), at))
                threads = self._on = waiting.pop(at)
                guard, opcode, operands = code[at]
                taken = np.ones(len(threads), bool)
                if guard:
                    taken = self._get(guard.lstrip("!"), _TYPES["pred"]) != guard.startswith("!")
                    self._on = threads[taken]
                moves = [(at + 1, threads)]
                if opcode in ("bra", "bra.uni", "ret"):
                    moves = [(at + 1, threads[~taken])]
                    moves += [(labels[label], threads[taken]) for label in operands]
                elif opcode in _BARRIERS:
                    self._pass_barrier(opcode)
                elif opcode != "membar.gl" and len(self._on):
                    self._execute(opcode, *operands)
                for to, who in moves:
                    if len(who):
                        waiting[to] = np.concatenate([waiting[to], who]) if to in waiting else who

    def _pass_barrier(self, opcode):
        blocks = self._registers["%ctaid.x"]
        groups = blocks if opcode == "bar.sync" else np.arange(len(blocks)) // 32
        if np.isin(groups, groups[self._on]).sum() != len(self._on):
            raise PtxError("some threads miss a barrier")
        self.shared.synchronise(self._on)

    def _execute(self, opcode, out, *inputs):
        if opcode == ".shared":
            name, size = re.fullmatch(r"(\w+)\[(\d+)\]", inputs[-1]).groups()
            return self._set(name, np.array(self.shared.declare(int(inputs[0]), int(size))))
        if move := _MOVE.fullmatch(opcode):
            return self._move(move[1], move[2] or "global", _TYPES[move[3]], out, *inputs)
        name, _, suffix = opcode.rpartition(".")
        kind, words = _TYPES.get(suffix), name.split(".")
        if kind is None or "{" in "".join([out, *inputs]):
            return self._packing(opcode, out, *inputs)
        if name == "ld.param":
            value = self._arguments[int(inputs[0].strip("[]").rpartition("_")[2])].view(kind)
        elif name in _ATOMICS:
            (at,) = np.unique(self._address(inputs[0]))[:, None]
            steps = np.concatenate([self._global(at, kind), self._get(inputs[1], kind)])
            held = _ATOMICS[name].accumulate(steps, dtype=kind)
            self._global(at, kind, held[-1:])
            value = held[:-1]
        elif name == "shfl.sync.bfly":
            partners = self._on ^ self._get(inputs[1], kind)
            if not np.isin(partners, self._on).all():
                raise PtxError("a shuffle reads a thread that is elsewhere")
            value, out = self._registers[inputs[0]][partners].astype(kind), out.partition("|")[0]
        elif words[0] == "cvt":
            value = _convert(opcode, self._get(inputs[0], kind))
        else:
            value = self._compute(opcode, name, kind, inputs)
        return self._set(out, value)

    def _move(self, action, space, kind, first, second):
        """Loads or stores one value, or a vector of them."""
        registers, place = (first, second) if action == "ld" else (second, first)
        registers, addresses = re.findall(r"[^{},\s]+", registers), self._address(place)
        if (addresses % (width := len(registers) * kind.itemsize)).any():
            raise PtxError(f"{place} is misaligned")
        self.accesses.append(Access(f"{action}.{space}", self._on, addresses, width))
        for number, register in enumerate(registers):
            at = addresses + number * kind.itemsize
            value = self._get(register, kind) if action == "st" else None
            if space == "global":
                held = self._global(at, kind, value)
            else:
                blocks = self._registers["%ctaid.x"][self._on]
                held = self.shared.access(self._on, blocks, at, kind, value)
            if action == "ld":
                self._set(register, held)

    def _compute(self, opcode, name, kind, inputs):
        a, *rest = values = [self._get(operand, kind) for operand in inputs]
        may_be_fused = kind.kind == "f" and name in ("add", "sub", "div")  # It states no rounding.
        if name in _ARITHMETIC and not may_be_fused:
            return _ARITHMETIC[name](*values)
        if name == "selp":
            return np.where(self._get(inputs[2], _TYPES["pred"]), a, rest[0])
        if name == "mul.wide":
            wide = f"{kind.kind}{2 * kind.itemsize}"
            return a.astype(wide) * rest[0].astype(wide)
        if name == "mul.hi":
            return (a.astype(object) * rest[0].astype(object) >> 8 * kind.itemsize).astype(kind)
        if name in ("shl", "shr"):  # Like a GPU, NumPy shifts everything out beyond the width.
            count = np.minimum(self._get(inputs[1], _TYPES["u32"]), 64).astype(kind)
            return a << count if name == "shl" else a >> count
        if name == "bfe" and kind.kind == "u":
            return a >> rest[0] & (kind.type(1) << rest[1]) - 1
        if name == "bfi":
            field = ((kind.type(1) << rest[2]) - 1) << rest[1]
            return rest[0] & ~field | (a << rest[1]) & field
        test = name.removeprefix("setp.")
        if name != test and test.removesuffix("u") in _COMPARISONS:
            unordered = np.isnan(a) | np.isnan(rest[0]) if test[-1] in "un" else False
            return _COMPARISONS[test.removesuffix("u")](*values) | unordered
        raise PtxError(f"unknown instruction {opcode}")

    def _packing(self, opcode, out, *inputs):
        """Moves between a 64-bit register and its halves."""
        if opcode != "mov.b64":
            raise PtxError(f"unknown instruction {opcode}")
        if "{" in out:
            whole = self._get(inputs[0], _TYPES["u64"])
            for half, shift in zip(re.findall(r"[%\w]+", out), (0, 32), strict=True):
                self._set(half, (whole >> shift).astype(np.uint32))
        else:
            low, high = (
                self._get(half, _TYPES["u32"]) for half in re.findall(r"[%\w]+", inputs[0])
            )
            self._set(out, low | high.astype(np.uint64) << 32)

    def _get(self, operand, kind):
        if operand in self._registers:
            bits = self._registers[operand][self._on]
        elif re.fullmatch(r"0[fd]\w+|-?\d\w*", operand):
            is_float = operand[:2] in ("0f", "0d")
            number = int(operand[2:], 16) if is_float else int(operand.rstrip("U"), 0)
            bits = np.full(len(self._on), number % 2**64, np.uint64)
        elif operand.startswith("%") and "." not in operand:
            bits = np.zeros(
                len(self._on), np.uint64
            )  # The compiler may read one that is never set.
        else:
            raise PtxError(f"unknown operand {operand}")
        return bits.astype(f"u{kind.itemsize}").view(kind)

    def _set(self, register, value):
        if register not in self._registers:
            self._registers[register] = np.zeros_like(self._registers["%tid.x"])
        bits = value.view(f"u{value.itemsize}") if value.dtype.kind == "f" else value
        self._registers[register][self._on] = bits.astype(np.uint64)

    def _address(self, operand):
        base, _, offset = operand.strip("[]").partition("+")
        return self._get(base, _TYPES["s64"]) + int(offset or 0)

    def _global(self, addresses, kind, value=None):
        loaded, left = np.zeros(len(addresses), kind), np.ones(len(addresses), bool)
        while left.any():  # Threads may reach into different tensors.
            first = int(addresses[left.argmax()])
            spans = (s for s in self._spans if s[0] <= first <= sum(s) - kind.itemsize)
            start, size = next(spans, (0, 0))
            if not size:
                raise PtxError("an address lies outside every tensor")
            here = left & (start <= addresses) & (addresses <= start + size - kind.itemsize)
            memory = (ctypes.c_char * size).from_address(start)
            memory = np.frombuffer(memory, kind, size // kind.itemsize)
            places = (addresses[here] - start) // kind.itemsize
            if value is not None:
                memory[places] = value[here]
            loaded[here], left = memory[places], left & ~here
        return loaded


def _convert(opcode, value):
    *rounding, to, _ = opcode.split(".")[1:]
    kind = _TYPES[to]
    if rounding == ["rzi"] and kind.kind in "iu" and kind.itemsize <= 4:
        limits = np.iinfo(kind)
        return np.nan_to_num(value.astype(np.float64)).clip(limits.min, limits.max).astype(kind)
    if rounding == ["rzi"] and kind.kind == "f":
        return np.trunc(value)
    if rounding not in ([], ["rn"]):
        raise PtxError(f"unknown instruction {opcode}")
    return value.astype(kind)
