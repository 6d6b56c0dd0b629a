"""The Lessons tab: the built-in lessons, an instructor's, and mystery mode."""

import os

import panel as pn
import panel_material_ui as pmui

from workbench.core.files import user_path
from workbench.engine.pool import Engine
from workbench.lessons.parser import FOLDER_VARIABLE, MYSTERY, SCRIPT_MYSTERY, Lesson, read_lessons
from workbench.runs.record import Record
from workbench.views.common.assets import ASSETS
from workbench.views.common.form import CONTROL
from workbench.views.common.layout import beside
from workbench.views.common.text import Text
from workbench.views.lessons.mystery import Mystery, SamplerMystery, ScriptMystery
from workbench.views.lessons.session import LessonSession

BUILT_IN = ASSETS.parent / "lessons"
_MOST_PROBLEMS = 5


def all_lessons() -> tuple[dict[str, Lesson], list[str]]:
    """Returns the built-in lessons, then an instructor's, and what is wrong with unusable ones.

    An instructor's lesson with a built-in one's file name takes its place.
    """
    lessons, problems = read_lessons(BUILT_IN)
    if folder := os.environ.get(FOLDER_VARIABLE):
        own, faults = read_lessons(user_path(folder))
        lessons, problems = lessons + own, problems + faults
    return {lesson.name: lesson for lesson in lessons}, problems


class LessonsView:
    """The menu of lessons, and the one that is open."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lessons, problems = all_lessons()
        self._select = pmui.Select(label="Lesson", options=self._options(), **CONTROL)
        self._select.value = self._select.values[0]
        self.linked = {"lesson": self._select}
        self._name: str | None = None
        self._current: LessonSession | Mystery | None = None
        self._side, self._main = (pn.Column(sizing_mode="stretch_width") for _ in range(2))
        self._problems = Text("verdict")
        if problems:
            more = len(problems) - _MOST_PROBLEMS
            lines = problems[:_MOST_PROBLEMS] + [f"… and {more} more."] * (more > 0)
            self._problems.show_verdict("warn", "Left out:", "\n".join(lines))

    def refresh(self) -> None:
        name = str(self._select.value)
        if name != self._name or self._current is None:
            self.close()
            if lesson := self._lessons.get(name):
                self._current = LessonSession(lesson, self._engine, self._open_next)
            else:
                kind = ScriptMystery if name == SCRIPT_MYSTERY else SamplerMystery
                self._current = kind(self._engine)
            self._name = name
            self._side.objects, self._main.objects = [self._current.side], [self._current.main]
        self._current.refresh()

    def record(self) -> Record | None:
        return self._current.record() if self._current else None

    def close(self) -> None:
        if self._current:
            self._current.close()

    def _options(self) -> dict[str, str]:
        options = {
            f"{number}. {lesson.title}": name
            for number, (name, lesson) in enumerate(self._lessons.items(), 1)
        }
        return options | {
            "Mystery: a sampler's hidden fault": MYSTERY,
            "Mystery: a script that does not learn": SCRIPT_MYSTERY,
        }

    def _open_next(self) -> None:
        names = self._select.values
        self._select.value = names[names.index(self._name) + 1]

    def __panel__(self) -> pn.viewable.Viewable:
        return beside([self._select, self._side], [self._problems, self._main], width=400)
