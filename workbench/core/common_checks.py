"""The checks that several features make, each on its own kind of subject."""

from workbench.core.checks import Check

NAN = Check(
    code="value.nan",
    severities=("error", "warning", "note"),
    commands=("watch", "inspect", "check-env", "train"),
    summary="A value that matters is NaN.",
    explanation="""
        One NaN in a loss spoils every weight at the next step, far from the line that made it.

        Under `watch` it is an error once it reaches a loss, a gradient at the optimiser, a weight,
        an action, an observation or a reward, or crashes the script. The finding blames the
        operation that made it; for one made in a backward pass, the forward line.

        In a log it is an error at the first such point of a loss, gradient, value, entropy or KL.
        It is a note before a series' first value, between values that come at every n-th row, in
        episode statistics, and in a gradient that recovers. An empty cell counts only where a
        value was due.
    """,
    bad="advantages = (advantages - advantages.mean()) / advantages.std()  # 0 / 0 if all equal",
    good="advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)",
)

INF = Check(
    code="value.inf",
    severities=("error", "warning", "note"),
    commands=("watch", "inspect", "check-env", "train"),
    summary="A value that matters is infinite.",
    explanation="""
        An infinity becomes a NaN as soon as it meets zero or another infinity. It is judged and
        traced as `value.nan` is. The −∞ of a masked logit is no error while it reaches no loss.
    """,
    bad="log_probs = torch.log(torch.softmax(logits, -1))  # log(0) for an unlikely action",
    good="log_probs = torch.log_softmax(logits, -1)",
)

GROWTH = Check(
    code="value.growth",
    severities=("warning",),
    commands=("watch", "inspect", "train"),
    summary="Values are finite, but exploding.",
    explanation="""
        Under `watch`: a loss, gradient, observation or reward doubled at least four times, to over
        10⁶ and 10⁴ times its first value. In a log: a loss, gradient or value is above 1,000, and
        1,000 times its early size. Look for a learning rate that is too high, a discount of 1 or
        more, or a target that is computed from itself.
    """,
    bad="target = reward + 1.1 * next_value",
    good="target = reward + 0.99 * next_value",
)

MISMATCH = Check(
    code="shape.mismatch",
    severities=("error", "warning"),
    commands=("watch", "inspect", "train"),
    summary="Shapes do not fit.",
    explanation="""
        Under `watch` the script failed on shapes: the finding gives both, the lines that made them,
        and whether a transpose would fit. `workbench.SAC` gives it for an input whose shape is not
        the declared one, and `inspect` for arrays that belong together and disagree.
    """,
    bad="logits = policy(obs.T)  # [features, environments]",
    good="logits = policy(obs)  # [environments, features]",
)

BROADCAST = Check(
    code="shape.broadcast",
    severities=("error", "warning", "note"),
    commands=("watch", "train"),
    summary="A broadcast pairs each sample with every other on the way to the loss.",
    explanation="""
        [B] with [B, 1] gives [B, B] and no error, and each prediction is then fitted to the whole
        batch. The same goes for [1, B] with [B, 1]; for `q[:, actions]` in place of a gather; for a
        [B, A] term that leaks into the target of a [B, 1] prediction; and for a loss function that
        stretches such a prediction.

        The shapes of an accident and of a pairwise table are alike, so their use decides:

        | The result, or its operands | Verdict |
        |---|---|
        | It does not reach the loss | Nothing |
        | It is used as a matrix: a product, softmax or row minimum, or added to one | Nothing |
        | An operand is a bias, a grid, or a view of the other | Nothing |
        | Both have explicit axes, as in `a[:, None] - b[None, :]` or `column - b.T` | Nothing |
        | `a[:, None] - b`, with several features or reduced along one axis | Nothing |
        | `a[:, None] - b`, then a function other than a square, and a mean over all | Warning |
        | `column - b[None]`, reduced along one axis or under no mere square | Nothing |
        | Only sums and differences, and then a mean: loss and gradient are unchanged | Note |
        | Anything else | Error |

        When B equals A, [B, A] with [B] looks like a bias. It is an error if the [B] is reduced
        from the rows of a layer's [B, A], or both come from one index of a minibatch. It is a
        warning if both come from one batch through different layers. Otherwise it passes.
    """,
    bad="loss = (critic(obs) - returns).pow(2).mean()  # [B, 1] with [B]",
    good="loss = (critic(obs).squeeze(-1) - returns).pow(2).mean()",
    unchecked="no backward pass was traced",
    matters_with="optimiser",
)

