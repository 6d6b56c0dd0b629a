import numpy as np
import pytest
import randomgen

from tests import references
from workbench.cuda.devices import cpu_backend, random_words


def test_zero_key_and_counter_give_the_published_answer():
    assert random_words(cpu_backend(), 4) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_the_reference_gives_the_other_published_answers(counter, key, answer):
    assert references.philox(counter, key).tolist() == answer


@pytest.mark.parametrize(("seed", "launch"), [(0, 0), (7, 1), (2**64 - 1, 2**40 + 5), (2**32, 3)])
def test_words_agree_with_randomgen(seed, launch):
    # randomgen steps its counter before each block.
    before = ((launch << 64) - 1) % 2**128
    theirs = randomgen.Philox(key=seed, counter=before, number=4, width=32).random_raw(1001)
    assert random_words(cpu_backend(), 1001, seed, launch) == theirs.tolist()


@pytest.mark.parametrize("count", [0, 1, 31, 32, 33, 127, 128, 129, 200_003])
def test_words_agree_with_the_reference_at_every_size(count):
    assert np.array_equal(random_words(cpu_backend(), count, 5, 9), references.words(count, 5, 9))
