"""Plants one-line faults in trainers, and counts those that watch names.

Each FOLDER holds NAME.py and NAME.toml, as benchmarks/mutations/cases.py describes; the default
is our own trainers. A fault is "named" by an error or a warning in the edited statement, and
"named nearby" by one on another line that its toml allows. Findings that the unedited script
also has, if it is run, do not count. The exit status is 1 after a crash or a false alarm.
"""

import json
import shutil
import sys
from pathlib import Path

import click

from benchmarks.mutations import scores
from benchmarks.mutations.cases import AREAS, TRAINERS, CaseError, load_folder
from benchmarks.mutations.runner import ALARM, CRASHED, TIMEOUT, WATCH_FAULT, run_cases

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, type=FOLDER, metavar="[FOLDER]...")
@click.option("--only", multiple=True, help='Run cases with this in "trainer/case"; repeatable.')
@click.option("--area", "areas", multiple=True, type=click.Choice([*AREAS, "healthy"]))
@click.option("--jobs", default=1, type=click.IntRange(1), help="Cases to run at a time.")
@click.option("--python", help="Run each case through this interpreter's `workbench watch`.")
@click.option("--timeout", default=TIMEOUT, type=click.IntRange(1), help="Seconds for each case.")
@click.option("--keep", type=click.Path(path_type=Path), help="A folder for the edited scripts.")
@click.option("--json", "json_file", type=click.File("w", lazy=False), help="For all reports.")
@click.option("--verbose", is_flag=True, help="Also print messages, and what was understood.")
def main(folders, only, areas, jobs, python, timeout, keep, json_file, verbose):
    try:
        cases = [case for folder in folders or [TRAINERS] for case in load_folder(folder)]
    except CaseError as error:
        raise click.UsageError(str(error)) from None
    cases = [case for case in cases if not only or any(text in case.label for text in only)]
    cases = [case for case in cases if not areas or (case.area or "healthy") in areas]
    if not cases:
        raise click.UsageError("No case matches --only and --area.")
    if python:
        if not (found := shutil.which(python)):
            raise click.UsageError(f"--python: {python} is not a program.")
        python = str(Path(found).absolute())  # Resolving a link would leave its environment.
    if keep:
        for case in cases:
            case.write(keep)

    width = max(len(case.label) for case in cases)
    results = []
    for result in run_cases(cases, jobs, python, timeout):
        results.append(result)
        print(*scores.result_lines(result, width, verbose), sep="\n", flush=True)
    counts = scores.tally(results)
    print("", *scores.tally_lines(counts), sep="\n")
    if json_file:
        json.dump({**counts, "cases": list(map(scores.result_record, results))}, json_file)
    sys.exit(any(result.outcome in (ALARM, CRASHED, WATCH_FAULT) for result in results))


if __name__ == "__main__":
    main()
