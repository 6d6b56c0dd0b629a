"""The terminal, `str(report)`, a notebook, the page and an HTML file show one summary."""

import re
from dataclasses import replace
from html import unescape

import pytest

from workbench.cli.output import Output
from workbench.core.findings import Finding, Report, Where
from workbench.runs.record import Record
from workbench.views.common.job_view import verdict_of_failure
from workbench.views.common.learning_plots import LearningPlots
from workbench.views.common.report_pane import ReportPane
from workbench.views.export.commands import html_report_of
from workbench.views.export.html_report import HtmlReport

NOTE = Finding("watch.replay", "note", "The third thing.")
WARNING = Finding("grad.missing", "warning", "The second thing.")
ERROR = Finding("value.nan", "error", "The <i>first thing.", "Mend it.", Where("a.py", 3))


def made(*findings, **more):
    more = {"data": {"steps": 12, "env_steps": 1}} | more
    return Report("watch", "a.py", "cpu", [*findings], not_checked={"env.mask": "no mask"}, **more)


def words_of(html):
    body = re.sub(r"(?s)<style>.*?</style>|<details.*?</details>", "", html)
    return unescape(re.sub("<[^>]*>", " ", body))


def in_terminal(report, capsys):
    Output(None).finish(report)
    return capsys.readouterr().out


def in_page(report):
    pane, saved = ReportPane("", ""), HtmlReport("")
    pane.display(report)
    saved.add_figures([pane])
    return words_of(saved.html().decode())


@pytest.fixture(params=["terminal", "str", "notebook", "page", "file"])
def shown(request, capsys):
    return {
        "terminal": lambda report: in_terminal(report, capsys),
        "str": str,
        "notebook": lambda report: words_of(report._repr_html_()),
        "page": in_page,
        "file": lambda report: words_of(html_report_of(Record("", report)).html().decode()),
    }[request.param]


def test_everywhere_has_the_same_facts_and_findings_in_the_same_order(shown):
    text = shown(made(NOTE, WARNING, ERROR))
    facts = "a.py: Watched 12 optimiser steps and 1 environment step on cpu."
    parts = [facts, ERROR.message, ERROR.fix, WARNING.message, NOTE.message, "no mask"]
    assert [text.count(part) for part in parts] == [1] * len(parts)
    assert sorted(parts, key=text.index) == parts


def test_everywhere_says_once_why_a_report_is_inconclusive(shown):
    text = shown(made(reason="Too few steps."))
    assert (text.count("Too few steps."), "inconclusive" in text.lower()) == (1, True)


def test_damaged_data_hides_no_finding(shown):
    assert ERROR.message in shown(made(ERROR, data={"steps": "many"}))


def test_the_terminal_says_once_where_a_code_is_explained(capsys):
    hints = re.findall(r"workbench explain [\w.]+", in_terminal(made(WARNING, ERROR), capsys))
    assert hints == ["workbench explain value.nan"]
    assert "explain" not in in_terminal(made(), capsys)


def test_a_live_view_names_the_error_even_after_a_note():
    report = made(NOTE, ERROR)
    detail = f"a.py, line 3: {ERROR.message}\nFix: Mend it."
    assert verdict_of_failure(report) == ("fail", report.summary().headline, detail)


ROW = {"step": 17, "environment": 2, "observation": [0.5, 1, 2, 3, 4], "action": [1.0], "reward": 1}
ROW |= {"end": "terminated", "script": 1.875, "logged": None}
EVIDENCE = {
    "source": "learn(batch)",
    "library": "trainer/dqn.py:88",
    "used_at": {"file": "/code/b.py", "line": 9, "source": "loss = a <b> c"},
    "consequences": [{"code": "value.growth", "message": "The values <u>grow."}],
    "compared": "<s>target",
    "rows": [ROW],
}
LEARNING = {
    "algorithm": {"words": "Like <i>DQN."},
    "target": {
        "words": "Target = r.",
        "gamma": 0.9,
        "plot": {"script": [1], "recomputed": [2], "end": [""]},
    },
}


def with_evidence(evidence, learning):
    return made(replace(ERROR, evidence=evidence), data={"learning": learning})


