"""Makes a command's flags from its settings, so that names, help and defaults are written once."""

import shlex
from collections.abc import Callable
from typing import Any

import click
import param

from workbench.core.errors import InputError
from workbench.core.settings import Settings, flag_of

_SHORT = {"include": ["-I"], "define": ["-D"]}  # As compilers spell them.

set_option = click.option(
    "--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Change a setting; repeatable."
)


def flags_of(kind: type[Settings], *names: str) -> Callable[[Any], Any]:
    """Gives a command a flag for each named setting, or else for each of `kind.flag_names()`.

    A flag's value reaches the command as typed, or as None if the flag was not used. The settings
    convert and check it, as they do a config file's.
    """
    fields = kind.fields()
    common_last = sorted(names or kind.flag_names(), key=lambda name: name in Settings.fields())

    def add(command: Any) -> Any:
        for name in reversed(common_last):
            command = _flag(name, fields[name], name in kind.repeatable)(command)
        return command

    return add


def _flag(name: str, field: Any, repeatable: bool) -> Callable[[Any], Any]:
    spellings = [*_SHORT.get(name, []), flag_of(name)]
    doc, _, default = field.doc.removesuffix(".").partition(". Empty: ")
    if isinstance(field, param.Boolean):
        return click.option(*spellings, is_flag=True, default=None, help=field.doc)
    if field.default not in (None, ""):
        default = f"{field.default:g}" if isinstance(field.default, float) else str(field.default)
    words = (
        doc + ("; repeatable." if repeatable else ".") + f" [default: {default}]" * bool(default)
    )
    return click.option(
        *spellings,
        metavar=_metavar(field),
        help=words,
        multiple=repeatable,
        callback=(lambda _, __, values: shlex.join(values) or None) if repeatable else None,
    )


def _metavar(field: Any) -> str:
    if isinstance(field, param.Selector):
        return "|".join(field.objects)
    if isinstance(field, param.Number):
        return "N" if isinstance(field, param.Integer) else "X"
    return "TEXT"


def given(flags: dict[str, Any], assignments: tuple[str, ...] = ()) -> dict[str, Any]:
    """Returns the settings given by `--set`, and by those flags that were used."""
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}.")
        values[key] = value
    return values | {name: value for name, value in flags.items() if value is not None}
