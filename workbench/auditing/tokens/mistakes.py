"""The usual mistakes of a sampler of tokens, each as the filters that it really applies."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.auditing.tokens.filters import Filters, Slip

_DIVIDE = "Divide the logits by the temperature once, before any filter."
_KEEP_K = "Keep the tokens that are at least as likely as the k-th, counted from 1."
_NUCLEUS = "Keep a token if the likelier ones together have less than top-p."
_MIN_P = "Keep a token if its tempered probability is at least min-p times the largest."
_APPLY = "Draw from the filter's result, and check that the declared value is the one in use."


class Mistake(NamedTuple):
    """A cause that a finding can name. `words` follow "The draws fit"."""

    cause: str
    words: str
    fix: str
    filters: Filters


def usual_mistakes(right: Filters) -> Iterator[Mistake]:
    """Yields those that a sampler with these filters, in this order, could make."""

    def mistake(cause: str, words: str, fix: str, **changes: Any) -> Mistake:
        return Mistake(cause, words, fix, replace(right, **changes))

    heat, k = right.temperature, right.top_k
    if heat != 1:
        for cause, how, value in [
            ("ignored", "is ignored", 1),
            ("multiplied", "multiplies the logits", 1 / heat),
            ("twice", "is applied twice", heat**2),
        ]:
            words = f"a temperature that {how}"
            yield mistake(f"temperature-{cause}", words, _DIVIDE, temperature=value)
    if heat != 1 and (right.top_p < 1 or right.min_p):
        words = "a temperature that is applied after the truncation"
        yield mistake("temperature-late", words, _DIVIDE, slip=Slip.LATE_TEMPERATURE)
    if k:
        yield mistake("top-k-ignored", "a top-k that is ignored", _APPLY, top_k=0)
        words = f"a top-k that keeps one token too many, {k + 1:,}"
        yield mistake("top-k-long", words, _KEEP_K, top_k=k + 1)
    if k > 1:
        words = f"a top-k that keeps one token too few, {k - 1:,}"
        yield mistake("top-k-short", words, _KEEP_K, top_k=k - 1)
    if right.top_p < 1:
        yield mistake("top-p-ignored", "a top-p that is ignored", _APPLY, top_p=1)
        words = "a nucleus that drops the token that crosses top-p"
        yield mistake("top-p-short", words, _NUCLEUS, slip=Slip.SHORT_NUCLEUS)
        words = "a nucleus that keeps one token too many"
        yield mistake("top-p-long", words, _NUCLEUS, slip=Slip.LONG_NUCLEUS)
    if right.before_top_p:
        words = "a top-p that expects a total of 1 after another filter has removed some of it"
        fix = "Renormalise between the filters, or apply top-p first."
        yield mistake("top-p-unscaled", words, fix, slip=Slip.UNSCALED_NUCLEUS)
    if right.min_p:
        yield mistake("min-p-ignored", "a min-p that is ignored", _APPLY, min_p=0)
        words = "a min-p that is a probability itself, not a share of the largest"
        yield mistake("min-p-absolute", words, _MIN_P, slip=Slip.ABSOLUTE_MIN_P)
    if right.min_p and heat != 1 and right.top_p < 1:
        words = "a min-p that is applied before the temperature"
        yield mistake("min-p-early", words, _MIN_P, slip=Slip.EARLY_MIN_P)


def not_renormalised(right: Filters) -> Mistake:
    words = "a row that is not renormalised after the truncation, so one token gets what was cut"
    fix = "Divide by the sum of what is kept, or scale the uniform by it."
    return Mistake("not-renormalised", words, fix, replace(right, slip=Slip.UNSCALED_DRAW))


def other_temperature(right: Filters, temperature: float) -> Mistake:
    words = f"a temperature of {temperature:.3g}, not {right.temperature:g}"
    fix = f"{_DIVIDE} If it is meant, declare it with --temperature."
    return Mistake("temperature", words, fix, replace(right, temperature=temperature))


def other_top_k(found: Filters) -> Mistake:
    words = f"a top-k of about {found.top_k:,}" if found.top_k > 1 else "an argmax"
    return Mistake("top-k", words, "If that is meant, declare it with --top-k.", found)


def unsorted(right: Filters) -> Mistake:
    words = "places in the sorted row that are taken for tokens"
    fix = "Map the drawn place, or the filter's mask, back through the indices of the sort."
    return Mistake("unsorted", words, fix, right)
