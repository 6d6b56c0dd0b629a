"""Each limit that the manual states for the page is the constant that the page's messages use."""

import re
from pathlib import Path

import pytest

from workbench.auditing import live
from workbench.core.settings import Settings
from workbench.engine import input_files, quota
from workbench.engine.quota import MB
from workbench.formats.limits import MAX_PAGE_DATASET_MB
from workbench.formats.probability_table import MAX_TABLE_CHARACTERS
from workbench.inspecting.snapshots import MAX_DRAWN_SERIES
from workbench.launching import screen
from workbench.lessons.parser import MAX_LESSON_BYTES, MAX_LESSONS
from workbench.reporting import html, results
from workbench.runs import entry, follower, sources
from workbench.samplers.catalogue import MAX_SOURCE_BYTES
from workbench.samplers.settings import MAX_ACTIONS, MAX_VOCABULARY, RandomnessSettings
from workbench.views import guest_queue, links, private_api
from workbench.views.common import file_browser, file_choice, log_curves, run_choice
from workbench.views.debug import files, layers
from workbench.views.training.comparison import MAX_SIDE

GB, KB = 1000 * MB, 1000
UPLOAD = file_choice.MAX_UPLOAD_BYTES / MB
# By page: the manual's words, with {} for each number, and the numbers.
STATED = {
    "page.md": [
        ("Target table | {} characters; {} actions", MAX_TABLE_CHARACTERS, MAX_ACTIONS),
        ("Vocabulary | {} tokens", MAX_VOCABULARY),
        ("Sampler view | {} probabilities", live.MAX_PROBABILITIES),
        ("{} threads; {} actions", live.MAX_THREADS, RandomnessSettings.param.actions.bounds[1]),
        ("the raster shows the first {} threads", live.RASTER_THREADS),
        ("the editor's text | {} bytes", MAX_SOURCE_BYTES),
        ("Shows {} names of a folder", file_browser.MAX_LISTED),
        ("filters its first {}", file_browser.MAX_SCANNED),
        ("An upload | {} MB; up to {} logs", UPLOAD, file_choice.MOST_AT_ONCE),
        ("Runs in a menu | The newest {}", run_choice.LISTED_RUNS),
        ("{} of a run, {} of another", follower.MAX_SERIES, MAX_DRAWN_SERIES),
        ("Findings shown | {}", html.MAX_CARDS),
        ("Layers drawn | {}", layers.MAX_ROWS),
        ("{} in its table and {} in the menu", results.MAX_ROWS, files.LISTED_ARRAYS),
        ("One slice of a job | {} s", Settings().time_limit),
        ("through Python: up to {} of them", input_files.MAX_FILES),
        ("up to {} series", log_curves.MAX_CURVES),
    ],
    "teaching.md": [
        ("past {} characters", links.MAX_QUERY_CHARACTERS),
        ("A job over {} MB", quota.SMALL_JOB_MEMORY / MB),
        ("{} guests' tabs are open", guest_queue.DEFAULT_CAPACITY),
        ("A job's estimated memory | {} MB", quota.JOB_MEMORY / MB),
        ("One step of a job | {} s", quota.SLICE_CPU_SECONDS),
        ("A training run | {} minutes", quota.JOB_CPU_SECONDS / 60),
        ("{} MB for a tab, {} GB for an address", quota.TAB_DISK / MB, quota.ADDRESS_DISK / GB),
        ("{} GB in all", quota.SERVER_DISK / GB),
        ("An upload | {} MB", file_choice.MAX_GUEST_UPLOAD_BYTES / MB),
        ("One message from the browser | {} MB", private_api.MAX_MESSAGE_BYTES / MB),
        ("less than {} GB is left", quota.FREE_DISK / GB),
        ("{} lessons of {} kB", MAX_LESSONS, MAX_LESSON_BYTES / KB),
    ],
    "inspect.md": [("a paste | {} MB; {} characters", UPLOAD, files.MAX_PASTED_CHARACTERS)],
    "scripts.md": [
        ("the last {} lines, of up to {} characters", screen.MAX_LINES, screen.MAX_COLUMNS),
        ("each and {} in all", screen.MAX_CHARACTERS),
    ],
    "offline.md": [("held to {} MB in memory", MAX_PAGE_DATASET_MB)],
    "runs.md": [
        ("for up to {} runs a side", MAX_SIDE),
        ("Stores up to {} characters", entry.MAX_NAME_CHARACTERS),
        ("up to {} files, {} kB of each", sources.MAX_FILES, sources.MAX_FILE_BYTES / KB),
    ],
}


@pytest.mark.parametrize("page", STATED)
def test_the_manual_states_the_pages_limits(page):
    text = " ".join((Path(__file__).parents[1] / "docs" / page).read_text("utf-8").split())
    wanted = [words.format(*(f"{n:,.10g}" for n in numbers)) for words, *numbers in STATED[page]]
    assert [w for w in wanted if not re.search(rf"(?<![\d,.]){re.escape(w)}(?!,?\d)", text)] == []
