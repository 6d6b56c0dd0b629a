"""Whatever a browser gives back as a learner's progress, the lesson gets a state that fits it."""

import json
from dataclasses import asdict, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import SEEDED
from workbench.lessons.parser import read_lessons
from workbench.lessons.progress import Progress, read_progress
from workbench.views.lessons.view import BUILT_IN

LESSONS = read_lessons(BUILT_IN)[0]
CHANCE = LESSONS[0]
HALF_WAY = Progress(1, True, passed=2, at=1, settings={"sampler": "softmax-twice", "table": "1 1"})
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 6) | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["sampler", "table", "own"]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)
def test_progress_and_controls_survive_json(lesson):
    progress = Progress(0, True, passed=len(lesson.steps), at=1)
    progress.note_settings(lesson, lesson.settings)
    back = read_progress(lesson, json.loads(json.dumps(progress.stored(lesson))))
    assert (back, back.has_finished(lesson)) == (progress, True)
    assert back.settings_for(lesson).values() == lesson.settings.values()


def test_only_an_edit_of_the_choices_or_goals_loses_the_place():
    stored = HALF_WAY.stored(CHANCE)
    assert read_progress(replace(CHANCE, introduction="Reworded."), stored) == HALF_WAY
    for edit in ({"steps": CHANCE.steps[:-1]}, {"choices": CHANCE.choices[::-1]}, {"answer": 0}):
        assert read_progress(replace(CHANCE, **edit), stored) is None


@pytest.mark.parametrize(
    "settings", [{"own": "x.py:f"}, {"sampler": "frozen-stream"}, {"table": [None]}]
)
def test_stored_settings_are_held_to_the_lessons_controls(settings):
    assert HALF_WAY.settings_for(CHANCE).sampler == "softmax-twice"
    assert replace(HALF_WAY, settings=settings).settings_for(CHANCE) is CHANCE.settings


@SEEDED
@given(st.dictionaries(st.sampled_from(list(asdict(HALF_WAY))), JSON, max_size=2))
def test_damaged_progress_is_refused_or_fits(damage):
    if found := read_progress(CHANCE, HALF_WAY.stored(CHANCE) | damage):
        assert CHANCE.steps[found.at] is not None
        assert 0 <= found.at <= found.passed <= len(CHANCE.steps)
        assert not found.predicted or found.choice in range(len(CHANCE.choices))
        assert not found.settings_for(CHANCE).names_server_files
