"""Whether a job's result belongs to the inputs on screen, and what every view shows if not."""

from pathlib import PurePath
from typing import Any

import panel as pn

from workbench.core.snapshots import counted
from workbench.engine.handle import Status
from workbench.views.common.text import Verdict

WITHHELD = "withheld"
"""The CSS class of figures that are not of the present inputs. Downloads leave them out."""

STARTING: Verdict = "open", "Starting.", "The result follows shortly."

_NAMED_FILES = 3


def is_current(status: Status) -> bool:
    return bool(status.snapshot and not status.problem and not status.changed_files)


def in_place_of_result(status: Status, button: str = "") -> Verdict | None:
    """The verdict to show when the job has no current result. `button` starts the job again."""
    if status.changed_files:
        names = [f"`{PurePath(path).name}`" for path in status.changed_files]
        if (more := len(names) - _NAMED_FILES) > 0:
            names[_NAMED_FILES:] = [counted(more, "other file")]
        advice = f" Press {button}." if button else ""
        return "warn", "Out of date.", f"Changed since it was read: {', '.join(names)}.{advice}"
    if problem := status.problem:
        if problem.refused:
            return "warn", "Not run.", problem.message
        advice = f"\nPress {button} to try again." if button else ""
        return "fail", "Stopped.", problem.message + advice
    return None if status.snapshot else STARTING


class Figures:
    """The plots and tables of a job's result: faded once out of date, hidden after a refusal."""

    def __init__(self, *parts: Any) -> None:
        self.layout = pn.Column(*parts, sizing_mode="stretch_width")
        self._look = False, False

    def follow(self, status: Status) -> None:
        """Fades or hides the figures. A job that starts only fades them, lest the page jump."""
        hidden = bool(status.problem and not status.snapshot)
        faded = not status.snapshot or bool(status.changed_files)
        if (hidden, faded) != self._look:
            self._look = hidden, faded
            self.layout.param.update(
                visible=not hidden,
                styles={"opacity": "0.3" if faded else "1"},
                css_classes=[WITHHELD] * faded,
            )

    def __panel__(self) -> pn.viewable.Viewable:
        return self.layout
