"""`workbench share`"""

from pathlib import Path

import click

from workbench.cli import options
from workbench.core.errors import InputError
from workbench.core.files import user_path
from workbench.formats.log_places import log_folders
from workbench.runs.folder import find_run, runs_folder, set_shared, shared_folders


@click.command()
@click.argument("names", metavar="[RUN]...", nargs=-1)
@click.option("--stop", is_flag=True, help="Make these private again.")
@options.runs_option
def share(names: tuple[str, ...], stop: bool, runs: Path | None) -> int:
    """Show runs to guests of the page, and list all that are shared.

    A RUN may also be a folder of another program's logs inside the runs folder.
    """
    root = runs_folder(runs)
    for folder in [folder for name in names for folder in _folders(name, root)]:
        set_shared(root, folder, not stop)
    shared = sorted(str(f.relative_to(root)) for f in shared_folders(root) if f.is_dir())
    click.echo("\n  ".join([f"Guests see, of {root}:", *shared]) if shared else "No run is shared.")
    return 0


def _folders(name: str, root: Path) -> list[Path]:
    given = user_path(name)
    logs = log_folders((given if given.is_dir() else root / given).resolve())
    folders = logs or [find_run(name, root)]
    if not all(folder.is_relative_to(root) for folder in folders):
        raise InputError(
            f"{name} is outside {root}, the runs folder that the page shows. Move it there, or "
            "name the page's folder with --runs."
        )
    return folders
