"""The checks that several of the learning rules make."""

from workbench.core.checks import Check

_NO_ROWS = "no environment was seen, or too few training rows match its transitions"

MISALIGNED = Check(
    code="data.misaligned",
    severities=("error",),
    commands=("watch",),
    summary="The parts of a training row come from different transitions.",
    explanation="""
        Each row is found in the log of transitions by its observation. Its action, reward, end
        flag, next observation or advantage is then that of the step before or after, of another
        row, or of another action than the one taken. `evidence.slip` says which, and
        `evidence.rows` shows some rows beside the logged ones.

        Actions may be scaled, clipped, squashed or looked up in a table, and the next observation
        may be n steps ahead. A reward that is no logged one, as with a bonus, is not judged.
    """,
    bad="""
        obs = next_obs
        buffer.add(obs, action, reward, next_obs, terminated)
    """,
    good="""
        buffer.add(obs, action, reward, next_obs, terminated)
        obs = next_obs
    """,
    unchecked=_NO_ROWS,
)
UNREAL = Check(
    code="data.unreal",
    severities=("error", "warning"),
    commands=("watch",),
    summary="Rows that never happened are trained on.",
    explanation="""
        They are a buffer's slots that were never filled, steps that only reset an environment, or
        observations that the environment has overwritten since they were stored. Only rows that get
        a gradient count. Steps that only reset are a warning in an on-policy batch, where each is
        used once.

        Rows that are merely absent from the log are no fault: they may be demonstrations, augmented
        or relabelled, or a model's.
    """,
    bad="rows = rng.integers(capacity, size=64)",
    good="rows = rng.integers(min(count, capacity), size=64)",
    unchecked=_NO_ROWS,
    matters_with="transitions",
)
TARGET = Check(
    code="value.target",
    severities=("error", "warning"),
    commands=("watch",),
    summary="A critic's one-step or n-step target is wrong.",
    explanation="""
        The target is taken apart into reward + factor × value, and each part is compared with the
        logged transition. `evidence.slip` names the mistake. Errors: `mask-missing`,
        `mask-inverted`, `present-state`, `next-episode`, `entropy-sign`, `worst-action`. Warnings:
        `time-limit`, which is right if the limit is part of the task, and `gradient`, which is
        right for a residual-gradient method.

        `maximised` is an error too: the critic's squared error or cross-entropy has the wrong sign,
        no update lowers it, and it has grown.

        Returns that are summed over a rollout are judged under `rollout.returns` and
        `rollout.boundary`. A categorical critic's projected target is not judged.
    """,
    bad="target = reward + gamma * terminated * next_value",
    good="target = reward + gamma * (1 - terminated) * next_value",
    unchecked="no target of the form reward + γ × value was found for logged transitions",
    matters_with="bootstrap",
)
STALE = Check(
    code="acting.observation",
    severities=("error",),
    commands=("watch",),
    summary="The policy is given an old observation.",
    explanation="""
        Before nearly every step, a network was given an earlier observation, and none was given
        the present one. Or that is so after every reset, whose result the script drops. With a
        normaliser in the script, only an input that stays the same is noticed.
    """,
    bad="next_obs, reward, terminated, truncated, info = env.step(policy(obs))",
    good="obs, reward, terminated, truncated, info = env.step(policy(obs))",
    unchecked="no torch module was seen to be given the environment's observations",
)
DIRECTION = Check(
    code="policy.direction",
    severities=("error", "warning"),
    commands=("watch",),
    summary="The update moves the policy away from its better actions.",
    explanation="""
        `evidence.slip` names the mistake:

        - `reversed`: each row's weight, −∂loss/∂log π, falls as its advantage or its logged return
          rises. Rewards that the script negates, and a critic of costs, are not accused.
        - `lowers-critic`: an actor's loss lowers a critic that estimates the rewards.
        - `ratio`: the probability ratio is old / new.
        - `clip`: the clipped objective takes the larger gain of the two, or their signs differ.
        - `undetached` (a warning): the policy's loss also trains the critic, through the advantage.

        Without an environment, a score may be a cost. Lowering it is then a warning, and only if it
        is never above 0, lies within 0…1, or scores tokens.
    """,
    bad="loss = (log_prob * advantage).mean()",
    good="loss = -(log_prob * advantage).mean()",
    unchecked="no policy's loss was found whose rows could be told better from worse",
    matters_with="policy",
)
