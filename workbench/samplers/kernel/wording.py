"""The code, the message and the fix for each thing that can go wrong in a kernel."""

_OUTSIDE = "{who} {does} {element}, but {name} has {length:,} elements, for {shape}."
_ENLARGE = "Check the index, and size the array for the launch: -D NAME={{k}} or {{agents}}."
_RACE = (
    "{who} {does} {element}, which thread {other} {other_does} on line {other_line}, with nothing "
    "to put the two in order."
)
_HEAP_FULL = (
    "{who} asks new or malloc for {bytes:,} bytes, and gets a null pointer: the device heap "
    "holds 8 MB, and {used:,} bytes are in use."
)
_ALLOCATE_LESS = "Allocate less, free what each launch allocates, or pass a scratch argument."
_UNDEFINED = "C++ leaves that undefined: a GPU clamps, and the emulation does not."

FAULTS = {
    "outside": (
        "kernel.out-of-bounds",
        _OUTSIDE,
        "Check the index: a row starts at thread × K, and ends at K − 1 even if the uniform "
        "exceeds the row's sum.",
    ),
    "outside-spare": (
        "kernel.out-of-bounds",
        _OUTSIDE + " Whole blocks make {launched:,} threads, and only {threads:,} have work.",
        "Test the thread's index before any access: if (i >= threads) return;",
    ),
    "outside-shared": (
        "kernel.out-of-bounds",
        "{who} {does} the __shared__ {element}, but it has {length:,} elements, for {shape}.",
        _ENLARGE,
    ),
    "shared-spent": (
        "kernel.out-of-bounds",
        "{who} {does} the extern __shared__ {element}, outside the {length:,} elements that a "
        "block can have, for {shape}.",
        "Check the index; or use a smaller block.",
    ),
    "outside-dynamic": (
        "kernel.out-of-bounds",
        "{who} {does} the extern __shared__ {element}, but the launch gives it {length:,} "
        "elements, for {shape}.",
        "Check the index, and that --shared counts bytes, not elements.",
    ),
    "outside-heap": (
        "kernel.out-of-bounds",
        "{who} {does} outside a block from new or malloc, or in one that was freed.",
        "Check the size that was allocated, and the index.",
    ),
    "index": (
        "kernel.out-of-bounds",
        "{who} uses index {index:,} of an array that has {length:,} elements, for {shape}.",
        _ENLARGE,
    ),
    "local-overflow": (
        "kernel.out-of-bounds",
        "{who} runs past the end of a local array, for {shape}.",
        _ENLARGE,
    ),
    "global-overflow": (
        "kernel.out-of-bounds",
        "{who} runs past the end of a __device__ array, for {shape}.",
        _ENLARGE,
    ),
    "guard-zone": (
        "kernel.out-of-bounds",
        "{kernel} wrote {element}, but {name} has {length:,} elements, for {shape}.",
        "Test the thread's index before any access, and check the row's length.",
    ),
    "unwritten": (
        "kernel.unwritten",
        "A launch of {kernel} left {count:,} of the {length:,} elements of {name} unwritten, first "
        "{element}: thread {index} (environment {env}, agent {agent}), whose row is {row}.",
        "Write a result on every path, also when a search finds nothing; and index by the "
        "block as well as the thread.",
    ),
    "nothing-written": (
        "kernel.unwritten",
        "A launch of {kernel} wrote none of the {length:,} elements of {name}, for {shape}, "
        "from thread 0 on.",
        "Look for an early return, and check the order of --args.",
    ),
    "barrier": (
        "kernel.barrier",
        "Only {arrived} of a block's {of} threads reach this __syncthreads(). {who} {instead}.",
        "Move it out of the branch or the loop that only some threads take, and return after it.",
    ),
    "warp-barrier": (
        "kernel.barrier",
        "This warp operation waits for a lane of its mask that never comes. {who} {instead}.",
        "Every lane in the mask must make the same call, with the same mask.",
    ),
    "not-in-mask": (
        "kernel.barrier",
        "{who} is lane {lane}, and calls a warp operation whose mask, {mask:#x}, leaves it out.",
        "Every lane that makes the call must be in its mask.",
    ),
    "race-shared": (
        "kernel.race",
        _RACE,
        "Put __syncthreads() between the two. To update in place: read, synchronise, then write.",
    ),
    "race": (
        "kernel.race",
        _RACE,
        "Give each thread its own elements, by the block as well as the thread, or use an atomic.",
    ),
    "race-state": (
        "stream.duplicate",
        "Threads share one generator state. " + _RACE + " On a GPU they draw the same numbers.",
        "Give each thread its own state: index it by blockIdx.x * blockDim.x + threadIdx.x.",
    ),
    "changes-input": (
        "sampler.changes-input",
        "{who} overwrites {name}, so the caller's own values are wrong afterwards.",
        "Write to a scratch argument or to a local array.",
    ),
    "null": (
        "kernel.crash",
        "{who} {does} through a null pointer.",
        "Set the pointer first. If a set-up kernel does that, name it with --init, and check "
        "that it covers every thread.",
    ),
    "pointer": (
        "kernel.crash",
        "{who} {does} at address {address:#x}, which belongs to no array.",
        "Look for a pointer that was never set, or that outlived the variable it pointed to.",
    ),
    "heap-full": ("kernel.crash", _HEAP_FULL + " Then: {then}", _ALLOCATE_LESS),
    "bad-free": (
        "kernel.crash",
        "{who} frees a block twice, or one that new or malloc did not return.",
        "Free each block once.",
    ),
    "stack": (
        "kernel.crash",
        "{who} needs more than the 512 KB of local memory that a GPU gives a thread.",
        "Look for a huge local array, or recursion that does not end.",
    ),
    "shared-limit": (
        "kernel.crash",
        "{kernel} needs {bytes:,} bytes of shared memory, for {shape}; a block has 49,152.",
        "Use a smaller block or array, or a scratch argument.",
    ),
    "no-memory": (
        "kernel.crash",
        "{kernel} needs {bytes:,} more bytes, beyond the emulator's limit of 4 GB.",
        "Use smaller arrays.",
    ),
    "assert": ("kernel.crash", "{who} fails an assertion, for {shape}.", "Check its condition."),
    "trap": ("kernel.crash", "{who} calls __trap(), for {shape}.", "Check what leads there."),
    "division": ("kernel.crash", "{who} divides an integer by zero.", "Check the divisor."),
    "no-return": (
        "kernel.crash",
        "{who} reaches the end of this function without returning a value.",
        "Return one on every path, also when a search finds nothing.",
    ),
    "signal": (
        "kernel.crash",
        "{who} crashes ({name}).",
        "Look for a vector load from a misaligned address, or a write past a local array.",
    ),
    "gpu": (
        "kernel.crash",
        "{kernel} failed on the GPU: {name}",
        "Run it under compute-sanitizer to find the line.",
    ),
    "gpu-refused": (
        "kernel.crash",
        "The GPU cannot launch {kernel} with {block_size:,} threads in a block: {name}",
        "Use a smaller block, or fewer registers.",
    ),
    "hang": (
        "kernel.hang",
        "{who} is still running after {seconds:g} s, and was stopped.",
        "Look for a loop that may never end. If it is only slow, raise the timeout.",
    ),
}

