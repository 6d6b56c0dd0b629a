"""Watching a stretch of one of our own training runs, which has a folder and a report already."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workbench.core.findings import Report
from workbench.core.frames import AUTHORS, Author
from workbench.core.scratch import ScratchFolder
from workbench.watching.options import Options


@contextmanager
def watched_stretch() -> Iterator[Report]:
    """The report is complete once the block ends. Inside another watch it stays empty."""
    # Only now: most learners are never watched.
    from workbench.watching import folders, session

    if session.current:
        yield Report("watch", "stretch", "cpu")
        return
    # The launcher of the `workbench` command looks like a user's script, and would get the blame.
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}
    callers = [file for file in files if AUTHORS[file] is Author.USER]
    options = Options(keep_going=True)
    with ScratchFolder("stretch") as folder:
        writer = folders.new_run(Path(folder), "stretch", options)
        watching = session.Session(writer, "stretch", options)
        AUTHORS.update(dict.fromkeys(callers, Author.PLUMBING))
        try:
            yield watching.report
        except Exception as error:
            watching.ended_by(error)
            raise
        finally:
            watching.finish()
            AUTHORS.update(dict.fromkeys(callers, Author.USER))
