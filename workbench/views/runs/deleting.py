"""Deleting runs from the list: what the confirmation says, and what is said afterwards."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from workbench.core.errors import InputError, WriteError
from workbench.reporting.words import counted, figure, printable
from workbench.runs.editing import Contents, contents_to_delete, delete_run
from workbench.runs.entry import RunEntry

_NAMED_FILES, _NAMED_FAILURES = 15, 3


class Deletion(NamedTuple):
    """The runs that a confirmation named, which are the only ones that it deletes."""

    entries: list[RunEntry]
    question: dict[str, Any]


def plan(entries: Sequence[RunEntry], kept: dict[str, str], guest: bool) -> Deletion:
    """Looks at what each run holds. `kept` says why some of them, by key, must stay anyway."""
    doomed, items, stay = [], [], []
    for entry in entries:
        try:
            if entry.key in kept:
                raise InputError(kept[entry.key])
            about = _described(contents_to_delete(entry.folder), in_full=len(entries) == 1)
        except InputError as error:
            stay.append([f"Not deleted: {entry.label}", str(error)])
        else:
            doomed.append(entry)
            items.append([entry.label, printable(about if guest else f"{entry.folder} {about}")])
    title = f"Delete {counted(len(doomed), 'run')} for good?" if doomed else "Nothing is deleted"
    confirm = f"Delete {counted(len(doomed), 'run')}" * bool(doomed)
    return Deletion(doomed, {"title": title, "items": stay + items, "confirm": confirm})


def carry_out(entries: Sequence[RunEntry], guest: bool) -> tuple[list[RunEntry], str]:
    """Gives the runs that were deleted, and a message that also says why any other was not."""
    deleted, failures = [], []
    for entry in entries:
        try:
            delete_run(entry.folder)
            deleted.append(entry)
        except InputError as error:
            failures.append(f"{entry.label} was not deleted. {cause_of(error, guest)}")
    what = deleted[0].label if len(deleted) == 1 else counted(len(deleted), "run")
    more = f"Nor were {len(failures) - _NAMED_FAILURES} more." * (len(failures) > _NAMED_FAILURES)
    said = [f"Deleted {what}." * bool(deleted), *failures[:_NAMED_FAILURES], more]
    return deleted, " ".join(filter(None, said))


def cause_of(error: InputError, guest: bool) -> str:
    """Gives an error's message, which for a guest must name no path."""
    hides_path = guest and isinstance(error, WriteError)
    return "The server cannot write there." if hides_path else printable(str(error))


def _described(contents: Contents | None, in_full: bool) -> str:
    if contents is None:
        return "(a symbolic link: only the link is deleted, and the run that it leads to stays)"
    names, files, size = contents
    amount = f"{figure(size / 1e6)} MB" if size >= 1e6 else f"{figure(size / 1e3)} kB"
    more = f", and {len(names) - _NAMED_FILES:,} more" * (len(names) > _NAMED_FILES)
    listed = f": {', '.join(names[:_NAMED_FILES])}{more}" * in_full
    return f"({counted(files, 'file')}, {amount}{listed})"
