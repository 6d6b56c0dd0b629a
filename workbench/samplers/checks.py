"""The checks of a sampler: its frequencies, its random streams, and its CUDA kernel.

`auditing/` makes them. They are declared here because the gallery, training and the page name them
too, and the page must not load torch.
"""

from workbench.core.checks import Check

_ONCE_STOPPED = "An earlier finding stopped the audit."

# What a sampler returns.

BIAS = Check(
    code="sampler.bias",
    severities=("error",),
    commands=("audit", "train", "bench"),
    summary="Frequencies differ from the target distribution.",
    explanation="""
        A policy gradient assumes that actions follow the policy's probabilities, so a biased
        sampler trains on a wrong gradient.

        Each action's count is judged by a binomial likelihood ratio, for each thread and pooled
        over the threads that share a row. In 10 s with a fast sampler, that catches 0.0003 in one
        probability. The finding names the cause where one fits: softmax applied twice, a
        temperature, a shift, the wrong row, an epsilon or coarse noise. A continuous sampler's
        noise is recovered and binned. In training, counts are compared with the sum of the
        policy's own probabilities.
    """,
    bad="actions = Categorical(logits=probs).sample()  # softmax is applied twice",
    good="actions = Categorical(probs=probs).sample()",
    unchecked=_ONCE_STOPPED,
)

IMPOSSIBLE_ACTION = Check(
    code="sampler.impossible-action",
    severities=("error",),
    commands=("audit", "train", "bench"),
    summary="An action that is masked, or has probability 0, is drawn.",
    explanation="""
        Its log-probability is −∞, which spoils the loss. One such draw fails. The audit's rows
        have zeros first, in the middle and last, and some sum to 0.999. In 10 s with a fast
        sampler, a fault that comes once in 10⁸ draws is caught.
    """,
    bad="actions = (probs.cumsum(-1) < u).sum(-1).clamp(max=k - 1)  # if a row sums to 0.999",
    good="""
        sums = probs.cumsum(-1)
        actions = (sums <= u * sums[..., -1:]).sum(-1)
    """,
    unchecked="The sampler is continuous, or an earlier finding stopped the audit.",
)

OUT_OF_RANGE = Check(
    code="sampler.out-of-range",
    severities=("error",),
    commands=("audit", "train", "bench"),
    summary="An action is outside its range, or not finite.",
    explanation="""
        A categorical action must be a whole number from 0 to K − 1. A continuous one must be
        finite, and within `--low` and `--high` if it has bounds, also when the mean lies far
        beyond them. One such draw fails.
    """,
    bad="actions = torch.tanh(mean) + log_std.exp() * noise  # the noise leaves the bounds",
    good="actions = torch.tanh(mean + log_std.exp() * noise)",
    unchecked=_ONCE_STOPPED,
)

TAIL = Check(
    code="sampler.tail",
    severities=("error",),
    commands=("audit", "train", "bench"),
    summary="Rare actions are drawn too seldom, too often or unevenly.",
    explanation="""
        Such a fault hardly moves any one frequency, but it changes exploration. The audit uses
        rows with 2,047 rare actions. It judges their total and each of them by a likelihood
        ratio, and how many are ever reached: noise of 8 bits shows in 1,000 draws. A Gaussian's
        tails begin at 2.5σ. An action is rare below 0.001 in a file of draws, and up to 1/128 in
        training.
    """,
    bad="u = torch.rand(shape, dtype=torch.bfloat16)  # 8 bits of noise",
    good="u = torch.rand(shape, dtype=torch.float32)",
    unchecked="The sampler takes fewer than 64 actions, or a file of draws has no rare action.",
)

