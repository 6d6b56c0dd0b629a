"""Turns what a program prints into the plain text that a terminal would show, of bounded size."""

import codecs
import re

from workbench.core.credentials import mask

MAX_LINES, MAX_COLUMNS, MAX_CHARACTERS = 1000, 2000, 100_000

_STEERING = re.compile(
    r"(\r|\x08|\x1b\[[0-?]{0,40}[ -/]?[@-~]"
    r"|\x1b\][^\x07\x1b\n]{0,300}(?:\x07|\x1b\\)|\x1b[ -/]?[0-~])"
)
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]?|\][^\x07\x1b\n]{0,300}\x1b?|[ -/])?\Z")
_UNPRINTABLE = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Screen:
    """The last lines of a program's output, without colours. A progress bar redraws its line."""

    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._held = ""
        """The start of an escape sequence whose end has not come yet."""
        self._lines = [""]
        self._row = self._column = self._dropped = 0

    def feed(self, output: bytes) -> None:
        text = self._held + self._decode(output)
        cut = unfinished.start() if (unfinished := _UNFINISHED.search(text)) else len(text)
        self._held = text[cut:]
        for position, piece in enumerate(_STEERING.split(text[:cut])):
            (self._steer if position % 2 else self._write)(piece)
        if (surplus := len(self._lines) - MAX_LINES) > 0:
            del self._lines[:surplus]
            self._row, self._dropped = max(0, self._row - surplus), self._dropped + surplus

    def text(self) -> str:
        """Returns the text with its credentials masked, under a line on what was left out."""
        kept: list[str] = []
        room = MAX_CHARACTERS
        for line in reversed(self._lines):
            kept.append(line[:MAX_COLUMNS].rstrip() + "…" * (len(line) > MAX_COLUMNS))
            if (room := room - len(kept[-1]) - 1) < MAX_COLUMNS:
                break
        dropped = self._dropped + len(self._lines) - len(kept)
        kept += [f"[{dropped:,} earlier lines are left out.]"] * bool(dropped)
        return mask(_UNPRINTABLE.sub("", "\n".join(reversed(kept)))).rstrip("\n")

    def _write(self, text: str) -> None:
        first, *others = text.split("\n")
        self._overwrite(first)
        over_old_lines = len(self._lines) - 1 - self._row
        for line in others[:over_old_lines]:
            self._row, self._column = self._row + 1, 0
            self._overwrite(line)
        if new := others[over_old_lines:]:  # In one go, since a flood is nothing but these.
            self._lines += new
            self._row, self._column = len(self._lines) - 1, len(new[-1])

    def _overwrite(self, text: str) -> None:
        line, end = self._lines[self._row], self._column + len(text)
        if text and self._column <= MAX_COLUMNS:
            line = line[: self._column].ljust(self._column) + text + line[end:]
            self._lines[self._row] = line[: MAX_COLUMNS + 1]
        self._column = end

    def _steer(self, code: str) -> None:
        number = int(code[2:-1]) if code[2:-1].isdecimal() else 0
        kind = code[-1] if code.startswith("\x1b[") else ""
        if code == "\r" or kind == "G":
            self._column = max(0, number - 1)
        elif code == "\x08":
            self._column = max(0, self._column - 1)
        elif kind in ("A", "F"):  # Up, as nested progress bars go.
            self._row = max(0, self._row - max(1, number))
            self._column *= kind == "A"
        elif kind == "K":
            self._lines[self._row] = "" if number else self._lines[self._row][: self._column]
