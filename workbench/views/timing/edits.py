"""What was changed in a script's code between two runs, from the copies that they kept."""

import os
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import PurePath

from workbench.reporting.html import Element, element
from workbench.reporting.words import counted, printable
from workbench.runs.sources import Source

_MOST_FILES, _MOST_LINES, _LONGEST_LINE = 5, 40, 300
_MOST_TO_ALIGN = 200
"""With more differing lines than this, aligning two files could hold up the server."""


def edits(before: dict[str, Source], after: dict[str, Source]) -> Iterator[Element]:
    """Renders the differences of the two scripts, and of the modules and settings beside them."""
    if not (before and after):
        return
    old, new = _by_place(before), _by_place(after)
    names = [name for name in old | new if old.get(name) != new.get(name)]
    yield element("h2", "", "What changed in the code" if names else "The code is the same")
    for name in names[:_MOST_FILES]:
        yield element("div", "hint", printable(name or PurePath(next(iter(after))).name))
        yield _difference(old.get(name), new.get(name))
    if (more := len(names) - _MOST_FILES) > 0:
        yield element("div", "hint", f"And {counted(more, 'other file')}.")


def _by_place(sources: dict[str, Source]) -> dict[str, Source]:
    """The script has no name here, so that it is set beside a copy that has another."""
    script = next(iter(sources))
    home = PurePath(script).parent
    return {os.path.relpath(path, home) * (path != script): kept for path, kept in sources.items()}


def _difference(before: Source | None, after: Source | None) -> Element:
    if not (before and after):
        return element("p", "remark", f"Only the {'earlier' if before else 'later'} run used it.")
    if before.text is None or after.text is None:
        return element("p", "remark", "It differs, or changed during a run. No copy was kept.")
    old, new = before.text.split("\n"), after.text.split("\n")
    if (count := len(old) + len(new) - 2 * (Counter(old) & Counter(new)).total()) > _MOST_TO_ALIGN:
        return element("p", "remark", f"{count:,} lines came or went.")
    rows = []
    for kind, i, i_end, j, j_end in SequenceMatcher(None, old, new).get_opcodes():
        if kind != "equal":
            rows += [("went", f"− {at + 1:>4}  {old[at]}") for at in range(i, i_end)]
            rows += [("came", f"+ {at + 1:>4}  {new[at]}") for at in range(j, j_end)]
    if (more := len(rows) - _MOST_LINES) > 0:
        rows[_MOST_LINES:] = [("", f"… and {counted(more, 'more line')}")]
    rows = rows or [("", "Only a credential, or the ends of its lines.")]
    return element("div", "code", *(element("div", k, text[:_LONGEST_LINE]) for k, text in rows))
