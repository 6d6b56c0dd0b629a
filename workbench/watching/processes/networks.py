"""Notices when a child process first touches a network or an optimiser.

Until then torch is not watched there. Workers of environments, of data loaders and of the compiler
import it, and would pay for checks that they do not need.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from workbench.runs.verdict import UNSEEN, Doubt
from workbench.watching.context import Context
from workbench.watching.patches import Patches

_UNSEEN_STEP = Doubt(
    UNSEEN.code,
    "An optimiser that was made in another process stepped here without a forward or a backward "
    "pass, so its steps were not checked. Make it in the process that uses it.",
)


def at_first_network(context: Context, wake: Callable[[], None]) -> None:
    """Calls `wake` once, before torch does the work."""
    guard, patches = context.findings.guard, Patches(context.findings.guard)
    context.patches.later(patches.undo)

    def notice() -> None:
        if patches.active and not sys.modules["torch"].compiler.is_dynamo_compiling():
            patches.undo()
            with guard("hooking into torch"):
                wake()

    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        notice()
        return original(*args, **kwargs)

    def before_forward(module: Any, inputs: Any) -> None:
        if next(module.parameters(), None) is not None:  # A data loader's transforms have none.
            notice()

    def before_step(*step: Any) -> None:
        """Torch is going through its hooks, so none can be added now."""
        context.findings.doubts["inherited"], context.findings.has_new = _UNSEEN_STEP, True

    def on_torch(torch: ModuleType) -> None:
        patches.wrap(torch.nn.Module, "register_parameter", around)
        patches.wrap(torch.autograd, "backward", around)
        for name in ("__init__", "__setstate__", "zero_grad"):
            patches.wrap(torch.optim.Optimizer, name, around)
        modules, optimisers = torch.nn.modules.module, sys.modules["torch.optim.optimizer"]
        patches.later(modules.register_module_forward_pre_hook(before_forward).remove)
        patches.later(optimisers.register_optimizer_step_pre_hook(before_step).remove)

    patches.when_imported("torch", on_torch)
