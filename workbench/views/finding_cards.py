"""Findings as cards: the source line, the path from birth to crash, and a picture of shapes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from workbench.core.findings import Finding, Report
from workbench.views.text import Element, element, prose

OPEN_CARDS, MAX_CARDS = 3, 200
ODD_EVIDENCE = (KeyError, TypeError, ValueError, AttributeError, IndexError)

_TONES = {"error": "fail", "warning": "warn", "note": "open"}
_ROLES = {
    "cause": "Before",
    "birth": "Birth",
    "through": "Through",
    "reached": "Reached",
    "crash": "Crash",
}
_DRAWN_CELLS = 5
_PUBLIC = ("path", "inputs", "operands", "result")


def cards(findings: Sequence[Finding]) -> list[Element]:
    """A stored finding's evidence may be of any shape. Its words are shown all the same."""

    def card(found: Finding) -> Element:
        try:
            return _card(found)
        except ODD_EVIDENCE:
            return _card(Finding(found.code, found.severity, str(found.message), str(found.fix)))

    return [card(found) for found in findings]


def folded_cards(findings: Sequence[Finding]) -> list[Element]:
    """So that many findings do not push the plots out of sight."""
    if len(findings) <= OPEN_CARDS + 1:
        return cards(findings)
    rest = findings[OPEN_CARDS:MAX_CARDS]
    cut = f", of which the first {len(rest)} are here" * (len(findings) > MAX_CARDS)
    summary = element("summary", "", f"{len(findings) - OPEN_CARDS:,} more findings{cut}")
    return [*cards(findings[:OPEN_CARDS]), element("details", "", summary, *cards(rest))]


def without_source(report: Report) -> Report:
    """For guests: the script is the host's, and its lines may hold a key or an exam's answer."""
    findings = []
    for finding in report.findings:
        evidence = {name: finding.evidence[name] for name in _PUBLIC if name in finding.evidence}
        if "path" in evidence:
            evidence["path"] = [stop | {"source": ""} for stop in evidence["path"]]
        command = finding.evidence.get("command")  # It holds the script's arguments.
        fix = finding.fix.replace(command, "workbench watch …") if command else finding.fix
        findings.append(replace(finding, fix=fix, evidence=evidence))
    return replace(report, findings=findings)


def _card(finding: Finding) -> Element:
    evidence, where = finding.evidence, finding.where
    place = f" · {PurePath(where.file).name}, line {where.line}" if where.file else ""
    parts = [
        element("b", "", f"{finding.severity.capitalize()}: {finding.code}{place}"),
        element("p", "", prose(finding.message)),
        _source(evidence, where.line),
        element("p", "fix", element("b", "", "Fix: "), prose(finding.fix)) if finding.fix else None,
        _broadcast(evidence) if finding.code == "shape.broadcast" else None,
        _path(evidence["path"]) if evidence.get("path") else None,
        _inputs(evidence["inputs"]) if evidence.get("inputs") else None,
    ]
    tracebacks = [item.get("traceback") for item in (evidence, *evidence.get("consequences", []))]
    if traceback := next(filter(None, tracebacks), None):
        summary = element("summary", "", "Traceback")
        parts.append(element("details", "", summary, element("div", "code", traceback)))
    return element("div", f"card {_TONES[finding.severity]}", *parts)


def _source(evidence: dict[str, Any], blamed: int | None) -> Element | None:
    context = evidence.get("context")
    if not context:
        return None
    lines = [
        element("div", "blamed" if number == blamed else "", f"{number:>4}  {text}")
        for number, text in enumerate(context["lines"], context["first"])
    ]
    return element("div", "code", *lines)


def _path(path: list[dict[str, Any]]) -> Element:
    stops = []
    for stop in path:
        place = f"{PurePath(stop['file']).name}:{stop['line']}" if stop.get("file") else ""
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
        if "min" in item:
            words += f" from {item['min']:.4g} to {item['max']:.4g}"
        if "value" in item:
            words += f", with {float(item['value']):.6g} at the first bad index"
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
