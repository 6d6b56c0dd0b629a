"""What the manual promises, one line each. `make reference` adds new lines to surface.txt."""

import dataclasses
import inspect
import re
from functools import cache
from pathlib import Path

import click

import workbench
from workbench.auditing.settings import AuditSettings
from workbench.cli.main import workbench as commands
from workbench.core.checks import declared_checks
from workbench.envs.registry import ENVIRONMENTS
from workbench.learn.presets import PRESETS
from workbench.samplers.catalogue import BROKEN, CONTINUOUS, OURS, PLAIN
from workbench.timing.settings import BenchSettings

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("surface.txt")
_FOR_MAINTAINERS = ("architecture.md", "benchmarks.md", "strain.md")


# Its other members have everyday names, which the manual uses for other things.
_OF_DATASET = """episodes lengths returns action_count metrics dropped observations actions rewards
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
        # These are only ever returned, so their constructors are not public.
        yield from [name] if name in ("Dataset", "Finding", "Report") else arguments(name, value)
        if inspect.isclass(value):
            yield from members(name, value)


def flags():
    for name in commands.list_commands(None):
        command = commands.get_command(None, name)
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
    """All that a program could reach, whether or not the manual shows it."""
    codes = (f"code {code}" for code in declared_checks())
    return {*python_names(), *flags(), *built_in_names(), *codes}


@cache
def words_in_the_manual():
    """The names that it sets as code."""
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "".join(page.read_text() for page in pages if page.name not in _FOR_MAINTAINERS)
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", text))
    code += " " + re.sub(r"(?<=\w)-", "_", code)  # A flag is also a keyword.
    return {
        word for pattern in (r"\w+", r"[\w-]+", r"[\w.-]+") for word in re.findall(pattern, code)
    }


def is_shown(line):
    """Whether the manual has the line's names. An argument's name need not be there."""
    if member := re.match(r"Dataset\.(\w+)", line):
        return member[1] in _OF_DATASET.split()
    if " is " in line or line.startswith("workbench "):
        names = re.findall(r"(?<= )-\S+", line)
    elif "(" in line or " " not in line:
        names = line.partition("(")[0].split(".") + re.findall(r"keyword: (\w+)", line)
    else:
        names = line.split()[-1:]
    return words_in_the_manual().issuperset(names)


if __name__ == "__main__":
    lines = {*PINNED.read_text().splitlines(), *filter(is_shown, surface())}
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines)))
