"""The start-up hook. A watched run puts this folder on PYTHONPATH, and so each Python runs it.

It must parse on any Python, however old, and never fail.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_workbench_processes"


def follow(ticket):
    """Has this process wait for training to watch. See `inheritance.ticket_for`."""
    if sys.version_info < (3, 10):
        _too_old(ticket.split(":", 2)[2])
        return
    if _PACKAGE not in sys.modules:  # Under a name of its own, so that it hides nobody's module.
        package = sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
        package.__path__ = [os.path.dirname(_HERE)]
    __import__(_PACKAGE + ".waiting").waiting.begin(ticket)


def _too_old(folder):
    import atexit

    def note(kind):
        release = ".".join(map(str, sys.version_info[:3]))
        try:
            with open(os.path.join(folder, "journal"), "a") as journal:
                journal.write("%s %d %s %s\n" % (kind, os.getpid(), release, sys.executable))
        except Exception:
            pass

    note("old")
    atexit.register(lambda: "torch" in sys.modules and note("missed"))


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    try:
        follow(os.environ["WORKBENCH_WATCH_TICKET"])
    except Exception:  # The run notices a process that has torch, and that it has not heard from.
        pass
    # Now the one that this file hid. Python 2 would empty a module to which nothing refers.
    _this = sys.modules.pop("sitecustomize")
    import sitecustomize
