"""How far a learner has come in a lesson, in the form that their browser keeps."""

import hashlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from workbench.core.errors import InputError
from workbench.core.settings import Settings
from workbench.lessons.parser import Lesson

UNDECIDED = -1
"""A choice of its own, because the widget replaces no choice by the first."""
_LONGEST_SETTING = 2000


@dataclass
class Progress:
    """A learner's prediction, the steps that they have passed, and the one that they read."""

    choice: int = UNDECIDED
    predicted: bool = False
    passed: int = 0
    """How many steps have had their goal met."""
    at: int = 0
    finished_before: bool = False
    """Whether the lesson was finished, and then started over."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The values of the lesson's controls."""

    def has_finished(self, lesson: Lesson) -> bool:
        return self.finished_before or self.passed == len(lesson.steps)

    def note_settings(self, lesson: Lesson, settings: Settings) -> None:
        values = {name: getattr(settings, name) for name in lesson.controls}
        self.settings = {n: v for n, v in values.items() if len(str(v)) <= _LONGEST_SETTING}

    def settings_for(self, lesson: Lesson) -> Settings:
        """Returns the learner's settings, or the lesson's own if its controls cannot give them."""
        offered = all(
            name in lesson.controls and value in (lesson.controls[name] or [value])
            for name, value in self.settings.items()
        )
        with suppress(InputError):
            if offered:
                return lesson.settings.changed(self.settings)
        return lesson.settings

    def stored(self, lesson: Lesson) -> dict[str, Any]:
        return {"version": _version(lesson), **asdict(self)}


def read_progress(lesson: Lesson, stored: Any) -> Progress | None:
    """Returns what `stored` wrote, or None if it is damaged or is of another version."""
    if not isinstance(stored, dict) or stored.get("version") != _version(lesson):
        return None
    empty = asdict(Progress())
    if any(type(stored.get(name)) is not type(value) for name, value in empty.items()):
        return None
    found, steps = Progress(**{name: stored[name] for name in empty}), len(lesson.steps)
    fits = (
        (0 if found.predicted else UNDECIDED) <= found.choice < len(lesson.choices)
        and 0 <= found.at <= found.passed <= steps * found.predicted
        and found.at < steps
    )
    return found if fits else None


def _version(lesson: Lesson) -> str:
    """Changes with the choices and the goals. Rewording the rest costs nobody their place."""
    parts = lesson.experiment, lesson.choices, lesson.answer, [step.goal for step in lesson.steps]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]
