"""The Lessons tab: the built-in lessons, an instructor's, and mystery mode."""

import os

import panel as pn
import panel_material_ui as pmui

from workbench.core.files import user_path
from workbench.engine.pool import Engine
from workbench.lessons.parser import FOLDER_VARIABLE, MYSTERY, SCRIPT_MYSTERY, Lesson, read_lessons
from workbench.lessons.progress import read_progress
from workbench.runs.record import Record
from workbench.views.common.assets import ASSETS
from workbench.views.common.browser_store import browser_store
from workbench.views.common.form import CONTROL
from workbench.views.common.layout import beside
from workbench.views.common.text import Text
from workbench.views.lessons.controls import StepButtons, key_of
from workbench.views.lessons.mystery import Mystery, SamplerMystery, ScriptMystery
from workbench.views.lessons.session import LessonSession
from workbench.views.links import requested

BUILT_IN = ASSETS.parent / "lessons"
_MOST_PROBLEMS = 5
_LATEST = "latest-lesson"
_NOT_KEPT = "This browser's storage is blocked or full, so a reload loses your progress."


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
        self._store = browser_store()
        self._select = pmui.Select(label="Lesson", options=self._options([]), **CONTROL)
        self._select.value = self._select.values[0]
        self.linked = {"lesson": self._select}
        self._may_resume = "lesson" not in requested()
        self._name: str | None = None
        self._noted: str | None = None
        self._marked_at = -1
        self._current: LessonSession | Mystery | None = None
        self._buttons, self._count = StepButtons(), Text("hint")
        self._side, self._footer, self._main = (
            pn.Column(sizing_mode="stretch_width") for _ in range(3)
        )
        self._problems = Text("verdict")
        if problems:
            more = len(problems) - _MOST_PROBLEMS
            lines = problems[:_MOST_PROBLEMS] + [f"… and {more} more."] * (more > 0)
            self._problems.show_verdict("warn", "Left out:", "\n".join(lines))

    def refresh(self) -> None:
        if self._may_resume and self._store.loaded:
            self._may_resume = False
            if (latest := self._store.get(_LATEST)) in self._select.values:
                self._select.value = latest
        if self._current:
            self._buttons.act(self._current.actions())
        if self._current is None or self._select.value != self._name:
            self._current = self._open(str(self._select.value))
        self._current.refresh()
        self._buttons.display(self._current.actions())
        if self._store.loaded and self._noted != self._name:
            self._noted = self._name
            self._store.put(_LATEST, self._name)
        self._mark_finished()

    def record(self) -> Record | None:
        return self._current.record() if self._current else None

    def close(self) -> None:
        if self._current:
            self._current.close()

    def _open(self, name: str) -> LessonSession | Mystery:
        self.close()
        opened: LessonSession | Mystery
        if lesson := self._lessons.get(name):
            opened = LessonSession(lesson, self._engine, self._open_next)
        else:
            opened = (ScriptMystery if name == SCRIPT_MYSTERY else SamplerMystery)(self._engine)
        self._name = name
        opened.refresh()  # First, or the browser would hear of parts that it is never given.
        self._side.objects, self._footer.objects = [opened.side], [opened.footer]
        self._main.objects = [opened.main]
        return opened

    def _mark_finished(self) -> None:
        if self._store.changes == self._marked_at:
            return
        self._marked_at = self._store.changes
        finished = [
            name
            for name, lesson in self._lessons.items()
            if (progress := read_progress(lesson, self._store.get(key_of(name))))
            and progress.has_finished(lesson)
        ]
        if (options := self._options(finished)) != self._select.options:
            self._select.options = options
            self._select.param.trigger("value")  # The browser knows the value by its label.
        kept = "This browser keeps your progress." if self._store.works else _NOT_KEPT
        self._count.show(f"{len(finished)} of {len(self._lessons)} lessons finished. {kept}")

    def _options(self, finished: list[str]) -> dict[str, str]:
        options = {
            f"{number}. {lesson.title}{' ✓' * (name in finished)}": name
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
        side = [self._select, self._count, self._side, self._buttons, self._footer]
        return beside(side, [self._problems, self._main], width=400)
