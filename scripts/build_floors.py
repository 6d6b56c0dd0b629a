"""Builds the two environments in which the oldest supported releases are tested.

.floors/bare is a user's: the oldest Python, torch, NumPy and Gymnasium, and nothing of ours.
.floors/lowest lies on top of it, with the lowest release of each library in pyproject.toml.
torch comes from conda-forge, through micromamba, since PyPI's is a CUDA build of several GB.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[1]
BARE, LOWEST = ROOT / ".floors/bare", ROOT / ".floors/lowest"
EXTRAS = ("formats", "bench")
TEST_TOOLS = ("hypothesis<7", "pytest<10", "pytest-xdist<4")


def declared() -> dict[str, Requirement]:
    """Gives what the package and its `EXTRAS` require, and Python as one more requirement."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    texts = [f"python{project['requires-python']}", *project["dependencies"]]
    texts += [text for extra in EXTRAS for text in project["optional-dependencies"][extra]]
    return {needed.name: needed for needed in map(Requirement, texts)}


def floor_of(needed: Requirement) -> str:
    return next(limit.version for limit in needed.specifier if limit.operator == ">=")


def install(environment: Path, *requirements: str) -> None:
    """Leaves torch out, since uv does not see the one in the environment underneath."""
    (excluded := environment / "excluded.txt").write_text("torch\n")
    options = ["--quiet", "--excludes", str(excluded), "--python", str(environment / "bin/python")]
    subprocess.run(
        [sys.executable, "-m", "uv", "pip", "install", *options, *requirements], check=True
    )


def main() -> None:
    if not shutil.which("micromamba"):
        sys.exit("micromamba is not on the PATH. It installs the old CPU build of torch.")
    floors = {name: floor_of(needed) for name, needed in declared().items()}
    shutil.rmtree(BARE.parent, ignore_errors=True)
    python, torch = floors.pop("python"), floors.pop("torch")
    packages = [f"python={python}", f"pytorch={torch}.*=cpu*", f"numpy={floors['numpy']}"]
    options = ["--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
    subprocess.run(["micromamba", "create", *options, "--prefix", BARE, *packages], check=True)
    install(BARE, f"gymnasium=={floors['gymnasium']}")

    venv = ["-m", "venv", "--system-site-packages", "--without-pip"]
    subprocess.run([BARE / "bin/python", *venv, LOWEST], check=True)
    install(LOWEST, *(f"{name}=={floor}" for name, floor in floors.items()), *TEST_TOOLS)


if __name__ == "__main__":
    main()
