"""Masks keys, tokens and passwords in text that will be stored or shown.

A credential is known by its name: that of an argument, an environment variable, or whatever a
source line assigns a string to. Its value is masked beside that name, and also wherever else it
turns up, as in an exception's message.
"""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote

MASK = "***"

_SHORTEST = 6
"""A shorter value is masked only beside its name: elsewhere it would match ordinary text."""
_ENDINGS = "key|token|secret|password|passwd|passphrase|pass|pwd|credentials?|auth|authorization"
_CREDENTIAL = re.compile(
    rf"(?:^|_)(?:(?:api|access|auth|client|hf|private|secret|wandb)?(?:{_ENDINGS})"
    r"|[a-z]*(?:password|secret)|api_keys|access_key_id)_?\d*$"
)
# RL and language-model code is full of keys and tokens that unlock nothing.
_HARMLESS = re.compile(
    r"(?:^|_)(?:action|advantage|answer|bos|cache|cls|column|dict|done|end|eos|eot|first|goal"
    r"|group|image|in|index|info|input|label|last|loss|mask|max|metric|next|num|obs|observation"
    r"|out|output|pad|per|policy|prng|prompt|random|response|reward|rng|sep|sort|special|start"
    r"|state|stop|target|text|unk|value)s?_(?:key|token)_?\d*$"
    r"|(?:^|_)(?:backward|forward|first|last|multi|one|per|second|single|two)_pass$"
    r"|^(?:pass|pwd)$|^(?:no|use|disable)_"
)
_CERTAIN = re.compile(
    "access|api|auth|client|credential|hf|hub|licen[cs]e|pass|private|pwd|secret|wandb",
    re.IGNORECASE,
)
_EVERYDAY_WORDS = re.compile(r"(?:[a-z]{1,12}(?:[_/. ]|$)){1,4}|[<\[].*[>\]]")

_NAME = rf"(?<![\w.-])(?P<name>[\w.-]{{0,60}}?(?:{_ENDINGS}|keys|key_id)_?\d{{0,3}})"
_QUOTED = r"""[bfru]{0,2}(?P<quote>"{3}|'{3}|["'])(?P<value>[^\n]+?)(?:(?P=quote)|$)"""
_WRAPPED = r"(?:\((?![^\n)]*,)\s*)?"
_IN_CODE = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        # api_key = "…", api_key: str = "…", {"token": "…"}, environ["HF_TOKEN"] = "…"
        rf"""{_NAME}(?:["']\]?)?[ \t]*(?::[\w \[\]|]{{1,30}}=|==?|:)\s*{_WRAPPED}{_QUOTED}""",
        # auth=("me", "…"), HTTPBasicAuth("me", "…")
        rf"""{_NAME}\s*=?\s*\(\s*(?:["'][^"'\n]*["']|[\w.]+)\s*,\s*{_QUOTED}""",
        # getenv("HF_TOKEN", "…"), environ.get("HF_TOKEN") or "…", ["--token", "…"]
        rf"""(?:(?<=\(["'])|(?<=["'])(?=--)){_NAME}["'](?:,|\)\s*or)\s*(?!["']-){_QUOTED}""",
        # add_argument("--token", type=str, default="…")
        rf"""(?<=["'])(?=--){_NAME}["'][^()]{{0,200}}?default\s*=\s*{_QUOTED}""",
        # --token "…"
        rf"(?=--){_NAME} {_QUOTED}",
    )
]
_UNQUOTED = re.compile(
    rf"{_NAME}(?P<gap>=|: | )(?P<value>[^\s\"'`&,;()\[\]{{}}=-][^\s\"'`&,;()\[\]{{}}]*)"
    r"(?![^\s\"'`&,;)\]{}])",  # The whole word, unless it is called or indexed.
    re.IGNORECASE,
)
_RECOGNISABLE = re.compile(
    r"(?:://[^\s/:@]{0,100}:(?=[^\s/@]+@)|\bBearer (?=[\w.~+/-]{8})"
    r"|(?<![\w-])(?=(?:hf_|sk-|gh[opsu]_|github_pat_|wandb_v1_)[\w-]{30}|AKIA[A-Z0-9]{16}))"
    r"(?P<value>[^\s\"'@]+)"
)
# In one word of a command line: --token=X, logger.token=X, token:X, --set=token=X.
_ASSIGNMENT = re.compile(r"(?:^|(?<=[=,]))(?=(?P<name>[-+~\w./]+)[=:](?P<value>.+))", re.DOTALL)
# A word whose value is the next one: --token X, or WANDB.TOKEN X as yacs takes it.
_OPTION = re.compile(r"-[\w.-]+|\w+[._][\w.]+")
_MENTION = re.compile(_ENDINGS, re.IGNORECASE)
# What programs act on. A password that is also an everyday word must not spoil a path or a code.
_STRUCTURAL = frozenset(["file", "code", "severity", "role", "stage", "run", "recorder", "state"])

