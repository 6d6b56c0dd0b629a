"""What a profiled process tells its supervisor. It appends these to a file, one on each line.

| Key | Value |
|---|---|
| `process` | Its `name` and the `versions` of its libraries |
| `places`, `stacks` | More `Place`s, and more lists of their numbers, outermost first |
| `program` | The source that `python -c` was given |
| `environment` | The file and first line of a function that steps an environment |
| `device` | Its `name` for torch, and its `hardware` |
| `slice` | A part of one thread's time: see `Track.cut` |
| `trace` | What was seen of the traced window: see `Tracer.stop` |
| `slowness` | What the close windows have shown so far |
| `note`, `finding` | A sentence for the report; a failure of the script or of the profiler |
"""

from enum import Enum
from typing import NamedTuple

LOG = ".profile.jsonl"
"""The end of the name of a process's file."""
STEPS_ENVIRONMENTS, STOPPING = "steps-environments", "stopping"
"""Empty files among those. One says that the learner times its environments, whose workers
therefore need not. The other says that the supervisor is ending the run.
"""

CLOCK_RANGE = "workbench: clock"
"""A range in the trace of torch's profiler, whose time is also known by our clock."""

# What a thread is doing, as far as the hooks know. Plain numbers, since they are set at every step.
STATES = STEPPING, RESETTING, ACTING, BACKWARD, OPTIMISING, LEARNING, STARTING, ENDED = range(8)
"""`ACTING` follows a call of an environment, and `LEARNING` a backward pass or optimiser step."""
UPDATING = (BACKWARD, OPTIMISING, LEARNING)


class Span(NamedTuple):
    """A kind of time between two hooks, such as that from an environment's step to a backward pass.

    The hooks time all spans of a kind exactly. Samples of the stack only divide that time further.
    """

    state: int
    then: int


class Role(str, Enum):
    """What a library's function is known to do."""

    NETWORK = "network"  # A forward pass, or a distribution's method
    WEIGHTS = "weights"  # Lists or loads a network's weights.
    ASIDE = "aside"  # Logs, saves, or waits for another thread or process.
    COMPILES = "compiles"
    IMPORTS = "imports"


class Place(NamedTuple):
    """A frame of a stack. Of torch's frames and Python's own, only the role is kept."""

    file: str
    line: int
    is_users: bool
    role: Role | None
