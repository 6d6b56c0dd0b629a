"""Ways to damage an input: its bytes, its words, or the values that it was written from."""

import gzip
import io
import json
import re
import struct
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from workbench.formats.readers.tfrecord import framed

_WHOLE = (0, 1, 2, 3, 7, 8, 64, 127, 128, 255, 65535, 10**6, 2**31 - 1, 2**31, 2**32 - 1, 2**40)
_WHOLE += (2**63 - 1, 2**63, 2**64 - 1, -1, -2, -(2**31))
_NUMBERS = (
    *map(str, _WHOLE),
    *("nan", "-inf", "1e999", "1e308", "-1e308", "1e-999", "1e-320", "-0", "0x", "0x1f", "1,5"),
    *("1.000", "1,000", "1_0", "1/0", "5%", "²", "٣", "½", "1e", ".", "9" * 400, "9" * 5000),
)
_WORDS = (
    *"\n \t,;|\"'\\#:=-*&!%/{}[]()<>$\0\r",
    *("\n\n", "\ufeff", "\u2028", "é", "İ", "\\ud800", "```", "---", "...", "null", "true", "[/b]"),
    *("step", "value", "tag", "loss", "reward", "env", "gamma", "{k}", "~x"),
)
_VALUES = (
    *_WHOLE,
    *(None, True, "", "x", "nan", "\ud800", "\0", "[/b]", "~x", "x" * 5000, 0.5, 10**400),
    *(1e308, -1e308, float("nan"), float("inf"), [], {}, [[]], [None], [1, [2]], ["x"], {"x": 1}),
)
_DTYPES = ("f2", "f4", "f8", ">f4", "g", "i1", "u1", "i8", "u8", ">i4", "?", "c8", "S3", "U2")
_DTYPES += ("M8[s]", [("a", "f4"), ("b", "i2", (2,))], [("a", "f4", (0,))])
_NAMES = (
    *("observations/a", "next_observations", "actions", "rewards", "dones", "timeouts", "masks"),
    *("episode_ids", "steps", "discounts", "time_diffs", "action_count", "log_probs", "metrics/a"),
    *("next_actions", "episode_starts", "values", "returns", "advantages", "last_values", "gamma"),
    *("next_values", "last_dones", "timesteps", "results", "logits", "mask", "step_type", "é"),
)


def damage_bytes(chance, content):
    data = bytearray(content)
    for _ in range(chance.choice((1, 1, 2, 4))):
        # Headers are short, and stand among zeros.
        at = chance.randrange(chance.choice((len(data), len(data), min(len(data), 128))) or 1)
        for _ in range(chance.choice((0, 20, 20))):
            if any(data[max(0, at - 1) : at + 2]):
                break
            at = chance.randrange(len(data) or 1)
        width, other = chance.choice((1, 2, 4, 8)), chance.randrange(len(data) or 1)
        match chance.randrange(10):
            case 0 | 1 | 2:
                data[at : at + 1] = [byte ^ 1 << chance.randrange(8) for byte in data[at : at + 1]]
            case 3 | 4 | 5:
                at -= at % width
                number = chance.choice(_WHOLE) % 256**width
                data[at : at + width] = number.to_bytes(width, "little")
            case 6:
                data[at : at + width] = chance.randbytes(width)
            case 7 | 8:
                data[at : at + width] = data[other : other + width]
            case _:
                data[at : at + chance.choice((0, 1, len(data)))] = data[other:][: width - 1]
    return bytes(data)


