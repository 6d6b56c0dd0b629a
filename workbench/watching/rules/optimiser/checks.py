"""The checks of the optimiser, and what their messages share."""

from collections.abc import Sequence

from workbench.core.checks import Check

LOOP = Check(
    code="optimizer.loop",
    severities=("error", "warning"),
    commands=("watch",),
    summary="Clearing, the backward pass, clipping and the step are missing or out of order.",
    explanation="""
        For a few dozen updates after each new loss or optimiser, and when `zero_grad` is no longer
        called, every gradient is followed by its values, from the backward pass that made it to
        the step that uses it. These are errors, once they have happened at 5 steps:

        - A step uses gradients that an earlier step has used, since nothing cleared them.
        - Gradients are cleared between the backward pass and the step.
        - A loss that another optimiser has stepped on is still in the gradients, as an actor's is
          in its critic's unless they are cleared before the critic's backward pass.
        - Clipping runs when there is no new gradient, and the step uses unclipped ones.
        - An optimiser never steps, while its weights get gradients and nothing else moves them.

        It is a warning where the loop may be meant: two steps on one gradient, two losses that are
        added before either is stepped on, or several batches of which only the last is kept.
        So it is if one loss both fits a critic and, in the actor's term, raises all its values,
        and if an optimiser stops stepping for good while its loss has 256 more backward passes.
        Accumulation, a shared trunk, and gradients or updates written by hand are left alone.
    """,
    bad="loss.backward()\noptimiser.zero_grad()\noptimiser.step()",
    good="optimiser.zero_grad()\nloss.backward()\noptimiser.step()",
    unchecked="no optimiser took enough steps, or several threads learn at once",
    matters_with="optimiser",
)
PARAMETERS = Check(
    code="optimizer.parameters",
    severities=("error", "warning"),
    commands=("watch",),
    summary="A parameter gets gradients, but is in no optimiser.",
    explanation="""
        It had a gradient in 8 backward passes and never moved. The finding blames the line that
        made the optimiser.

        It is an error if a term of the loss trains nothing else, or if an optimiser holds another
        network in its place, such as the target network. It is a warning for a lone parameter, such
        as a `log_std`, and for a newly initialised layer before or after layers that learn. A
        network whose output is compared with the learner's (a teacher, a reference or a target) is
        left alone, and so are layers that were loaded, copied or trained earlier.
    """,
    bad="optimiser = Adam(mean.parameters())",
    good="optimiser = Adam([*mean.parameters(), log_std])",
    unchecked="no optimiser took enough steps",
    matters_with="optimiser",
)
RATE = Check(
    code="optimizer.rate",
    severities=("error", "warning", "note"),
    commands=("watch",),
    summary="The learning rate is negative, or 0 for most of the run.",
    explanation="""
        A negative rate climbs the loss. It is only a note while the negative rates add up to less
        than a tenth of the positive ones, as when a schedule overshoots in its last update.

        A rate counts as 0 below a millionth of its highest. That is reported after 16 such steps,
        for as long as they are more than half of all. It is a warning until the run ends, and if
        other groups of the optimiser learn. The finding blames the scheduler, the assignment or
        the optimiser's construction, whichever set the rate.
    """,
    bad='group["lr"] = 3e-4 * (1 - step / num_updates)',
    good='group["lr"] = 3e-4 * (1 - update / num_updates)',
    unchecked="no optimiser took enough steps",
)


def listed(names: Sequence[object]) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(sorted(map(str, names))[:3]) + more
