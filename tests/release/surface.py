"""The public surface, one promise to a line: `python -m tests.release.surface`."""

import dataclasses
import inspect
import re

import click

import workbench
from workbench.auditing.settings import AuditSettings
from workbench.cli.main import workbench as commands
from workbench.envs.registry import ENVIRONMENTS
from workbench.learn.presets import PRESETS
from workbench.samplers.catalogue import BROKEN, CONTINUOUS, OURS, PLAIN
from workbench.timing.settings import BenchSettings

# A Dataset is only ever returned. Its other members serve our own learners.
OF_DATASET = """episodes lengths returns action_count metrics dropped observations actions rewards
next_observations terminated truncated probabilities save"""


def arguments(name, function):
    yield name
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, p in enumerate(given):
        kind = {p.KEYWORD_ONLY: "keyword", p.VAR_KEYWORD: "**", p.VAR_POSITIONAL: "*"}
        default = "" if p.default is p.empty else f" = {p.default!r}"
        yield f"{name}({kind.get(p.kind, place)}: {p.name}{default})"


def members(name, kind):
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    for base in (base for base in kind.__mro__ if base.__module__.startswith("workbench")):
        for key in (key for key in vars(base) if not key.startswith("_")):
            member = inspect.getattr_static(kind, key)
            if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
                yield from arguments(f"{name}.{key}", getattr(kind, key))
            else:
                yield f"{name}.{key}"


def python_names():
    for name in workbench.__all__:
        value = getattr(workbench, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            yield from (f"{name} is {base.__name__}" for base in value.__mro__[1:-2])
            continue
        if name == "Dataset":
            public = OF_DATASET.split()
            yield from (x for x in members(name, value) if re.split(r"\W", x)[1] in public)
            continue
        yield from arguments(name, value)
        if inspect.isclass(value):
            yield from members(name, value)


def flags():
    for name, command in commands.commands.items():
        for option in command.params:
            if not isinstance(option, click.Option):
                yield f"workbench {name} {option.name.upper()}"
            elif not option.hidden:
                value = "" if option.is_flag else " VALUE"
                spellings = option.opts + option.secondary_opts
                yield from (f"workbench {name} {flag}{value}" for flag in spellings)


def built_in_names():
    yield from (f"sampler {name}" for name in (OURS, PLAIN, *CONTINUOUS, *BROKEN))
    yield from (f"environment {name}" for name in ENVIRONMENTS)
    for name, kind in {**PRESETS, "audit": AuditSettings, "bench": BenchSettings}.items():
        yield from (f"setting of {name}: {field}" for field in kind.fields())


def surface():
    return sorted({*python_names(), *flags(), *built_in_names()})


if __name__ == "__main__":
    print(*surface(), sep="\n")