def damage_text(chance, content):
    if chance.random() < 0.08:
        return damage_bytes(chance, content)
    words = re.findall(r"(?s)\d[\w.]*|\w+|.", content.decode("latin-1")) or [""]
    for _ in range(chance.choice((1, 1, 2, 3, 6))):
        at, other = chance.randrange(len(words)), chance.randrange(len(words))
        length = chance.choice((1, 1, 2, 4, 16))
        match chance.randrange(12):
            case 0 | 1 | 2:
                at = chance.choice([n for n, w in enumerate(words) if w[:1].isdigit()] or [at])
                words[at] = chance.choice(_NUMBERS).encode().decode("latin-1")
            case 3 | 4 | 5:
                word = chance.choice(_WORDS).encode().decode("latin-1")
                words[at] = word + words[at] * chance.randrange(2)
            case 6 | 7:
                words[at : at + length] = [""]
            case 8 | 9:
                words[at : at + chance.randrange(2)] = words[other : other + length]
            case 10:
                words = chance.choice((words[: at + 1], words[at:]))
            case _:  # A long run shows what is quadratic, and what recurses.
                piece = "".join(words[at : at + length])[:200] or " "
                words[at] = piece * (chance.choice((8, 8, 80, 2500, 45_000)) // len(piece)) + piece
    return "".join(words).encode("latin-1")


def change_json(chance, tree):
    """One value somewhere becomes another, goes, is repeated, or sinks a level."""
    if isinstance(tree, dict | list) and tree and chance.random() < 0.9:
        tree, key = (
            tree.copy(),
            chance.choice([*tree] if isinstance(tree, dict) else range(len(tree))),
        )
        if chance.random() < 0.12:
            del tree[key]
        else:
            tree[key] = change_json(chance, tree[key])
        return tree
    return chance.choice((*_VALUES, *[[tree], [tree, tree], {"step": tree}, str(tree)[:99]] * 3))


def change_arrays(chance, arrays):
    """One array, or each, gets another shape, type or values; or one gets another name."""
    arrays, name = dict(arrays), chance.choice(list(arrays))
    dtype = chance.choice(_DTYPES)
    odd = chance.choice((np.nan, np.inf, -np.inf, 0, 1, -1, 0.5, 1e308, -1e308, 1e-320, 2.0**62))
    place, length = chance.random(), chance.choice((0, 1, 2, 3))

    def planted(array):
        array = array.astype(chance.choice((array.dtype, float))).copy()
        array.flat[int(place * array.size) :: chance.choice((2, 10**9))] = odd
        return array

    change = chance.choice(
        (
            *(planted, planted, np.ravel, np.transpose, np.asfortranarray, np.zeros_like),
            lambda array: array.astype(dtype),
            lambda array: np.full(array.shape, odd),
            lambda array: array[:length],
            lambda array: array[:-1],
            lambda array: array[..., :length],
            lambda array: array[..., None].repeat(length, -1),
            lambda array: np.asarray(array.flat[0]),
            lambda array: array.reshape(-1, 2, *array.shape[1:]),
        )
    )
    match chance.randrange(8):
        case 0:
            arrays[chance.choice(_NAMES)] = arrays[name]
        case 1:
            arrays[chance.choice(_NAMES)] = arrays.pop(name)
        case 2:
            arrays = {key: change(array) if array.ndim else array for key, array in arrays.items()}
        case _:
            arrays[name] = change(arrays[name])
    return arrays


def damage_npy(chance, content):
    """Within the header's text, whose length is then put right."""
    end = content.find(b"\n")
    if chance.random() < 0.4 or not content.startswith(b"\x93NUMPY\1"):
        return damage_bytes(chance, content)
    header = damage_text(chance, content[10:end].rstrip())[:60_000] + b"\n"
    return content[:8] + struct.pack("<H", len(header)) + header + content[end + 1 :]


def damage_zip(chance, content):
    """Mostly within a member, under a right checksum."""
    if chance.random() < 0.25:
        return damage_bytes(chance, content)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = chance.choice([*members, *[name for name in members if name.endswith(".pkl")] * 30])
    members[name] = (damage_zip if name.endswith(".pth") else damage_npy)(chance, members[name])
    return zipped(members, chance.choice((zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)))


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            archive.writestr(zipfile.ZipInfo(name), member, method)
    return content.getvalue()


def damage_records(chance, content):
    """Mostly within a record, under right checksums."""
    records, at = [], 0
    while at < len(content):
        (length,) = struct.unpack_from("<Q", content, at)
        records.append(content[at + 12 : at + 12 + length])
        at += length + 16
    if records:
        at = chance.choice((0, chance.randrange(len(records))))
        records[at] = damage_bytes(chance, records[at])
    content = b"".join(map(framed, records))
    content = gzip.compress(content, mtime=0) if chance.random() < 0.3 else content
    return damage_bytes(chance, content) if chance.random() < 0.3 else content


def as_json(tree):
    return json.dumps(tree).encode()


@dataclass
class Seed:
    """A healthy input: `write(value)`. `change` alters the value, and `damage` what is written."""

    value: Any
    damage: Callable | None = damage_text
    write: Callable = lambda value: value.encode() if isinstance(value, str) else value
    change: Callable | None = None

    @cached_property
    def content(self):
        return self.write(self.value)

    def mutated(self, chance):
        while self.change and (not self.damage or chance.random() < 0.5):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    value = self.value
                    for _ in range(chance.choice((1, 1, 2, 3))):
                        value = self.change(chance, value)
                    return self.write(value)
            except Exception:  # The format, or its own writer, has no such thing.
                continue
        return self.damage(chance, self.content)
