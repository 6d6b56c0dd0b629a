"""`workbench explain`"""

import click

from workbench.core.checks import declared_checks
from workbench.core.errors import InputError, suggest


@click.command()
@click.argument("code", required=False)
def explain(code: str | None) -> int:
    """Say what a finding's code means, with a bad and a good example.

    An area such as `stream` lists its codes, and no argument lists them all.
    """
    checks = declared_checks()
    # As it is copied from a report or a page: `value.nan:`, or VALUE.NAN.
    wanted = (code or "").strip().strip("`'\":,.*").lower().replace("_", "-")
    if wanted in checks:
        click.echo(checks[wanted].entry())
        return 0
    listed = [check for check in checks.values() if wanted in ("", check.area)]
    if not listed:
        near = [name for name in checks if name.endswith(f".{wanted}")]
        hint = f"Did you mean {' or '.join(near)}?" if near else suggest(wanted, checks)
        raise InputError(f"There is no code {code!r}. {hint}")
    width = max(len(check.code) for check in listed)
    for check in listed:
        click.echo(f"{check.code:<{width}}  {check.summary}")
    return 0
