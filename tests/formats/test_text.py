import numpy as np
import pytest

from workbench.formats.text import decode, looks_like_text

TEXTS = [
    *("", "1", "é", "€,£\n1,2\n", "°C,µs\n1,2", "1\xa0000;2\n", "x = '€ \u201ca\u201d –'\n"),
    *("γ,λ\n1,2\n", "损失,step\n1,2\n", "🚀 go", "\x1b[1m ä \x1b[0m", "█▏▎ 50%|███|\r" * 5),
    *("# coding: latin-1\nx = 'é'", "a+b-c = 1+AGE-", "step,é\n1,2\n" + "\0" * 99),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_texts_keep_their_characters(encoding):
    for text in TEXTS:
        for whole in (text, text + "\n", "1,2\n" * 5000 + text):
            if whole.encode(encoding, "replace").decode(encoding) == whole:
                assert decode(whole.encode(encoding)) == whole


def test_any_bytes_give_text():
    assert decode(b"a\x81\xe9") == "a\x81é"
    assert decode(b"\xfe\xff\0a\0\xe9") == "aé"


def test_text_is_told_from_numbers_wherever_its_head_ends():
    for text in ("损失,步数\n1,2\n" * 9, "50%|█████████|\r" * 9):
        assert all(looks_like_text(text.encode()[:-cut]) for cut in range(1, 20))
    values = np.random.default_rng(0).normal(size=500)
    for array in (values, values.astype("f2"), np.arange(65, 90), np.full(99, 255, "u1")):
        assert not looks_like_text(array.tobytes())
