"""`workbench doctor`"""

import click

from workbench.cli import options
from workbench.cli.flags import flags_of, given
from workbench.core.settings import Settings


@click.command()
@flags_of(Settings, "device")
@options.json_option
def doctor(device: str | None, json_path: str | None) -> int:
    """Show what is installed and which device will be used, and run the self-check.

    With --device cuda, a GPU that does not work is an error, not a note.
    """
    from workbench.cli.output import Output

    settings = Settings.from_values(given({"device": device}))

    from workbench.doctor.diagnosis import examine

    report, output = examine(settings.device), Output(json_path)
    for name, value in report.data["installed"].items():
        output.say(f"{name:<14} {value or 'missing'}")
    output.say(f"{'Kernels run on':<14} {report.data['hardware'] or 'nothing'}")
    for name, outcome in report.data["self_check"].items():
        output.say(f"  {outcome:<6} {name}")
    return output.finish(report)
