"""A program's output becomes bounded plain text."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench.launching.screen import MAX_CHARACTERS, MAX_COLUMNS, MAX_LINES, Screen


def shown(*pieces):
    screen = Screen()
    for piece in pieces:
        screen.feed(piece)
    return screen.text()


@pytest.mark.parametrize(
    ("printed", "text"),
    [
        (b"one\r\ntwo\n", "one\ntwo"),
        (b"start\n 10%|#  |\r 50%|## |\r100%|###|\nend", "start\n100%|###|\nend"),
        (b"\x1b[1;31mred\x1b[0m \x1b]0;title\x07plain\x1b(B", "red plain"),
        (b"a long line\r\x1b[Kshort", "short"),
        (b"outer 1\ninner 1\x1b[A\router 2\n\rinner 2", "outer 2\ninner 2"),
        (b"12\x08\x0834 \xff\x00<b>", "34 \ufffd<b>"),
        (b"--api-key=abcdef123456", "--api-key=***"),
    ],
)
def test_it_reads_as_in_a_terminal(printed, text):
    assert shown(printed) == text


PIECES = [b"\n", b"\r", b"\x1b[31m", b"\x1b[2A", b"\x1b[K", b"\x1b]0;t\x07", "é…".encode(), b"ab"]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map(b"".join), st.integers(0, 100))
def test_it_does_not_matter_where_the_output_is_cut(printed, cut):
    assert shown(printed[:cut], printed[cut:]) == shown(printed)


@given(st.lists(st.binary(max_size=50)))
def test_no_output_leaves_a_steering_character(pieces):
    assert not re.search(r"[\0-\x08\x0b-\x1f]", shown(*pieces))


def test_a_flood_keeps_its_end_and_counts_the_rest():
    first, *lines = shown("\n".join(map(str, range(50_000))).encode()).split("\n")
    assert first == f"[{50_000 - MAX_LINES:,} earlier lines are left out.]"
    assert (len(lines), lines[-1]) == (MAX_LINES, "49999")
    assert shown(b"x" * 100_000, b"y" * 100_000) == "x" * MAX_COLUMNS + "…"
    assert len(shown((b"x" * 5000 + b"\n") * 500)) <= MAX_CHARACTERS
