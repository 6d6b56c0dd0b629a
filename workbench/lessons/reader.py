"""Reading lessons: Markdown under a small YAML header. docs/lessons.md describes them."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import param

from workbench.core.errors import InputError, SettingError, suggest
from workbench.core.files import user_path
from workbench.core.settings import Settings, setting_name
from workbench.formats.text import printable, read_text
from workbench.lessons.goals import read_goal
from workbench.lessons.lesson import EXPERIMENTS, MYSTERY, Condition, Experiment, Lesson, Step
from workbench.lessons.text import Entry, LineError, Section, at_line, prediction_in, split_lesson

FOLDER_VARIABLE = "WORKBENCH_LESSONS"
MAX_LESSON_BYTES, MAX_LESSONS = 50_000, 100

_KEYS = ("title", "experiment", "settings", "controls", "goals")


def read_lessons(folder: Path) -> tuple[list[Lesson], list[str]]:
    """In the order of their names, and what is wrong with those that cannot be used."""
    try:
        paths = [p for p in folder.iterdir() if p.suffix.lower() in (".md", ".markdown")]
    except OSError as error:
        return [], [f"The folder of lessons cannot be read: {error.strerror}."]
    paths = [p for p in paths if p.stem.lower() != "readme" and not p.name.startswith((".", "~"))]
    if not 0 < len(paths) <= MAX_LESSONS:
        return [], [f"The folder has {len(paths):,} lessons (.md); it may have 1 to {MAX_LESSONS}."]
    lessons: dict[str, Lesson] = {}
    problems = []
    for path in sorted(
        paths, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(9), p.name.lower())
    ):
        name = printable(path.stem).strip().lower()
        try:
            if name in (*lessons, MYSTERY):
                raise InputError(f"the name {name!r} is taken. Rename the file.")
            lessons[name] = _lesson(name, read_text(path, MAX_LESSON_BYTES))
        except InputError as error:
            # Students may see this, so it has no path.
            line = f", line {error.line}" if isinstance(error, LineError) else ""
            problems.append(printable(f"{path.name}{line}: {str(error).replace(str(path), 'it')}"))
    return list(lessons.values()), problems


def use_lessons(folder: Path | None) -> None:
    """Checks an instructor's folder, or the variable's, and names it for the page."""
    if chosen := folder or os.environ.get(FOLDER_VARIABLE):
        path = user_path(chosen).resolve()
        if problems := read_lessons(path)[1]:
            raise InputError("\n".join([f"In {path}:", *problems]))
        os.environ[FOLDER_VARIABLE] = str(path)


@functools.lru_cache(maxsize=2 * MAX_LESSONS)
def _lesson(name: str, text: str) -> Lesson:
    header, introduction, sections = split_lesson(text)
    for key in (key for key in header if key not in _KEYS):
        raise LineError(header[key].line, f"the header has no key {key!r}. {suggest(key, _KEYS)}")
    title, kind = _text(header, "title"), _text(header, "experiment").lower()
    if kind not in EXPERIMENTS:
        problem = f"there is no experiment {kind!r}. {suggest(kind, EXPERIMENTS)}"
        raise LineError(header["experiment"].line, problem)
    experiment = EXPERIMENTS[kind]
    settings = _settings(header, experiment)
    controls = _controls(header, settings)
    goals = _goals(header, sections, experiment, settings, controls)
    question, choices, answer, explanation = prediction_in(sections[0])
    texts = [explanation, *(section.text.strip() for section in sections[1:])]
    steps = tuple(
        Step(section.heading, words, goals.get(setting_name(section.heading), ()))
        for section, words in zip(sections, texts, strict=True)
    )
    return Lesson(
        name, title, kind, settings, controls, introduction, question, choices, answer, steps
    )


def _text(header: dict[str, Entry], key: str) -> str:
    line, _, value = header.get(key, Entry(1, key, ""))
    if not (isinstance(value, str) and value.strip()):
        raise LineError(line, f"the header needs a line `{key}: …`, with text.")
    return " ".join(value.split())


def _mapping(header: dict[str, Entry], key: str) -> dict[str, Entry]:
    line, _, value = header.get(key, Entry(1, key, ""))
    if value and not isinstance(value, dict):
        raise LineError(line, f"{key} must hold indented lines of the form `name: value`.")
    return value if isinstance(value, dict) else {}


def _words(value: Any) -> list[str]:
    """A YAML list, or text with commas. A comma between digits belongs to its number."""
    items = re.split(r"(?<!\d),|,(?!\d)|\s+and\s+", value) if isinstance(value, str) else value
    return [item.strip() for item in items if item.strip()]


def _settings(header: dict[str, Entry], experiment: Experiment) -> Settings:
    given, kind = _mapping(header, "settings"), experiment.settings_type
    for name, entry in given.items():
        if entry.value and _takes_code(kind, name):
            raise LineError(entry.line, f"{name} takes code or a file, which students may not use.")
    try:
        settings = kind.from_values({name: entry.value for name, entry in given.items()})
        if getattr(settings, "threads", 1) not in (1, None):
            raise SettingError("threads", "a student's job has one thread.")
        if settings.names_server_files:
            raise InputError("these settings load code or a file, which students may not do.")
    except InputError as error:
        blamed = given.get(getattr(error, "setting", ""), header["settings"])
        raise LineError(blamed.line, str(error)) from None
    return settings


def _takes_code(kind: type[Settings], name: str) -> bool:
    return isinstance(kind.fields().get(name), param.String) and name not in kind.plain_text


def _controls(header: dict[str, Entry], settings: Settings) -> dict[str, list[Any]]:
    line, _, given = header.get("controls", Entry(1, "", ""))
    if not isinstance(given, dict):
        given = {setting_name(key): Entry(line, key, "") for key in _words(given)}
    controls = {}
    for name, entry in given.items():
        with at_line(entry.line):
            controls[name] = _options(name, _words(entry.value), settings)
    return controls


def _options(name: str, words: list[str], settings: Settings) -> list[Any]:
    fields = settings.fields()
    if name not in fields:
        raise InputError(f"there is no control {name!r}. {suggest(name, fields)}")
    if _takes_code(type(settings), name):
        raise InputError(f"{name} takes code or a file, which students may not use.")
    if words and not isinstance(fields[name], param.Selector):
        raise InputError(f"the control {name} is no menu, so it has no options to list.")
    options = [getattr(settings.changed({name: word}), name) for word in words]
    if options and getattr(settings, name) not in options:
        raise InputError(f"{name} starts as {getattr(settings, name)}, which is not listed.")
    return options


def _goals(
    header: dict[str, Entry],
    sections: list[Section],
    experiment: Experiment,
    settings: Settings,
    controls: dict[str, list[Any]],
) -> dict[str, tuple[Condition, ...]]:
    known, goals = [setting_name(section.heading) for section in sections], {}
    for name, (line, heading, value) in _mapping(header, "goals").items():
        if name not in known:
            hint = suggest(heading, [section.heading.lower() for section in sections])
            raise LineError(line, f"the goal {heading!r} has no `## ` section. {hint}")
        try:
            goals[name] = read_goal(_words(value), experiment, settings, controls)
        except InputError as error:
            raise LineError(line, f"in the goal of {heading!r}, {error}") from None
    return goals
