"""Puts a watched run into a few lines: its algorithm, its return, and the way to its page.

Stored data may be of any shape. A line that cannot be made from it is left out.
"""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from workbench.reporting.profiled import PROFILE_SECTION
from workbench.reporting.results import ODD_DATA
from workbench.reporting.run_keys import run_key
from workbench.reporting.words import figure, first_sentence, printable

DEFAULT_PORT = 5006
ENVIRONMENT = "environment"
"""The `source` of a return that the watcher added up itself."""

_LONGEST_SENTENCE = 1000


class Page(NamedTuple):
    """The link to a run's page, and the command that serves it."""

    link: str
    command: str


def understood(learning: Any) -> dict[str, str]:
    """Gives each topic's words."""
    topics = learning.items() if isinstance(learning, Mapping) else ()
    said = {name: topic.get("words") for name, topic in topics if isinstance(topic, Mapping)}
    return {
        name: printable(words[:_LONGEST_SENTENCE])
        for name, words in said.items()
        if isinstance(words, str) and words
    }


def gist(learning: Any) -> list[str]:
    """Gives the algorithm, and the formula that it learns from if that was measured."""
    said = understood(learning)
    measured = [t for t in ("target", "advantages") if t in said and learning[t].get("gamma")]
    # A target under a normaliser is described by its advantages.
    measured.sort(key=lambda topic: not any(map(str.isdigit, said[topic])))
    return [first_sentence(said[topic]) for topic in ("algorithm", *measured[:1]) if topic in said]


def trend(data: Mapping[str, Any]) -> str:
    """Says where the return started and ended, and whether that is more than noise."""
    with suppress(*ODD_DATA):
        if "return" not in data:
            return ""
        if (figures := data["return"]) is None:
            return "Return: no episode ended, and none was logged." * bool(data["env_steps"])
        source, count = figures["source"], figures["count"]
        title = "Return" if source == ENVIRONMENT else f"Return ({printable(source)[:60]})"
        counted = f"{count:,d} {'episode' if source == ENVIRONMENT else 'value'}{'s' * (count > 1)}"
        if figures["trend"] == "unknown":
            return f"{title}: {figure(figures['mean'])} on average over {counted}; no trend yet."
        first, last = (
            f"{figure(figures[end])} ± {figure(figures[f'{end}_noise'], 2)}"
            for end in ("first", "last")
        )
        verb = {"rose": "rose", "fell": "fell", "flat": "no clear change,"}[figures["trend"]]
        peak = f", after a peak of {figure(figures['peak'])}" if "peak" in figures else ""
        return f"{title}: {verb} from {first} to {last}{peak} (first and last fifth of {counted})."
    return ""


def query_of_run(folder: Path, command: str = "watch") -> str:
    """Gives the part of the page's URL that opens the watched run, or the profile, in a folder."""
    view = (
        {"view": "timing", "section": PROFILE_SECTION}
        if command == "profile"
        else {"view": "debug"}
    )
    return urlencode(view | {"run": run_key(folder.resolve())})


def page(data: Mapping[str, Any]) -> Page | None:
    """Gives None unless the run's folder is still there."""
    with suppress(*ODD_DATA, OSError):
        if (run := Path(data["run"])).is_dir():
            near = run.relative_to(Path.cwd()) if Path.cwd() in run.parents else run
            link = f"http://127.0.0.1:{DEFAULT_PORT}/app?{query_of_run(run)}"
            return Page(link, printable(shlex.join(["workbench", "serve", str(near)])))
    return None
