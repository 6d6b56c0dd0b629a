"""One learner's way through one lesson: a prediction, and then one goal at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import panel as pn
import panel_material_ui as pmui

from workbench.engine.pool import Engine
from workbench.lessons.experiments.settings import EXPERIMENTS
from workbench.lessons.goals import Condition
from workbench.lessons.parser import MARKDOWN, UNDECIDED_CHOICE, Lesson, plain
from workbench.reporting.html import Element, element, help_mark
from workbench.runs.record import Record
from workbench.views.common.text import Text
from workbench.views.export.buttons import job_record
from workbench.views.lessons.experiments import RunningExperiment

BUTTON: dict[str, Any] = {"size": "small", "margin": (6, 8), "sizing_mode": "stretch_width"}
UNDECIDED = -1
"""A choice of its own, because the widget replaces no choice by the first."""
_SIGNS = {"=": "is", "!=": "is not", "<": "below", "<=": "at most", ">": "above", ">=": "at least"}


def choices_of(options: dict[str, Any]) -> Any:
    small = {"& .MuiTypography-root": {"fontSize": 14}, "& .MuiRadio-root": {"padding": "4px 8px"}}
    return pmui.RadioBoxGroup(
        options={UNDECIDED_CHOICE: UNDECIDED, **options},
        value=UNDECIDED,
        inline=False,
        margin=(2, 12),
        sx=small,
        sizing_mode="stretch_width",
    )


class LessonSession:
    """One learner's progress through one lesson, with its text beside its experiment."""

    def __init__(self, lesson: Lesson, engine: Engine, on_leave: Callable[[], None]) -> None:
        self._lesson, self._engine, self._on_leave = lesson, engine, on_leave
        self._experiment: RunningExperiment | None = None
        self._at, self._met, self._clicked = 0, False, False
        self._met_by = 0
        """The `Status.attempt` that met the step's goal."""
        self._text, self._goal, self._measured = Text("lesson"), Text("goal"), Text("measured")
        self._outcome = Text("verdict")
        self._choices = choices_of({plain(words): i for i, words in enumerate(lesson.choices)})
        self._button = pmui.Button(
            label="Run it and see", disabled=True, on_click=self._note_click, **BUTTON
        )
        self._question = pn.Column(self._choices, sizing_mode="stretch_width")
        parts = self._text, self._question, self._goal, self._outcome, self._button, self._measured
        self.side = pn.Column(*parts, sizing_mode="stretch_width")
        waiting = Text("verdict")
        waiting.show_verdict("open", "Predict first.", "The experiment then runs here.")
        self.main = pn.Column(waiting, sizing_mode="stretch_width")
        heading = element("h3", "", lesson.steps[0].heading)
        self._text.show_elements(markdown(lesson.introduction), heading, markdown(lesson.question))

    def refresh(self) -> None:
        if self._clicked:
            self._clicked = False
            self._go_on()
        if self._experiment is None:
            self._button.disabled = self._choices.value == UNDECIDED
            return
        self._experiment.refresh()
        measures, status = self._experiment.measures, self._experiment.status
        self._measured.show_elements(*self._listed(measures))
        goal = self._lesson.steps[self._at].goal
        if self._met and not (goal and self._at):
            return
        held = [False] * len(goal)
        if measures and status.snapshot and status.settings:
            facts = status.settings.values() | measures
            held = [condition.holds(status.snapshot.report, facts) for condition in goal]
        self._goal.show_elements(*map(self._described, goal, held))
        if all(held) and (measures or self._at > 0):
            self._met_by = status.attempt
            self._on_met()
        elif self._met and measures and status.attempt == self._met_by:
            # More draws have overturned it.
            self._met, self._button.disabled = False, True
            self._outcome.show("")
        elif self._met:
            detail = "The experiment now on screen does not meet it."
            self._outcome.show_verdict("open", "You met this goal earlier.", detail)

    def record(self) -> Record | None:
        return job_record(self._experiment.status) if self._experiment else None

    def close(self) -> None:
        if self._experiment:
            self._experiment.close()

    def _note_click(self, _: object) -> None:
        """Leaves the work to `refresh`: plots made here could arrive after their first data."""
        self._clicked = True

    def _go_on(self) -> None:
        lesson = self._lesson
        if self._experiment is None and self._choices.value != UNDECIDED:
            self._experiment = RunningExperiment(
                self._engine, lesson.settings, lesson.controls, shows_verdict=True
            )
            self.main.objects, self._question.objects = [self._experiment], []
            self._show_step(lesson.question)
            self._outcome.show_verdict("open", "You predicted:", self._choice(self._choices.value))
        elif self._met and self._at + 1 < len(lesson.steps):
            self._at, self._met = self._at + 1, False
            self._show_step(lesson.steps[self._at].text)
            self._outcome.show("")
        elif self._met:
            self._on_leave()

    def _show_step(self, text: str) -> None:
        steps = self._lesson.steps
        heading = f"{steps[self._at].heading} (step {self._at + 1} of {len(steps)})"
        self._text.show_elements(element("h3", "", heading), markdown(text))
        self._button.param.update(label="Next step", disabled=True)

    def _on_met(self) -> None:
        lesson, last = self._lesson, self._at + 1 == len(self._lesson.steps)
        self._met = True
        if self._at == 0:
            self._show_step(f"{lesson.question}\n\n{lesson.steps[0].text}")
            answer = self._choice(lesson.answer)
            if self._choices.value == lesson.answer:
                self._outcome.show_verdict("pass", "As you predicted:", answer)
            else:
                detail = f"{answer}\nYou predicted: {self._choice(self._choices.value)}"
                self._outcome.show_verdict("warn", "A surprise:", detail)
        elif last:
            asked_to_fail = any(each.name == "finding" for each in lesson.steps[-1].goal)
            detail = "This fault is the one that you were to cause. " * asked_to_fail
            detail += "The experiment stays yours to play with."
            self._outcome.show_verdict("pass", "Lesson complete.", detail)
        elif lesson.steps[self._at].goal:
            self._outcome.show_verdict("pass", "Measured: you did it.", "Look before you go on.")
        self._button.param.update(disabled=False, label="Next lesson" if last else "Next step")

    def _choice(self, number: int) -> str:
        return plain(self._lesson.choices[number])

    def _described(self, condition: Condition, holds: bool) -> Element:
        name, value = condition.name, condition.value
        if name in ("clean", "finding"):
            words = f"the checks find {value}" if value else "the checks pass"
        else:
            field: Any = self._lesson.settings.fields().get(name)
            if isinstance(value, bool):
                value = "on" if value else "off"
            elif hasattr(field, "get_range"):
                value = {option: label for label, option in field.get_range().items()}[value]
            elif isinstance(value, int | float):
                value = f"{value:,.12g}"
            label = (
                field.label if field and name not in self._explanations else name.replace("_", " ")
            )
            words = f"{label} {_SIGNS[condition.comparison]} {value}"
        return element("div", "met" * holds, f"{'✓ Met' if holds else '○ Goal'}: {words}")

    @property
    def _explanations(self) -> dict[str, str]:
        return EXPERIMENTS[self._lesson.experiment].measures

    def _listed(self, measures: dict[str, float]) -> Iterator[Element]:
        for name, sentence in self._explanations.items():
            value = measures.get(name)
            shown = (
                "…" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
            )
            label = element("span", "", name.replace("_", " "), help_mark(sentence))
            yield element("div", "", label, element("b", "", shown))


def markdown(text: str) -> Element:
    """Renders a lesson's text. HTML in it stays text, and no picture is loaded."""
    # In the same tab, a link would end the learner's experiment.
    return Element(MARKDOWN.render(text).replace("<a ", '<a target="_blank" rel="noopener" '))
