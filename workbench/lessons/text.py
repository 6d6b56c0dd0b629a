"""The parts of a lesson's file, each with its line: the YAML header, sections and choices."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import yaml
from markdown_it import MarkdownIt

from workbench.core.errors import InputError
from workbench.core.settings import setting_name

MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table").disable("image")
"""HTML stays text, and no picture is loaded."""
UNDECIDED_CHOICE = "Not decided yet"

_HEADER = re.compile(r"(?s)\A(\s*---+[ \t]*\n)(.*?)^---+[ \t]*$(.*)", re.MULTILINE)
_CHOICE = re.compile(
    r"(?m)^ {0,3}(?:[-*+]|\d+[.)])[ \t]+\[ *([xX]?) *\](.*(?:\n {2,}(?![-*+] \[)\S.*)*)"
)


class LineError(InputError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


@contextmanager
def at_line(line: int) -> Iterator[None]:
    """An error inside that has no line yet gets this one."""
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
    question: str
    choices: tuple[str, ...]
    answer: int
    explanation: str


def plain(markdown: str) -> str:
    """For a control, which shows no formatting."""
    parts = MARKDOWN.parseInline(markdown)[0].children or []
    return "".join(part.content for part in parts)


def split_lesson(text: str) -> tuple[dict[str, Entry], str, list[Section]]:
    """The header, the introduction, and at least one section."""
    parts = _HEADER.match(text)
    if not parts:
        raise LineError(1, "it must start with a header between two lines of ---.")
    # Blank lines stand in for what comes before, so that the parsers count lines as the file does.
    header, body = ("\n" * text.count("\n", 0, parts.start(n)) + parts[n] for n in (2, 3))
    return _header(header), *_sections(body)


def prediction_in(section: Section) -> Prediction:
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
    """A YAML loader would let the later of two equal keys win without a word."""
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
