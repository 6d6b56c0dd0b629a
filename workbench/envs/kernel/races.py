"""Finding calls of one function that depend on each other. A CPU makes them in turn, a GPU at once.

The calls are split in two halves, and each half runs alone from the same state. If no call touches
what another writes, the changes of the halves add up to those of all calls in turn.
"""

import torch
from gymnasium import spaces

from workbench.core.common_checks import RACE
from workbench.core.findings import Finding, Where
from workbench.cuda.launch import Launch
from workbench.envs.kernel.base import KernelEnv, internals_of, roles_of
from workbench.envs.kernel.program import ARRAY_PREFIX, CHOICE, NUM_ENVS, Function
from workbench.envs.roles import Role, head_sizes

Arrays = dict[str, torch.Tensor]
_STEPS = 32
_BITS = {1: torch.uint8, 4: torch.int32, 8: torch.int64}  # so that a NaN equals itself


def find_race(env: KernelEnv) -> Finding | None:
    """Plays a few steps from a reset with allowed random actions, and restores the state."""
    program, arrays, backend = internals_of(env)
    resets, steps = program.phases(stepping=False), program.phases(stepping=True)
    if all(phase.calls == 1 for phase in steps):
        return None
    choice = torch.zeros(3, dtype=torch.int32, device=env.device)
    fixed = {ARRAY_PREFIX + name: array for name, array in (arrays | {CHOICE: choice}).items()}
    fixed[NUM_ENVS] = env.num_envs  # type: ignore[assignment]
    launch = Launch(program.choosing([*resets, *steps]), backend, [env.num_envs, 1], **fixed)
    own = {
        name: arrays[name].view(_BITS[layout.dtype.itemsize])
        for name, layout in program.arrays.items()
        if not layout.shared
    }

    def run(start: Arrays, *chosen: int) -> Arrays:
        _put(own, start)
        choice.copy_(torch.tensor(chosen))
        launch()
        return {name: array.clone() for name, array in own.items()}

    now = first = {name: array.clone() for name, array in own.items()}
    generator = torch.Generator().manual_seed(0)
    try:
        for step in range(_STEPS + 1):
            for role in roles_of(env) if step else ():
                _act(role, arrays, generator)
                now = now | {role.key("actions"): own[role.key("actions")].clone()}
            for number, phase in enumerate(steps, len(resets)) if step else enumerate(resets):
                halves = []
                if phase.calls > 1:
                    bit = 1 << step % (phase.calls - 1).bit_length()  # Any two differ in one.
                    halves = [run(now, number, bit, side) for side in (0, bit)]
                before, now = now, run(now, number, 0, 0)
                if (
                    halves
                    and phase.function
                    and (found := _race(phase.function, before, halves, now))
                ):
                    return found
    finally:
        _put(own, first)
    return None


def _put(arrays: Arrays, values: Arrays) -> None:
    for name, array in arrays.items():
        array.copy_(values[name])


def _act(role: Role, arrays: Arrays, generator: torch.Generator) -> None:
    actions, space = arrays[role.key("actions")], role.action_space
    if isinstance(space, spaces.Box):
        drawn = torch.randn(actions.shape, generator=generator)
        actions.copy_(drawn.clamp(torch.tensor(space.low), torch.tensor(space.high)))
        return
    sizes = head_sizes(space)
    scores = torch.rand(len(actions), *role.axes, sum(sizes), generator=generator)
    if (mask := arrays.get(role.key("mask"))) is not None:
        scores += mask.cpu()
    chosen = torch.stack([head.argmax(-1) for head in scores.split(sizes, -1)], -1)
    actions.copy_(chosen.view(actions.shape))


def _race(
    function: Function, before: Arrays, halves: list[Arrays], after: Arrays
) -> Finding | None:
    """Calls that all write the same value, as `*terminated = true`, do no harm."""
    for name, old in before.items():
        one, other = (half[name] for half in halves)
        both = (one != old) & (other != old)
        wrong = (one.where(one != old, other) != after[name]) | (both & (one != other))
        if not wrong.any():
            continue
        place = tuple(wrong.nonzero()[0].tolist())
        element = int(wrong[place[0]].flatten().nonzero()[0])
        what = f"`{name.removeprefix('wb_final_')}[{element}]`"
        return RACE.error(
            f"Several calls of {function.name} write {what}."
            if both[place]
            else f"What one call of {function.name} leaves in {what} depends on another call.",
            "A GPU makes these calls at once, and a CPU in turn. Let each write only its own "
            "elements, and read none that another writes. Sum over agents, or look at the others, "
            "in a later function.",
            Where(str(function.path), function.line),
        )
    return None
