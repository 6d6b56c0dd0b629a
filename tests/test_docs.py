"""What the manual shows must work, and its tables must match the code."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from workbench.cli.main import workbench as commands
from workbench.formats.probability_table import read_probability_table
from workbench.learn.ppo.settings import TrainSettings
from workbench.learn.presets import PRESETS, settings_from

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[1]

# SAC's loop is run, and judged, in tests/learn. The reference and the architecture show fragments.
_NOT_RUN = ("training.md", "findings.md", "architecture.md")
WITH_EXAMPLES = ["README.md"]
WITH_EXAMPLES += [page for page in sorted(ROOT.glob("docs/*.md")) if page.name not in _NOT_RUN]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "code",
    [code for page in WITH_EXAMPLES for code in blocks(page, "python")],
)
def test_python_examples_run(code):
    names = {}
    exec(code, names)
    assert names.keys() & {"actions", "obs", "report"}
    assert "report" not in names or names["report"].checked


def test_the_example_tables_are_the_same():
    first, *others = map(read_probability_table, blocks("docs/page.md", "text"))
    assert len(others) == 2
    assert all(np.array_equal(first, other) for other in others)


def test_the_table_of_training_settings_has_every_default():
    section = (ROOT / "docs/training.md").read_text().split("## Settings")[1].split("##")[0]
    listed = dict(re.findall(r"^\| `(\w+)` \| (\S*) ?\|", section, re.MULTILINE))
    assert listed == {name: str(value).lower() for name, value in TrainSettings().values().items()}


def test_the_template_is_the_example():
    (source,), (code,) = (blocks("docs/environments.md", kind) for kind in ("cuda", "py"))
    assert source == (ROOT / "examples/own_env/harbour.cu").read_text()
    assert (ROOT / "examples/own_env/harbour.py").read_text().endswith(code)


def test_the_file_of_settings_is_accepted():
    assert settings_from(tomllib.loads(*blocks("docs/built-in.md", "toml"))).hidden == 256


def test_links_between_pages_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    broken = []
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")):
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().split("## Manual")[1]
    listed = re.findall(r"\(docs/([\w-]+\.md)", table)
    assert sorted(listed) == sorted(page.name for page in (ROOT / "docs").glob("*.md"))


def test_the_source_names_only_pages_that_exist():
    folders = ("workbench", "benchmarks", "examples", "scripts", "assets")
    files = [path for name in folders for path in (ROOT / name).rglob("*") if path.is_file()]
    gone = [
        f"{path.relative_to(ROOT)}: {page.decode()}"
        for path in files
        if path.suffix != ".pyc"
        for page in re.findall(rb"\bdocs/[\w-]+\.md", path.read_bytes())
        if not (ROOT / page.decode()).exists()
    ]
    assert gone == []


def test_the_manual_lists_every_command_and_preset():
    def first_words(page):
        return set(re.findall(r"(?m)^\| `([\w-]+)", (ROOT / "docs" / page).read_text()))

    assert first_words("commands.md") >= set(commands.list_commands(None))
    offline = (ROOT / "docs/offline.md").read_text()
    assert first_words("training.md") >= {name for name in PRESETS if name not in offline}
