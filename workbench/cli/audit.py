"""`workbench audit`"""

from typing import Any

import click

from workbench.auditing.settings import AuditSettings
from workbench.cli import options
from workbench.cli.flags import flags_of, given


@click.command()
@click.argument("target")
@flags_of(AuditSettings)
@options.json_option
def audit(target: str, json_path: str | None, **flags: Any) -> int:
    """Audit a sampler: file.py:function, file.cu:kernel, a file of draws, or a built-in name.

    A function, also module:function, is called as fn(probs) with a float32 tensor [envs, agents,
    K], and returns actions [envs, agents] or (actions, log_probs).

    A kernel runs on the GPU, or else emulated on the CPU. ROLES lists, with commas: probs, logits,
    mask, actions, log_probs, state, scratch, envs, agents, threads, k, seed, step, offset, or a
    number. {envs}, {agents}, {threads} and {k} are filled in, in any of a kernel's options.

    Try: workbench audit shared-stream
    """
    from workbench.cli.output import Output
    from workbench.engine.isolation import run_isolated

    settings = AuditSettings.of_subject(target, given(flags))
    output = Output(json_path, settings=settings)
    with output.progress() as show:
        snapshot = run_isolated(settings, show)
    report = snapshot.report
    if "draws" in report.data:
        output.say(f"Device: {snapshot.device}.")
    if output.html_path:
        from workbench.views.export.commands import audit_figures

        output.figures += audit_figures(settings, report)
    return output.finish(report)
