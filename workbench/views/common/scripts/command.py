"""A call of `workbench watch` that the page makes: from its form, or to repeat a run."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from workbench.core.credentials import mask_arguments
from workbench.core.errors import InputError
from workbench.launching.launch import Launch, our_python
from workbench.launching.script import Script

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")


class WatchCommand(NamedTuple):
    """The command to watch, where, and with which of the options of `watch`."""

    words: list[str]
    folder: Path
    keep_going: bool = False
    trace_from: int | None = None
    ignore: tuple[str, ...] = ()
    is_a_script: bool = False
    """Whether the words are an interpreter, a file and its arguments, as the form has them."""

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "WatchCommand":
        """Takes a launch's notes, or a run's settings with its origin."""
        words, step = [str(word) for word in stored["command"]], stored.get("trace_from")
        is_plain = _PYTHON.fullmatch(Path(words[0]).name) and "".join(words[1:2]).endswith(".py")
        return cls(
            words,
            Path(stored["folder"]),
            bool(stored.get("keep_going")),
            None if step is None else int(step),
            tuple(map(str, stored.get("ignore", ()))),
            bool(stored.get("is_a_script") or (is_plain and not words[1].startswith("-"))),
        )

    @property
    def script(self) -> Script | None:
        if not self.is_a_script:
            return None
        python, file, *arguments = self.words
        whole = Path(os.path.normpath(self.folder / file))
        return Script(whole, tuple(arguments), Path(python), self.folder)

    def start(self, root: Path, earlier: Path | None, after: Launch | None) -> Launch:
        """Starts it with its run in `root`. Its findings will be set beside the run `earlier`'s."""
        if not os.path.isdir(self.folder):  # noqa: PTH112
            raise InputError(f"Its working folder, {self.folder}, is gone.")
        options = [f"--runs={root}", *(f"--ignore={code}" for code in self.ignore)]
        options += ["--keep-going"] * self.keep_going
        options += [f"--trace-from={self.trace_from}"] * (self.trace_from is not None)
        command = [*our_python("workbench.cli.main"), "watch", *options, "--", *self.words]
        notes = self._asdict() | {"folder": str(self.folder), "earlier": str(earlier or "")}
        notes["command"] = mask_arguments(notes.pop("words"))
        # So that `python` in the script's own subprocesses is the chosen one too.
        path = os.pathsep.join(
            [str(Path(self.words[0]).parent), os.environ.get("PATH", os.defpath)]
        )
        variables = {"PATH": path} if self.is_a_script else {}
        return Launch.start(root, command, self.folder, notes, variables, after)
