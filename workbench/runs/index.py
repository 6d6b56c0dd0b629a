"""Lists the runs of every followed folder, and finds the one that a link names."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from workbench.reporting.run_keys import folder_digest, split_key
from workbench.runs.entry import RunEntry, has_time_in_name, read_entry, time_tag
from workbench.runs.folder import FINDINGS, MANIFEST, NAME, REPORT, STATUS, runs_folder
from workbench.runs.places import noted_folders

_Stamp = list[tuple[int, int] | None]


@dataclass(frozen=True)
class Listing:
    """The runs at one moment, newest first. No two have the same label."""

    entries: list[RunEntry] = field(default_factory=list)
    folders: dict[Path, str] = field(default_factory=dict)
    """Each followed folder, and why it cannot be read, if it cannot."""

    @cached_property
    def by_key(self) -> dict[str, RunEntry]:
        return {entry.key: entry for entry in self.entries}


class RunIndex:
    """Makes listings. It reads a run again only if its files have changed, or if it is live."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[_Stamp, RunEntry]] = {}
        self._links: set[Path] = set()
        self._listing = Listing()

    def look(self) -> Listing:
        """Gives the same object as last time, unless something has changed."""
        before, self._known, self._links = self._known, {}, set()
        folders = {root: self._look_in(root, before) for root in followed_folders()}
        if self._known != before or folders != self._listing.folders:
            entries = _once_each([entry for _, entry in self._known.values()], self._links)
            entries = _told_apart(entries)
            entries.sort(key=lambda entry: (entry.last_start, entry.key), reverse=True)
            self._listing = Listing(entries, folders)
        return self._listing

    def _look_in(self, root: Path, before: dict[str, tuple[_Stamp, RunEntry]]) -> str:
        """Takes in a folder's runs, and returns what keeps it from being read."""
        try:
            with os.scandir(root) as scan:
                found = [each for each in scan if not each.name.startswith(".")]
            self._links |= {Path(each.path) for each in found if each.is_symlink()}
        except FileNotFoundError:
            return "" if root == runs_folder() else "It is not there at present."
        except OSError as error:
            return f"It cannot be read: {error.strerror}."
        for path in (each.path for each in found):
            if not (stamp := _stamp(path)):
                continue
            if (known := before.get(path)) and known[0] == stamp and not known[1].is_live:
                self._known[path] = known
            elif entry := read_entry(Path(path)):
                self._known[path] = stamp, entry
        return ""


def followed_folders() -> list[Path]:
    """Gives this process's own runs folder, and then all others that the user has written to."""
    return list(dict.fromkeys([runs_folder(), *noted_folders()]))


def find_by_key(key: str) -> RunEntry | None:
    """Reads the run that a link names, by its key or by its folder's name alone.

    A name alone means the own runs folder. If the name holds a time, it may also mean the only
    other folder that has such a run.
    """
    name, digest = split_key(key)
    if not name:
        return None
    own, *others = roots = followed_folders()
    if digest:
        roots = [root for root in roots if folder_digest(root) == digest]
    elif entry := read_entry(own / name):
        return entry
    else:
        roots = others * has_time_in_name(name)
    found = [entry for root in roots if (entry := read_entry(root / name))]
    return found[0] if len(found) == 1 else None


def _stamp(folder: str) -> _Stamp:
    """Changes when the run's entry may have, and is empty for what is no run."""
    stamp: _Stamp = []
    for name in (MANIFEST, STATUS, REPORT, FINDINGS, NAME):
        try:
            facts = os.stat(f"{folder}/{name}")  # noqa: PTH116 (A Path would triple the cost.)
            stamp.append((facts.st_mtime_ns, facts.st_ino + facts.st_size))
        except OSError:
            if name == MANIFEST:
                break
            stamp.append(None)
    return stamp


def _once_each(entries: Iterable[RunEntry], links: set[Path]) -> list[RunEntry]:
    """Leaves out a symbolic link to a run that is listed anyway."""
    kept: dict[Path, RunEntry] = {}
    for entry in sorted(entries, key=lambda entry: entry.folder in links):
        real = Path(os.path.realpath(entry.folder)) if entry.folder in links else entry.folder
        kept.setdefault(real, entry)
    return list(kept.values())


def _told_apart(entries: list[RunEntry]) -> list[RunEntry]:
    """Adds the time to names that repeat, and a number to the later ones that still read alike."""
    names, numbers = Counter(entry.name for entry in entries), Counter[str]()
    told: dict[str, RunEntry] = {}
    for entry in sorted(entries, key=lambda entry: (entry.started, entry.key)):
        tag = entry.tag or (time_tag(entry.started) if names[entry.name] > 1 else "")
        apart = plain = entry if tag == entry.tag else replace(entry, tag=tag)
        while apart.label in told:
            numbers[plain.label] += 1
            apart = replace(entry, tag=f"{tag} ({numbers[plain.label] + 1})".lstrip())
        told[apart.label] = apart
    return list(told.values())
