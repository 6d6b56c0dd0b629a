"""The manual's examples run, and it explains every code that these checks give."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    (ROOT / "docs" / f"{name}.md").read_text() for name in ("inspect", "rollouts", "check-env")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.split("\n")[0])
def test_the_example_runs(page):
    [code], names = re.findall("```python\n(.*?)```", page, re.DOTALL), {}
    exec(code, names)
    assert names["report"].checked


def test_every_code_is_explained():
    folders = ("checks", "formats", "inspecting")
    source = "".join(p.read_text() for f in folders for p in (ROOT / "workbench" / f).rglob("*.py"))
    codes = set(re.findall(r'"((?:bytes|column|file|rollout|env)\.[a-z-]+)"', source))
    assert len(codes) > 15
    assert {code for code in codes if f"`{code}`" not in "".join(PAGES)} == set()
