"""Reads lessons, which are Markdown under a small YAML header. Errors name their line."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import param
import yaml
from markdown_it import MarkdownIt

from workbench.core.errors import InputError, SettingError, suggest
from workbench.core.files import user_path
from workbench.core.settings import Settings, setting_name
from workbench.formats.text import printable, read_text
from workbench.lessons.experiments.settings import EXPERIMENTS, Experiment
from workbench.lessons.goals import Condition, read_goal
from workbench.samplers.catalogue import FROM_EXAMPLES

FOLDER_VARIABLE = "WORKBENCH_LESSONS"
MAX_LESSON_BYTES, MAX_LESSONS = 50_000, 100
MYSTERY, SCRIPT_MYSTERY = "mystery", "mystery-script"
"""The name of mystery mode in the menu of lessons, which no lesson may take."""
MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table").disable("image")
"""HTML stays text, and no picture is loaded."""
UNDECIDED_CHOICE = "Not decided yet"

_KEYS = ("title", "experiment", "listings", "settings", "controls", "goals")
_HEADER = re.compile(r"(?s)\A(\s*---+[ \t]*\n)(.*?)^---+[ \t]*$(.*)", re.MULTILINE)
_CHOICE = re.compile(
    r"(?m)^ {0,3}(?:[-*+]|\d+[.)])[ \t]+\[ *([xX]?) *\](.*(?:\n {2,}(?![-*+] \[)\S.*)*)"
)


@dataclass(frozen=True)
class Step:
    """One `## ` section of a lesson, with the goal that the learner must meet to go on."""

    heading: str
    text: str
    """In Markdown. The prediction's is its explanation, which waits for the goal."""
    goal: tuple[Condition, ...]


@dataclass(frozen=True)
class Lesson:
    """A prediction about one experiment, and the steps in which the learner then changes it."""

    name: str
    title: str
    experiment: str
    settings: Settings
    controls: dict[str, list[Any]]
    """Each shown setting, with the options that it is narrowed to, if any."""
    introduction: str
    question: str
    choices: tuple[str, ...]
    answer: int
    steps: tuple[Step, ...]
    """The first is the prediction's."""
    listings: tuple[str, ...]
    """The built-in samplers whose sources it shows side by side."""


class LineError(InputError):
    """A fault in a lesson's text, with its line."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


@contextmanager
def _at_line(line: int) -> Iterator[None]:
    """Gives this line to any InputError inside that has none yet."""
    try:
        yield
    except LineError:
        raise
    except InputError as error:
        raise LineError(line, str(error)) from None


class Entry(NamedTuple):
    """A line `key: value` of the header. Scalars stay text, for the settings to convert."""

    line: int
    key: str
    value: "str | list[str] | dict[str, Entry]"


class Section(NamedTuple):
    line: int
    heading: str
    text: str


class Prediction(NamedTuple):
    """A lesson's opening question, with its choices and the explanation."""

    question: str
    choices: tuple[str, ...]
    answer: int
    explanation: str


def read_lessons(folder: Path) -> tuple[list[Lesson], list[str]]:
    """Returns a folder's lessons in the order of their names, and what is wrong with the rest."""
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
            if name in (*lessons, MYSTERY, SCRIPT_MYSTERY):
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
    header, introduction, sections = _split(text)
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
    question, choices, answer, explanation = _prediction_in(sections[0])
    texts = [explanation, *(section.text.strip() for section in sections[1:])]
    steps = tuple(
        Step(section.heading, words, goals.get(setting_name(section.heading), ()))
        for section, words in zip(sections, texts, strict=True)
    )
    parts = introduction, question, choices, answer, steps, _listings(header)
    return Lesson(name, title, kind, settings, controls, *parts)


def _listings(header: dict[str, Entry]) -> tuple[str, ...]:
    line, _, value = header.get("listings", Entry(1, "", ""))
    names = tuple(_words(value))
    for name in (name for name in names if name not in FROM_EXAMPLES):
        raise LineError(line, f"there is no listing {name!r}. {suggest(name, FROM_EXAMPLES)}")
    return names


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
        with _at_line(entry.line):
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


def plain(markdown: str) -> str:
    """Strips the formatting, for a control that can show none."""
    parts = MARKDOWN.parseInline(markdown)[0].children or []
    return "".join(part.content for part in parts)


