"""What a profile may have been unable to see."""

from workbench.core.checks import Check

UNSTEADY = Check(
    code="profile.unsteady",
    severities=(),
    commands=("profile",),
    summary="Too little training was seen to divide its time.",
    explanation="""
        A profile needs two updates and a tenth of a second after the first iteration, which is
        warm-up. Without them it is inconclusive, and its `reason` says what was missing.
    """,
    language="sh",
    bad="workbench profile train.py --iterations 1",
    good="workbench profile train.py --iterations 20",
)
NO_ENVIRONMENT = Check(
    code="profile.no-environment",
    severities=(),
    commands=("profile",),
    summary="No environment was seen to step, so its steps could not be counted.",
    explanation="""
        An environment is a class that `watch` would know, or a function of yours that takes an
        action and returns an observation, a reward and flags. Without one, `environment` has the
        lines that turn a network's output into its next input. A simulator that is a network is in
        `policy`. A script that learns from a dataset has none.
    """,
    bad="state = state + 0.1 * action\nreward, done = -state.abs(), state.abs() > 1",
    good="state, reward, done = simulate(state, action)",
)
