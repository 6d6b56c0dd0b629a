"""Renders a summary as HTML, for the page, notebooks and HTML files. All text is escaped."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from html import escape
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from workbench.reporting.evidence import Remark, cell_in, consequences, offending_rows, places
from workbench.reporting.results import ODD_DATA, Table
from workbench.reporting.summary import EARLIER, UNDERSTOOD, FindingData, Summary, Tone
from workbench.reporting.words import figure, printable, span

OPEN_CARDS, MAX_CARDS = 3, 200

_TONES = {"error": "fail", "warning": "warn", "note": "open"}
_ROLES = {
    "cause": "Before",
    "birth": "Origin",
    "through": "Through",
    "reached": "Reached",
    "crash": "Crash",
}
_DRAWN_CELLS, _SHOWN_NUMBERS = 5, 4
_LONGER_THAN_A_WORD = re.compile(r"\S{32}")
_ROW_COLUMNS = {
    "end": "How the episode ended at this step, if it did.",
    "script": "What the script trained on in this row.",
    "logged": "What the environment's log holds in its place, or what follows from that.",
}
_COLUMNS = {
    "nonfinite": "How many of its points are NaN or infinite.",
    "nan": "How many of its values are NaN; min and max leave them out.",
    "inf": "How many of its values are infinite; min and max leave them out.",
    "per": "Whether it estimates the reward of one step, or the discounted return of an episode.",
    "90% interval": "Where the true value lies 9 times in 10 or more, or why the logs cannot tell.",
    "true": "What the policy earns when it is run in the environment.",
    "logged": "What the policy that made the logs earned.",
}


class Element(NamedTuple):
    """A piece of HTML whose text has been escaped, as `element` and `prose` do."""

    html: str


def element(tag: str, style: str, *children: "Element | str | None") -> Element:
    inside = (
        c.html if isinstance(c, Element) else escape(str(c)) for c in children if c is not None
    )
    return Element(f'<{tag} class="{escape(style)}">{"".join(inside)}</{tag}>')


def prose(text: str) -> Element:
    """Escapes a message, and shows as code what it marks with backticks."""
    return Element(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", escape(str(text))))


def table(
    title: str,
    headings: Sequence[str],
    rows: Iterable[Sequence[Any]],
    explain: Mapping[str, str] | None = None,
) -> Element | None:
    """Returns a table, or None without rows. `explain` maps a heading to its help sentence."""
    body = [element("tr", "", *map(_cell, row)) for row in rows]
    head = [element("th", "", name, help_mark((explain or {}).get(name, ""))) for name in headings]
    top = element("caption", "", title), element("tr", "", *head) if head else None
    return element("div", "table", element("table", "", *top, *body)) if body else None


def _cell(text: Any) -> Element:
    """Words stay whole. Only what is longer than any word, such as a path, may break anywhere."""
    if isinstance(text, Element):
        return element("td", "", text)
    return element("td", "long" if _LONGER_THAN_A_WORD.search(str(text)) else "", prose(text))


def help_mark(sentence: str) -> Element:
    """Returns a question mark that shows `sentence` when it is pointed at or has the focus."""
    words = escape(sentence)
    mark = f'<span class="help" tabindex="0" role="note" aria-label="{words}">'
    return Element(f'{mark}?<span role="tooltip">{words}</span></span>' if sentence else "")


def stylesheet(*names: str) -> str:
    folder = Path(__file__).with_name("styles")
    return "".join((folder / f"{name}.css").read_text(encoding="utf-8") for name in names)


def scoped_style() -> str:
    """Returns all styles nested under one class, so that they leave a notebook's own page alone."""
    rules = stylesheet("text", "help", "file").replace(":host", "&")
    return f"<style>.workbench-report {{ {rules} }}</style>"


# A summary


def notebook_html(summary: Summary) -> str:
    """Renders the whole summary without scripts, so that it also shows in an untrusted notebook."""
    if summary.gist is None:
        verdict = verdict_box(summary.tone, summary.headline, summary.detail)
        parts = [verdict, *finding_cards(summary), *listed(summary.tables)]
    else:
        parts = _short_form(summary, summary.gist)
    title = element("div", "question", summary.title)
    return scoped_style() + element("div", "workbench-report", title, *parts).html