LOG_PROB = Check(
    code="sampler.log-prob",
    severities=("error",),
    commands=("audit", "train", "bench"),
    summary="The returned log-probability is not that of the action.",
    explanation="""
        PPO's ratio and SAC's entropy are computed from it. It must be within 0.001 of the exact
        value: 0.011 for a continuous sampler, 0.005 in a file of draws, and more for 16-bit types.
        If the values fit just one usual mistake, the finding names it, also in `evidence.cause`.

        A squashed log-probability may include the constant for the scaling to `--low` and
        `--high`, or leave it out. An action that is clipped to a bound has the probability of the
        whole tail beyond it. A squashed Gaussian is also tried with means of ±12 to ±28, where
        tanh rounds to 1: the value must be finite, and no lower than its noise can explain.
    """,
    bad="log_probs = normal.log_prob(u).sum(-1)  # for the action tanh(u)",
    good="log_probs = (normal.log_prob(u) - 2 * (math.log(2) - u - softplus(-2 * u))).sum(-1)",
    unchecked="The sampler returns no log-probabilities, or the file has none.",
)

LAYOUT = Check(
    code="sampler.layout",
    severities=("error",),
    commands=("audit", "bench"),
    summary="A strided view gives other results than its contiguous copy.",
    explanation="""
        Code that takes a tensor's pointer reads the wrong elements of a view. One-hot rows are
        given transposed, as every other column, and as a slice of wider rows. One wrong action
        fails. Raising an exception on a view is a fair refusal.
    """,
    bad="launch(probs.data_ptr(), actions.data_ptr())",
    good="""
        probs = probs.contiguous()
        launch(probs.data_ptr(), actions.data_ptr())
    """,
    unchecked="The subject is a kernel, a file or continuous, or contiguous rows already fail.",
)

BAD_INPUT = Check(
    code="sampler.bad-input",
    severities=("warning",),
    commands=("audit",),
    summary="Invalid rows are accepted, or hang or crash the sampler.",
    explanation="""
        A sampler that draws from a row of NaNs hides a network that has diverged. It is given a
        NaN row, a negative row and an all-zero row, and should raise for each. A kernel refuses a
        row by an assertion, or by writing no valid action.
    """,
    bad="actions = (probs.log() + gumbel).argmax(-1)",
    good="""
        if not ((probs >= 0).all() and (probs.sum(-1) > 0).all()):
            raise ValueError("a row of probs is no distribution")
        actions = (probs.log() + gumbel).argmax(-1)
    """,
    unchecked="The subject is a file, continuous, a kernel that cannot be emulated, or a function "
    "on a GPU in the caller's own process.",
)

BAD_OUTPUT = Check(
    code="sampler.bad-output",
    severities=("error",),
    commands=("audit", "bench"),
    summary="The sampler returns the wrong shape or type.",
    explanation="""
        `fn(probs)` must return actions `[envs, agents]`, or `(actions, log_probs)`, and a
        continuous sampler actions `[envs, agents, D]`. A trailing axis of 1 is fine. The result may
        be a tensor, a NumPy array, or anything with DLPack or `__cuda_array_interface__`.
    """,
    bad="actions = torch.multinomial(probs.flatten(0, 1), 1)",
    good="actions = torch.multinomial(probs.flatten(0, 1), 1).view(probs.shape[:2])",
)

CHANGES_INPUT = Check(
    code="sampler.changes-input",
    severities=("error",),
    commands=("audit", "bench"),
    summary="The sampler overwrites its input.",
    explanation="""
        The caller goes on to use those values, for the log-probability or the entropy. The finding
        names the line that changes them. A change within 0.2%, as from rescaling a row that
        already sums to 1, is allowed.
    """,
    bad="sums = probs.cumsum_(-1)",
    good="sums = probs.cumsum(-1)",
)

CHOSEN_UNIFORMS = Check(
    code="sampler.chosen-uniforms",
    severities=(),
    commands=("audit",),
    summary="The ends of the uniform's range were not tried.",
    explanation="""
        Some faults need one exact uniform, which comes about once in 10⁸ draws. The audit replaces
        one random number of a call: by the smallest and the largest that its generator can give,
        and by each boundary of the cumulative distribution with its neighbours. That covers the
        uniforms and exponentials that Python code asks torch, NumPy or `random` for, and in an
        emulated kernel those of cuRAND, Numba and Triton. What it finds has its usual code, with
        `evidence.row` and `evidence.uniform` as proof.
    """,
    language="cuda",
    bad="float u = my_generator(&states[i]);",
    good="float u = curand_uniform(&states[i]);",
    unchecked="The sampler draws no such number, as with `torch.multinomial` or a generator of its "
    "own; its kernel is not emulated; or it fails without them.",
)

