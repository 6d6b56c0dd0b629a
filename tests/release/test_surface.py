from tests.release.surface import PINNED, is_shown, surface

RELEASED = set(PINNED.read_text().splitlines())


def test_nothing_that_the_manual_promised_has_gone_or_changed():
    """Programs rely on each line. Mend the code, not the list."""
    assert RELEASED - surface() == set()


def test_the_list_has_just_what_the_manual_shows():
    """`make reference` adds what is new. What is pinned must stay in the manual."""
    assert set(filter(is_shown, surface())) == RELEASED