def _split(text: str) -> tuple[dict[str, Entry], str, list[Section]]:
    """Returns the header, the introduction, and at least one section."""
    parts = _HEADER.match(text)
    if not parts:
        raise LineError(1, "it must start with a header between two lines of ---.")
    # Blank lines stand in for what comes before, so that the parsers count lines as the file does.
    header, body = ("\n" * text.count("\n", 0, parts.start(n)) + parts[n] for n in (2, 3))
    return _header(header), *_sections(body)


def _prediction_in(section: Section) -> Prediction:
    text = section.text

    def line_of(position: int) -> int:
        return section.line + 1 + text.count("\n", 0, position)

    code = [
        range(*token.map) for token in MARKDOWN.parse(text) if token.map and token.tag == "code"
    ]
    found = [
        choice
        for choice in _CHOICE.finditer(text)
        if not any(text.count("\n", 0, choice.start()) in lines for lines in code)
    ]
    right = [i for i, choice in enumerate(found) if choice[1]]
    if len(found) < 2 or len(right) != 1:
        raise LineError(
            line_of(found[right[1]].start()) if len(right) > 1 else section.line,
            f"the first section, {section.heading!r}, needs choices as `- [ ] wrong` and one "
            f"`- [x] right`. It has {len(found)}, with {len(right)} marked.",
        )
    choices = tuple(" ".join(choice[2].split()) for choice in found)
    shown = [plain(words) for words in choices]
    for at, choice in enumerate(found):
        if not shown[at] or shown[at] in (UNDECIDED_CHOICE, *shown[:at]):
            raise LineError(line_of(choice.start()), "this choice needs words of its own.")
        if at and (stray := text[found[at - 1].end() : choice.start()].lstrip()):
            problem = "this stands between two choices. Indent it, or move it below the last."
            raise LineError(line_of(choice.start() - len(stray)), problem)
    if not (question := text[: found[0].start()].strip()):
        raise LineError(section.line, "a question must stand above the choices.")
    return Prediction(question, choices, right[0], text[found[-1].end() :].strip())


def _header(text: str) -> dict[str, Entry]:
    try:
        root = yaml.compose(text.expandtabs(2), yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        line = text.expandtabs(2).count("\n", 0, error.position) + 1
        raise LineError(line, "the header has a control character.") from None
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "too deep")
        raise LineError(
            mark.line + 1 if mark else 1,
            f"the header is not YAML: {problem}. Check the indentation, and put text that has a "
            "colon in quotes.",
        ) from None
    if not isinstance(root, yaml.MappingNode):
        raise LineError(1, "the header must have lines such as `title: My lesson`.")
    return _entries(root, nested=False)


def _entries(mapping: yaml.MappingNode, nested: bool) -> dict[str, Entry]:
    """Reads a mapping, and refuses a repeated key, which a YAML loader would let win silently."""
    entries: dict[str, Entry] = {}
    for key, node in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise LineError(line, "a name must stand before the colon.")
        if (name := setting_name(key.value)) in entries:
            raise LineError(
                line, f"{key.value!r} is given twice, first at line {entries[name].line}."
            )
        if isinstance(node, yaml.ScalarNode):
            entries[name] = Entry(line, key.value, node.value)
        elif isinstance(node, yaml.MappingNode) and not nested:
            entries[name] = Entry(line, key.value, _entries(node, nested=True))
        elif all(isinstance(item, yaml.ScalarNode) for item in node.value):
            entries[name] = Entry(line, key.value, [item.value for item in node.value])
        else:
            raise LineError(line, f"{key.value!r} must be text, or a list of texts.")
    return entries


def _sections(body: str) -> tuple[str, list[Section]]:
    lines, tokens = body.split("\n"), MARKDOWN.parse(body)
    headings = []
    for at, token in enumerate(tokens):
        first, end = token.map or (0, 0)
        closed = end - first > 1 and lines[end - 1].strip().startswith(token.markup)
        if token.type == "fence" and not token.level and not closed:
            raise LineError(first + 1, f"this block of code is never closed by {token.markup}.")
        if token.type == "heading_open" and token.markup == "##" and not token.level:
            headings.append((first + 1, tokens[at + 1].content))
    if not headings:
        raise LineError(len(body.rstrip().split("\n")), "it has no section, such as `## Predict`.")
    ends = [line - 1 for line, _ in headings[1:]] + [len(lines)]
    sections: dict[str, Section] = {}
    for (line, heading), end in zip(headings, ends, strict=True):
        if not heading or setting_name(heading) in sections:
            raise LineError(line, "this section needs a heading of its own.")
        sections[setting_name(heading)] = Section(line, heading, "\n".join(lines[line:end]))
    return "\n".join(lines[: headings[0][0] - 1]).strip(), list(sections.values())