TOKENS = Check(
    code="sampler.tokens",
    severities=("note",),
    commands=("audit", "bench"),
    summary="What a sampler of tokens was seen to do, and what the draws leave open.",
    explanation="""
        Libraries apply top-k, top-p and min-p in different orders, and each order is sound. The
        note says which the draws fit (`evidence.orders`). It also gives the largest vocabulary that
        was tried, where draws are few, and the bias that would have shown there. Any usual mistake
        that the draws would fit too is in `evidence.not_ruled_out`.
    """,
    language="sh",
    bad="workbench audit my.py:sample --logits  # its top-p is taken for a bias",
    good="workbench audit my.py:sample --logits --temperature 0.7 --top-p 0.9",
)

FREQUENCY_CHECKS = (OUT_OF_RANGE, IMPOSSIBLE_ACTION, BIAS)

# Whether each thread's random numbers are its own.

FROZEN = Check(
    code="stream.frozen",
    severities=("error",),
    commands=("audit", "train", "bench"),
    summary="A thread repeats one action.",
    explanation="""
        Its generator does not advance: the state is not stored back, or is seeded on every call.
        An argmax with no noise looks the same. It is judged by the chance of so long a run, and
        one such thread shows in 32 draws. On a GPU it is also tried under CUDA-graph replay.
    """,
    language="cuda",
    bad="""
        curandState state = states[i];
        float u = curand_uniform(&state);
    """,
    good="""
        curandState state = states[i];
        float u = curand_uniform(&state);
        states[i] = state;
    """,
    unchecked=_ONCE_STOPPED,
)

DUPLICATE = Check(
    code="stream.duplicate",
    severities=("error",),
    commands=("audit", "check-env", "train", "bench"),
    summary="Threads share a stream.",
    explanation="""
        Each thread's frequencies are right, but many environments explore as one. All pairs of
        threads are compared, by hashes of windows and then draw by draw, and one pair shows in 32
        draws. The finding says which threads agree, and in a kernel names the `curand_init`. Each
        component of a continuous action counts as a thread.
    """,
    language="cuda",
    bad="curand_init(seed, threadIdx.x, 0, &states[i]);",
    good="curand_init(seed, blockIdx.x * blockDim.x + threadIdx.x, 0, &states[i]);",
    unchecked=_ONCE_STOPPED,
)

SHIFTED = Check(
    code="stream.shifted",
    severities=("error",),
    commands=("audit", "train", "bench"),
    summary="One stream is another, some draws later.",
    explanation="""
        The threads read one stream at different offsets. All pairs are compared at every shift,
        in either direction, so one pair shows up to 1,000 draws apart. Streams that overlap
        further apart are not seen. Training compares neighbouring threads up to four steps apart.
    """,
    language="cuda",
    bad="curand_init(seed, 0, i, &states[i]);  // i is an offset",
    good="curand_init(seed, i, 0, &states[i]);  // i is a subsequence",
    unchecked=_ONCE_STOPPED,
)

CORRELATED = Check(
    code="stream.correlated",
    severities=("error",),
    commands=("audit", "train", "bench"),
    summary="Two threads' draws depend on each other.",
    explanation="""
        The audit judges sums of products for all pairs of up to 8,192 threads; the same, pooled,
        for every offset between threads at lags up to 16; and the joint table of neighbours. In
        10 s with a fast sampler it catches a correlation of 0.31 in one pair, and of 0.0044 in a
        pattern that all threads share. Dependence that a bias explains is not counted.
    """,
    language="cuda",
    bad="""
        unsigned state = step * threads + i;
        float u = (state * 1664525u + 1013904223u) * 0x1p-32f;
    """,
    good="float u = curand_uniform(&states[i]);  // after curand_init(seed, i, 0, &states[i])",
    unchecked=_ONCE_STOPPED,
)