def test_everywhere_says_what_was_understood_and_shows_the_evidence(shown):
    text = " ".join(shown(with_evidence(EVIDENCE, LEARNING)).split())
    assert "Like <i>DQN. Target = r." in text
    assert re.search(r"learn\(batch\) In the library at trainer/dqn.py:88 First used at b.py", text)
    assert re.search(r"17 2 \[0.5 1 (2 3 )?…\] 1 1 terminated 1.875 \?", text)
    for part in ("loss = a <b> c", "value.growth: The values <u>grow.", "compared: <s>target"):
        assert part in text
    assert "What your script does" not in shown(made(ERROR))


def test_the_file_draws_each_topic_that_has_points_with_its_ends_apart():
    weights = {"weight": [1, 2, None], "returns": [3, 4, 5], "end": ["", "truncated", ""]}
    empty = {"script": [], "recomputed": [], "end": []}
    learning = {"direction": {"plot": weights}, "advantages": {"plot": empty}}
    saved = html_report_of(Record("", with_evidence({}, learning)))
    drawn = [(s.title, s.name, s.x, s.columns[0].values) for s in saved.series if s.x]
    assert drawn == [("Weights", "goes on", [3], [1]), ("Weights", "time limit", [4], [2])]


def test_vectors_are_cut_where_they_differ():
    row = ROW | {"script": [0, 0, 0, 1, 0, 0], "logged": [0, 0, 0, 0, 1, 0]}
    assert "[… 1 0 …]  [… 0 1 …]" in str(with_evidence(EVIDENCE | {"rows": [row]}, {}))


def damaged(value):
    """Yields copies of a JSON value, each with one part replaced by something else."""
    yield from (None, 10**400, "\x1b[2J", [[]], {"a": 1})
    if isinstance(value, dict):
        yield from (value | {key: other} for key in value for other in damaged(value[key]))
    elif isinstance(value, list):
        yield from ([other, *value[1:]] for other in damaged(value[0]))


def test_no_damage_to_the_evidence_or_the_topics_hides_the_finding():
    parts = [{key: EVIDENCE[key] for key in EVIDENCE if key != "source"}, LEARNING]
    reports = [with_evidence(each, LEARNING) for each in list(damaged(parts[0]))[5:]]
    reports += [with_evidence(parts[0], each) for each in damaged(LEARNING)]
    plots = LearningPlots()
    for report in reports:
        plots.display(report)
        assert ERROR.message in words_of(report._repr_html_())
        assert ERROR.message in str(report)
        assert "\x1b" not in str(report)


def test_a_watched_run_tells_only_the_gaps_that_matter_unless_asked_for_all(capsys):
    reasons = {f"policy.c{number}": f"reason {number}" for number in range(20)}
    report = made(data={"irrelevant": [*reasons], "learning": LEARNING})
    report.not_checked = reasons | {"watch.compiled": "it was compiled"}
    told = [line for line in str(report).splitlines() if line.startswith("not checked")]
    assert told == ["not checked watch.compiled: it was compiled"]
    assert "reason 19" not in words_of(report._repr_html_())
    assert all(f">{why}<" in report._repr_html_() for why in reasons.values())
    output = Output(None)
    output.verbose = True
    output.finish(report)
    verbose = capsys.readouterr().out
    assert all(f"not checked {code}: {why}\n" in verbose for code, why in reasons.items())
    assert "What your script does:\n  Like <i>DQN.\n  Target = r.\n" in verbose


def test_source_lines_and_messages_stay_text(shown):
    lines = ["a = '\x1b[2J[bold]<b>'", "\tb = 2  # \u202e\r", "c = 3"]
    evidence = {"context": {"first": 2, "lines": lines}}
    report = made(replace(ERROR, message="It\x1b]0;rings\a.", evidence=evidence))
    assert "[bold]<b>" in shown(report)
    assert "\n  >    3 |     b = 2  # \ufffd\ufffd\n       4 | c = 3\n" in str(report)
    assert not set("\x1b\a\r") & set(str(report))


def test_no_damage_to_the_return_or_the_folder_hides_the_finding(tmp_path):
    figures = {"source": "a", "count": 9, "trend": "rose", "peak": 3.0}
    figures |= dict.fromkeys(("first", "first_noise", "last", "last_noise"), 1.0)
    whole = {"return": figures, "run": str(tmp_path), "irrelevant": ["env.mask"]}
    assert "Return (a): rose from 1 ± 1 to 1 ± 1, after a peak of 3" in str(made(data=whole))
    for data in list(damaged(whole))[5:]:
        assert ERROR.message in str(made(ERROR, data=data))
        assert ERROR.message in words_of(made(ERROR, data=data)._repr_html_())
