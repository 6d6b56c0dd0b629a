"""Follows what is written for TensorBoard: by torch, tensorboardX, skrl and any other writer."""

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from workbench.watching.backends.loggers.relay import Relay
from workbench.watching.context import Context

_EVENT_WRITERS = ("tensorboard.summary.writer.event_file_writer", "tensorboardX.event_file_writer")
_SUMMARY_WRITERS = ("torch.utils.tensorboard.writer", "tensorboardX.writer")


class TensorBoard:
    """Reads the scalars out of each event on its way to the file."""

    def __init__(self, context: Context, relay: Relay) -> None:
        self._patches, self._relay = context.patches, relay
        self._thread = threading.local()
        for name in _EVENT_WRITERS:
            context.patches.when_imported(name, self._hook_events)
        for name in _SUMMARY_WRITERS:
            context.patches.when_imported(name, self._hook_groups)

    def _hook_events(self, module: ModuleType) -> None:
        # With `sync_tensorboard`, wandb puts a subclass in the module.
        owner = next(each for each in module.EventFileWriter.__mro__ if "add_event" in vars(each))
        self._patches.wrap(owner, "add_event", self._add_event)

    def _hook_groups(self, module: ModuleType) -> None:
        self._patches.wrap(module.SummaryWriter, "add_scalars", self._add_scalars)

    def _add_event(self, original: Callable[..., None], writer: Any, event: Any) -> None:
        original(writer, event)
        with self._relay.guard:
            scalars = {}
            for value in event.summary.value:
                if value.WhichOneof("value") == "simple_value":
                    scalars[value.tag] = value.simple_value
                elif value.metadata.plugin_data.plugin_name == "scalars" and (
                    numbers := value.tensor.float_val or value.tensor.double_val
                ):
                    scalars[value.tag] = numbers[0]
            if scalars and (members := getattr(self._thread, "members", None)):
                member = members.pop(0)
                scalars = {f"{tag}/{member}": number for tag, number in scalars.items()}
            self._relay.add("tensorboard", event.step or self._relay.step or 0, scalars)

    def _add_scalars(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Each member of a group is written under the group's tag, to a file of its own."""
        group = args[2] if len(args) > 2 else kwargs.get("tag_scalar_dict")
        self._thread.members = list(group.keys()) if hasattr(group, "keys") else None  # type: ignore[union-attr]
        try:
            original(*args, **kwargs)
        finally:
            self._thread.members = None
