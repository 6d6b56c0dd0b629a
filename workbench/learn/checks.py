"""The checks that a training run makes whatever its algorithm. The page imports them too."""

from workbench.core.checks import Check

UNSOLVED = Check(
    code="train.unsolved",
    severities=("warning",),
    commands=("train",),
    summary="The final return is below the preset's goal.",
    explanation="""
        When a run finishes, it plays `eval_episodes` new episodes, and their mean return is held
        against the goal that the preset reaches when all is well. Too few steps, a poor setting
        or a broken sampler can each keep it below. A run without a known goal, such as one on
        your own environment, is not judged. Resuming with more `total_steps` judges it again.
    """,
    language="sh",
    bad="workbench train cartpole --set total_steps=4096",
    good="workbench train cartpole",
    unchecked="An offline run has not finished, or had no environment to run its policy in.",
)

RESTARTED = Check(
    code="train.restarted",
    severities=("note",),
    commands=("train",),
    summary="A resumed run had to begin new episodes.",
    explanation="""
        The episodes in progress could not be restored, because the number of ranks changed, or
        because the environment cannot save its state. Kernels can, and SAC replays single
        environments. The networks and optimisers carry on, but the run no longer equals one that
        was never stopped.
    """,
    language="sh",
    bad="workbench train --resume RUN  # saved by two ranks",
    good="torchrun --nproc-per-node=2 -m workbench train --resume RUN",
)

RANK_LOST = Check(
    code="rank.lost",
    severities=("error",),
    commands=("train",),
    summary="Another rank died, or stopped answering.",
    explanation="""
        Under `torchrun`, another process of the job ended, or did not answer for ten minutes, so
        the others end too. Its own output says why. The last checkpoint is valid, and resumes on
        any number of ranks; on another number, the episodes start afresh.
    """,
    language="sh",
    bad="torchrun --nproc-per-node=2 -m workbench train cartpole  # and one rank is killed",
    good="torchrun --nproc-per-node=2 -m workbench train --resume RUN",
)
