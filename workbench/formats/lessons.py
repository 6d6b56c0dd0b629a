"""Reading lessons: Markdown under a small YAML header. docs/lessons.md describes them."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import param
import yaml

from workbench.errors import InputError, SettingError, suggest
from workbench.formats.text import read_text
from workbench.settings.base import Settings, setting_name
from workbench.settings.lessons import (
    COMPARISONS,
    EXPERIMENTS,
    Condition,
    Experiment,
    Lesson,
    Step,
)

FOLDER_VARIABLE = "WORKBENCH_LESSONS"
MAX_LESSON_BYTES, MAX_LESSONS = 50_000, 100

_KEYS = ("title", "experiment", "settings", "controls", "goals")
_HEADER = re.compile(r"(?s)\A(\s*---+[ \t]*\n)(.*?)^---+[ \t]*$(.*)", re.MULTILINE)
_CHOICE = re.compile(
    r"(?m)^ {0,3}(?:[-*+]|\d+[.)])\s+\[([ xX]?)\][ \t]+(.+(?:\n {2,}(?![-*+] \[)\S.*)*)"
)
_COMPARISON = re.compile(r"(?s)(.+?)\s*(<=|>=|!=|==?|<|>)\s*(.+)")


def read_lessons(folder: Path) -> tuple[list[Lesson], list[str]]:
    """In the order of their names, and what is wrong with those that cannot be used."""
    try:
        paths = [p for p in folder.iterdir() if p.suffix.lower() in (".md", ".markdown")]
    except OSError as error:
        return [], [f"The folder of lessons cannot be read: {error.strerror}."]
    paths = [p for p in paths if p.stem.lower() != "readme" and not p.name.startswith((".", "~"))]
    if not 0 < len(paths) <= MAX_LESSONS:
        return [], [f"The folder has {len(paths):,} lessons (.md); it may have 1 to {MAX_LESSONS}."]
    lessons, problems = [], []
    for path in sorted(
        paths, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(9), p.name.lower())
    ):
        try:
            lessons.append(_lesson(path.stem.lower(), read_text(path, MAX_LESSON_BYTES)))
        except InputError as error:
            # Students may see this, so it has no path.
            problems.append(f"{path.name}: {str(error).replace(str(path), 'it')}")
    return lessons, problems


def use_lessons(folder: Path | None) -> None:
    """Checks an instructor's folder, or the variable's, and names it for the page."""
    if chosen := folder or os.environ.get(FOLDER_VARIABLE):
        path = Path(chosen).expanduser().resolve()
        if problems := read_lessons(path)[1]:
            raise InputError("\n".join([f"In {path}:", *problems]))
        os.environ[FOLDER_VARIABLE] = str(path)


@functools.lru_cache(maxsize=2 * MAX_LESSONS)
def _lesson(name: str, text: str) -> Lesson:
    parts = _HEADER.match(text)
    if not parts:
        raise InputError("it must start with a header between two lines of ---.")
    header = _header("\n" * parts[1].count("\n") + parts[2])
    kind = _text(header, "experiment").lower()
    if kind not in EXPERIMENTS:
        raise InputError(f"there is no experiment {kind!r}. {suggest(kind, EXPERIMENTS)}")
    experiment = EXPERIMENTS[kind]
    settings = experiment.settings_type.from_values(_mapping(header, "settings"))
    if settings.names_server_files:
        raise InputError("its settings load code or a file, which students may not do.")
    introduction, sections = _sections(parts[3])
    goals = {heading.strip().lower(): goal for heading, goal in _mapping(header, "goals").items()}
    known = [heading.lower() for heading in sections]
    for heading in (heading for heading in goals if heading not in known):
        raise InputError(f"the goal {heading!r} has no `## ` section. {suggest(heading, known)}")
    first = next(iter(sections))
    question, choices, answer, sections[first] = _prediction(first, sections[first])
    steps = tuple(
        Step(heading, words, _goal(heading, goals.get(heading.lower(), []), experiment, settings))
        for heading, words in sections.items()
    )
    controls = _controls(header, settings)
    title = _text(header, "title")
    return Lesson(
        name, title, kind, settings, controls, introduction, question, choices, answer, steps
    )


def _header(text: str) -> dict[str, Any]:
    try:
        # Scalars stay text, for the settings to convert.
        header = yaml.load(text.expandtabs(2), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", "it is malformed")
        raise InputError(
            f"the header is not YAML{place}: {problem}. Put text that has a colon in quotes."
        ) from None
    if not isinstance(header, dict):
        raise InputError("the header must have lines such as `title: My lesson`.")
    header = {setting_name(key): value for key, value in header.items()}
    for key in (key for key in header if key not in _KEYS):
        raise InputError(f"the header has no key {key!r}. {suggest(key, _KEYS)}")
    return header


def _text(header: dict[str, Any], key: str) -> str:
    value = header.get(key)
    if not (isinstance(value, str) and value.strip()):
        raise InputError(f"the header needs a line `{key}: …`, with text.")
    return value.strip()


def _mapping(header: dict[str, Any], key: str) -> dict[str, Any]:
    value = header.get(key) or {}
    if not isinstance(value, dict):
        raise InputError(f"{key} must hold indented lines of the form `name: value`.")
    return value


def _words(value: Any, what: str) -> list[str]:
    """A YAML list, or text with commas."""
    items = re.split(r",(?!\d{3}\b)|\s+and\s+", value) if isinstance(value, str) else value
    if not (isinstance(items, list) and all(isinstance(item, str) for item in items)):
        raise InputError(f"{what} must be text, or a list of texts.")
    return [item.strip() for item in items if item.strip()]


def _sections(body: str) -> tuple[str, dict[str, str]]:
    parts: list[tuple[str, list[str]]] = [("", [])]
    fenced = False
    for line in body.split("\n"):
        fenced ^= line.lstrip().startswith(("```", "~~~"))
        if not fenced and (heading := re.fullmatch(r" {0,3}##\s+(\S.*?)[\s#]*", line)):
            if heading[1].lower() in (known.lower() for known, _ in parts):
                raise InputError(f"two sections are called {heading[1]!r}.")
            parts.append((heading[1], []))
        else:
            parts[-1][1].append(line)
    sections = {heading: "\n".join(lines).strip() for heading, lines in parts}
    if len(sections) < 2:
        raise InputError("it has no section. Begin the first with `## Predict`.")
    return sections.pop(""), sections


def _prediction(heading: str, text: str) -> tuple[str, tuple[str, ...], int, str]:
    """The question, the choices, which is right, and the explanation that follows them."""
    found = list(_CHOICE.finditer(text))
    right = [i for i, choice in enumerate(found) if choice[1].strip()]
    choices = tuple(" ".join(choice[2].split()) for choice in found)
    if len(set(choices)) < max(2, len(choices)) or len(right) != 1:
        raise InputError(
            f"the first section, {heading!r}, needs different choices as `- [ ] wrong` and one "
            f"`- [x] right`. It has {len(choices)}, with {len(right)} marked."
        )
    return text[: found[0].start()].strip(), choices, right[0], text[found[-1].end() :].strip()


def _controls(header: dict[str, Any], settings: Settings) -> dict[str, list[Any]]:
    given = header.get("controls") or {}
    named = given if isinstance(given, dict) else dict.fromkeys(_words(given, "controls"), "")
    fields, controls = settings.fields(), {}
    for key, options in named.items():
        name = setting_name(key)
        if name not in fields:
            raise InputError(f"there is no control {key!r}. {suggest(name, fields)}")
        if isinstance(fields[name], param.String) and name not in settings.plain_text:
            raise InputError(f"the control {name} takes code or a file, which students may not.")
        words = _words(options, f"the options of {name}")
        if words and not isinstance(fields[name], param.Selector):
            raise InputError(f"the control {name} is no menu, so it has no options to list.")
        controls[name] = [getattr(settings.changed({name: word}), name) for word in words]
        if words and getattr(settings, name) not in controls[name]:
            raise InputError(f"{name} starts as {getattr(settings, name)}, which is not listed.")
    return controls


def _goal(
    heading: str, given: Any, experiment: Experiment, settings: Settings
) -> tuple[Condition, ...]:
    try:
        return tuple(_condition(words, experiment, settings) for words in _words(given, "it"))
    except InputError as error:
        raise InputError(f"in the goal of {heading!r}, {error}") from None


def _condition(words: str, experiment: Experiment, settings: Settings) -> Condition:
    first, _, code = words.lower().partition(" ")
    if words.lower() == "clean":
        return Condition("clean")
    if first == "finding":
        if (code := code.strip()) not in experiment.codes:
            hint = suggest(code, experiment.codes) if experiment.codes else ""
            raise InputError(f"this experiment never finds {code!r}. {hint}".strip())
        return Condition("finding", value=code)
    parts = _COMPARISON.fullmatch(words)
    if not parts:
        raise InputError(
            f"{words!r} is not `clean`, `finding CODE`, or a test by {' '.join(COMPARISONS)}."
        )
    name, sign, value = setting_name(parts[1]), parts[2].replace("==", "="), parts[3]
    if name in experiment.measures:
        try:
            return Condition(name, sign, float(re.sub(r",(?=\d{3}\b)", "", value)))
        except ValueError:
            raise InputError(f"{name} is compared with {value!r}, which is no number.") from None
    if name not in settings.fields():
        hint = suggest(name, [*experiment.measures, *settings.fields()])
        raise InputError(f"{name!r} is no measure or setting. {hint}")
    wanted = getattr(settings.changed({name: value}), name)
    if sign not in ("=", "!=") and type(wanted) not in (int, float):
        raise SettingError(name, "it is no number, so compare it with = or !=.")
    return Condition(name, sign, wanted)
