"""`workbench inspect`"""

from typing import Any

import click

from workbench.cli import options
from workbench.cli.flags import flags_of, given
from workbench.inspecting.settings import BrowseSettings, InspectSettings


@click.command()
@click.argument("path")
@flags_of(InspectSettings)
@click.option(
    "--policy", metavar="POLICY", help="file.py:function or a run, to judge from a dataset."
)
@click.option("--estimate-behaviour", is_flag=True, help="With --policy, if none was logged.")
@options.json_option
def inspect(
    path: str,
    policy: str | None,
    estimate_behaviour: bool,
    json_path: str | None,
    **flags: Any,
) -> int:
    """Check a file or folder: tensors, raw bytes, gdb's output, a rollout, logs or a dataset.

    The format is recognised from the content. A PATH of - reads standard input.
    """
    import shutil
    import sys
    from contextlib import nullcontext
    from pathlib import Path

    from workbench.cli.output import Output
    from workbench.core.scratch import ScratchFolder
    from workbench.inspecting.files import Inspection

    values = given(flags) | {"path": path}
    with ScratchFolder("input") if path == "-" else nullcontext("") as folder:
        if path == "-":
            values["path"] = str(Path(folder, "input"))
            with Path(values["path"]).open("wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
        name = "standard input" if path == "-" else path
        settings = InspectSettings.from_values(values)
        inspection = Inspection(settings, name)
        output = Output(json_path)
        if output.html_path:
            from workbench.inspecting.jobs import pictures_of
            from workbench.views.export.commands import inspection_figures

            pictures = pictures_of(inspection, BrowseSettings.from_values({}))
            output.figures += inspection_figures(name, inspection.contents, *pictures)
        inspection.resources.close()
    report = inspection.report
    if policy is not None:
        from workbench.learn.offline.evaluation import add_estimates  # It brings in torch.

        add_estimates(report, inspection.dataset, policy, settings.gamma, estimate_behaviour)
    return output.finish(report)
