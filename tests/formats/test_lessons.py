"""An instructor's lesson reads alike however it was saved, and a faulty one says why."""

import re
from pathlib import Path

import pytest

from workbench.formats.lessons import read_lessons
from workbench.settings.lessons import EXPERIMENTS, Condition

MANUAL = (Path(__file__).parents[2] / "docs/lessons.md").read_text()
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
    ("right", "wrong", "says"),
    [
        ("---\ntitle", "title", "start with a header"),
        ("A frozen stream", "Streams: frozen", "not YAML, at line 2"),
        ("experiment:", "experimnt:", "Did you mean 'experiment'"),
        ("randomness", "randomnes", "Did you mean 'randomness'"),
        ("sampler: frozen-stream", "own: my.py:f", "students may not"),
        ("sampler: frozen-stream", "sampler: workbench", "not listed"),
        ("  agents:", "  source:", "students may not"),
        ("  agents:", "  agents: [1, 2]", "no menu"),
        ("plain]", "plan]", "Did you mean 'plain'"),
        ("stream.frozen", "stream.froze", "Did you mean 'stream.frozen'"),
        ("draws >=", "drwas >=", "Did you mean 'draws'"),
        ("draws >= 100", "sampler > plain", "no number"),
        ("clean,", "pass,", "is not `clean`"),
        ("## Mend it", "## Mend", "has no `## ` section"),
        ("[x]", "[ ]", "2, with 0 marked"),
        ("Choose the", "x" * 50_000, "larger than the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_faulty_lesson_says_why(tmp_path, right, wrong, says):
    lessons, (problem,) = read(tmp_path, EXAMPLE.replace(right, wrong))
    assert (lessons, problem[:7], str(tmp_path) in problem) == ([], "own.md:", False)
    assert says in problem


def test_the_server_does_not_start_with_a_faulty_lesson(cli, tmp_path):
    read(tmp_path, "No header.")
    done = cli("serve", "--port", "0", "--lessons", ".")
    assert (done.returncode, "own.md: it must start" in done.stderr) == (2, True)


def test_the_manual_lists_every_measure():
    for name, experiment in EXPERIMENTS.items():
        measures = re.search(rf"(?m)^\| `{name}` \|.*\|(.*)\|$", MANUAL)[1]
        assert re.findall(r"`(\w+)`", measures) == list(experiment.measures)
