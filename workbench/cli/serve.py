"""`workbench serve`"""

import ipaddress
import os
from pathlib import Path

import click

from workbench.cli import options
from workbench.core.errors import InputError
from workbench.reporting.watched import DEFAULT_PORT, query_of_run

_PASSWORD = "WORKBENCH_PASSWORD"


@click.command()
@click.argument("run", required=False)
@click.option("--address", default="127.0.0.1", show_default=True, help="0.0.0.0 serves a class.")
@click.option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, show_default=True)
@click.option("--password", envvar=_PASSWORD, show_envvar=True, help="Ask visitors for this.")
@click.option("--show", is_flag=True, help="Open the page in a browser.")
@click.option("--allow-code", is_flag=True, help="Let all who know the password run code, as you.")
@click.option("--no-code", is_flag=True, help="Let nobody load code or name a file from the page.")
@click.option("--lessons", metavar="DIR", type=Path, help="A folder of your own lessons.")
@options.runs_option
def serve(
    run: str | None,
    address: str,
    port: int,
    password: str | None,
    show: bool,
    allow_code: bool,
    no_code: bool,
    lessons: Path | None,
    runs: Path | None,
) -> int:
    """Serve the page, and print the link with its token. Port 0 takes any free one.

    Given a watched or profiled RUN, it serves the folder that holds it, and the link opens that.
    """
    from workbench.engine.pool import shared_engine
    from workbench.lessons.parser import use_lessons
    from workbench.runs.folder import SCRIPT_COMMANDS, find_run, read_manifest, runs_folder

    address = "127.0.0.1" if address == "localhost" else address
    _require_safe(address, password, allow_code, no_code)
    use_lessons(lessons)
    query = ""
    if run is not None:
        folder = find_run(run, runs_folder(runs))
        if (command := read_manifest(folder).get("command")) not in SCRIPT_COMMANDS:
            raise InputError(
                f"{run} is no watched run or profile. Use `workbench serve --runs {folder.parent}`."
            )
        runs, query = folder.parent, query_of_run(folder, command)
    os.environ.pop(_PASSWORD, None)  # Workers have no use for it.
    os.environ["WORKBENCH_RUNS"] = str(runs_folder(runs))
    if no_code or allow_code:
        os.environ["WORKBENCH_NO_CODE" if no_code else "WORKBENCH_ALLOW_CODE"] = "1"
    shared_engine()  # Its first worker starts up while Panel is imported.

    from workbench.views.server import serve_page

    serve_page(address, port, password or "", show, _announce, query)
    return 0


def _require_safe(address: str, password: str | None, allow_code: bool, no_code: bool) -> None:
    try:
        local = ipaddress.IPv4Address(address).is_loopback
    except ValueError:
        raise InputError(f"--address takes an IPv4 address, not {address!r}.") from None
    if allow_code and no_code:
        raise InputError("--allow-code and --no-code contradict each other. Give one.")
    if not password and (allow_code or not local):
        needs = "--allow-code" if allow_code else f"Serving at {address}"
        raise InputError(f"{needs} needs --password, or {_PASSWORD}.")
    if password and password != password.strip():
        raise InputError("The password must not start or end with a space: the form drops those.")
    if password and os.path.isfile(password):  # noqa: PTH113
        raise InputError("The password is the name of a file, which Panel would read instead.")


def _announce(urls: list[str]) -> None:
    click.echo(f"The workbench is at {urls[0]} (Ctrl-C stops it).")
    click.echo("Keep that link to yourself: its token lets a visitor run code as you.")
    for url in urls[1:]:
        click.echo(f"From another machine: {url}")