def _short_form(summary: Summary, gist: list[str]) -> list[Element | None]:
    """Shows of a watched run what the terminal does, and folds the rest."""
    detail = "\n".join(filter(None, [summary.reason, summary.facts, *gist, summary.trend]))
    gaps, irrelevant = unchecked(summary)
    checked = element("p", "hint", f"Checked: {', '.join(summary.checked) or 'nothing'}.")
    rest = understood(summary), checked, irrelevant, *listed(summary.tables)
    parts = [verdict_box(summary.tone, summary.headline, detail), *cards(summary), gaps]
    parts.append(element("details", "", element("summary", "", "All that was seen"), *rest))
    if page := summary.page:
        link = Element(f'<a href="{escape(page.link)}" target="_blank">The page of this run</a>')
        command = element("code", "", page.command)
        parts.append(element("p", "hint", link, ". Start it with ", command))
    return parts


def verdict_box(tone: Tone, headline: str, detail: str, style: str = "verdict") -> Element:
    words = Element(f"<b>{escape(headline)}</b> {prose(detail).html}")
    return element("div", f"{style} {tone}", words)


def finding_cards(summary: Summary, fold: bool = False) -> list[Element | None]:
    """Renders the findings, what was understood, and what was not checked."""
    return [*cards(summary, fold), understood(summary), *unchecked(summary)]


def cards(summary: Summary, fold: bool = False, to_source: bool = False) -> list[Element | None]:
    """Renders the findings. `fold` hides all but the first few; `to_source` adds `line_button`s."""
    groups = {"came": summary.findings} | {EARLIER[k]: v for k, v in summary.earlier.items()}
    parts: list[Element | None] = []
    card = partial(_card, to_source=to_source)
    for change, group in groups.items():
        if group and summary.earlier:
            parts.append(element("h2", "", f"Findings that {change}"))
        parts += _folded_cards(group, card) if fold else map(card, group)
    return parts


def brief_cards(findings: Sequence[FindingData]) -> list[Element]:
    """Renders errors and warnings as their place and message, which unfold to the rest."""
    return _folded_cards([each for each in findings if each["severity"] != "note"], _brief_card)


def understood(summary: Summary) -> Element | None:
    sentences = [element("li", "", prose(words)) for words in summary.understood]
    parts = element("h2", "", UNDERSTOOD), element("ul", "", *sentences)
    return element("div", "understood", *parts) if sentences else None


def unchecked(summary: Summary) -> tuple[Element | None, Element | None]:
    """Renders what was not checked: a table, and the rest of it folded."""
    headings, rest = ("What", "Why"), summary.also_not_checked
    count = sum(len(codes.split(", ")) for codes, _ in rest)
    label = element("summary", "", f"{count} checks do not matter to this run")
    folded = element("details", "", label, table("", headings, rest)) if rest else None
    return table("Not checked", headings, summary.not_checked), folded


def listed(tables: Mapping[str, Table]) -> list[Element | None]:
    return [
        table(title[:1].upper() + title[1:], ["name", *headings], rows, _COLUMNS)
        for title, (headings, rows) in tables.items()
    ]


# A finding's card: its source line, the path from its origin to the crash, and a picture of shapes


def _folded_cards(
    group: Sequence[FindingData], card: Callable[[FindingData], Element]
) -> list[Element]:
    if len(group) <= OPEN_CARDS + 1:
        return [*map(card, group)]
    rest = group[OPEN_CARDS:MAX_CARDS]
    cut = f", of which the first {len(rest)} are here" * (len(group) > MAX_CARDS)
    label = element("summary", "", f"{len(group) - OPEN_CARDS:,} more findings{cut}")
    return [*map(card, group[:OPEN_CARDS]), element("details", "", label, *map(card, rest))]


def line_button(file: str | None, line: int | None, words: str = "Show the line") -> Element | None:
    """Returns a button that the page's view of the source answers. Elsewhere it is hidden."""
    place = f'data-file="{escape(printable(str(file)))}" data-line="{escape(str(line or 0))}"'
    return Element(f'<button class="to-line" {place}>{escape(words)}</button>') if file else None


def _card(found: FindingData, to_source: bool) -> Element:
    severity, where = found["severity"], found["where"]
    button = line_button(where["file"], where["line"]) if to_source else None
    heading = element("b", "", f"{severity.capitalize()}: {found['code']}{_place(found)}")
    message = element("p", "", prose(found["message"]))
    return element("div", f"card {_TONES[severity]}", button, heading, message, *_details(found))


def _brief_card(found: FindingData) -> Element:
    severity = found["severity"]
    heading = element("b", "", f"{severity.capitalize()} ({found['code']}){_place(found)}")
    top = element("summary", "", heading, " ", prose(found["message"]))
    return element("details", f"card {_TONES[severity]}", top, *_details(found))


def _place(found: FindingData) -> str:
    file, line = found["where"]["file"], found["where"]["line"]
    name = cell_in(found["evidence"]) or PurePath(str(file)).name
    return f" · {name}" + f", line {line}" * bool(line) if file else ""


