"""`workbench check-env`"""

from typing import Any

import click

from workbench.cli import options
from workbench.cli.flags import flags_of, given
from workbench.inspecting.settings import EnvSettings


@click.command("check-env")
@click.argument("target")
@flags_of(EnvSettings)
@options.json_option
def check_env(target: str, json_path: str | None, **flags: Any) -> int:
    """Check an environment: a built-in name, a Gymnasium id, or file.py:factory.

    The factory returns a single or a vector environment, on NumPy or torch.
    Try: workbench check-env cartpole --against CartPole-v1
    """
    from workbench.cli.output import Output
    from workbench.engine.isolation import run_isolated

    settings = EnvSettings.from_values(given(flags) | {"own": target})
    output = Output(json_path, settings=settings)
    with output.progress() as show:
        report = run_isolated(settings, show).report
    return output.finish(report)
