"""`workbench bench`"""

from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from workbench.cli import options
from workbench.cli.flags import flags_of, given, set_option
from workbench.core.errors import InputError
from workbench.core.settings import flag_of
from workbench.core.snapshots import counted, duration
from workbench.samplers.settings import OPTIONS, DrawSettings
from workbench.timing.settings import OURS, BenchSettings

if TYPE_CHECKING:
    from rich.table import Table

    from workbench.reporting import results
    from workbench.timing.results import TimingSnapshot


@click.command()
@click.argument("target", required=False)
@flags_of(BenchSettings, "threads", "shape", *DrawSettings.flag_names())
@set_option
@options.json_option
def bench(
    target: str | None, assignments: tuple[str, ...], json_path: str | None, **flags: Any
) -> int:
    """Time your sampler or environment, or else our kernels, beside their peers in one run.

    TARGET is a sampler as `audit` takes it, or an environment as `check-env` does. A sampler is
    audited briefly first. Settings: rounds, max_elements.

    Without it, also: samplers, cartpole, audit, peers, ppo_seeds. Each PPO race against
    Stable-Baselines3 takes about a minute; --set ppo_seeds=0 skips it.

    Try: workbench bench plain
    """
    from workbench.cli.output import Output
    from workbench.core.job import start_job
    from workbench.timing.contest.standing import ContestSnapshot

    values = given(flags, assignments)
    if not target and (options_given := sorted(given(flags).keys() & {"shape", *OPTIONS})):
        raise InputError(f"{flag_of(options_given[0])} describes your sampler. Name it as TARGET.")
    settings = (
        BenchSettings.of_target(target, values) if target else BenchSettings.from_values(values)
    )
    output = Output(json_path, settings=settings)
    with closing(start_job(settings)) as job, output.progress() as show:
        while True:
            job.advance()
            now: Any = job.snapshot()
            show(now.progress, now.summary)
            if job.finished:
                break
    if isinstance(now, ContestSnapshot):
        if now.results:
            output.say(f"On {now.device}, with {counted(now.threads, 'CPU thread')} for all.")
            output.console.print(_timings(now), _filled(now.standing.table()))
    else:
        output.say(f"Ours on {now.device}; {now.threads} CPU threads for both sides.")
        output.console.print(_timings(now), _comparisons(now))
    if rate := now.report.data.get("audit_draws_per_second"):
        output.say(f"The audit drew and counted {rate / 1e6:.0f} million actions a second.")
    if output.html_path:
        from workbench.views.export.commands import timing_figures

        output.figures += timing_figures(now)
    return output.finish(now.report, now.why_not_gpu)


def _table(*headings: str) -> "Table":
    from rich import box
    from rich.table import Table

    return Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def _timings(snapshot: "TimingSnapshot") -> "Table":
    table = _table("Contender", "On", "Median", "Quartiles", "First call", "÷ ours")
    for result in snapshot.results:
        table.add_row(result.work, style="bold")
        ours = result.of(OURS)
        for timing in result.timings:
            table.add_row(
                f"  {timing.contender}",
                timing.device.split()[0],
                duration(timing.median),
                timing.quartiles,
                duration(timing.first_call),
                f"{timing.median / ours.median:.1f}",
            )
    return table


def _filled(rows: "results.Table") -> "Table":
    table = _table("Work", *rows.headings)
    for row in rows.rows:
        table.add_row(*row)
    return table


def _comparisons(snapshot: "TimingSnapshot") -> "Table":
    table = _table("Work", "Against", "Ours is")
    for row in snapshot.comparisons:
        table.add_row(row.work, row.rival, row.speed)
    return table
