"""Finds environment classes. Batched ones often have no base class, only `step` and `reset`."""

import sys
import weakref
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from workbench.watching.ledger import Ledger
from workbench.watching.patches import Patches

# A subclass of these is taken up as soon as it is defined. Other classes wait for a search.
_BASES = {
    "gymnasium": ("Env", "vector.VectorEnv"),
    "gym": ("Env",),
    "stable_baselines3": ("common.vec_env.VecEnv",),
}
_STEPPING = ("step", "step_wait")
_STARTING = ("reset", "get_observations")


class Discovery:
    def __init__(self, patches: Patches, ledger: Ledger, adopt: Callable[[type, str], None]):
        self._patches, self._adopt = patches, adopt
        self._guard = ledger.guard("looking for environments")
        self._seen: weakref.WeakSet[type] = weakref.WeakSet()
        self.bases: tuple[type, ...] = ()
        for name in _BASES:
            patches.when_imported(name, self._on_library)
        self.search()

    def search(self, root: type = object) -> None:
        with self._guard:
            waiting = [root]
            while waiting:
                owner = waiting.pop()
                if "step" in owner.__dict__ or "step_wait" in owner.__dict__:
                    self._consider(owner)
                    for child in _descendants(owner):
                        self._consider(child)
                else:
                    waiting += type.__subclasses__(owner)

    def _on_library(self, module: ModuleType) -> None:
        with self._guard:
            for path in _BASES[module.__name__]:
                base: Any = module
                for name in path.split("."):
                    base = getattr(base, name)
                if base not in self.bases:  # `gym` is often an alias of `gymnasium`
                    self.bases += (base,)
                    self._greet_subclasses(base)
                    self.search(base)

    def _greet_subclasses(self, base: Any) -> None:
        def greet(owner: Any, /, **options: Any) -> None:
            super(base, owner).__init_subclass__(**options)
            with self._guard:
                self._consider(owner)

        if "__init_subclass__" not in vars(base):
            self._patches.replace(base, "__init_subclass__", classmethod(greet))

    def _consider(self, owner: type) -> None:
        package = str(owner.__module__).partition(".")[0]
        if package == "torch" or package in sys.stdlib_module_names or owner in self._seen:
            return
        self._seen.add(owner)
        if any(name in vars(parent) for parent in owner.__mro__ for name in _STARTING):
            for parent in owner.__mro__:
                for name in (*_STEPPING, "reset"):
                    if isinstance(vars(parent).get(name), FunctionType):
                        self._adopt(parent, name)


def _descendants(owner: type) -> list[type]:
    children: list[type] = type.__subclasses__(owner)
    return [found for child in children for found in (child, *_descendants(child))]
