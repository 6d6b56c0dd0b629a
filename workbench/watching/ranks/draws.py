"""Notes where one rank's randomness comes from. It reads generators, and never draws."""

import hashlib
import random
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from workbench.envs.conventions import convention_of, declares_spaces
from workbench.watching.arrays import as_numpy, is_array, leaves
from workbench.watching.context import Context
from workbench.watching.events import BeforeStep, EnvReset, EnvStep, TorchLoaded, on
from workbench.watching.instances import instances_of
from workbench.watching.sites import Site, here

if TYPE_CHECKING:
    from workbench.watching.backends.torch.models import Models

LOOKS = 64
"""Generators are read at this many environment steps, and as many optimiser steps."""
_MAX_SITES, _MAX_GENERATORS, _MAX_ENVIRONMENTS = 100, 64, 4096
_KEPT = 8
_SAMPLERS = {"categorical": "Sampler", "gaussian": "GaussianSampler"}


def digest(*parts: Any) -> str:
    content = b"".join(p if isinstance(p, bytes) else repr(p).encode() for p in parts)
    return hashlib.blake2b(content, digest_size=8).hexdigest()


class _Generator:
    """One of Python's or NumPy's, whose draws show only as a change of its state."""

    def __init__(self, name: str, generator: Any, is_global: bool) -> None:
        self.generator = generator
        marks = self._marks()
        self._state = marks[0]
        self.record: dict[str, Any] = {"name": name, "global": is_global, "marks": marks}
        self.record |= {"moves": 0, "acting": 0, "updates": 0, "moved_updates": 0, "step": None}

    def _marks(self) -> list[str]:
        """Its state, and then what stays the same for a while after one seed."""
        if isinstance(self.generator, random.Random):
            words = self.generator.getstate()[1]
            return [digest(hash(words)), digest(hash(words[:-1]))]
        source = getattr(self.generator, "bit_generator", None)
        state = source.state if source else self.generator.get_state(legacy=False)
        inner = {k: getattr(v, "tobytes", lambda v=v: v)() for k, v in state["state"].items()}
        lasting = inner.get("inc") or inner.get("key") or inner
        return [digest(inner, state.get("buffer_pos"), state.get("has_uint32")), digest(lasting)]

    def look(self, step: int, occasion: str) -> None:
        marks, record = self._marks(), self.record
        moved, self._state = marks[0] != self._state, marks[0]
        if occasion == "update":
            record["updates"] += 1
            record["moved_updates"] += moved
        if moved:
            record["moves"] += 1
            record["acting"] += occasion == "acting"
            if record["moves"] == 1:  # What came before may have been another seed's.
                record["step"], record["marks"] = step, []
            if record["moves"] <= _KEPT:
                record["marks"] += marks

    @property
    def unmoved(self) -> bool:
        return self._marks()[0] == self._state

    def overlook(self) -> None:
        """Ranks may well shuffle in the same order: their data differs, or they share it out."""
        self._state = self._marks()[0]


