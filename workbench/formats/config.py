"""Config files: a flat table of settings in TOML, JSON or YAML."""

import json
import sys
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from workbench.core.errors import InputError
from workbench.core.settings import setting_name
from workbench.formats.patterns import re
from workbench.formats.text import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_CONFIG_BYTES = 100_000

# YAML allows these, but PyYAML does not.
_TABS_AROUND_A_VALUE = re.compile(r"(?m)^[-\w \t]*+(?::[ \t]*+)?|(?<![ \t])[ \t]++(?=#|$)")


def read_config(path: Path) -> dict[str, Any]:
    """Reads the settings in a file, in the format that its suffix names."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"{path} needs a suffix that names its format: {', '.join(_FORMATS)}.")
    name, parse = _FORMATS[path.suffix.lower()]
    text = read_text(path, MAX_CONFIG_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty.")
    try:
        pairs = parse(re.sub(r"(?m)^```.*", "", text))  # A Markdown fence, pasted with it.
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).split())[:300]
        raise InputError(f"{path} is not valid {name}: {problem}{_look_alike(text)}") from error
    return _by_name(path, pairs)


def _look_alike(text: str) -> str:
    """Names a character that passes for a blank or a quote, since its error would not show it."""
    if not (found := re.search("[\u00a0\u200b\u202f\u2018\u2019\u201c\u201d]", text)):
        return ""
    line = text.count("\n", 0, found.start()) + 1
    return f". Line {line} has a {unicodedata.name(found[0]).lower()}; is that meant?"


Pairs = Iterable[tuple[Any, Any]]


def _json(text: str) -> Pairs:
    pairs = json.loads(re.sub(r"(?m)^ *(//|#).*", "", text), object_pairs_hook=tuple)
    if not isinstance(pairs, tuple):
        raise ValueError("expected an object of settings")
    return pairs


def _yaml(text: str) -> Pairs:
    text = _TABS_AROUND_A_VALUE.sub(lambda found: found[0].expandtabs(1), text)
    # Scalars stay text for the settings to convert: YAML itself reads 010 as 8, and 1e-3 as text.
    node = yaml.compose(text, yaml.BaseLoader)
    if not isinstance(node, yaml.MappingNode):
        raise ValueError("expected lines of the form `setting: value`")
    return [
        (_scalar(key), _scalar(value) if isinstance(value, yaml.ScalarNode) else {})
        for key, value in node.value
    ]


def _scalar(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError(f"line {node.start_mark.line + 1} does not name a setting")
    return str(node.value)


_FORMATS: dict[str, tuple[str, Callable[[str], Pairs]]] = {
    ".toml": ("TOML", lambda text: tomllib.loads(text).items()),
    ".json": ("JSON", _json),
    ".yaml": ("YAML", _yaml),
    ".yml": ("YAML", _yaml),
}


def _by_name(path: Path, pairs: Pairs) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if setting_name(key) in values:
            raise InputError(f"{path} sets {key} twice.")
        if isinstance(value, dict | list | tuple):
            raise InputError(f"{path}: {key} holds a group. Put each setting at the top level.")
        values[setting_name(key)] = value
    return values
