"""`workbench serve`"""

import os
from pathlib import Path

import click

from workbench.cli import options


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=5006, show_default=True)
@click.option("--show", is_flag=True, help="Open the page in a browser.")
@click.option("--no-code", is_flag=True, help="Let nobody load code or name a file from the page.")
@options.runs_option
def serve(port: int, show: bool, no_code: bool, runs: Path | None) -> int:
    """Serve the page on 127.0.0.1. Port 0 takes any free one."""
    from workbench.engine.pool import shared_engine
    from workbench.runs.folder import runs_folder

    os.environ["WORKBENCH_RUNS"] = str(runs_folder(runs))
    if no_code:
        os.environ["WORKBENCH_NO_CODE"] = "1"
    shared_engine()  # Its first worker starts up while Panel is imported.

    from workbench.views.server import serve_page

    serve_page(port, show, lambda url: click.echo(f"The workbench is at {url} (Ctrl-C stops it)."))
    return 0
