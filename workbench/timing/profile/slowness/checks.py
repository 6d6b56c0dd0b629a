"""The declarations of what `workbench profile` finds. docs/profile.md has the whole method."""

from workbench.core.checks import Check

_NO_WINDOW = "the script ended before the profiler had looked closely at a few steps or updates."

HOST_READ = Check(
    code="slow.host-read",
    severities=("warning", "note"),
    commands=("profile",),
    summary="The host waits for the GPU at every step.",
    explanation="""
        The host runs ahead of a GPU until it needs a value: for `.item()`, `.cpu()` or an `if`, or
        to learn the size of what `nonzero` or a boolean mask selects. Then it waits until the
        queue is empty, and no CUDA graph can hold that step. On a CPU the same calls are found,
        and the message says that they *would* wait.

        A **warning** is a read on a line of yours at every environment step, or in a loop of 32 or
        more in an update or after a rollout. It is a **note** if a library or torch makes it, as a
        distribution's validation does; in a loop of 12 or more; or if a CPU run cannot tell where
        the tensor lives. The one read that gives an environment on the host its action is no
        finding, and neither are a few for each update or for logging. The report lists them all.
    """,
    bad="""
        if done.any():
            state[done] = fresh[done]
    """,
    good="state = torch.where(done[:, None], fresh, state)",
    unchecked=_NO_WINDOW,
)
UPLOAD = Check(
    code="slow.upload",
    severities=("warning", "note"),
    commands=("profile",),
    summary="Data is copied to the GPU at every step.",
    explanation="""
        An ordinary copy to a GPU waits for its queue, as a read does, however small it is.

        A **warning** is an upload on a line of yours at every step of an environment that is on
        the device; or one of the same numbers each time; or a loop that uploads four and more
        pieces in a step, or 32 in an update. Other uploads at every step are a **note**, but for
        that of the observation from an environment on the host. `data.slowness.uploads` has them
        all.
    """,
    bad="obs = state / torch.tensor([2.4, 3.0, 0.2, 3.0], device=device)",
    good="""
        scale = torch.tensor([2.4, 3.0, 0.2, 3.0], device=device)  # before the loop
        obs = state / scale
    """,
    unchecked=_NO_WINDOW,
)
TINY_OPERATIONS = Check(
    code="slow.tiny-operations",
    severities=("warning", "note"),
    commands=("profile",),
    summary="A step is made of many tiny operations.",
    explanation="""
        A GPU finishes an operation on up to 65,536 elements in about the time that the host takes
        to launch it, so it mostly idles. A CUDA graph launches them all at once, and
        `torch.compile` also fuses them. Views, the optimiser's step and compiled code do not
        count, and a backward pass counts once.

        A **note** is 50 and more for each environment step, or 200 for each update. It is a
        **warning** if your own lines have 200 for each step, or one line has 50 for each step or
        500 for each update, which is usually a loop in Python.
    """,
    bad="reward = torch.stack([-(row**2).sum() for row in state])",
    good="reward = -(state**2).sum(dim=1)",
    unchecked=_NO_WINDOW,
)
RECOMPILE = Check(
    code="slow.recompile",
    severities=("warning", "note"),
    commands=("profile",),
    summary="torch.compile compiles a function again and again.",
    explanation="""
        A compiled function is tied to the shapes and Python values that it was compiled for, and
        is compiled anew when one changes. At its limit, usually 8, torch gives up and runs the
        function eagerly. The message quotes torch's reason.

        A first compilation does not count, nor the one switch of a size or a number to dynamic,
        nor a second form with or without gradients. A **warning** is one cause that comes three
        times or more, or reaches the limit. Any other recompilation is a **note**.
    """,
    bad="self.steps += 1  # a Python number that the compiled forward reads",
    good='self.register_buffer("steps", torch.zeros(()))  # and `self.steps += 1` as before',
    unchecked="this release of torch does not give its reasons.",
)
TIMER = Check(
    code="slow.timer",
    severities=("warning", "note"),
    commands=("profile",),
    summary="A timer stops without waiting for the GPU.",
    explanation="""
        A call returns once its kernel is queued. So a timer that does not wait measures the
        launches, and the work's time turns up in whatever waits next.

        A timer is two readings of a clock in your code, of which you subtract one from the other.
        It is healthy if `synchronize` or any read comes after the last operation inside it; on a
        CPU, a `synchronize` that only a GPU would run counts too. It is a **warning** if a quarter
        or more of its operations come after its last wait, and else a **note**. A timer around a
        whole iteration is at most a note, unless the loop's only waits are outside it. A meter
        that divides by the time since the start, or since its own last reading, is no timer.
    """,
    bad="""
        start = time.perf_counter()
        action = policy(obs)
        seconds = time.perf_counter() - start
    """,
    good="""
        torch.cuda.synchronize()
        start = time.perf_counter()
        action = policy(obs)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    """,
    unchecked=f"{_NO_WINDOW} Or another profiler ran, or a timer's end was not seen.",
)

CHECKS = (HOST_READ, UPLOAD, TINY_OPERATIONS, RECOMPILE, TIMER)
