"""Samplers of tokens in several styles. Each fault is one edit of the healthy `SOURCE`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

USUAL = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05}

SOURCE = """
import torch

def keep_k(x):
    if not K:
        return x
    return x.masked_fill(x < x.topk(K).values[..., -1:], -torch.inf)

def keep_p(x):
    falling, order = x.sort(-1, descending=True)
    probs = falling.softmax(-1)
    cut = probs.cumsum(-1) - probs >= P
    return x.masked_fill(cut.scatter(-1, order, cut), -torch.inf) if P < 1 else x

def keep_min(x):
    probs = x.softmax(-1)
    return x.masked_fill(probs < MIN * probs.amax(-1, keepdim=True), -torch.inf)

def sample(logits):
    tempered = (logits.float() / T).log_softmax(-1)
    kept = keep_min(keep_p(keep_k(tempered)))
    probs = kept.softmax(-1)
    sums = probs.cumsum(-1)
    u = (1 - torch.rand(*logits.shape[:-1], 1)) * sums[..., -1:]
    tokens = (sums < u).sum(-1, keepdim=True)
    return tokens, kept.log_softmax(-1).gather(-1, tokens.clamp(max=logits.shape[-1] - 1))
"""


class Fault(NamedTuple):
    right: str
    wrong: str
    options: dict[str, float] = USUAL


_K, _P = {"temperature": 0.7, "top_k": 50}, {"top_p": 0.9}
FAULTS = {
    "temperature-ignored": Fault("float() / T", "float()"),
    "temperature-multiplied": Fault("float() / T", "float() * T"),
    "temperature-twice": Fault("float() / T", "float() / T / T"),
    "temperature": Fault("float() / T", "float() / 1.3", _P),
    "temperature-late": Fault("keep_k(tempered)))", "keep_k(tempered * T))) / T"),
    "top-k-ignored": Fault("keep_k(tempered)", "tempered"),
    "top-k-long": Fault("topk(K)", "topk(K + 1)", _K),
    "top-k-short": Fault("x < x.topk(K)", "x < x.topk(K - 1)", _K),
    "top-k": Fault("topk(K)", "topk(10)", _K),
    "top-p-ignored": Fault("keep_p(keep_k(tempered))", "keep_k(tempered)"),
    "top-p-short": Fault("- probs >= P", ">= P\n    cut[..., 0] = False"),
    "top-p-long": Fault(
        ">= P", ">= P\n    cut = cut.roll(1, -1) & (torch.arange(x.shape[-1]) > 0)"
    ),
    "min-p-ignored": Fault("keep_min(keep_p", "(keep_p"),
    "min-p-absolute": Fault("MIN * probs.amax(-1, keepdim=True)", "MIN", {"min_p": 0.05}),
    "unsorted": Fault("cut.scatter(-1, order, cut)", "cut", _P),
    "not-renormalised": Fault(
        "probs = kept.softmax(-1)\n    sums = probs.cumsum(-1)",
        "sums = (tempered.softmax(-1) * kept.isfinite()).cumsum(-1)\n    sums[..., -1] = 1",
        _P,
    ),
    "top-p-unscaled": Fault(
        "probs = falling.softmax(-1)\n    cut = probs.cumsum(-1) - probs >= P",
        "cut = falling.exp().flip(-1).cumsum(-1).flip(-1) <= 1 - P",
        {"top_k": 2, "top_p": 0.6},
    ),
    "offset": Fault("/ T).log_softmax(-1)", "/ T).exp().log()"),
}


def edited(options: dict[str, float], right: str = "", wrong: str = "") -> str:
    """Returns the healthy file for these options, with one edit."""
    assert not right or SOURCE.count(right) == 1
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    values = ", ".join(map(str, (neutral | options).values()))
    return f"T, K, P, MIN = {values}\n{SOURCE.replace(right, wrong)}"


def made(options: dict[str, float], right: str = "", wrong: str = "") -> Callable[..., Any]:
    names: dict[str, Any] = {}
    exec(edited(options, right, wrong), names)
    return names["sample"]


@functools.cache
def _processors(temperature: float, top_k: int, top_p: float, min_p: float) -> Any:
    from transformers.generation import logits_process as hf

    steps = [hf.TemperatureLogitsWarper(float(temperature))]
    steps += [hf.TopKLogitsWarper(top_k)] if top_k else []
    steps += [hf.TopPLogitsWarper(top_p)] if top_p < 1 else []
    return hf.LogitsProcessorList(steps + [hf.MinPLogitsWarper(min_p)] * (min_p > 0))


def hugging_face(logits, temperature=0.7, top_k=50, top_p=0.9, min_p=0.0):
    """As `generate` draws, but in the type of the logits."""
    scores = _processors(temperature, top_k, top_p, min_p)(None, logits.flatten(0, 1))
    return torch.multinomial(scores.softmax(-1), 1).view(logits.shape[:2])


def joint_numpy(probs, temperature=0.8, top_k=5, top_p=0.7):
    """Takes probabilities, and applies both filters to the whole row."""
    order = np.argsort(-probs, -1)
    weights = np.take_along_axis(probs, order, -1).astype(np.float64) ** (1 / temperature)
    weights /= weights.sum(-1, keepdims=True)
    keep = (weights.cumsum(-1) - weights < top_p) & (np.arange(probs.shape[-1]) < top_k)
    sums = (weights * keep).cumsum(-1)
    place = (sums > np.random.random((*probs.shape[:2], 1)) * sums[..., -1:]).argmax(-1)
    return np.take_along_axis(order, place[..., None], -1)
