"""The `workbench` command. Commands import what they need only when they run."""

import sys
from pkgutil import resolve_name

import click

from workbench import __version__
from workbench.cli.options import guarding_files
from workbench.cli.process import plain_failures
from workbench.core.credentials import mask
from workbench.core.errors import WorkbenchError

UNUSABLE = 2
INTERRUPTED = 130


_COMMANDS = {
    "serve": "Serve the page.",
    "doctor": "Show what is installed, and test it.",
    "audit": "Audit a sampler or a CUDA kernel.",
    "watch": "Run a training script unchanged, and find its faults.",
    "profile": "Run a training script unchanged, and say where its time goes.",
    "inspect": "Check tensors, a rollout, logs or a dataset.",
    "check-env": "Check an environment.",
    "train": "Train agents from a preset or a config file.",
    "bench": "Time our kernels beside their peers.",
    "report": "Write a run or a saved report as one HTML file.",
    "compare": "Compare two runs, or two groups of runs.",
    "share": "Show runs to guests of the page.",
    "explain": "Say what a finding's code means.",
}


class _Commands(click.Group):
    """Imports a command's module only when it is called, so that none waits for another's."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # An unknown name loads them all, so that click can suggest the nearest.
        for name in {cmd_name} if cmd_name in _COMMANDS else _COMMANDS:
            if name not in self.commands:
                module = name.replace("-", "_")
                command = resolve_name(f"workbench.cli.{module}:{module}")
                command.callback = guarding_files(command.callback)
                self.add_command(command)
        return self.commands.get(cmd_name)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="workbench")
def workbench() -> None:
    """Is my RL code doing what I think it does, and if not, where does it go wrong?

    Exit status: 0 for a pass, 1 with an error finding, 2 when the call or its input is unusable,
    3 when too little was seen to judge.
    """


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
