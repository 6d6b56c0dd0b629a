"""What the commands that run a user's script have in common: how that script is named."""

from collections.abc import Callable
from typing import Any

import click

from workbench.core.errors import InputError
from workbench.watching.commands import COMMAND, is_script


class _PythonLike(click.Command):
    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Gives all that follows `-m module` to the module, as Python does, and notes a `--`."""
        takes_value = {n for p in self.params if not getattr(p, "is_flag", True) for n in p.opts}
        position = 0
        while position < len(args) and args[position].startswith("-") and args[position] != "--":
            if args[position].startswith("-m"):
                name = [args[position][2:]] if len(args[position]) > 2 else []
                rest = [*name, *args[position + 1 :]]
                args = [*args[:position], "-m", *rest[:1], *(["--", *rest[1:]] if rest else [])]
                break
            position += 2 if args[position] in takes_value else 1
        context.meta[COMMAND] = args[position : position + 1] == [COMMAND]
        return super().parse_args(context, args)


def script_command(function: Callable[..., Any]) -> click.Command:
    """Makes a command whose function also gets `module` and `arguments`, for `named_command`."""
    words = "Run a module, as `python -m` does."
    metavar = "SCRIPT [ARGS]... | -- COMMAND..."
    function = click.option("-m", "module", metavar="MODULE", help=words)(function)
    function = click.argument("arguments", metavar=metavar, nargs=-1, type=click.UNPROCESSED)(
        function
    )
    settings = {"allow_interspersed_args": False}
    return click.command(cls=_PythonLike, context_settings=settings)(function)


def named_command(module: str | None, arguments: tuple[str, ...]) -> list[str]:
    """Gives what would follow `python`, or `--` and a whole command."""
    context = click.get_current_context()
    if module is None and not arguments:
        raise InputError(
            f"Name a script, as in `workbench {context.command.name} train.py`, or use -m MODULE "
            "or -- COMMAND."
        )
    command = [*arguments] if module is None else ["-m", module, *arguments]
    return [COMMAND, *command] if context.meta[COMMAND] and not is_script(command[0]) else command


def hint_at_misplaced_option(arguments: tuple[str, ...], exit_status: int | None) -> str:
    """A script that refuses its arguments may have been given one of ours."""
    command = click.get_current_context().command
    ours = {name for option in command.params for name in option.opts if name.startswith("--")}
    misplaced = [name for word in arguments if (name := word.partition("=")[0]) in ours]
    if exit_status != 2 or not misplaced:
        return ""
    return f"{misplaced[0]} went to the script. If it is for {command.name}, put it before."
