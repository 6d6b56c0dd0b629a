"""The terminal, `str(report)`, a notebook, the page and an HTML file show one summary."""

import re
from html import unescape

import pytest

from workbench.cli.output import Output
from workbench.core.findings import Finding, Report, Where
from workbench.runs.record import Record
from workbench.views.common.job_view import verdict_of_failure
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
