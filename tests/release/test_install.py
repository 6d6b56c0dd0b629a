"""The wheel, in a new environment outside the checkout that has only the declared dependencies."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import wait_until
from tests.views.harness import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
SHIPPED = ("workbench", "assets/page", "assets/lessons")


def shipped_files():
    files = (path for folder in SHIPPED for path in (ROOT / folder).rglob("*") if path.is_file())
    return [path.relative_to(ROOT) for path in files if "__pycache__" not in path.parts]


def build(source, folder):
    command = [*PIP, "wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir", "-w", folder]
    subprocess.run([*command, source], check=True)
    return next(folder.glob("*.whl"))


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def dependencies(requirements):
    found, left = set(), [(text, "") for text in requirements]
    while left:
        text, extra = left.pop()
        needed = Requirement(text)
        if needed.marker is None or needed.marker.evaluate({"extra": extra}):
            new = {(needed.name, option) for option in ("", *needed.extras)} - found
            found |= new
            left += [(x, option) for name, option in new for x in metadata.requires(name) or ()]
    return {name for name, _ in found}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(ROOT, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def start(wheel, tmp_path_factory):
    """Starts the installed command. Dependencies are linked in, as torch takes minutes to copy."""
    home = tmp_path_factory.mktemp("élève one")
    venv.create(home / "env", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home / "env"}))
    text = next(data for name, data in contents(wheel).items() if name.endswith("/METADATA"))
    for name in dependencies(re.findall(r"Requires-Dist: (.*)", text.decode())):
        found = metadata.distribution(name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(found.locate_file(top))
    python = home / "env/bin/python"
    subprocess.run([*PIP, "--python", python, "install", "--no-index", wheel], check=True)
    shutil.copytree(Path(__file__).with_name("user"), home, dirs_exist_ok=True)

    def start(*arguments, **options):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [home / "env/bin/workbench", *arguments]
        return subprocess.Popen(command, cwd=home, env=variables, text=True, **options)

    return start


def test_the_wheel_has_every_source_kernel_and_lesson(wheel):
    wanted = {
        f"workbench/{path}".replace("workbench/" * 2, "workbench/") for path in shipped_files()
    }
    assert {name for name in contents(wheel) if ".dist-info/" not in name} == wanted


def test_the_wheel_gives_pytest_its_plugin(wheel):
    text = next(data for name, data in contents(wheel).items() if name.endswith("entry_points.txt"))
    assert b"[pytest11]\nworkbench = workbench.pytest_plugin\n" in text


def test_a_git_url_gives_the_same_wheel(wheel, tmp_path):
    repository = tmp_path / "repository"
    for path in [*shipped_files(), "pyproject.toml", "README.md", ".gitignore"]:
        (repository / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, repository / path)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "All", "--no-gpg-sign"]):
        subprocess.run([*git, *words], check=True)
    assert contents(build(f"git+{repository.as_uri()}", tmp_path)) == contents(wheel)


@pytest.mark.parametrize(
    "command",
    [
        "train --json - tag-grid --set total_steps=8192",
        "audit --json - my.py:sample --draws 2000000",
        "watch --json - train.py",
    ],
)
def test_the_installed_commands_work(start, command):
    process = start(*command.split(), stdout=subprocess.PIPE)
    report = json.loads(process.communicate(timeout=300)[0])
    assert (process.returncode, report["verdict"]) == (0, "pass")


@pytest.mark.browser
def test_the_installed_page_samples_and_has_its_lessons(start, browser, tmp_path):
    with (log := tmp_path / "log").open("w") as file, browser.new_page() as page:
        server = start("serve", "--port", "0", stdout=file, stderr=file)
        try:
            url = wait_until(lambda: re.search(r"http://\S+", log.read_text()))[0]
            page.set_default_timeout(90_000)
            page.goto(url)
            page.get_by_text("Pass").first.wait_for()
            page.goto(f"{url}&view=lessons")
            page.get_by_text("Predict").first.wait_for()
        finally:
            server.terminate()
            server.wait(60)
    assert "Traceback" not in log.read_text()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "workbench", "--help"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = set(re.findall(r"\| +(\w+)$", said, re.MULTILINE))
    assert "click" in imported
    assert imported & {"torch", "numpy", "pandas", "param", "panel", "bokeh", "gymnasium"} == set()
