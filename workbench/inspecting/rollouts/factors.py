"""The γ and λ that a rollout is judged by: those that were asked for, or else those it stores."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.core.errors import InputError
from workbench.core.findings import Finding
from workbench.formats.contents import words_of
from workbench.inspecting.rollouts.arrays import as_array

# Without spaces or underscores. Of two stored names for one factor, the earlier wins.
_SPELLINGS = {
    "gamma": "gamma γ gaegamma discountfactor discountrate rewarddiscount discounting discount",
    "gae_lambda": "gaelambda lambdagae gaelam lamgae gaelmbda gaeλ tdlambda tracedecay "
    "lambda λ lam lmbda lambd lamda lmbd",
}
_FACTORS = {name: factor for factor, names in _SPELLINGS.items() for name in names.split()}
_RANKS = {name: rank for rank, name in enumerate(_FACTORS)}


def factor_of(name: str) -> str | None:
    """Returns `gae_lambda` for `config/gaeLambda`, `gamma` for `args.discount`, and so on."""
    return _FACTORS.get(_leaf(name))


def _leaf(name: str) -> str:
    leaf = name.replace(".", "/").rpartition("/")[2].lower()
    return "".join(letter for letter in leaf if letter.isalpha())


def choose_factors(
    stored: Mapping[str, Any], stated: Mapping[str, Any]
) -> tuple[dict[str, float], list[Finding]]:
    """Returns γ and λ where they are known, and a note on each stored value that is not used."""
    chosen: dict[str, tuple[float, str]] = {}
    notes = []
    for source in (stated, stored):
        names = (name for name, value in source.items() if factor_of(name) and value is not None)
        for name in sorted(names, key=lambda name: _RANKS[_leaf(name)]):
            factor = _FACTORS[_leaf(name)]
            if "discount" in words_of(name)[-1:] and _is_per_step(source[name]):
                continue
            try:
                value = _fraction(name, source[name])
            except InputError as error:
                if source is stated or (name == factor and factor not in chosen):
                    raise
                notes.append(_note(f"The stored {name} is not used: {error}", name))
                continue
            label = f"the {'given' if source is stated else 'stored'} {name} = {value:.6g}"
            used, its_label = chosen.setdefault(factor, (value, label))
            if not math.isclose(used, value, abs_tol=1e-6):
                notes.append(_note(f"The rollout is judged by {its_label}, not {label}.", name))
    return {factor: value for factor, (value, _) in chosen.items()}, notes


def _is_per_step(discount: Any) -> bool:
    """dm_env's `discount` is 1 at each step, and 0 where an episode terminates."""
    return not isinstance(discount, str) and as_array(discount).size > 1


def _fraction(name: str, value: Any) -> float:
    try:
        distinct = np.unique(as_array(value).astype(np.float64)).tolist()
    except (TypeError, ValueError):
        raise InputError(f"{name} must be one number from 0 to 1, not {value!r:.40}.") from None
    if len(distinct) != 1 or not 0 <= distinct[0] <= 1:
        raise InputError(f"{name} must be one number from 0 to 1, not {distinct[:5]}.")
    return float(distinct[0])


def _note(message: str, name: str) -> Finding:
    return Finding("rollout.formula", "note", message, evidence={"unused": name})
