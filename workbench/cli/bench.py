"""`workbench bench`"""

from typing import TYPE_CHECKING, Any

import click

from workbench.cli import options
from workbench.cli.flags import flags_of, given, set_option
from workbench.timing.settings import BenchSettings

if TYPE_CHECKING:
    from rich.table import Table

    from workbench.timing.results import TimingSnapshot


@click.command()
@flags_of(BenchSettings, "threads", "seed", "device")
@set_option
@options.json_option
def bench(assignments: tuple[str, ...], json_path: str | None, **flags: Any) -> int:
    """Time our kernels beside their peers, in one run.

    Settings: rounds, max_elements, samplers, cartpole, audit, peers, ppo_seeds. Each PPO race
    against Stable-Baselines3 takes about a minute; --set ppo_seeds=0 skips it.
    """
    from workbench.cli.output import Output

    settings = BenchSettings.from_values(given(flags, assignments))

    from workbench.timing.job import TimingJob

    job, output = TimingJob(settings), Output(json_path, settings=settings)
    with output.progress() as show:
        while not job.finished:
            job.advance()
            now = job.snapshot()
            show(now.progress, now.summary)
    output.say(f"Ours on {now.device}; {now.threads} CPU threads for both sides.")
    output.console.print(_timings(now), _comparisons(now))
    if rate := now.report.data["audit_draws_per_second"]:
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
    from workbench.core.snapshots import duration

    table = _table("Contender", "On", "Median", "Quartiles", "First call", "÷ ours")
    for result in snapshot.results:
        table.add_row(result.work, style="bold")
        for timing in result.timings:
            table.add_row(
                f"  {timing.contender}",
                timing.device.split()[0],
                duration(timing.median),
                timing.quartiles,
                duration(timing.first_call),
                f"{timing.median / result.timings[0].median:.1f}",
            )
    return table


def _comparisons(snapshot: "TimingSnapshot") -> "Table":
    table = _table("Work", "Against", "Ours is")
    for row in snapshot.comparisons:
        table.add_row(row.work, row.rival, row.speed)
    return table
