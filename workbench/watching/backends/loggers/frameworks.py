"""Follows what Lightning, Fabric and Hugging Face's `Trainer` log, with or without a logger."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from workbench.watching.backends.loggers.relay import Relay
from workbench.watching.context import Context
from workbench.watching.scalars import scalars_in

_CONNECTOR = "trainer.connectors.logger_connector.logger_connector"


class Frameworks:
    """Hooks the calls in which they hand values to their loggers.

    Lightning has no public one, so its private names are used here, and nowhere else.
    """

    def __init__(self, context: Context, relay: Relay) -> None:
        self._patches, self._relay = context.patches, relay
        self._at_each_step: set[str] = set()
        """Taken from `self.log` itself, since Lightning passes on only every fiftieth step."""
        self._has_own_axis = False
        hooks: list[tuple[str, str, str, Callable[..., Any]]] = []
        hooks += [("transformers.trainer_callback", "CallbackHandler", "on_log", self._on_log)]
        for package in ("lightning.pytorch", "pytorch_lightning"):
            hooks += [(f"{package}.core.module", "LightningModule", "log", self._log)]
            hooks += [(f"{package}.{_CONNECTOR}", "_LoggerConnector", "log_metrics", self._metrics)]
        for package in ("lightning.fabric", "lightning_fabric"):
            hooks += [(f"{package}.fabric", "Fabric", "log_dict", self._log_dict)]
        for module, owner, name, around in hooks:
            context.patches.when_imported(module, partial(self._hook, owner, name, around))

    def _hook(self, owner: str, name: str, around: Callable[..., Any], module: ModuleType) -> None:
        if hasattr(module, owner):
            self._patches.wrap(getattr(module, owner), name, around)

    def _on_log(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("self", "args", "state", "control", "logs"), args, strict=False)) | kwargs
        step = getattr(given.get("state"), "global_step", None)
        with self._relay.passing_on("transformers", step, given.get("logs")):
            return original(*args, **kwargs)

    def _log_dict(
        self, original: Callable[..., None], fabric: Any, metrics: Any, step: Any = None
    ) -> None:
        with self._relay.passing_on("lightning", step, metrics):
            original(fabric, metrics, step)

    def _log(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        with self._relay.guard:
            module, name = args[0], args[1] if len(args) > 1 else kwargs["name"]
            if name == "step":
                self._has_own_axis, self._at_each_step = True, set()
            trainer = getattr(module, "_trainer", None)
            if self._has_own_axis or not getattr(trainer, "training", False):
                return
            results = getattr(trainer, "_results", None) or {}
            result = results.get(f"{module._current_fx_name}.{name}")
            if result is not None and result.meta.on_step:
                name = result.meta.forked_name(on_step=True)
                self._at_each_step.add(name)
                values = scalars_in({name: result._forward_cache})
                self._relay.add("lightning", _step_of(trainer), values)

    def _metrics(
        self, original: Callable[..., None], connector: Any, metrics: Any, step: Any = None
    ) -> None:
        at, values, done = step, {}, self._at_each_step
        with self._relay.guard:
            values = dict(metrics)
            if step is None and values:
                at = values.pop("step") if "step" in values else _step_of(connector.trainer)
            done = done if connector.trainer.training else set()
        with self._relay.passing_on("lightning", at, values, done):
            original(connector, metrics, step)


def _step_of(trainer: Any) -> int:
    """The one that Lightning gives its loggers."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))
