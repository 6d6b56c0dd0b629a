"""Reads a trainer's NAME.toml, and makes the edited scripts that it describes.

    script = "../ppo.py"            # optional, from the toml's folder; NAME.py otherwise
    arguments = ["--seed", "1"]     # optional

    [[fault]]
    name = "inverted-mask"
    area = "value targets"
    old = "(1 - done)"              # occurs once, inside one line
    new = "done"
    also = ["loss = F.mse_loss("]   # optional: other right lines, by text that occurs once

    [[healthy]]
    name = "scaled-rewards"
    edits = [["old text", "new text"]]  # applied in order; they may span and add lines

The unedited script is the case "healthy".
"""

import ast
import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

TRAINERS = Path(__file__).parent / "trainers"
UNEDITED = "healthy"
AREAS = ("acting", "data", "value targets", "advantages", "direction", "distributions", "optimiser")


class CaseError(ValueError):
    """A toml does not describe cases that apply to its script."""


@dataclass(frozen=True)
class Case:
    """One form of a trainer: either healthy, or with one faulty line."""

    trainer: str
    name: str
    script: Path  # The unedited file.
    source: str
    arguments: tuple[str, ...] = ()
    area: str | None = None  # None if it is healthy.
    line: int | None = None
    edited_lines: frozenset[int] = frozenset()  # The whole statement that holds `line`.
    also_lines: frozenset[int] = frozenset()

    @property
    def label(self) -> str:
        return f"{self.trainer}/{self.name}"

    def write(self, folder: Path) -> Path:
        """Writes the edited script as FOLDER/TRAINER/CASE.py."""
        path = folder / self.trainer / f"{self.name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.source, encoding="utf-8")
        return path


def load_folder(folder: Path = TRAINERS) -> list[Case]:
    """The cases of every toml in a folder."""
    paths = sorted(folder.glob("*.toml"))
    if not paths:
        raise CaseError(f"{folder}: there is no NAME.toml here")
    return [case for path in paths for case in load_trainer(path)]


def find_case(label: str, folder: Path = TRAINERS) -> Case:
    """The case called "trainer/case"."""
    cases = load_trainer(folder / f"{label.partition('/')[0]}.toml")
    for case in cases:
        if case.label == label:
            return case
    raise CaseError(f"there is no case {label}, only {', '.join(case.name for case in cases)}")


def load_trainer(path: Path) -> list[Case]:
    """The cases of one toml: the unedited script, its faults, and its other healthy forms."""
    where = str(path)
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8"))
        _require_keys(table, {}, {"script": str, "arguments": list, "fault": list, "healthy": list})
        script = (path.parent / table.get("script", f"{path.stem}.py")).resolve()
        source = script.read_text(encoding="utf-8")
        _parse(source)
        unedited = Case(path.stem, UNEDITED, script, source, _texts(table, "arguments"))
        cases = [unedited]
        for kind, make in (("fault", _fault), ("healthy", _healthy_form)):
            for number, entry in enumerate(table.get(kind, []), 1):
                name = entry.get("name", number) if isinstance(entry, dict) else number
                where = f"{path}, {kind} {name}"
                case = make(unedited, entry)
                if case.source == source:
                    raise CaseError("it changes nothing")
                if not case.name or "/" in case.name:
                    raise CaseError("a name must not be empty, or hold a slash")
                cases.append(case)
    except (OSError, ValueError) as error:
        raise CaseError(f"{where}: {error}") from None
    name, count = Counter(case.name for case in cases).most_common(1)[0]
    if count > 1:
        raise CaseError(f"{path}: {count} cases are called {name}")
    return cases


def _fault(unedited: Case, entry: dict) -> Case:
    _require_keys(entry, {"name": str, "area": str, "old": str, "new": str}, {"also": list})
    if entry["area"] not in AREAS:
        raise CaseError(f"the area {entry['area']!r} is not one of: {', '.join(AREAS)}")
    if "\n" in entry["old"] + entry["new"]:
        raise CaseError("old and new must each lie inside one line")
    line = _only_line(unedited.source, entry["old"])
    source = unedited.source.replace(entry["old"], entry["new"])
    tree = _parse(source)
    others = [_only_line(unedited.source, text) for text in _texts(entry, "also")]
    return replace(
        unedited,
        name=entry["name"],
        source=source,
        area=entry["area"],
        line=line,
        edited_lines=_statement_lines(tree, line),
        also_lines=frozenset().union(*(_statement_lines(tree, other) for other in others)),
    )


def _healthy_form(unedited: Case, entry: dict) -> Case:
    _require_keys(entry, {"name": str, "edits": list}, {})
    source = unedited.source
    for edit in entry["edits"]:
        if not isinstance(edit, list) or [type(text) for text in edit] != [str, str]:
            raise CaseError(f'an edit must be ["old text", "new text"], not {edit!r}')
        _only_line(source, edit[0])
        source = source.replace(*edit)
    _parse(source)
    return replace(unedited, name=entry["name"], source=source)


def _require_keys(table: object, required: dict[str, type], optional: dict[str, type]) -> None:
    if not isinstance(table, dict):
        raise CaseError(f"expected a table, not {table!r}")
    known = required | optional
    for key, value in table.items():
        if key not in known:
            raise CaseError(f"the key {key!r} is not one of: {', '.join(known)}")
        if not isinstance(value, known[key]):
            raise CaseError(f"{key} must be a {known[key].__name__}, not {value!r}")
    if missing := [key for key in required if key not in table]:
        raise CaseError(f"it has no {' and no '.join(missing)}")


def _texts(table: dict, key: str) -> tuple[str, ...]:
    texts = table.get(key, [])
    if not all(isinstance(text, str) for text in texts):
        raise CaseError(f"{key} must be a list of strings, not {texts!r}")
    return tuple(texts)


def _only_line(source: str, text: str) -> int:
    """The line on which the only occurrence of a text starts."""
    if (count := source.count(text)) != 1:
        raise CaseError(f"{text!r} occurs {count} times in the script, and must occur once")
    return source.count("\n", 0, source.index(text)) + 1


def _parse(source: str) -> ast.Module:
    try:
        compile(source, "script", "exec", dont_inherit=True)  # It refuses more than the parser.
    except SyntaxError as error:
        raise CaseError(f"line {error.lineno} does not compile: {error.msg}") from None
    return ast.parse(source)


def _statement_lines(tree: ast.Module, line: int) -> frozenset[int]:
    """The lines of the statement that holds a line. Of an `if` or a loop, only the head counts."""
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt):
            body = getattr(node, "body", None) or [c.pattern for c in getattr(node, "cases", [])]
            last = body[0].lineno - 1 if body else node.end_lineno
            if node.lineno <= line <= last:
                return frozenset(range(node.lineno, last + 1))
    return frozenset([line])
