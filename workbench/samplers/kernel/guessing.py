"""Guesses for what the command line left out. They are always shown to the user."""

import re
from collections.abc import Sequence

from workbench.core.errors import SettingError
from workbench.cuda.machine import CType
from workbench.cuda.source.outline import Definition, Outline

# The first that fits wins. Names are in lower case, with _ between their words.
_ARRAY_NAMES = {
    "state": r"state|rng|seed|generator|(^|_)(gens?|keys?|ctrs?|counters?)$",
    "mask": r"mask|legal|valid|allowed|avail",
    "scratch": r"scratch|cum|cdf|tmp|temp|work|buf|prefix",
    "log_std": r"log_?(std|sigma)",
    "mean": r"mean|(^|_)mu$",
    "log_probs": r"log_?p(rob)?s?($|_)",
    "logits": r"logit|score",
    "probs": r"prob|distr?|weight|policy|pmf|pdf|(^|_)(p|pi|w)$",
    "actions": r"act|out|sample|result|choice|chosen|ind(ex|ices)|idx|pick|(^|_)a$",
}
_NUMBER_NAMES = {
    "seed": r"seed|(^|_)key$",
    "offset": r"offset",
    "step": r"step|iter|counter|tick|round|call|epoch|frame|launch|^(t|it|ctr)$",
    "1": r"temp|^tau$|^beta$",
    "0": r"argmax|greedy|determin",
    "threads": r"total|thread|row|batch|sample",
    "k": r"act|class|categor|choice|vocab|col|width|bin|dim|option|outcome|(^|_)(k|na|v|d)$|^[ac]$",
    "agents": r"agent|per_env",
    "envs": r"env|world",
    "threads ": r"count|size|len|num|^(n|b|m)$",
}
_NOISE_NAMES = r"(?i)rand|uniform|noise|gumbel|^us?$"


def guess_roles(
    kernel: str, names: Sequence[str], types: Sequence[CType], setting: str
) -> list[str]:
    roles = [_by_name(name, type) for name, type in zip(names, types, strict=False)]
    if "log_probs" in roles and not {"probs", "logits", "mean"} & set(roles):
        roles[roles.index("log_probs")] = "logits"
    for kinds, wanted in (("f", ["probs", "logits", "mean"]), ("iu", ["actions"])):
        open_ = [
            n for n, t in enumerate(types) if not roles[n] and t.is_pointer and t.kind in kinds
        ]
        if len(open_) == 1 and setting == "args" and not set(wanted) & set(roles):
            roles[open_[0]] = wanted[0]
    if roles.count("threads") == 2 and "k" not in roles and setting == "args":
        # Two plain sizes are rows and columns. A vague name, or else the later, is the columns.
        both = [at for at, role in enumerate(roles) if role == "threads"]
        vague = [at for at in both if not re.search(_NUMBER_NAMES["threads"], names[at].lower())]
        roles[(vague or both)[-1]] = "k"
    for at, (name, type) in enumerate(zip(names, types, strict=False)):
        # As scratch it would hold zeros, and a correct kernel would look frozen.
        if type.is_pointer and roles[at] in ("", "scratch") and re.search(_NOISE_NAMES, name):
            roles[at] = ""
            raise SettingError(
                setting,
                f"'{name}' of {kernel} looks like random numbers from the host, which no role "
                "supplies. Audit a kernel that draws them and calls this code, or the Python "
                f"function that launches it. If it is something else: {_option(setting, roles)}",
            )
    if unknown := [name for name, role in zip(names, roles, strict=False) if not role]:
        raise SettingError(
            setting,
            f"cannot guess what '{unknown[0]}' of {kernel} is for. Name each parameter's role, or "
            f"give a number: {_option(setting, roles)}. An array that the audit can ignore is "
            "scratch.",
        )
    return roles


def lone_size(roles: Sequence[str]) -> str:
    """`envs` or `agents`, if that is all a kernel knows of the launch. It may count every row."""
    sizes = {"envs", "agents", "threads"} & set(roles)
    return sizes.pop() if len(sizes) == 1 and "threads" not in sizes else ""


def guess_kernel(outline: Outline) -> str:
    """The only one that is not for setting up, or else nothing."""
    kernels = outline.kernels
    others = [kernel for kernel in kernels if not _sets_up(kernel, outline)] or kernels
    return others[0].name if len(others) == 1 else ""


def guess_init(outline: Outline, kernel: Definition) -> str:
    if _reaches(kernel, outline, "curand_init"):
        return ""
    found = [k for k in outline.kernels if k is not kernel and _sets_up(k, outline)]
    return found[0].name if len(found) == 1 else ""


def _option(setting: str, roles: Sequence[str]) -> str:
    return f"--{setting.replace('_', '-')} {','.join(role or '?' for role in roles)}"


def _sets_up(kernel: Definition, outline: Outline) -> bool:
    draws = _reaches(kernel, outline, r"curand4?|curand_(uniform|normal)\w*")
    named = re.search(r"(?i)init|set_?up|seed", kernel.name)
    return not draws and bool(named or _reaches(kernel, outline, "curand_init"))


def _reaches(kernel: Definition, outline: Outline, pattern: str) -> bool:
    words = {word for found in outline.needed_by([kernel]) for word in found.words}
    return any(re.fullmatch(pattern, word) for word in words)


def _by_name(name: str, type: CType) -> str:
    if type.is_pointer and type.kind in "VOb":
        return "mask" if type.kind == "b" else "state"
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")
    for role, pattern in (_ARRAY_NAMES if type.is_pointer else _NUMBER_NAMES).items():
        needs_floats = role in ("log_std", "mean", "log_probs", "logits", "probs", "1")
        allows_floats = needs_floats or role in ("mask", "scratch", "actions")
        if re.search(pattern, words) and (allows_floats if type.kind == "f" else not needs_floats):
            return role.strip()
    return ""
