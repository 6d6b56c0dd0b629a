"""The watcher's hooks on all modules, which torch.compile must never meet.

It would trace them, and compile again whenever one came or went.
"""

from collections.abc import Callable
from dataclasses import dataclass
from threading import RLock, get_ident
from typing import Any, Literal

from torch.nn.modules import module as modules

When = Literal["before", "after", "after eager"]
"""The last kind is not called for a shadow, which knows only a module's first input."""


@dataclass(eq=False)
class ModuleHook:
    """A function that is called before or after the forward pass of any module."""

    call: Callable[..., None]
    when: When
    remove: Callable[[], None] = lambda: None
    handle: Any = None
    """Torch's own, for as long as torch has the hook."""

    def register(self) -> None:
        if self.when == "before":
            self.handle = modules.register_module_forward_pre_hook(self.call)
        else:
            self.handle = modules.register_module_forward_hook(self.call)

    def unregister(self) -> None:
        self.handle.remove()
        self.handle = None


class ModuleHooks:
    """Registers hooks with torch, except while some thread is in compiled code."""

    def __init__(self) -> None:
        self.all: tuple[ModuleHook, ...] = ()
        self.on_add: Callable[[], None] = lambda: None
        self._hiding: set[int] = set()
        self._lock = RLock()

    def add(self, call: Callable[..., None], when: When) -> ModuleHook:
        hook = ModuleHook(call, when, lambda: self._remove(hook))
        with self._lock:
            self.all += (hook,)
            self._update()
        self.on_add()
        return hook

    def _remove(self, hook: ModuleHook) -> None:
        with self._lock:
            self.all = tuple(other for other in self.all if other is not hook)
            if hook.handle:
                hook.unregister()

    def hide(self, hidden: bool) -> bool:
        """Says whether this thread is in compiled code, and returns whether it was."""
        was_hidden = (thread := get_ident()) in self._hiding
        (self._hiding.add if hidden else self._hiding.discard)(thread)
        if self.all:
            with self._lock:
                self._update()
        return was_hidden

    @property
    def is_idle(self) -> bool:
        return not (self.all or self._hiding)

    def _update(self) -> None:
        for hook in self.all:
            if self._hiding and hook.handle:
                hook.unregister()
            elif not self._hiding and not hook.handle:
                hook.register()

    def calls(self, when: When) -> list[Callable[..., None]]:
        """For code that stands in for a module's forward pass, and so calls the hooks itself."""
        return [hook.call for hook in self.all if hook.when == when]