SERIAL = Check(
    code="stream.serial",
    severities=("error",),
    commands=("audit", "train", "bench"),
    summary="A draw depends on the thread's earlier ones.",
    explanation="""
        The audit judges lags up to 16, by thread and pooled, with the same power as for
        `stream.correlated`. It also judges tables of transitions, and finds cycles with periods up
        to about 20,000. For `--kind ou`, it is the noise's increments that must be independent, so
        a wrong `--theta` or `--dt` gets this code too.
    """,
    language="cuda",
    bad="curand_init(seed, i, 4 * (step % 256), &state);  // the counter wraps",
    good="curand_init(seed, i, 4ull * step, &state);",
    unchecked=_ONCE_STOPPED,
)

GRAPH_REPLAY = Check(
    code="stream.graph-replay",
    severities=(),
    commands=("audit",),
    summary="Streams were not tried in a CUDA graph.",
    explanation="""
        A graph replays the arguments that it captured, so a seed or a counter that the host
        advances stays the same. On a GPU, the audit captures one call of a function and judges the
        replays. What it finds has its usual code, most often `stream.frozen`.
    """,
    language="sh",
    bad="workbench audit my.py:sample --device cpu",
    good="workbench audit my.py:sample --device cuda",
    unchecked="There is no GPU, the function cannot be captured, or the subject is a kernel.",
)

WIDE_LAUNCH = Check(
    code="stream.wide-launch",
    severities=(),
    commands=("audit",),
    summary="More than 1,024 agents were not tried.",
    explanation="""
        By default a kernel is launched with a block for each environment and a thread for each
        agent, and a block holds 1,024 threads. `--block` makes the launch flat, so that the audit
        can try 3 environments of 1,500 agents.
    """,
    language="sh",
    bad="workbench audit my.cu:sample",
    good="workbench audit my.cu:sample --block 256",
    unchecked="The subject is a kernel, and `--block` is not given.",
)

STREAM_CHECKS = (FROZEN, DUPLICATE, SHIFTED, CORRELATED, SERIAL)

# The user's own CUDA kernel. Crashes, hangs and races are in core/common_checks.py.

OUT_OF_BOUNDS = Check(
    code="kernel.out-of-bounds",
    severities=("error",),
    commands=("audit", "check-env", "bench"),
    summary="A kernel reads or writes outside an array.",
    explanation="""
        The emulator checks every access to an argument, a `__shared__`, `__device__` or local
        array, and a heap block, so one element too far fails. The finding names the line and the
        thread, and `evidence` has the argument and the index. In a kernel that cannot be emulated,
        only writes just outside an argument are caught.
    """,
    language="cuda",
    bad="""
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        actions[i] = draw(probs + i * k);
    """,
    good="""
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < threads) actions[i] = draw(probs + i * k);
    """,
    unchecked=_ONCE_STOPPED,
)

UNWRITTEN_OUTPUT = Check(
    code="kernel.unwritten",
    severities=("error",),
    commands=("audit", "check-env", "bench"),
    summary="A launch leaves part of an output unwritten.",
    explanation="""
        The caller then reads the previous step's action, or whatever the memory held. Every
        element of `actions` and `log_probs` must be written in every launch. If the part that was
        written fits a block or a warp for each row, the finding gives the options for that launch.
    """,
    language="cuda",
    bad="""
        for (int j = 0; j < k; ++j)
            if (u < (sum += row[j])) { actions[i] = j; return; }
    """,
    good="""
        for (int j = 0; j < k; ++j)
            if (u < (sum += row[j])) { actions[i] = j; return; }
        actions[i] = last_possible;
    """,
    unchecked=_ONCE_STOPPED,
)

