"""Times the outermost call of each environment, and finds those that are plain functions."""

import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial, wraps
from inspect import Parameter, signature
from numbers import Real
from time import perf_counter
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from workbench.core.frames import FRAME_KINDS, FrameKind
from workbench.envs.conventions import convention_of, recognise
from workbench.timing.profile.inside.track import Track
from workbench.timing.profile.records import ACTING, RESETTING, STARTING, STEPPING
from workbench.watching.backends.environments.discovery import Discovery

if TYPE_CHECKING:
    from workbench.timing.profile.inside.session import Session

_TIMED_ONE_IN = 64
"""Of the steps of an environment that is too quick to time them all."""
_MOST_COST = 0.03
_CALIBRATING_CALLS = 64
_MOST_ENVIRONMENTS = 4096
_MOST_HELD = 32
_COMPILERS = {"torch", "numba", "jax"}
_Method = tuple[Any, str]
"""The class or module that holds a function, and its name there."""


class Environments:
    """Hooks every method that the watcher would, and soon takes the hooks off the inner layers."""

    def __init__(self, session: "Session") -> None:
        self._session, self._here, self._patches = session, session.here, session.patches
        self._methods: dict[Any, _Method] = {}
        """By original function: where each hook is."""
        self._kinds: dict[type, bool] = {}
        """By class: whether it has turned out to be an environment."""
        self._sizes: dict[int, tuple[type, int]] = {}
        """By id: each outermost environment's or function's class, and a step's transitions."""
        self._outermost: set[Any] = set()
        self._suspended: dict[CodeType, Callable[[], None]] = {}
        self._searched_for: set[CodeType] = set()
        self._tried: set[CodeType] = set()
        self._timed_wrappers: dict[_Method, Any] = {}
        """The hooks that stand behind one that mostly counts."""
        self._counting_cost = 0.0
        self.discovery = Discovery(session.context, self._adopt)

    @property
    def only_counts(self) -> bool:
        return bool(self._timed_wrappers)

    def _adopt(self, owner: Any, name: str) -> None:
        self._methods.setdefault(vars(owner)[name], (owner, name))
        hooks = {"reset": self._reset, "async_reset": self._reset, "send": self._send}
        self._patches.wrap(owner, name, hooks.get(name, self._step), packed=True)

    def _step(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        track = self._here.track
        if track.state <= RESETTING:
            return self._inner(method, args, kwargs)
        kind, size = self._sizes.get(id(args[0]) if args else 0, (None, 0))
        if not size or kind is not type(args[0]):
            return self._first_step(method, args, kwargs)
        result = self._timed(track, method, args, kwargs, size)
        if track.is_in_window:
            self._session.windows.see_env_step(args[1] if len(args) > 1 else None, result)
        return result

    @staticmethod
    def _timed(track: Track, method: Any, args: Any, kwargs: Any, size: int) -> Any:
        track.begin_env_step()
        try:
            return method(*args, **kwargs)
        finally:
            track.move(ACTING)
            track.env_steps += 1
            track.transitions += size

    def _first_step(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An agent may have a `step` too, so an unknown class is judged by its result."""
        track, env = self._here.track, args[0] if args else None
        if self._kinds.get(type(env)) is False or env is None:
            return method(*args, **kwargs)
        self._outermost.add(method)
        steps, updates = track.env_steps, track.backward_passes
        if type(env) in self._kinds or isinstance(env, self.discovery.bases):
            result = self._timed(track, method, args, kwargs, 1)
            acts_itself = False
        else:
            result = method(*args, **kwargs)
            given = [*args[1:], *kwargs.values()]
            acts_itself = track.env_steps > steps and (not given or callable(given[0]))
        with self._session.apart("looking at an environment"):
            size = _size_of(env, result) or _size_of_endless(method, args, result)
            size *= not acts_itself and track.backward_passes == updates
            self._kinds[type(env)] = bool(size) or isinstance(env, self.discovery.bases)
            if self._kinds[type(env)]:
                if len(self._sizes) > _MOST_ENVIRONMENTS:
                    self._sizes.clear()
                self._sizes[id(env)] = type(env), size or 1
                self._note_first_step(track, method, steps, size or 1)
        return result

    def _note_first_step(self, track: Track, method: Any, steps_before: int, size: int) -> None:
        is_counted = track.env_steps > steps_before
        if track.state == STARTING:  # Only its result showed it to be a step. Start-up ends here.
            track.begin_env_step()
            track.move(ACTING)
        track.env_steps, track.transitions = steps_before + 1, track.transitions + size - is_counted
        self._session.see_environment(method.__code__)
        if not Track.move_cost:
            self._calibrate()

    def _inner(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if method not in self._outermost and method in self._methods:
            self._suspended[method.__code__] = self._patches.suspend(*self._methods[method])
        return method(*args, **kwargs)

    def _reset(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        track = self._here.track
        if track.state <= RESETTING:
            return self._inner(method, args, kwargs)
        self._outermost.add(method)
        if track.state == STARTING or not (args and self._kinds.get(type(args[0]))):
            return method(*args, **kwargs)
        track.begin(RESETTING)
        try:
            return method(*args, **kwargs)
        finally:
            track.move(ACTING)

    def _send(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A pool's step is counted when its results are fetched."""
        track = self._here.track
        if track.state <= RESETTING or track.state == STARTING:
            return method(*args, **kwargs)
        track.begin(STEPPING)
        try:
            return method(*args, **kwargs)
        finally:
            track.move(ACTING)

    # What the sampler finds

    def see_stack(self, track: Track, innermost: FrameType) -> None:
        """Looks in a stack, outside any environment's call, for one that has no hook on it."""
        frames = [frame for frame, _ in traceback.walk_stack(innermost)]
        if any(frame.f_code in self._suspended for frame in frames) and not self.only_counts:
            self._outermost |= {each for each in self._methods if each.__code__ in self._suspended}
            while self._suspended:  # What was an inner layer is now called by itself.
                self._suspended.popitem()[1]()
        # Until it trains, a script may yet hand its functions to a compiler, which reads them.
        may_try = not self._sizes and (track.updates or _COMPILERS.isdisjoint(sys.modules))
        for frame in frames:
            code = frame.f_code
            if FRAME_KINDS[code.co_filename] is not FrameKind.USER:
                continue
            if code.co_name in ("step", "reset") and code not in self._searched_for:
                self._searched_for.add(code)
                self.discovery.search()
            if may_try and code not in self._tried and code.co_argcount and frame.f_back:
                self._tried.add(code)
                for owner, name in _holders(code, frame.f_globals, frame.f_back.f_globals):
                    self._patches.wrap(owner, name, partial(self._try, (owner, name)), packed=True)

    def _try(self, place: _Method, function: Any, args: Any, kwargs: Any) -> Any:
        """Hooks any function of the user's for one call, and for good if that was a step."""
        track = self._here.track
        if size := self._sizes.get(id(function), (None, 0))[1]:
            if track.state <= RESETTING:
                return function(*args, **kwargs)
            result = self._timed(track, function, args, kwargs, size)
            if track.is_in_window:
                self._session.windows.see_env_step(args, result)
            return result
        self._patches.suspend(*place)
        before = track.env_steps, track.backward_passes
        result = function(*args, **kwargs)
        with self._session.apart("looking for an environment"):
            is_alone = before == (track.env_steps, track.backward_passes) and not self._sizes
            if is_alone and (size := _size_of_plain(result, [*args, *kwargs.values()])):
                self._sizes[id(function)] = FunctionType, size
                self._patches.wrap(*place, partial(self._try, place), packed=True)
                self._note_first_step(track, function, track.env_steps, size)
        return result

    # The hooks' own cost

    def _calibrate(self) -> None:
        """Times the real hooks on an environment that does nothing, and on a track of its own."""

        class Idle:
            def step(self, action: None) -> None:
                pass

        def seconds_for_a_step() -> float:
            laps = []
            for _ in range(5):
                started = perf_counter()
                for _ in range(_CALIBRATING_CALLS):
                    idle.step(None)
                laps.append(perf_counter() - started)
            return min(laps) / _CALIBRATING_CALLS

        idle, own, plain = Idle(), self._here.track, Idle.step
        self._here.track = Track(self._session.stacks, lambda track, piece: None)
        self._sizes[id(idle)] = Idle, 1
        try:
            bare = seconds_for_a_step()
            self._patches.wrap(Idle, "step", self._step, packed=True)
            Track.move_cost = (seconds_for_a_step() - bare) / 2
            Idle.step = _counting(plain, plain)  # type: ignore[method-assign]
            self._counting_cost = max(0.0, seconds_for_a_step() - bare)
        finally:
            self._here.track = own
            del self._sizes[id(idle)]

    def adapt(self, track: Track, piece: dict[str, Any]) -> None:
        """Where steps take microseconds, most are only counted, and samples tell their time."""
        counts, seconds = piece["counts"], piece["end"] - piece["start"]
        if not counts["env_steps"]:
            return
        is_quick = counts["env_steps"] * 2 * Track.move_cost > _MOST_COST * seconds
        if not is_quick or counts["backward_passes"] or track.updates:
            while self._timed_wrappers:
                (owner, name), wrapper = self._timed_wrappers.popitem()
                setattr(owner, name, wrapper)
        elif not (self.only_counts or track.listener or track.is_in_window):
            for method in self._outermost & self._methods.keys():
                owner, name = place = self._methods[method]
                if (
                    name == "step"
                    and _takes_only_an_action(method)
                    and (wrapper := vars(owner)[name]) is not method
                ):
                    self._timed_wrappers[place] = wrapper
                    setattr(owner, name, _counting(method, partial(self._catch_up, wrapper)))

    def _catch_up(self, wrapper: Callable[..., Any], env: Any, action: Any) -> Any:
        track = self._here.track
        if track.state > RESETTING and (known := self._sizes.get(id(env))):
            track.env_steps += _TIMED_ONE_IN - 1
            track.transitions += (_TIMED_ONE_IN - 1) * known[1]
            track.charge(ACTING, STEPPING, _TIMED_ONE_IN * self._counting_cost)
        return wrapper(env, action)


def _takes_only_an_action(method: Any) -> bool:
    kinds = [
        (each.kind, each.default)
        for each in signature(method, follow_wrapped=False).parameters.values()
    ]
    return kinds == [(Parameter.POSITIONAL_OR_KEYWORD, Parameter.empty)] * 2


def _counting(plain: Callable[..., Any], timed: Callable[..., Any]) -> Any:
    """The cheapest hook for `step(self, action)`: it takes turns between the two."""
    turns = itertools.cycle([*[plain] * (_TIMED_ONE_IN - 1), timed])

    def step(env: Any, action: Any) -> Any:  # With `*` and `**` it would cost three times as much.
        return next(turns)(env, action)

    step.__code__ = step.__code__.replace(co_varnames=plain.__code__.co_varnames[:2])
    return wraps(plain)(step)


def _size_of(env: Any, result: Any) -> int:
    """Gives how many transitions a step returned, or 0 if it is no environment's."""
    if not (convention := recognise(env, result)):
        return 0
    if isinstance(size := convention_of(env).batch_size(env), int) and size:
        return size
    reward = convention.outcome(env, result).reward
    with suppress(TypeError):
        return 1 if isinstance(reward, Mapping) else max(len(reward), 1)
    return 1


def _size_of_endless(method: Any, args: tuple[Any, ...], result: Any) -> int:
    """A task without ends may return only an observation and a reward, and perhaps an info.

    An agent's action and value look the same, so it must have no network within its reach.
    """
    if len(args) != 2 or type(result) is not tuple or len(result) < 2:
        return 0
    observation, reward, *rest = result
    is_real = isinstance(reward, float) or "float" in str(getattr(reward, "dtype", ""))
    if not (is_real and getattr(observation, "shape", None) and all(type(r) is dict for r in rest)):
        return 0
    rows = tuple(getattr(reward, "shape", ()))
    if any(tuple(getattr(each, "shape", ()))[: len(rows)] != rows for each in (args[1], result[0])):
        return 0
    named = [method.__globals__.get(name) for name in method.__code__.co_names]
    return 0 if any(map(_has_weights, [args[0], *named])) else rows[0] if rows else 1


def _has_weights(value: Any, depth: int = 3) -> bool:
    if hasattr(type(value), "named_parameters") or getattr(value, "requires_grad", None) is True:
        return True
    if not depth or isinstance(value, ModuleType | type):
        return False
    held = value if type(value) in (list, tuple) else getattr(value, "__dict__", {}).values()
    return any(_has_weights(each, depth - 1) for each in itertools.islice(held, _MOST_HELD))


def _size_of_plain(result: Any, given: list[Any]) -> int:
    """A function says less about itself than a class. So it must also be given an action, and
    return real rewards with boolean or float flags, one for each row of that.
    """
    if not (type(result) is tuple and recognise(None, result)):
        return 0
    reward, ended = result[1:3]
    if getattr(reward, "ndim", 0) > 1 or "int" in str(getattr(ended, "dtype", "")):
        return 0
    if not getattr(reward, "ndim", 0):
        is_action = (isinstance(each, Real) or hasattr(each, "shape") for each in given)
        return int(any(is_action) and "float" not in str(getattr(ended, "dtype", "")))
    rows = (tuple(getattr(each, "shape", ()))[:1] for each in given)
    return len(reward) * ((len(reward),) in rows)


def _holders(code: CodeType, *scopes: dict[str, Any]) -> Iterator[_Method]:
    """Finds the modules and classes, among these globals, in which a function has this code."""
    for scope in {id(scope): scope for scope in scopes}.values():
        module = sys.modules.get(str(scope.get("__name__")))
        if isinstance(module, ModuleType) and vars(module) is scope:
            classes = [value for value in list(scope.values()) if issubclass(type(value), type)]
            for owner in (module, *classes):
                for name, value in list(vars(owner).items()):
                    if type(value) is FunctionType and value.__code__ is code and name[:2] != "__":
                        yield owner, name
