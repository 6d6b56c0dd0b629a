"""Finds where in the user's files each line of a CUDA source was written.

Host code hands over only a string, which it may have formatted, dedented or joined. So its lines
are matched by their content with those of the user's files, and `#line` tells the compiler.
"""

import contextlib
import functools
import io
import itertools
import linecache
import os
import re
import sys
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from workbench.auditing.subjects.hosted.imports import users_modules
from workbench.core.findings import Where
from workbench.cuda.source.compiler import MAX_EXPANDED_BYTES, line_directive

# What it costs when the next line of the source is that many lines on in a file, or anywhere else.
_STEPS, _JUMP = {1: 0.0, 0: 0.3, 2: 0.3, 3: 0.4}, 0.8
_LEAST_LIKENESS = 0.3  # of the average line
_MOST_COMPARISONS = 10**8
_DISTINCTIVE = 16  # characters in a line

_opened: deque[str] = deque(maxlen=256)


def _open_and_note(real: Callable[..., Any], /, file: Any, *args: Any, **kwargs: Any) -> Any:
    opened = real(file, *args, **kwargs)
    if isinstance(file, str | os.PathLike):
        _opened.append(os.path.abspath(os.fsdecode(file)))  # noqa: PTH100
    return opened


noting_open = functools.partial(_open_and_note, io.open)
"""Stands in for `open`, since a source may come from any file that host code has read."""


def with_users_lines(text: str, is_host_code: Callable[[FrameType], bool], call: Where) -> str:
    """Adds `#line` directives. A source that is found nowhere is put on the line of the `call`."""
    lines, files = text.split("\n"), _files(text, is_host_code)
    places = _copied(text, files) or _aligned(lines, files) or [call] * len(lines)
    marked, expected, before = [], Where(), ""
    for line, place in zip(lines, places, strict=True):
        if place.file and place.line and place != expected and not before.endswith("\\"):
            marked.append(line_directive(place.file, place.line))
            expected = place
        # A directive inside a comment or an #if is lost, so another follows.
        is_lost = "*/" in line or re.match(r"\s*#\s*(el|endif)", line)
        expected = Where() if is_lost else Where(expected.file, (expected.line or 0) + 1)
        marked.append(before := line.rstrip("\r"))
    return "\n".join(marked)


def _files(text: str, is_host_code: Callable[[FrameType], bool]) -> dict[str, str]:
    """Returns the content of each file that may have part of the text, the likeliest first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = [frame.f_code.co_filename for frame in frames if is_host_code(frame)]
    own = [vars(module).get("__file__") or "" for module in users_modules()]
    beside = (path for file in callers[:1] for path in Path(file).parent.glob("*.cu*"))
    names = [*callers, *reversed(_opened), *own, *map(str, itertools.islice(beside, 100))]
    longest = sorted({line.strip() for line in text.split("\n")}, key=len)[-64:]
    marks = [line for line in longest if len(line) >= _DISTINCTIVE] or longest[-1:]
    contents = {name: _content(name) for name in dict.fromkeys(names)}
    return {
        name: content
        for name, content in contents.items()
        if name in callers or any(mark in content for mark in marks)
    }


def _content(name: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        if Path(name).is_file():
            is_small = Path(name).stat().st_size <= MAX_EXPANDED_BYTES
            return Path(name).read_text("utf-8", "replace") if is_small else ""
    return "".join(linecache.getlines(name)) if name in linecache.cache else ""  # a notebook's cell


def _copied(text: str, files: dict[str, str]) -> list[Where]:
    for name, content in files.items():
        if (start := content.find(text)) >= 0:
            first = content.count("\n", 0, start) + 1
            return [Where(name, first + n) for n in range(text.count("\n") + 1)]
    return []


def _aligned(lines: Sequence[str], files: dict[str, str]) -> list[Where]:
    """Finds the path through the files' lines that is most like these, by Viterbi's algorithm."""
    pieces = [piece for name, content in files.items() for piece in _pieces(name, content)]
    if not 0 < len(lines) * len(pieces) <= _MOST_COMPARISONS:
        return []
    likeness_to = _likeness([features for _, features in pieces])
    costs, choices, cheapest = np.zeros(len(pieces)), [], []
    for line in lines:
        cheapest.append(int(costs.argmin()))
        ways = np.full((len(_STEPS) + 1, len(pieces)), costs.min() + _JUMP)
        for way, (step, cost) in zip(ways, _STEPS.items(), strict=False):
            way[:step], way[step:] = np.inf, costs[: max(len(costs) - step, 0)] + cost
        choices.append(ways.argmin(0).astype(np.int8))
        costs = ways.min(0) + 1 - likeness_to(_features(line))
    if costs.min() > (1 - _LEAST_LIKENESS) * len(lines):
        return []
    path, steps = [int(costs.argmin())], list(_STEPS)
    for choice, jumped_from in zip(choices[:0:-1], cheapest[:0:-1], strict=True):
        way = choice[path[-1]]
        path.append(path[-1] - steps[way] if way < len(steps) else jumped_from)
    return [pieces[at][0] for at in reversed(path)]


def _pieces(name: str, content: str) -> Iterator[tuple[Where, set[str]]]:
    """Yields a file's lines. One of Python may have several of CUDA, or code beside a string."""
    for number, line in enumerate(content.split("\n"), 1):
        first, *rest = map(_features, re.split(r"\\n|['\"]{3}", line))
        for features in (first, *(each for each in rest if each != {""})):
            yield Where(name, number), features


def _features(line: str) -> set[str]:
    """Its tokens and their pairs, without Python's quotes and doubled braces."""
    tokens = ["", *re.findall(r"""\w+|[^\w\s"'\\]""", re.sub(r"([{}%$])\1", r"\1", line))]
    return {*tokens[1:], *map(" ".join, itertools.pairwise(tokens))} or {""}


def _likeness(known: list[set[str]]) -> Callable[[set[str]], Any]:
    """Returns a function that gives the Jaccard index of some features with each of `known`."""
    having: dict[str, list[int]] = defaultdict(list)
    for at, features in enumerate(known):
        for feature in features:
            having[feature].append(at)
    places = {feature: np.array(ats) for feature, ats in having.items()}
    sizes = np.array([len(features) for features in known])

    def compare(features: set[str]) -> Any:
        common = np.zeros(len(known))
        for feature in features & places.keys():
            common[places[feature]] += 1
        return common / (sizes + len(features) - common)

    return compare
