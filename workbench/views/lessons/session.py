"""One learner's way through one lesson: a prediction, and then one goal at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import panel as pn

from workbench.engine.pool import Engine
from workbench.lessons.experiments.settings import EXPERIMENTS
from workbench.lessons.goals import Condition
from workbench.lessons.parser import MARKDOWN, Lesson, plain
from workbench.lessons.progress import UNDECIDED, Progress, read_progress
from workbench.reporting.html import Element, element, help_mark
from workbench.reporting.words import figure
from workbench.runs.record import Record
from workbench.views.common.text import Text, Verdict
from workbench.views.export.buttons import job_record
from workbench.views.lessons.controls import Action, Actions, Bookmark, choices_of
from workbench.views.lessons.experiments import RunningExperiment
from workbench.views.lessons.listings import side_by_side

_SIGNS = {"=": "is", "!=": "is not", "<": "below", "<=": "at most", ">": "above", ">=": "at least"}


class LessonSession:
    """One learner's progress through one lesson, with its text beside its experiment."""

    def __init__(self, lesson: Lesson, engine: Engine, on_leave: Callable[[], None]) -> None:
        self._lesson, self._engine, self._on_leave = lesson, engine, on_leave
        self._progress, self._bookmark = Progress(), Bookmark(lesson.name)
        self._was_edited = False
        self._experiment: RunningExperiment | None = None
        self._met_by: int | None = None
        """The `Status.attempt` that met the goal, until the learner leaves its step."""
        self._written: object = None
        self._text, self._goal, self._outcome = Text("lesson"), Text("goal"), Text("verdict")
        self._choices = choices_of([plain(words) for words in lesson.choices])
        self._question = pn.Column(self._choices, sizing_mode="stretch_width")
        parts = self._text, self._question, self._goal, self._outcome
        self.side, self.footer = pn.Column(*parts, sizing_mode="stretch_width"), Text("measured")
        self._waiting = Text("verdict")
        self._waiting.show_verdict("open", "Predict first.", "The experiment then runs here.")
        self._listings = Text("listings")
        self._listings.show_elements(*side_by_side(lesson.listings))
        self.main = pn.Column(self._waiting, self._listings, sizing_mode="stretch_width")

    def actions(self) -> Actions:
        progress = self._progress
        if not progress.predicted:
            decided = self._choices.value != UNDECIDED
            return {"onward": Action("Run it and see", self._predict, decided)}
        at, is_met = progress.at, progress.at < progress.passed
        onward = Action("Next step", partial(self._go_to, at + 1), is_met)
        if at + 1 == len(self._lesson.steps):
            onward = Action("Next lesson", self._on_leave, is_met)
        return {
            "back": Action("Back", partial(self._go_to, at - 1), at > 0),
            "onward": onward,
            "anew": Action("Start over", self._start_over),
        }

    def refresh(self) -> None:
        if (stored := self._bookmark.news()) is not None:
            self._resume(read_progress(self._lesson, stored))
        progress, held = self._progress, []
        if progress.predicted != bool(self._experiment):
            self._open_or_close_experiment()
        if self._experiment:
            self._experiment.refresh()
            progress.note_settings(self._lesson, self._experiment.view.form.asked)
            held = self._judge(self._experiment)
        else:
            progress.choice = self._choices.value
        self._show(held)
        self._bookmark.keep(progress.stored(self._lesson))

    def record(self) -> Record | None:
        return job_record(self._experiment.status) if self._experiment else None

    def close(self) -> None:
        if self._experiment:
            self._experiment.close()

    def _predict(self) -> None:
        self._progress = replace(self._progress, choice=self._choices.value, predicted=True)
        self._was_edited = False

    def _go_to(self, step: int) -> None:
        self._progress.at, self._met_by = step, None

    def _start_over(self) -> None:
        self._resume(Progress(finished_before=self._progress.has_finished(self._lesson)))

    def _resume(self, progress: Progress | None) -> None:
        """Takes up that progress. A tab that shows the experiment stays at its own step."""
        if progress is None:
            self._was_edited = not self._progress.predicted
            return
        if self._experiment:
            progress.at = min(self._progress.at, progress.passed)
        self._progress, self._met_by = progress, None
        self._choices.value = progress.choice

    def _open_or_close_experiment(self) -> None:
        lesson = self._lesson
        if self._experiment:
            self._experiment.close()
            self._experiment = None
        else:
            settings = self._progress.settings_for(lesson)
            self._experiment = RunningExperiment(self._engine, settings, lesson.controls, True)
        self.main.objects = [self._experiment or self._waiting, self._listings]
        self._question.objects = [] if self._experiment else [self._choices]

    def _judge(self, experiment: RunningExperiment) -> list[bool]:
        """Says which conditions of the step's goal hold, and passes the step once all do."""
        progress, measures, status = self._progress, experiment.measures, experiment.status
        goal = self._lesson.steps[progress.at].goal
        held = [False] * len(goal)
        if measures and status.snapshot and status.settings:
            facts = status.settings.values() | measures
            held = [condition.holds(status.snapshot.report, facts) for condition in goal]
        if progress.at == progress.passed:
            if all(held) and (measures or progress.at > 0):
                progress.passed, self._met_by = progress.passed + 1, status.attempt
        elif progress.at and measures and not all(held) and status.attempt == self._met_by:
            progress.passed = progress.at  # More draws have overturned it.
        return held

    def _show(self, held: list[bool]) -> None:
        progress, experiment = self._progress, self._experiment
        is_explained = progress.at == 0 and progress.passed > 0
        if (page := (progress.predicted, progress.at, is_explained)) != self._written:
            self._written = page
            self._text.show_elements(*self._words(is_explained))
        goal = () if is_explained else self._lesson.steps[progress.at].goal
        self._goal.show_elements(*map(self._described, goal, held))
        self.footer.show_elements(*self._listed(experiment.measures) if experiment else ())
        if verdict := self._verdict(all(held)):
            self._outcome.show_verdict(*verdict)
        else:
            self._outcome.show("")

    def _words(self, is_explained: bool) -> list[Element]:
        lesson, at = self._lesson, self._progress.at
        step = lesson.steps[at]
        heading = element("h3", "", f"{step.heading} (step {at + 1} of {len(lesson.steps)})")
        if at:
            return [heading, markdown(step.text)]
        explanation = [markdown(step.text)] * is_explained
        return [markdown(lesson.introduction), heading, markdown(lesson.question), *explanation]

    def _verdict(self, holds: bool) -> Verdict | None:
        lesson, progress = self._lesson, self._progress
        if self._was_edited:
            return "open", "This lesson has changed.", "So it starts again from its question."
        if progress.at == 0:
            return self._of_prediction() if progress.predicted else None
        if progress.at == progress.passed:
            return None
        is_last, goal = progress.at + 1 == len(lesson.steps), lesson.steps[progress.at].goal
        if not holds:
            detail = "The experiment now on screen does not meet it."
            return "open", "You met this goal earlier.", detail
        if is_last:
            asked_to_fail = any(each.name == "finding" for each in goal)
            detail = "This fault is the one that you were to cause. " * asked_to_fail
            return "pass", "Lesson complete.", f"{detail}The experiment stays yours to play with."
        return ("pass", "Measured: you did it.", "Look before you go on.") if goal else None

    def _of_prediction(self) -> Verdict:
        chosen, answer = self._choice(self._progress.choice), self._choice(self._lesson.answer)
        if not self._progress.passed:
            return "open", "You predicted:", chosen
        if self._progress.choice == self._lesson.answer:
            return "pass", "As you predicted:", answer
        return "warn", "A surprise:", f"{answer}\nYou predicted: {chosen}"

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
            shown = "…" if value is None else figure(value)
            label = element("span", "", name.replace("_", " "), help_mark(sentence))
            yield element("div", "", label, element("b", "", shown))


def markdown(text: str) -> Element:
    """Renders a lesson's text. HTML in it stays text, and no picture is loaded."""
    # In the same tab, a link would end the learner's experiment.
    return Element(MARKDOWN.render(text).replace("<a ", '<a target="_blank" rel="noopener" '))
