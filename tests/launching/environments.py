"""Virtual environments for tests."""

import venv


def make_environment(folder):
    """Makes one without any package, and returns its Python."""
    venv.create(folder, symlinks=True)
    return folder / "bin/python"