def _details(found: FindingData) -> list[Element | None]:
    line, fix = found["where"]["line"], found["fix"]
    try:
        source, pictures = _source(found["evidence"], line), _pictures(found["evidence"])
    except ODD_DATA:  # Its words are shown all the same.
        source, pictures = None, []
    return [
        source,
        *map(_remark, places(found["evidence"])),
        element("p", "fix", element("b", "", "Fix: "), prose(fix)) if fix else None,
        _offending(found["evidence"]),
        *map(_remark, consequences(found["evidence"])),
        *pictures,
    ]


def _remark(remark: Remark) -> Element:
    source = (": ", element("code", "", remark.source)) if remark.source else ()
    return element("p", "remark", element("b", "", remark.label), " ", prose(remark.words), *source)


def _offending(evidence: dict[str, Any]) -> Element | None:
    if not (offending := offending_rows(evidence, _SHOWN_NUMBERS)):
        return None
    title, (headings, rows) = offending
    return element("div", "offending", table(title, ["step", *headings], rows, _ROW_COLUMNS))


def _pictures(evidence: dict[str, Any]) -> list[Element | None]:
    parts = [
        _broadcast(evidence) if "operands" in evidence and "result" in evidence else None,
        _path(evidence["path"]) if evidence.get("path") else None,
        _inputs(evidence["inputs"]) if evidence.get("inputs") else None,
    ]
    tracebacks = [item.get("traceback") for item in (evidence, *evidence.get("consequences", []))]
    if traceback := next(filter(None, tracebacks), None):
        label = element("summary", "", "Traceback")
        parts.append(element("details", "", label, element("div", "code", traceback)))
    return parts


def _source(evidence: dict[str, Any], blamed: int | None) -> Element | None:
    context = evidence.get("context")
    if not context:
        return element("div", "code", evidence["source"]) if evidence.get("source") else None
    lines = [
        element("div", "blamed" if number == blamed else "", f"{number:>4}  {text}")
        for number, text in enumerate(context["lines"], context["first"])
    ]
    return element("div", "code", *lines)


def _path(path: list[dict[str, Any]]) -> Element:
    stops = []
    for stop in path:
        name = stop.get("cell") or PurePath(stop.get("file") or "").name
        place = f"{name}:{stop['line']}" if name else ""
        place += f" → {stop['library']}" if stop.get("library") else ""
        role = stop["role"] if stop["role"] in _ROLES else "through"
        cells = [
            element("span", "role", _ROLES[role]),
            element("span", "what", str(stop["what"])),
            element("span", "place", place),
            element("span", "line", str(stop.get("source") or "")),
        ]
        stops.append(element("li", role, *cells))
    return element("ol", "path", *stops)


def _inputs(inputs: list[dict[str, Any]]) -> Element:
    described = []
    for item in inputs:
        words = f"{item['dtype']} {item['shape']}"
        if ends := span(item.get("min"), item.get("max"), 4):
            words += f" from {ends}"
        if "value" in item:
            words += f", with {figure(item['value'], 6)} at the first bad index"
        described.append(words)
    return element("p", "hint", f"Inputs: {'; '.join(described)}.")


def _broadcast(evidence: dict[str, Any]) -> Element:
    result = evidence["result"]
    axes = [axis for axis, size in enumerate(result) if size > 1][:2]
    crossed = len({len(item["shape"]) for item in evidence["operands"]}) > 1
    figures: list[Element | str] = []
    for item, sign in zip(evidence["operands"], ("with", "gives"), strict=False):
        aligned = [1] * (len(result) - len(item["shape"])) + item["shape"]
        figures += [_grid([aligned[axis] for axis in axes], str(item["shape"]), "operand"), sign]
    figures.append(_grid([result[axis] for axis in axes], str(result), "crossed" * crossed))
    wasted = math.prod(result[axis] for axis in axes) - result[axes[0]]
    caption = (
        "Shapes line up from the right, so one operand lies along the rows and the other down the "
        f"columns. Only the diagonal was meant; the other {wasted:,} cells pair different samples."
        if crossed
        else "The column is repeated across the other operand. One value for each row was meant."
    )
    return element("div", "shapes", *figures, element("span", "hint", caption))


def _grid(sizes: list[int], label: str, style: str) -> Element:
    rows, columns = (min(size, _DRAWN_CELLS) for size in [*sizes, 1][:2])

    def cell(row: int, column: int) -> Element:
        meant = row == column if style == "crossed" else column == 0
        return element("i", "given" if style == "operand" else "meant" if meant else "stray")

    lines = [element("div", "", *(cell(r, c) for c in range(columns))) for r in range(rows)]
    return element("figure", "", *lines, element("figcaption", "", label))
