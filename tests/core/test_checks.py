"""Each check is declared once, and the reference and `workbench explain` come from that."""

import ast
import re
from collections import Counter
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from textwrap import dedent

import pytest
from click.testing import CliRunner

from scripts.write_reference import PAGE, reference
from workbench.cli.explain import explain
from workbench.cli.main import workbench
from workbench.core.checks import Check, declared_checks
from workbench.core.errors import InputError

ROOT = Path(__file__).parents[2]
CHECKS = declared_checks()
SOURCES = {path: ast.parse(path.read_text()) for path in ROOT.glob("workbench/**/*.py")}


def calls():
    for path, tree in SOURCES.items():
        yield from ((path, node) for node in ast.walk(tree) if isinstance(node, ast.Call))


def test_a_code_is_spelt_out_only_in_its_declaration():
    spelt = Counter(
        node.value
        for tree in SOURCES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in CHECKS
    )
    assert spelt == Counter(list(CHECKS))


def test_no_finding_is_made_with_a_code_of_its_own():
    made = [
        f"{path}:{call.lineno}"
        for path, call in calls()
        if getattr(call.func, "id", "") == "Finding"
        and call.args
        and isinstance(call.args[0], ast.Constant | ast.JoinedStr)
    ]
    assert made == []


def test_findings_have_a_declared_severity():
    used = set()
    for path, call in calls():
        severity = getattr(call.func, "attr", "")
        if severity in ("error", "warning", "note") and isinstance(call.func.value, ast.Name):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            check = getattr(import_module(name), call.func.value.id, None)
            used |= {(check.code, severity)} if isinstance(check, Check) else set()
    assert len(used) > 50
    assert {(code, kind) for code, kind in used if kind not in CHECKS[code].severities} == set()


@pytest.mark.parametrize("code", CHECKS)
def test_a_declaration_is_whole(code):
    check = CHECKS[code]
    assert re.fullmatch(r"[^\n|]+\.", check.summary)
    assert check.explanation.strip()
    assert set(check.commands) <= set(workbench.list_commands(None))
    assert check.commands
    assert "" != check.bad.strip() != check.good.strip() != ""
    for example in (check.bad, check.good) if check.language == "python" else ():
        ast.parse(dedent(example))


@pytest.mark.parametrize("code", ["reward.all_zero", "Reward.zero", "reward", "a.b.c", "a.b-"])
def test_a_code_that_explain_could_not_find_is_refused(code):
    with pytest.raises(ValueError, match="is spelt like"):
        replace(CHECKS["value.nan"], code=code)


def test_the_reference_is_current():
    """`make reference` writes it again."""
    assert PAGE.read_text() == reference()


def explained(*words):
    return CliRunner().invoke(explain, words, catch_exceptions=False).output


@pytest.mark.parametrize("typed", ["shape.broadcast", "`shape.broadcast`", "SHAPE.BROADCAST:"])
def test_explain_prints_the_entry_of_the_reference(typed):
    assert explained(typed).startswith("### `shape.broadcast`")
    assert explained(typed) in PAGE.read_text()


def test_explain_lists_an_area_or_everything():
    assert [line.split()[0] for line in explained().splitlines()] == list(CHECKS)
    assert [line.split()[0] for line in explained("shape").splitlines()] == [
        "shape.broadcast",
        "shape.mismatch",
    ]


@pytest.mark.parametrize(("typed", "meant"), [("nan", "value.nan"), ("ppo.ration", "ppo.ratio")])
def test_explain_offers_the_nearest_code(typed, meant):
    with pytest.raises(InputError, match=f"There is no code '{typed}'. Did you mean '?{meant}"):
        explained(typed)
