"""The file in which a run's processes say what has become of them, one short line at a time.

Each line has a kind, a process id, and a detail:

- `started`: a Python has run the hook. `watching`: it has a session. Both give its `birth`.
- `tells`: it has an account of its own, under this key. `stopped`: it has stopped its training.
- `old`: its release and path, since it is too old. `missed`: it had torch, and was not watched.
- `broken`: why the watcher could not start there.
- `ended`: its parent saw this status. `killed`: a watched process killed it.
"""

import os

NAME = "journal"


def note(folder: str, kind: str, detail: object = "", pid: int = 0) -> bool:
    """Appends a line in one piece, and returns whether it could. It cannot once the run is over."""
    line = " ".join(f"{kind} {pid or os.getpid()} {detail}".split())
    try:
        descriptor = os.open(os.path.join(folder, NAME), os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, f"{line}\n".encode(errors="replace"))
        finally:
            os.close(descriptor)
    except OSError:
        return False
    return True


def read(folder: str, offset: int = 0) -> tuple[list[tuple[str, int, str]], int]:
    """Gives the whole lines from `offset` on, and the offset after them."""
    with open(os.path.join(folder, NAME), "rb") as file:
        file.seek(offset)
        content = file.read()
    content = content[: content.rfind(b"\n") + 1]
    rows = (f"{line} ".split(" ", 2) for line in content.decode(errors="replace").splitlines())
    lines = [(r[0], int(r[1]), r[2].strip()) for r in rows if len(r) == 3 and r[1].isdecimal()]
    return lines, offset + len(content)


def status_of(pid: int) -> list[bytes]:
    """Gives the fields that Linux keeps of a live process, from its state on; else nothing."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return []
    return [] if fields[:1] == [b"Z"] else fields


def birth(pid: int) -> str:
    """Says when a live process began, which tells it from a later one with the same id."""
    return b"".join(status_of(pid)[19:20]).decode()
