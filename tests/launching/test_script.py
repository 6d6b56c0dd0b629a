"""Choosing a script."""

import shlex
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.launching.environments import make_environment
from workbench.core.errors import SettingError
from workbench.launching.script import Script, environments_near, split_arguments


@given(st.lists(st.text("ab '\"\\$~#é", max_size=6), max_size=5))
def test_quoted_arguments_arrive_as_they_are(words):
    assert split_arguments(shlex.join(words)) == tuple(words)


@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        ({"file": None}, "script", "Choose a script"),
        ({"file": "trian.py"}, "script", "Did you mean 'train.py'"),
        ({"file": "train.py --lr 1"}, "script", "goes under Arguments"),
        ({"file": "."}, "script", "is a folder"),
        ({"file": "a.ipynb"}, "script", "is a notebook"),
        ({"arguments": "--name 'first"}, "arguments", "A quote is not closed"),
        ({"arguments": "--lr 1 > log"}, "arguments", "No shell reads these"),
        ({"arguments": "--token '***'"}, "arguments", "Type it again"),
        ({"python": "nowhere"}, "python", "There is no interpreter"),
        ({"python": "train.py"}, "python", "is not an interpreter"),
        ({"python": "/bin/sh"}, "python", "is a shell"),
        ({"folder": "nowhere"}, "folder", "There is no folder"),
    ],
)
def test_a_wrong_choice_names_its_field_and_its_cause(tmp_path, changes, field, words):
    for name in ("train.py", "a.ipynb"):
        (tmp_path / name).touch()
    given = {"file": "train.py", "python": None, "folder": None} | changes
    paths = {name: value and tmp_path / value for name, value in given.items()}
    with pytest.raises(SettingError, match=words) as raised:
        Script.checked(**paths | {"arguments": changes.get("arguments", "")})
    assert raised.value.setting == field


def test_the_defaults_and_the_environments_near_a_script(tmp_path):
    (folder := tmp_path / "src").mkdir()
    (file := folder / "-odd.py").touch()
    script = Script.checked(file, "'>' $HOME", None, None)
    assert (script.words, script.folder) == ([sys.executable, "./-odd.py", ">", "$HOME"], folder)
    pythons = [make_environment(folder / "gpu"), make_environment(tmp_path / ".venv")]
    assert environments_near(file)[:2] == pythons
    script = Script.checked(file, "", tmp_path / ".venv", tmp_path)
    assert list(map(Path, script.words)) == [pythons[1], Path("src/-odd.py")]
