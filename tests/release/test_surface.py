from pathlib import Path

from tests.release.surface import surface

RELEASED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def test_nothing_that_was_released_has_gone_or_changed():
    """Programs rely on each line. Mend the code, not the list."""
    assert RELEASED - set(surface()) == set()


def test_what_is_new_is_public_on_purpose():
    """To promise it for ever, add its line to surface.txt."""
    assert set(surface()) - RELEASED == set()
