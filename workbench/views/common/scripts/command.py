"""A call of `workbench watch` or `profile` that the page makes: from its form, or as a repeat."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from workbench.core.credentials import mask_arguments
from workbench.core.errors import InputError
from workbench.launching.launch import Launch, our_python
from workbench.launching.script import Script
from workbench.views.common.scripts.tools import WATCH, Tool

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")


class ScriptCommand(NamedTuple):
    """The user's command, where it runs, and under which tool with which of its options."""

    tool: Tool
    words: list[str]
    folder: Path
    options: Mapping[str, Any]
    """As a run's settings have them."""
    is_a_script: bool = False
    """Whether the words are an interpreter, a file and its arguments, as the form has them."""

    @classmethod
    def from_stored(cls, tool: Tool, stored: Mapping[str, Any]) -> "ScriptCommand":
        """Takes a launch's notes, or a run's settings with its origin."""
        words = [str(word) for word in stored["command"]]
        is_plain = _PYTHON.fullmatch(Path(words[0]).name) and "".join(words[1:2]).endswith(".py")
        return cls(
            tool,
            words,
            Path(stored["folder"]),
            {name: stored.get(name) for name in tool.options},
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
        """Starts it with its run in `root`. It will be set beside the run `earlier`."""
        if not os.path.isdir(self.folder):  # noqa: PTH112
            raise InputError(f"Its working folder, {self.folder}, is gone.")
        ours = [*our_python("workbench.cli.main"), self.tool.name, f"--runs={root}", *self._flags()]
        notes = {"tool": self.tool.name, **self.options, "command": mask_arguments(self.words)}
        notes |= {"folder": str(self.folder), "is_a_script": self.is_a_script}
        notes["earlier"] = str(earlier or "")
        # So that `python` in the script's own subprocesses is the chosen one too.
        path = os.pathsep.join(
            [str(Path(self.words[0]).parent), os.environ.get("PATH", os.defpath)]
        )
        variables = {"PATH": path} if self.is_a_script else {}
        return Launch.start(root, [*ours, "--", *self.words], self.folder, notes, variables, after)

    def _flags(self) -> Iterator[str]:
        for name, setting in self.options.items():
            flag = f"--{name.replace('_', '-')}"
            for value in setting if isinstance(setting, list) else [setting]:
                if value is not None and value is not False:
                    yield flag if value is True else f"{flag}={value}"


def is_under(tool: Tool, launch: Launch) -> bool:
    """A launch that an earlier version stored names no tool, since there was only one."""
    return bool(launch.notes().get("tool", WATCH.name) == tool.name)