class Draws:
    """Records this rank's seeds, generators and first losses, for `duplicate` to compare."""

    def __init__(self, context: Context, models: "Models | None" = None) -> None:
        self._patches = patches = context.patches
        self._clock = context.clock
        self._guard = context.findings.guard("noting this rank's randomness")
        self._models = models
        self.gathers = False
        """Whether it has gathered the other ranks' tensors, which may be their batches."""
        self._sites: dict[Any, dict[str, Any]] = {}
        self._generators: list[_Generator] = []
        self._envs: dict[int, dict[str, Any]] = {}
        self._num_envs = self._sampler_calls = 0
        self._losses: list[float] = []
        self._looked_at_step: int | None = None
        self._shuffles: dict[str, _Generator] = {}
        for module in ("random", "numpy.random"):
            patches.when_imported(module, self._on_module)
        for module, name in _SAMPLERS.items():
            patches.when_imported(f"workbench.samplers.{module}", partial(self._on_sampler, name))
        context.events.subscribe(self)

    @on(TorchLoaded)
    def _see_torch(self, event: TorchLoaded) -> None:
        self._models = event.tracing.models

    def _on_module(self, module: ModuleType) -> None:
        def shuffle(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            known = self._shuffles.get(module.__name__)
            if known is None or self._clock.step > LOOKS**2:
                return original(*args, **kwargs)
            unmoved = False
            with self._guard:
                unmoved = known.unmoved
            result = original(*args, **kwargs)
            with self._guard:
                if unmoved:
                    known.overlook()
            return result

        for name in {"shuffle", "permutation"} & vars(module).keys():
            self._patches.wrap(module, name, shuffle)

    def _on_sampler(self, name: str, module: ModuleType) -> None:
        from workbench.watching.backends.torch.tensors import capturing, unobserved

        def sample(original: Callable[..., Any], sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._sampler_calls < LOOKS and not kwargs.get("argmax"):
                self._sampler_calls += 1
                with self._guard, unobserved():
                    if not capturing():
                        seed = sampler._control.state_dict()["seed"]
                        self.see_draw(f"workbench.{name}", seed, "action", here())
            return original(sampler, *args, **kwargs)

        self._patches.wrap(getattr(module, name), "sample", sample)

    def see_draw(self, source: str, seed: int, kind: str, site: Site) -> dict[str, Any] | None:
        """Draws that recur count: those that initialise a network all come at one moment."""
        key = source, site.key
        if key not in self._sites and len(self._sites) < _MAX_SITES:
            self._sites[key] = {"source": source, "kind": kind, "seeds": [], "moment": None}
            self._sites[key] |= {"step": self._clock.step, "place": site.describe()}
        record = self._sites.get(key)
        moment = [self._clock.step, self._clock.env_steps]
        if (
            record
            and len(record["seeds"]) < _KEPT
            and (kind == "action" or moment != record["moment"])
        ):
            record["seeds"].append(seed)
            record["moment"] = moment
        return record

    @on(EnvReset)
    def see_reset(self, reset: EnvReset) -> None:
        env, observation = reset.env, reset.observation
        known = self._envs.get(id(env))
        if known is None and self._num_envs < _MAX_ENVIRONMENTS:
            batched = convention_of(env).num_envs(env) is not None or not declares_spaces(env)
            starts = _starts(observation, batched)[: _MAX_ENVIRONMENTS - self._num_envs]
            self._num_envs += max(1, len(starts))
            self._envs[id(env)] = {
                "name": type(env).__name__,
                "place": here().describe(),
                "starts": starts,
                "varies": len(set(starts)) > 1,
                "generator": None,
            }
        elif known and not known["varies"]:
            known["varies"] = _starts(observation, False) != known["starts"][:1] != []
            known["varies"] &= len(known["starts"]) == 1
        if known := self._envs.get(id(env)):
            known["generator"] = getattr(env, "__dict__", {}).get("_np_random")

    @on(EnvStep)
    def _see_env_step(self, event: EnvStep) -> None:
        if self._clock.env_steps <= LOOKS:
            self._look("acting" if self._looked_at_step == self._clock.step else "other")
            self._looked_at_step = self._clock.step

    @on(BeforeStep)
    def _see_step(self, event: BeforeStep) -> None:
        step, loss = self._clock.step, event.loss
        if step < LOOKS or step % LOOKS == LOOKS - 1:
            self._look("update" if 0 < step < LOOKS else "other")
        if step < LOOKS:
            self._losses.append(loss)

    def _look(self, occasion: str) -> None:
        if not self._generators:
            self._search()
        for known in self._generators:
            known.look(self._clock.step, occasion)

    def _search(self) -> None:
        """Once training has begun."""
        self._shuffles["random"] = _Generator("Python's random", random._inst, True)
        kinds: set[type] = {random.Random}
        if numpy := sys.modules.get("numpy.random"):
            kinds |= {numpy.Generator, numpy.RandomState}
            self._shuffles["numpy.random"] = _Generator("numpy.random", numpy.mtrand._rand, True)
        self._generators = list(self._shuffles.values())
        taken = {id(known.generator) for known in self._generators}
        taken |= {id(env["generator"]) for env in self._envs.values()}
        others = [other for other in instances_of(kinds) if id(other) not in taken]
        for other in others[:_MAX_GENERATORS]:
            name = self._models.variable(other) if self._models else None
            words = f"the generator `{name}`" if name else f"a {type(other).__name__} object"
            self._generators.append(_Generator(words, other, False))

    def recorded(self) -> dict[str, Any]:
        return {
            "sites": list(self._sites.values()),
            "generators": [known.record for known in self._generators],
            "copies": [mark for env in list(self._envs.values()) for mark in _seed_marks(env)],
            "losses": self._losses,
            "gathers": self.gathers,
        }


def _starts(observation: Any, batched: bool) -> list[str]:
    """A digest for each environment. Whole numbers are left out: they may agree by chance."""
    arrays = [as_numpy(leaf) for _, leaf in leaves(observation, "") if is_array(leaf)]
    arrays = [array for array in arrays if array.dtype.kind == "f" and (array % 0.25 != 0).any()]
    if arrays and batched and all(a.ndim > 1 and len(a) == len(arrays[0]) for a in arrays):
        rows = range(min(len(arrays[0]), _MAX_ENVIRONMENTS))
        return [digest(*(array[row].tobytes() for array in arrays)) for row in rows]
    return [digest(*(array.tobytes() for array in arrays))] if arrays else []


def _seed_marks(env: dict[str, Any]) -> list[dict[str, Any]]:
    """Each is known by the seed that it has drawn from, or else by its random first observation."""
    described = {"name": env["name"], "place": env["place"]}
    source = getattr(env["generator"], "bit_generator", None)
    seeds = getattr(source, "seed_seq", None)
    if source and seeds and digest(type(source)(seeds).state) != digest(source.state):
        return [
            described | {"mark": digest(seeds.entropy, seeds.spawn_key), "seed": str(seeds.entropy)}
        ]
    first, *others = env["starts"] if env["varies"] else [None]
    return [described | {"mark": first}, *({"mark": mark} for mark in others)] if first else []