COLLAPSE = Check(
    code="policy.collapse",
    severities=("warning", "note"),
    commands=("watch", "inspect"),
    summary="The policy has stopped exploring.",
    explanation="""
        A policy that always takes the same action can no longer find a better one.

        Under `watch`: entropy is under 2% of a uniform choice's, or σ is under 1% of its widest or
        under 10⁻⁴, and the task is not solved. It counts as solved if the return has risen by 3.5
        standard errors, or stays at the highest value seen; it must not have fallen back, nor have
        been clearly higher while the policy explored. Without an environment, as in a bandit, the
        returns are the rewards that weight the log-probabilities, so a cost that falls keeps the
        warning. A local optimum passes if nothing better was ever seen.

        In a log: entropy ends below 5% of its start, and near 0. That is only a note if the return
        has risen and stays at its top.
    """,
    bad="loss = policy_loss + 0.5 * entropy.mean()  # entropy is punished",
    good="loss = policy_loss - 0.01 * entropy.mean()",
    unchecked="No distribution was drawn from, or the log has no entropy.",
)

CRASH = Check(
    code="kernel.crash",
    severities=("error", "warning"),
    commands=("audit", "check-env", "train", "bench"),
    summary="A kernel, sampler or environment raised, or ended its process.",
    explanation="""
        The finding names the user's line where it can. In an emulated kernel the causes are a null
        or stray pointer, a failed assertion, a division by zero, and more memory than a GPU gives:
        8 MB of heap, 512 KB local, and 48 KB shared unless `--shared` opts in to more.
    """,
    language="cuda",
    bad="""
        float* sums;
        sums[0] = probs[row * n];
    """,
    good="""
        float sums[MAX_ACTIONS];
        sums[0] = probs[row * n];
    """,
)

HANG = Check(
    code="kernel.hang",
    severities=("error", "warning"),
    commands=("audit", "check-env", "bench"),
    summary="A kernel, sampler or environment did not return.",
    explanation="""
        It was stopped after `--timeout` seconds, and the finding names the line that was running.
        If the code is only slow, raise the timeout.
    """,
    language="cuda",
    bad="""
        while (low < high) {
            int mid = (low + high) / 2;
            if (u > sums[mid]) low = mid; else high = mid;
        }
    """,
    good="""
        while (low < high) {
            int mid = (low + high) / 2;
            if (u > sums[mid]) low = mid + 1; else high = mid;
        }
    """,
)

RACE = Check(
    code="kernel.race",
    severities=("error", "warning"),
    commands=("audit", "check-env", "train", "bench"),
    summary="One thread touches what another writes.",
    explanation="""
        With no barrier between the two, the result depends on which thread runs first. In a
        `KernelEnv`, one agent's call touches what another's writes. A race on a generator's state
        is `stream.duplicate`.
    """,
    language="cuda",
    bad="""
        __shared__ float total;
        total = row_sum(probs, row);
    """,
    good="float total = row_sum(probs, row);",
)

SKIPPED = Check(
    code="file.skipped",
    severities=("warning", "note"),
    commands=("inspect",),
    summary="Cells, arrays or a damaged file were left out.",
    explanation="""
        The verdict covers only what was read. The finding lists what was not, and why: text among
        numbers, objects that only running pickled code could restore, or a damaged file in a
        folder.
    """,
    bad='np.savez("batch.npz", lengths=np.array([[1, 2], [3]], dtype=object))',
    good='np.savez("batch.npz", lengths=np.array([1, 2, 3]), starts=np.array([0, 2]))',
)

CUT_OFF = Check(
    code="file.cut-off",
    severities=("warning", "note"),
    commands=("inspect", "train"),
    summary="The file ends inside a record.",
    explanation="""
        Its writer is still running, or was killed. Everything before the last, partial record was
        read and judged.
    """,
    language="text",
    bad="""
        {"step": 1, "loss": 0.52}
        {"step": 2, "lo
    """,
    good="""
        {"step": 1, "loss": 0.52}
        {"step": 2, "loss": 0.49}
    """,
)
