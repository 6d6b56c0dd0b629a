"""Lets a block have a run of its own inside a watched command, as a test needs."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from workbench.core.errors import InputError
from workbench.core.findings import Report
from workbench.watching import session
from workbench.watching.options import Options
from workbench.watching.processes import lifetime
from workbench.watching.processes.inheritance import TICKET, ticket_for
from workbench.watching.processes.member import Member


@contextmanager
def on_its_own(
    watch: Callable[[Options], AbstractContextManager[Report]], options: Options
) -> Iterator[Report]:
    """Enters `watch(options)`, with the session of the command's run out of the way.

    A block that only joined that session would have neither an opening trace nor final checks. So
    the session ends, the block's report is handed to the command's run, and a new one begins.
    """
    outer = session.current
    if outer is None:
        with watch(options) as report:
            yield report
        return
    member = outer.member
    given: Report | None = None
    if member.host:
        raise InputError("It cannot watch a test inside `with workbench.watch():`. Use only one.")
    member.is_main = False  # The command's exit status is for the last session to explain.
    outer.finish()
    try:
        with watch(replace(options, ignore=[*options.ignore, *member.options.ignore])) as given:
            yield given
    finally:
        with outer.context.findings.guard("resuming the command's watch"):
            os.putenv(TICKET, ticket_for(str(member.meeting), member.depth + 1))
            lifetime.begin(str(member.meeting), member.depth)
            if given:
                teller = Member(member.meeting, member.depth)
                teller.is_main, teller.learns = False, True
                handed = Report.from_dict(given.to_dict() | {"target": member.subject})
                handed.data = {**given.data, "recorder": {}}  # Those files are in the block's run.
                teller.store(handed)
