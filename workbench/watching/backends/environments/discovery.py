"""Finds environment classes. Batched ones often have no base class, only `step` and `reset`."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType, FunctionType, ModuleType
from typing import Any

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.envs.conventions import watched_methods
from workbench.watching import sites
from workbench.watching.context import Context
from workbench.watching.events import Operations, TorchLoaded, on

# A subclass of these is taken up as soon as it is defined. Other classes wait for a search.
_BASES = {
    "gymnasium": ("Env", "vector.VectorEnv"),
    "gym": ("Env",),
    "stable_baselines3": ("common.vec_env.VecEnv",),
    "torchrl.envs.common": ("EnvBase",),
    "pettingzoo.utils.env": ("ParallelEnv",),
    "pufferlib": ("PufferEnv",),
    "pufferlib.vector": ("Serial", "Multiprocessing", "Ray"),
    "rsl_rl.env": ("VecEnv",),
}
PICKLERS = [f"{home}cloudpickle.cloudpickle" for home in ("", "ray.", "joblib.externals.")]
_STEPPING = ("step", "step_wait", "async_reset")
_STARTING = ("reset", "get_observations", "async_reset")


class Discovery:
    """Calls `adopt` with each class and method that may step or reset an environment."""

    def __init__(self, context: Context, adopt: Callable[[type, str], None]) -> None:
        patches = context.patches
        self._patches, self._adopt = patches, adopt
        self._guard = context.findings.guard("looking for environments")
        self._seen: weakref.WeakSet[type] = weakref.WeakSet()
        self.bases: tuple[type, ...] = ()
        for name in _BASES:
            patches.when_imported(name, self._on_library)
        for name in PICKLERS if context.is_child else ():
            patches.when_imported(name, self._on_pickler)
        self.search()
        self._search_at = 1
        context.events.subscribe(self)

    @on(TorchLoaded)
    def _see_torch(self, event: TorchLoaded) -> None:
        self._patches.replace(sites, "on_new_function", self._see_frame)

    @on(Operations)
    def _search_again(self, event: Operations) -> None:
        """Ever more seldom, since a search passes every class of the process."""
        if (count := event.entries[-1].index + 1) >= self._search_at:
            self._search_at = 8 * count
            self.search()

    def search(self, root: type = object) -> None:
        with self._guard:
            waiting = [root]
            while waiting:
                owner = waiting.pop()
                if not owner.__dict__.keys().isdisjoint(_STEPPING):
                    self._consider(owner)
                    for child in _descendants(owner):
                        self._consider(child)
                else:
                    waiting += type.__subclasses__(owner)

    def _see_frame(self, frame: FrameType) -> None:
        """A class that runs tensor operations is looked at then, without waiting for a search."""
        if frame.f_code.co_name in ("__init__", "reset", "step"):
            with self._guard:
                if (owner := type(frame.f_locals.get("self"))) is not type(None):
                    self._consider(owner)

    def _on_library(self, module: ModuleType) -> None:
        with self._guard:
            for path in _BASES[module.__name__]:
                base: Any = module
                for name in path.split("."):
                    base = getattr(base, name, None)
                # `gym` is often an alias of `gymnasium`, and a release may lack a class.
                if isinstance(base, type) and base not in self.bases:
                    self.bases += (base,)
                    self._hook_subclasses(base)
                    self.search(base)

    def _on_pickler(self, module: ModuleType) -> None:
        """A class that is sent to a worker by value is made empty, and then gets its methods."""

        def fill(original: Callable[..., Any], owner: type, /, *args: Any) -> Any:
            filled = original(owner, *args)
            with self._guard:
                self._seen.discard(owner)
                self._consider(owner)
            return filled

        if "_class_setstate" in vars(module):
            self._patches.wrap(module, "_class_setstate", fill)

    def _hook_subclasses(self, base: Any) -> None:
        def init_subclass(owner: Any, /, **options: Any) -> None:
            super(base, owner).__init_subclass__(**options)
            with self._guard:
                self._consider(owner)

        if "__init_subclass__" not in vars(base):
            self._patches.replace(base, "__init_subclass__", classmethod(init_subclass))

    def _consider(self, owner: type) -> None:
        package = str(owner.__module__).partition(".")[0]
        if package == "torch" or package in sys.stdlib_module_names or owner in self._seen:
            return
        self._seen.add(owner)
        methods = {
            name: held for parent in owner.__mro__[::-1] for name, held in vars(parent).items()
        }
        step = methods.get("step")
        own = (
            isinstance(step, FunctionType)
            and FRAME_KINDS[step.__code__.co_filename] is FrameKind.USER
        )
        optimiser = "add_param_group" in methods
        if methods.keys() & _STEPPING and (own or methods.keys() & _STARTING) and not optimiser:
            for parent in owner.__mro__:
                for name in watched_methods(owner, parent):
                    if isinstance(vars(parent).get(name), FunctionType):
                        self._adopt(parent, name)


def _descendants(owner: type) -> list[type]:
    children: list[type] = type.__subclasses__(owner)
    return [found for child in children for found in (child, *_descendants(child))]


def has_own_subclass(owner: type) -> bool:
    functions = (f for child in _descendants(owner) for f in vars(child).values())
    files = (f.__code__.co_filename for f in functions if isinstance(f, FunctionType))
    return any(FRAME_KINDS[file] is FrameKind.USER for file in files)