LAYOUTS = {
    "block": "It writes one for each block. If a block works on one row, launch it so: "
    "--grid {threads} --block {k}, or a block of your own size.",
    "warp": "It writes one for each warp. If a warp works on one row, launch it so: "
    "--grid {threads} --block 32.",
    "size": "It writes the first {written:,}, which is the value of '{name}', as {role}. If that "
    "is the number of rows, give it the role threads.",
}

# A kernel that is written for smaller launches than the audit's fails in one of these ways.
OVERFLOWS = ("outside-shared", "index", "local-overflow", "global-overflow", "heap-full")
REFUSALS = (
    "assert",
    "trap",
    "nothing-written",
    "shared-limit",
    "shared-spent",
    "stack",
    "gpu-refused",
)

WARNINGS = {
    "spare-threads": (
        "kernel.barrier",
        "{who} has no work, and ends before this __syncthreads(). Current GPUs do not wait for "
        "threads that have ended, but it is easy to break.",
        "Let such threads skip the work, not the barrier.",
    ),
    "absent-lane": (
        "kernel.undefined",
        "{who} shuffles from lane {lane}, which takes no part. A GPU gives it any value; the "
        "emulation gives it its own.",
        "Make sure that the value is not used, or keep whole warps running.",
    ),
    "unset-shared": (
        "kernel.undefined",
        "{who} reads the __shared__ {element}, which its block has not written. On a GPU it holds "
        "whatever was there before.",
        "Set it first, and synchronise.",
    ),
    "heap-full": ("kernel.limit", _HEAP_FULL, _ALLOCATE_LESS),
    "cast": (
        "kernel.undefined",
        "{who} converts a float to an integer type that cannot hold it. " + _UNDEFINED,
        "Clamp it first, or use __float2uint_rz and its kin.",
    ),
    "shift": (
        "kernel.undefined",
        "{who} shifts by the whole width of the type, or more. " + _UNDEFINED,
        "Mask the count, or shift a wider type.",
    ),
}
