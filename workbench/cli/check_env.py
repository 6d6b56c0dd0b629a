"""`workbench check-env`"""

from typing import Any

import click

from workbench.cli import options


@click.command("check-env")
@click.argument("target")
@click.option("--against", metavar="OTHER", help="A reference to step with the same actions.")
@click.option("--steps", metavar="N", help="Steps of each copy. [default: 3000]")
@click.option(
    "--num-envs", metavar="N", help="For a built-in, or a factory that asks. [default: 64]"
)
@click.option("--timeout", metavar="S", help="Longest wait for loading or a call. [default: 60]")
@options.seed_option
@options.device_option
@options.json_option
def check_env(target: str, json_path: str | None, **flags: Any) -> int:
    """Check an environment: a built-in name, a Gymnasium id, or file.py:factory.

    The factory returns a single or a vector environment, on NumPy or torch.
    Try: workbench check-env cartpole --against CartPole-v1
    """
    from workbench.cli.output import Output
    from workbench.inspecting.api import run_env_check
    from workbench.inspecting.settings import EnvSettings
    from workbench.inspecting.tables import env_summary

    settings = EnvSettings.from_values(options.changes((), own=target, **flags))
    output = Output(json_path, settings=settings)
    with output.progress() as show:
        report = run_env_check(settings, show)
    if "steps" in report.data:
        output.say(f"{target}: {env_summary(report)}")
    return output.finish(report)
