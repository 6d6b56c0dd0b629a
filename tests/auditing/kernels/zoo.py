"""Kernels written as people write them. Each file is healthy; each fault is one edit of it."""

from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent / "sources"

# The kernel's name, and its options. What is left out is guessed.
HEALTHY = {
    "pointer_table": ("draw", {"define": {"N_ENVS": "{envs}", "N_AGENTS": "{agents}"}}),
    "flat": (
        "pick",
        {
            "args": "state,probs,actions,threads,k",
            "init": "init",
            "init_args": "state,seed,threads",
            "block": 256,
        },
    ),
    "block_scan": ("scan_sample", {"block": "{k}", "grid": "{threads}"}),
    "staged": ("act", {}),
    "warp_rows": (
        "gumbel_max<4>",
        {
            "block": "4,32",
            "grid": "({threads}+31)/32",
            "args": "logits,mask,actions,threads,k,seed,step",
        },
    ),
    "own_generator": (
        "choose",
        {"include": [SOURCES / "include"], "dtype": "float64", "block": 32, "grid": 3},
    ),
    "fixed_width": ("reject", {"args": "probs,actions", "init": "prepare", "timeout": 1}),
    "gaussian": ("explore", {"kind": "tanh"}),
}


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    code: str
    words: str
    line: str | None = None
    """A piece of the line that the finding must point at."""