BARRIER = Check(
    code="kernel.barrier",
    severities=("error", "warning"),
    commands=("audit", "check-env", "bench"),
    summary="Only some threads reach a barrier.",
    explanation="""
        Every thread of a block must reach the same `__syncthreads()`, and every lane of a mask the
        same warp operation. It is only a warning if the others have ended, and either merely fill
        the last block or were launched with `--grid`: current GPUs do not wait for those.
    """,
    language="cuda",
    bad="if (threadIdx.x < stride) { sums[threadIdx.x] += other; __syncthreads(); }",
    good="""
        if (threadIdx.x < stride) sums[threadIdx.x] += other;
        __syncthreads();
    """,
    unchecked="The kernel cannot be emulated, or an earlier finding stopped the audit.",
)

UNDEFINED = Check(
    code="kernel.undefined",
    severities=("warning", "note"),
    commands=("audit", "check-env", "bench"),
    summary="A GPU may compute something else than the emulator did.",
    explanation="""
        It is a warning when a kernel reads shared memory that its block has not written, shuffles
        from a lane that takes no part, or converts a float that is too large for its integer. A
        shift by the whole width of a type is a note, since a rotation comes out the same anyway.
    """,
    language="cuda",
    bad="unsigned bits = u * 4294967296.0f;  // u can be 1",
    good="unsigned bits = __float2uint_rz(u * 4294967296.0f);",
)

LIMIT = Check(
    code="kernel.limit",
    severities=("warning", "note"),
    commands=("audit", "bench"),
    summary="A kernel cannot take one of the audit's larger shapes.",
    explanation="""
        The audit used a smaller shape, and says which. It is a warning if an array overflowed or
        the heap ran out, and a note if the kernel refused, as by an assertion. An overflow with
        8×16×4, or with `--shape`, is the error `kernel.out-of-bounds`.
    """,
    language="cuda",
    bad="float sums[32];",
    good="float sums[K];  // with -D K={k}",
)

GUESS = Check(
    code="kernel.guess",
    severities=("warning", "note"),
    commands=("audit", "bench"),
    summary="Something about a kernel's arguments or launch was guessed.",
    explanation="""
        A note lists what was guessed: the kernel, its set-up kernel, each parameter's role, or a
        hard-coded number of actions. The verdict holds only if the guess is right. It is a warning
        if a header was not found, and was left out.
    """,
    language="sh",
    bad="workbench audit my.cu",
    good="""
        workbench audit my.cu:sample --args state,probs,actions,threads,k \\
            --init setup --init-args state,seed,threads
    """,
)

# Kernels that the user's own Python launches.

ARGUMENT = Check(
    code="kernel.argument",
    severities=("error",),
    commands=("audit", "check-env", "bench"),
    summary="Host code gives a kernel an argument of another type than it takes.",
    explanation="""
        A launch passes bytes, and nothing checks them: a kernel that takes `float*` reads an array
        of float64 as twice as many floats, all of them wrong. The finding names the launch's line
        and the parameter, and `evidence` has both types.
    """,
    bad="kernel(gpuarray.to_gpu(np.full(4, 0.25)), actions, block=(64, 1, 1))",
    good="kernel(gpuarray.to_gpu(np.full(4, 0.25, np.float32)), actions, block=(64, 1, 1))",
)

EMULATED = Check(
    code="kernel.emulated",
    severities=("note",),
    commands=("audit", "check-env", "bench"),
    summary="Code that is written for a GPU ran on the CPU.",
    explanation="""
        Without a GPU, or with `--device cpu`, kernels of Numba, Triton, PyCUDA and CuPy are
        emulated, and tensors that are sent to "cuda" stay on the CPU. The verdict is on the
        kernels' logic: it says nothing of their speed, and the last bit of a float can differ.
    """,
    language="sh",
    bad="workbench audit my.py:sample --device cpu",
    good="workbench audit my.py:sample --device cuda",
)

NOT_EMULATED = Check(
    code="kernel.not-emulated",
    severities=("note",),
    commands=("audit", "check-env", "bench"),
    summary="Host code or its kernel uses something that needs a real GPU.",
    explanation="""
        The finding names it, and its line. That is no fault in the code, so the verdict is
        `inconclusive`.
    """,
    bad="cuda.cg.this_grid().sync()",
    good="cuda.syncthreads()",
)