_seen_in_sources: set[str] = set()


@lru_cache(maxsize=4096)
def names_a_credential(name: str) -> bool:
    """True for `--wandb-key`, `HF_TOKEN` or `logger.apiKey`, but not `obs_key` or `max_tokens`."""
    words = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").lower()
    return bool(_CREDENTIAL.search(words)) and not _HARMLESS.search(words)


def mask_arguments(arguments: Sequence[str]) -> list[str]:
    """A command line without the values of `--token X`, `--token=X` and `logger.token=X`."""
    # Each value runs to the end of its word, so the first in a word covers any other.
    values = {at: value for at, _, value in reversed([*_values_in_arguments(arguments)])}
    known = _known_values()
    return [
        word.removesuffix(values[at]) + MASK if at in values else _mask(word, known)
        for at, word in enumerate(arguments)
    ]


@lru_cache(maxsize=64)
def remember_source(source: str) -> None:
    """From now on, the credentials that this source code spells out are masked in any text."""
    _seen_in_sources.update(source[start:end] for start, end in _beside_names(source))


def mask(text: str) -> str:
    """The text with each credential replaced by `MASK`."""
    return _mask(text, _known_values())


def masked(data: Any) -> Any:
    """Dictionaries and lists with each text masked. Keys, numbers and arrays stay as they are."""
    known = _known_values()

    def walk(value: Any, name: object = "") -> Any:
        if name in _STRUCTURAL:
            return value
        if isinstance(value, str):
            return _mask(value, known)
        if type(value) is dict:
            return {key: walk(item, key) for key, item in value.items()}
        if name == "arguments" and type(value) is list and all(type(w) is str for w in value):
            return mask_arguments(value)
        return type(value)(map(walk, value)) if type(value) in (list, tuple) else value

    return walk(data)


def _mask(text: str, known: re.Pattern[str]) -> str:
    spans = [*_beside_names(text), *(found.span() for found in known.finditer(text))]
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _beside_names(text: str) -> Iterator[tuple[int, int]]:
    """Where the text itself marks something as a credential."""
    yield from (found.span("value") for found in _RECOGNISABLE.finditer(text))
    if not _MENTION.search(text):
        return
    for found in (found for pattern in _IN_CODE for found in pattern.finditer(text)):
        if _is_credential(found["name"], found["value"]):
            yield found.span("value")
    for found in _UNQUOTED.finditer(text):
        # Without quotes it may be code or prose: `token=args.token`, "--token is required".
        name, value = found["name"], found["value"]
        random = len(value) >= 8 and re.search(r"\d", value) and re.search("[a-zA-Z]", value)
        is_flag = name.startswith("--")
        if names_a_credential(name) and (
            (is_flag and (found["gap"] == "=" or not re.fullmatch(r"[a-z]{1,3}|\w+[:.]", value)))
            or (random and found["gap"] != " ")
        ):
            yield found.span("value")


def _is_credential(name: str, value: str) -> bool:
    """A vague name with an everyday value is a dictionary's key, as in `agent_key="agents"`."""
    vague = not _CERTAIN.search(f"{name} {value}") and _EVERYDAY_WORDS.fullmatch(value)
    return names_a_credential(name) and not vague


def _values_in_arguments(arguments: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    """The position, name and value of each that is named like a credential."""
    for at, word in enumerate(arguments):
        for found in _ASSIGNMENT.finditer(word):
            if names_a_credential(found["name"]):
                yield at, found["name"], found["value"]
        following = arguments[at + 1] if at + 1 < len(arguments) else ""
        if _OPTION.fullmatch(word) and names_a_credential(word) and following[:2] not in ("", "--"):
            yield at + 1, word, following


def _known_values() -> re.Pattern[str]:
    """Matches this process's credentials. A script may set them as it runs, so they are reread."""
    named = [(name, os.getenv(name, "")) for name in list(os.environ) if names_a_credential(name)]
    named += [found[1:] for found in _values_in_arguments([*sys.orig_argv, *map(str, sys.argv)])]
    values = {value for name, value in named if _is_credential(name, value)}
    return _pattern_of(frozenset(values | _seen_in_sources))


@lru_cache(maxsize=8)
def _pattern_of(values: frozenset[str]) -> re.Pattern[str]:
    """Matches each value, also as Python, JSON or a URL would escape it."""
    spellings = {
        spelling
        for value in values
        if len(value) >= _SHORTEST
        for spelling in (
            *(value, value.strip("'\""), repr(value)[1:-1], json.dumps(value)[1:-1]),
            quote(value, safe="", errors="replace"),
        )
    }
    long = sorted((text for text in spellings if len(text) >= _SHORTEST), key=len, reverse=True)
    # An everyday word is masked only where it stands alone.
    parts = [rf"\b{v}\b" if v.isalpha() else re.escape(v) for v in long if not v.isspace()]
    return re.compile("|".join(parts) or "(?!)")
