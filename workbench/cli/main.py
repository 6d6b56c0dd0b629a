"""The `workbench` command. Commands import what they need only when they run."""

import sys

import click

from workbench import __version__
from workbench.cli.audit import audit
from workbench.cli.bench import bench
from workbench.cli.check_env import check_env
from workbench.cli.compare import compare
from workbench.cli.doctor import doctor
from workbench.cli.inspect import inspect
from workbench.cli.options import guarding_files
from workbench.cli.process import plain_failures
from workbench.cli.report import report
from workbench.cli.serve import serve
from workbench.cli.share import share
from workbench.cli.train import train
from workbench.cli.watch import watch
from workbench.core.credentials import mask
from workbench.core.errors import WorkbenchError

UNUSABLE = 2
INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="workbench")
def workbench() -> None:
    """Is my RL code doing what I think it does, and if not, where does it go wrong?

    Exit status: 0 for a pass, 1 with an error finding, 2 when the call or its input is unusable,
    3 when too little was seen to judge.
    """


_COMMANDS = serve, doctor, audit, watch, inspect, check_env, train, bench, report, compare, share
for command in _COMMANDS:
    assert command.callback
    command.callback = guarding_files(command.callback)
    workbench.add_command(command)


def main() -> None:
    try:
        with plain_failures():
            sys.exit(workbench(prog_name="workbench", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(UNUSABLE)
    except WorkbenchError as error:
        click.echo(mask(f"Error: {error}"), err=True)
        sys.exit(UNUSABLE)
    except click.Abort:
        sys.exit(INTERRUPTED)
