"""What a browser gives back is bounded, and never undoes what the page has just put."""

import pytest

from workbench.views.common.browser_store import (
    MAX_STORED_CHARACTERS,
    MAX_STORED_KEYS,
    BrowserStore,
)


def given(*entries):
    store = BrowserStore()
    store._stored.tags = [True, list(entries)]
    return store


@pytest.mark.parametrize(
    "text", ["{", "[" * 100_000, 7, None, "1" * (MAX_STORED_CHARACTERS + 1)], ids=range(5)
)
def test_a_damaged_value_is_none_and_spares_the_others(text):
    store = given(["damaged", text], "no pair", ["sound", "[1]"])
    assert (store.loaded, store.get("damaged"), store.get("sound")) == (True, None, [1])


def test_the_number_of_values_is_bounded():
    store = given(*([str(n), "1"] for n in range(MAX_STORED_KEYS + 1)))
    store.put("one more", 1)
    assert (store.get(str(MAX_STORED_KEYS)), store.get("one more"), store.works) == (
        None,
        None,
        False,
    )


def test_only_changes_are_sent_and_not_before_the_browser_has_answered():
    store = BrowserStore()
    store.put("a", 2)
    store.send()
    assert store._writes.tags[1] == []
    store._stored.tags = [True, [["a", "1"], ["b", "1"], ["c", "1"]]]
    store.put("b", 1)
    store.put("c", None)
    store.send()
    assert store._writes.tags[1] == [["a", "2"], ["c", None]]
