"""Fuzzes the parsers: python -m benchmarks.fuzz [PARSER...] [--seconds 120 | --cases N]

A case depends only on the seed, the parser and its number. The exit status is 1 after a find.
"""

import math
import sys
from pathlib import Path

import click

from benchmarks.fuzz.parsers import PARSERS
from benchmarks.fuzz.runner import fuzz


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(PARSERS)))
@click.option("--seconds", default=120.0, help="CPU time for each parser.")
@click.option("--cases", type=int, help="For each parser, in place of --seconds.")
@click.option("--seed", default=0)
@click.option("--keep", type=click.Path(path_type=Path), help="A folder for the finds.")
def main(names, seconds, cases, seed, keep):
    print(f"{'parser':<14}{'cases':>9}{'read':>9}{'CPU s':>7}{'finds':>7}")
    found = False
    for name in names or PARSERS:
        tally = fuzz(name, PARSERS[name], seed, cases or math.inf, math.inf if cases else seconds)
        figures = f"{tally.cases:>9,}{tally.read:>9,}{tally.seconds:>7.0f}{len(tally.finds):>7}"
        print(f"{name:<14}{figures}", flush=True)
        for find in tally.finds.values():
            found = True
            print(f"  case {find.case}: {find.kind}: {find.detail}", flush=True)
            if keep:
                keep.mkdir(parents=True, exist_ok=True)
                (keep / f"{name}-{seed}-{find.case}").write_bytes(find.content)
    sys.exit(found)


if __name__ == "__main__":
    main()
