"""The declarations of the faults that an environment can have.

`check-env` looks for all of them, in `inspecting/environments`, and `train` for some. This module
imports neither torch nor Gymnasium, so any process may use it.
"""

from workbench.core.checks import Check

SPACE = Check(
    code="env.space",
    severities=("error", "warning"),
    commands=("check-env",),
    summary="What the environment returns disagrees with its spaces.",
    explanation="""
        A learner sizes its networks and buffers from the spaces, so another shape or dtype is
        broadcast or rounded without a word.

        It is an error if an observation has another shape than its space, a dtype that the space
        cannot hold, or a finite value outside its bounds by more than rounding. It is also an error
        if `step()` returns something that cannot be read. It is a warning if a reward or a flag has
        an extra axis.
    """,
    bad="""
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)
        obs = np.array([position, speed])  # float64
    """,
    good="""
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)
        obs = np.array([position, speed], np.float32)
    """,
    unchecked="It declares no `observation_space`, or its observations hold no arrays.",
)

ALIASED = Check(
    code="env.aliased",
    severities=("error", "warning", "note"),
    commands=("check-env",),
    summary="A later call overwrites what the environment returned.",
    explanation="""
        A caller that keeps an observation, as every rollout buffer does, then holds that of a later
        step. The results of the last three calls are compared with what they held when they were
        returned, so two buffers that take turns are found too.

        It is an error for an observation. It is a warning for a reward or a flag, and if the
        environment declares `copy = False`, as an attribute or in `metadata`. It is a note where
        the library works that way: all of PufferLib's buffers, and Isaac Lab's rewards and flags.
    """,
    bad="return self.state, reward, terminated, truncated, {}",
    good="return self.state.copy(), reward, terminated, truncated, {}",
    unchecked="The observations hold no arrays.",
)

DUPLICATE = Check(
    code="env.duplicate",
    severities=("error", "warning", "note"),
    commands=("check-env",),
    summary="Environments, episodes or the components of a start share their randomness.",
    explanation="""
        The learner then sees far fewer situations than the count of steps suggests. The check
        resets with 40 to 200 seeds, and gives every environment the same actions.

        It is an error if environments share starts or trajectories, if episodes repeat their
        starts, or if one component of a start is a linear function of another and is free of it
        later. It is a warning if environments share their noise or mirror each other, and if one of
        two such components never moves. A fixed start is a note, and so are components that mirror
        each other. A history may start filled with its first frame.
    """,
    bad="self.state[:] = self.np_random.uniform(-1, 1, 4)  # one draw for all environments",
    good="self.state[:] = self.np_random.uniform(-1, 1, (self.num_envs, 4))",
    unchecked="The observations hold no arrays, or the starts are not all finite.",
)

AUTORESET = Check(
    code="env.autoreset",
    severities=("error", "warning", "note"),
    commands=("check-env",),
    summary="It resets at another step than it declares, or loses the final observation.",
    explanation="""
        Wrappers and learners then pair observations with the wrong episode, and a time limit
        bootstraps from the next episode's start.

        The real mode is read from where the observations jump to a start, and is compared with
        `metadata["autoreset_mode"]`. A vector that resets in the same step must keep each final
        observation in `info`. A single environment must not reset itself. All of these are errors,
        except that a vector which declares no mode, and is not next-step, gets a warning. Isaac
        Lab and PufferLib keep no final observations by design, which is a note.
    """,
    bad="""
        self.restart(ended)
        info["final_obs"] = self.state.copy()  # already the next start
    """,
    good="""
        info["final_obs"] = self.state.copy()
        self.restart(ended)
    """,
    unchecked="""
        No episode ended, or fewer than three in more than two environments, or the observations
        hold no arrays.
    """,
)

RESET = Check(
    code="env.reset",
    severities=("error", "warning"),
    commands=("check-env",),
    summary="State survives a reset, or a seed does not reproduce a run.",
    explanation="""
        Episodes then depend on each other, and one NaN can spoil an environment for good.

        It is an error if a start depends on the episode before, if time limits fall at fixed times
        wherever the episodes began, if a NaN outlives a reset, or if the same seed and actions give
        another run. It is a warning if the two runs differ only by rounding, or if the environment
        changes in stages and in one direction, as a curriculum does.
    """,
    bad="self.speed *= ~ended  # NaN × 0 is NaN",
    good="self.speed[ended] = 0",
    unchecked="`reset()` takes no seed, or too few episodes ended.",
)

PARTIAL_RESET = Check(
    code="env.partial-reset",
    severities=("error", "warning"),
    commands=("check-env",),
    summary="Resetting some environments of a vector disturbs the others, or leaves those stale.",
    explanation="""
        Collectors reset only the environments that have ended, so such a fault spoils episodes all
        through training, and never shows in one environment alone.

        A seed is played with and without a partial reset in mid-episode, and with that reset after
        other actions. It is an error if the other environments' next steps or time limits change,
        or if a reset one depends on its past, starts unlike after a full reset, repeats a start, or
        keeps its step counter. If only the observations that the reset returns for the others
        change, that is an error when they leap, a warning when they move by about a step, and fine
        when it is noise.
    """,
    bad="""
        self.place[which] = self.draw_starts(which)
        self.push_frame()  # for all environments
    """,
    good="""
        self.place[which] = self.draw_starts(which)
        self.history[which] = self.place[which, None]
    """,
    unchecked="""
        It does not reset by itself and takes no partial reset, the call raises, a run cannot be
        repeated, or its environments share a generator in native code.
    """,
)

EMPTY_MASK = Check(
    code="env.mask",
    severities=("error",),
    commands=("check-env", "train"),
    summary="A mask forbids every action.",
    explanation="""
        The mask forbids every action of an agent, or every choice of one head, though the episode
        goes on. No distribution fits such a mask, so `train` stops. An episode's last state may
        allow nothing.

        A mask is `info["action_mask"]`, `obs["action_mask"]` or what `action_masks()` returns, with
        true or 1 for allowed.
    """,
    bad='info["action_mask"] = self.stock > 0  # all false once everything is sold',
    good='info["action_mask"] = np.append(self.stock > 0, True)  # the last action is to wait',
    unchecked="The mask has the wrong size, or is meant to be added to the logits.",
)

DIFFERS = Check(
    code="env.differs",
    severities=("error",),
    commands=("check-env",),
    summary="The environment differs from its reference.",
    explanation="""
        With `--against`, both get the same seeds and actions. The finding names the first step,
        environment and field at which they differ. Values agree if they are within 10⁻⁵ of the
        observation's size, plus the rounding that has built up in the episode.
    """,
    bad="""
        speed += DT * acceleration
        position += DT * speed  # the reference moves first
    """,
    good="""
        position += DT * speed
        speed += DT * acceleration
    """,
    unchecked="The check stopped before it came to the comparison.",
)
