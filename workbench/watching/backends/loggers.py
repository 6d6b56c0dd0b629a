"""Copies the scalars that a script gives to TensorBoard into the run's curves."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from workbench.watching.context import Context
from workbench.watching.curves import Curves


def follow_loggers(context: Context, curves: Curves) -> None:
    guard = context.findings.guard("writing curves")

    def add_summary(
        original: Callable[..., None],
        writer: Any,
        summary: Any,
        global_step: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        original(writer, summary, global_step, *args, **kwargs)
        with guard:
            scalars = {}
            for value in summary.value:
                if value.WhichOneof("value") == "simple_value":
                    scalars[value.tag] = value.simple_value
                elif value.metadata.plugin_data.plugin_name == "scalars":
                    scalars[value.tag] = (value.tensor.float_val or value.tensor.double_val)[0]
            curves.add(int(global_step or 0), scalars)

    def hook(module: ModuleType) -> None:
        context.patches.wrap(module.FileWriter, "add_summary", add_summary)

    for name in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
        context.patches.when_imported(name, hook)