FAULTS = {
    "epsilon in the search": Fault(
        "pointer_table",
        "    if (sums[middle] < point)",
        "    if (fabsf(sums[middle] - point) < 1e-8f) return middle;\n"
        "    if (sums[middle] < point)",
        "sampler.impossible-action",
        "when curand_uniform returns",
        "curand_uniform(",
    ),
    "heap state not stored": Fault(
        "pointer_table",
        "*generators[slot] = generator;",
        "",
        "stream.frozen",
        "local copy",
        "curand_uniform(",
    ),
    "one block's generators": Fault(
        "pointer_table",
        "generators[slot] = fresh;",
        "generators[threadIdx.x] = fresh;",
        "kernel.crash",
        "Thread 16 of draw (blockIdx 1, threadIdx 0) reads through a null pointer",
        "generator = *generators",
    ),
    "freed generator": Fault(
        "pointer_table",
        "generators[slot] = fresh;",
        "generators[slot] = fresh; delete fresh;",
        "kernel.out-of-bounds",
        "freed",
        "generator = *generators",
    ),
    "huge allocation": Fault(
        "pointer_table",
        "new curandState_t;",
        "new curandState_t[1 << 30];",
        "kernel.crash",
        "51,539,607,552 bytes",
        "new curand",
    ),
    "scratch overrun by one": Fault(
        "pointer_table",
        "u * cumulative[start + n_actions - 1]",
        "u * cumulative[start + n_actions]",
        "kernel.out-of-bounds",
        "Thread 127 of draw (blockIdx 7, threadIdx 15) reads cumulative[640]",
        "const float point",
    ),
    "state not stored": Fault(
        "flat", "state[id] = local;", "", "stream.frozen", "local copy", "curand_uniform("
    ),
    "subsequence of threadIdx": Fault(
        "flat",
        "curand_init(seed, id, 0,",
        "curand_init(seed, threadIdx.x, 0,",
        "stream.duplicate",
        "Threads 0 and 256 both call curand_init",
        "curand_init(",
    ),
    "offset for subsequence": Fault(
        "flat",
        "curand_init(seed, id, 0,",
        "curand_init(seed, 0, id,",
        "stream.shifted",
        "at offsets 0 and 1",
        "curand_init(",
    ),
    "no bounds test": Fault(
        "flat", "if (id >= n) return;", "", "kernel.out-of-bounds", "Thread 128 of pick", None
    ),
    "bounds test off by one": Fault(
        "flat",
        "if (id < n)",
        "if (id <= n)",
        "kernel.out-of-bounds",
        "Thread 128 of init",
        "curand_init(",
    ),
    "before the start": Fault(
        "flat",
        "out[id] = a;",
        "out[id - 1] = a;",
        "kernel.out-of-bounds",
        "writes out[-1]",
        "out[id",
    ),
    "strict comparison": Fault(
        "flat",
        "if (u <= sum)",
        "if (u < sum)",
        "kernel.unwritten",
        "when curand_uniform returns 1.0",
    ),
    "overwrites its input": Fault(
        "flat",
        "state[id] = local;",
        "state[id] = local; ((float*)p)[id * k] *= 2;",
        "sampler.changes-input",
        "overwrites p",
        "*= 2",
    ),
    "scan without a barrier": Fault(
        "block_scan",
        "__syncthreads();  // all have read",
        "",
        "kernel.race",
        "sums[",
        "const float left",
    ),
    "barrier in a branch": Fault(
        "block_scan",
        "__syncthreads();  // all have read",
        "if (t >= reach) __syncthreads();",
        "kernel.barrier",
        "waits on line 14",
        "all have written",
    ),
    "step ignored": Fault(
        "block_scan",
        "blockIdx.x, step, &rng",
        "blockIdx.x, 0, &rng",
        "stream.frozen",
        "seeds the generator again",
        "curand_init(",
    ),
    "staged without a barrier": Fault("staged", "__syncthreads();", "", "kernel.race", "tile["),
    "return before the barrier": Fault(
        "staged",
        "    __syncthreads();",
        "    if (threadIdx.x % 2) return;\n    __syncthreads();",
        "kernel.barrier",
        "Only 8 of a block's 16 threads",
        "__syncthreads",
    ),
    "state of threadIdx": Fault(
        "staged",
        "uniform(&rng[g])",
        "uniform(&rng[threadIdx.x])",
        "stream.duplicate",
        "share one generator state",
        "curand_uniform(",
    ),
    "output of threadIdx": Fault(
        "staged",
        "action[g] = a;",
        "action[threadIdx.x] = a;",
        "kernel.unwritten",
        "first action[16]",
    ),
    "unclamped gumbel": Fault(
        "warp_rows",
        "if (legal[row * k + a]) best.take(logits[row * k + a] + noise, a);",
        "best.take(logits[row * k + a] + (legal[row * k + a] ? 0 : -1e9f)"
        " - __logf(-__logf(curand_uniform(&state))), a);",
        "sampler.impossible-action",
        "returns 1.0",
    ),
    "offset advances by one": Fault(
        "warp_rows", "offset * k", "offset", "stream.serial", "seeds the generator here"
    ),
    "shuffle in a branch": Fault(
        "warp_rows",
        "const float score = __shfl",
        "if (lane == 1) __syncthreads();\n        const float score = __shfl",
        "kernel.barrier",
        "warp operation",
    ),
    "hash without the row": Fault(
        "own_generator",
        "mix(seed) + i",
        "mix(seed) + threadIdx.x",
        "stream.duplicate",
        "All 64 environments",
    ),
    "log-prob of the wrong action": Fault(
        "own_generator",
        "log(weights[i * k + below]",
        "log(weights[i * k + k - 1]",
        "sampler.log-prob",
        "",
    ),
    "local array too small": Fault(
        "own_generator",
        "MAX_ACTIONS = 8",
        "MAX_ACTIONS = 2",
        "kernel.out-of-bounds",
        "an array that has 2 elements",
    ),
    "never accepts": Fault(
        "fixed_width",
        "<= table[me][candidate]",
        "<= -table[me][candidate]",
        "kernel.hang",
        "still running",
    ),
    "variance for deviation": Fault(
        "gaussian", "expf(log_std[at])", "expf(2 * log_std[at])", "sampler.bias", "deviation"
    ),
}


def written(folder: Path, file: str, right: str = "", wrong: str = "") -> tuple[str, dict]:
    """The subject and the options for a copy of the file, with an edit."""
    text, (kernel, options) = (SOURCES / f"{file}.cu").read_text(), HEALTHY[file]
    assert not right or text.count(right) == 1
    path = folder / f"{file}.cu"
    path.write_text(text.replace(right, wrong) if right else text)
    return f"{path}:{kernel}", options
