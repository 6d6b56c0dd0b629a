"""An instructor's lesson reads alike however it was saved, and a faulty one says why."""

import re
from pathlib import Path

import pytest

from workbench.lessons.experiments.settings import EXPERIMENTS
from workbench.lessons.goals import Condition
from workbench.lessons.parser import MAX_LESSON_BYTES, MAX_LESSONS, read_lessons

MANUAL = (Path(__file__).parents[2] / "docs/teaching.md").read_text()
EXAMPLE = re.search(r"(?s)```markdown\n(.*?)```", MANUAL)[1]


def read(folder, text, encoding="utf-8"):
    (folder / "own.md").write_bytes(text.encode(encoding))
    return read_lessons(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_lesson_reads_alike_however_it_was_saved(tmp_path, encoding):
    typed = EXAMPLE.replace("\n", " \r\n").replace("- [x]", "* [X]").replace("100", "1,000")
    (lesson,), problems = read(tmp_path, "\n" + typed, encoding)
    assert (problems, lesson.answer, lesson.choices[1]) == ([], 0, "Its neighbour's actions")
    assert lesson.controls == {"sampler": ["frozen-stream", "plain"], "agents": []}
    assert lesson.steps[1].goal == (Condition("clean"), Condition("draws", ">=", 1000))


@pytest.mark.parametrize(
    ("right", "wrong", "line", "says"),
    [
        ("---\ntitle", "title", 1, "start with a header"),
        ("A frozen stream", "Streams: frozen", 2, "not YAML"),
        ("A frozen stream", "A\x07", 2, "control character"),
        ("A frozen stream", "", 2, "needs a line `title"),
        ("experiment:", "experimnt:", 3, "Did you mean 'experiment'"),
        ("randomness", "randomnes", 3, "Did you mean 'randomness'"),
        ("sampler: frozen-stream", "own: my.py:f", 5, "students may not"),
        ("sampler: frozen-stream", "seed: 1\n  envs: many", 6, "whole number"),
        ("sampler: frozen-stream", "seed: &a [[1], *a]", 5, "text, or a list"),
        ("sampler: frozen-stream", "sampler: workbench", 7, "not listed"),
        ("  agents:", "  source:", 8, "students may not"),
        ("  agents:", "  agents: [1, 2]", 8, "no menu"),
        ("  agents:", "  [agents]: 1", 8, "a name must stand"),
        ("plain]", "plan]", 7, "Did you mean 'plain'"),
        ("goals:", "settings:", 9, "given twice, first at line 4"),
        ("Mend it:", "predict:", 11, "given twice"),
        ("stream.frozen", "stream.froze", 10, "Did you mean 'stream.frozen'"),
        ("finding stream.frozen", "", 10, "it is empty"),
        ("draws >=", "drwas >=", 11, "Did you mean 'draws'"),
        ("100", "nan", 11, "no number"),
        ("draws >=", "draws =", 11, "rises in leaps"),
        ("clean,", "sampler > plain,", 11, "no number"),
        ("clean,", "pass,", 11, "is not `clean`"),
        ("clean,", "clean, finding stream.frozen,", 11, "cannot hold at once"),
        ("clean,", "envs = 3,", 11, "not among the controls"),
        ("clean,", "sampler = workbench,", 11, "no value that meets it"),
        ("clean,", "agents > 5, agents < 3,", 11, "no value that meets it"),
        ("## Mend it", "## Mend", 11, "has no `## ` section"),
        ("[x]", "[ ]", 15, "2, with 0 marked"),
        ("What does one thread draw?", "", 15, "a question must"),
        ("[ ]", "[x]", 20, "with 2 marked"),
        ("Its neighbour's actions", "The *same* action for ever", 20, "words of its own"),
        ("Its neighbour's actions", "", 20, "words of its own"),
        ("for ever\n", "for\never\n", 20, "between two choices"),
        ("Each call", "```\nEach call", 22, "never closed"),
        ("## Mend it", "## predict", 24, "heading of its own"),
    ],
    ids=lambda text: str(text)[:20],
)
def test_a_faulty_lesson_says_where_and_why(tmp_path, right, wrong, line, says):
    lessons, (problem,) = read(tmp_path, EXAMPLE.replace(right, wrong))
    assert (lessons, problem.partition(":")[0]) == ([], f"own.md, line {line}")
    assert says in problem


@pytest.mark.parametrize(
    ("goal", "values"),
    [
        ("agents > 2 and agents < 4", [2, 4]),
        ("sampler != plain, envs = 8", ["plain", 8]),
        ("agents = 3,draws ≥ 12,000", [3, 12_000]),
        ("draws > 0,125", [0.125]),
    ],
)
def test_a_goal_that_can_be_met_is_accepted(tmp_path, goal, values):
    (lesson,), _ = read(tmp_path, EXAMPLE.replace("clean, draws >= 100", goal))
    assert [condition.value for condition in lesson.steps[1].goal] == values


def test_code_may_hold_what_looks_like_a_heading_or_a_choice(tmp_path):
    code = "draw?\n\n````\n```\n## Predict\n- [x] No choice\n````"
    (lesson,), _ = read(tmp_path, EXAMPLE.replace("draw?", code))
    assert (len(lesson.steps), len(lesson.choices), code in lesson.question) == (2, 2, True)


def test_a_folder_is_read_up_to_its_limits_and_no_name_is_used_twice(tmp_path):
    for name in (*(f"{n}.md" for n in range(MAX_LESSONS - 3)), "7.markdown", "Mystery.md"):
        (tmp_path / name).write_text(EXAMPLE)
    lessons, problems = read(tmp_path, EXAMPLE + "x" * MAX_LESSON_BYTES)
    assert [lesson.name for lesson in lessons] == [str(n) for n in range(MAX_LESSONS - 3)]
    assert problems == [
        "7.md: the name '7' is taken. Rename the file.",
        "Mystery.md: the name 'mystery' is taken. Rename the file.",
        "own.md: it is larger than the limit of 50,000 bytes.",
    ]
    (tmp_path / "one-more.md").touch()
    assert "it may have 1 to 100" in read_lessons(tmp_path)[1][0]


def test_the_server_does_not_start_with_a_faulty_lesson(cli, tmp_path):
    read(tmp_path, "No header.")
    done = cli("serve", "--port", "0", "--lessons", ".")
    assert (done.returncode, "own.md, line 1: it must start" in done.stderr) == (2, True)


def test_the_manual_lists_every_measure():
    for name, experiment in EXPERIMENTS.items():
        measures = re.search(rf"(?m)^\| `{name}` \|.*\|(.*)\|$", MANUAL)[1]
        assert re.findall(r"`(\w+)`", measures) == list(experiment.measures)
