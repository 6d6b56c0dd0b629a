"""`workbench audit`"""

from typing import Any

import click

from workbench.cli import options


@click.command()
@click.argument("target")
@click.option("--seconds", metavar="S", help="How long to draw for. [default: 10]")
@click.option("--draws", metavar="N", help="About how many draws to make, in place of --seconds.")
@click.option("--alpha", metavar="P", help="The greatest chance of a false alarm. [default: 0.001]")
@options.seed_option
@options.device_option
@click.option("--logits", is_flag=True, default=None, help="The function takes logits.")
@click.option("--numpy", is_flag=True, default=None, help="The function takes NumPy arrays.")
@click.option("--mask", is_flag=True, default=None, help="The function is fn(probs, mask).")
@click.option("--dtype", metavar="TYPE", help="float32, float64, float16 or bfloat16.")
@click.option("--shape", metavar="E,A,K", help="The only shape that the function takes.")
@click.option("--kind", metavar="KIND", help="For fn(mean, log_std): gaussian, tanh, softsign, ou.")
@click.option("--low", metavar="X", help="The lowest continuous action. [default: -1 if squashed]")
@click.option("--high", metavar="X", help="The highest continuous action. [default: 1 if squashed]")
@click.option("--theta", metavar="X", help="For ou: the pull towards 0. [default: 0.15]")
@click.option("--dt", metavar="X", help="For ou: the time step. [default: 1]")
@click.option("--timeout", metavar="S", help="Longest wait. [default: 30; a kernel's block: 5]")
@click.option("--args", metavar="ROLES", help="Each kernel parameter's role. [default: guessed]")
@click.option("--init", metavar="KERNEL", help="A set-up kernel, run once. [default: guessed]")
@click.option("--init-args", metavar="ROLES", help="Its parameters' roles. [default: guessed]")
@click.option("-I", "--include", metavar="DIR", multiple=True, help="A folder of headers.")
@click.option("-D", "--define", metavar="NAME=VALUE", multiple=True, help="A macro, such as K={k}.")
@click.option("--block", metavar="X[,Y,Z]", help="Threads in a block. [default: the agents]")
@click.option("--grid", metavar="X[,Y,Z]", help="Blocks. [default: a thread for each row]")
@click.option("--shared", metavar="BYTES", help="For extern __shared__. [default: 48 KB]")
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
    from workbench.auditing.settings import AuditSettings
    from workbench.cli.output import Output
    from workbench.engine.isolation import run_isolated

    settings = AuditSettings.of_target(target, options.changes((), **flags))
    output = Output(json_path, settings=settings)
    with output.progress() as show:
        snapshot = run_isolated(settings, show)
    report = snapshot.report
    if "draws" in report.data:
        output.say(f"{report.target}: {report.data['draws']:,} draws, on {snapshot.device}.")
    if output.html_path:
        from workbench.views.sharing import figures

        output.figures += figures.of_audit(settings, report)
    return output.finish(report)
