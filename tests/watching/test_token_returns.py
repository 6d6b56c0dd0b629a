"""Returns and advantages of token batches, recomputed in a script that has no environment."""

import linecache
from functools import partial

import pytest
import torch
from torch import nn

ANSWERS, TOKENS, WORDS = 12, 14, 6


def codes_and_lines(report):
    return [
        (f.evidence["formula"], linecache.getline(f.where.file, f.where.line).partition("# ")[2])
        for f in report.findings
        if f.code.startswith("rollout.")
    ]


def scored(table, text):
    return table(text[:, :-1]).log_softmax(-1).gather(2, text[:, 1:, None])[..., 0]


def ppo(fault):
    """Answers have tool output in the middle, padding at the end, and a score on the last token."""
    actor = nn.Embedding(WORDS, WORDS)
    critic = nn.Sequential(nn.Embedding(WORDS, 8), nn.Linear(8, 1))
    optimiser = torch.optim.SGD([*actor.parameters(), *critic.parameters()], 0.01)
    text, place = torch.randint(WORDS, (ANSWERS, TOKENS + 1)), torch.arange(TOKENS)
    length = torch.randint(9, TOKENS + 1, (ANSWERS, 1))
    unpadded = (place < length).float()
    real = unpadded * ((place < 4) | (place > 5))
    with torch.no_grad():
        old, v = scored(actor, text), critic(text[:, :-1])[..., 0]
        r = (place == length - 1) * (1 + torch.rand(ANSWERS, 1)) + 0.01 * old * real
        v = v if fault == "padding-leaks" else v * unpadded
        errors = r + nn.functional.pad(v[:, 1:], (0, 1)) - v  # padding-leaks
        columns, later = [], torch.zeros(ANSWERS)
        for t in range(TOKENS) if fault == "forwards" else reversed(range(TOKENS)):
            later = errors[:, t] + 0.95 * later  # forwards
            columns.append(later)
        advantages = torch.stack(columns if fault == "forwards" else columns[::-1], 1)
        returns = advantages if fault == "no-values-added" else advantages + v
        advantages = (advantages - advantages[real > 0].mean()) / advantages[real > 0].std()
    for rows in torch.randperm(ANSWERS).split(6):
        gain = (scored(actor, text[rows]) - old[rows]).exp() * advantages[rows]
        miss = critic(text[rows, :-1])[..., 0] - returns[rows]  # no-values-added
        optimiser.zero_grad()
        ((miss**2 - gain) * real[rows]).mean().backward()
        optimiser.step()


def reinforce(fault):
    actor = nn.Embedding(WORDS, WORDS)
    optimiser = torch.optim.SGD(actor.parameters(), 0.01)
    text, place = torch.randint(WORDS, (ANSWERS, TOKENS + 1)), torch.arange(TOKENS)
    length = torch.randint(9, TOKENS + 1, (ANSWERS, 1))
    real = ((place < length) & ((place < 4) | (place > 5))).float()
    r = (place == length - 1) * torch.rand(ANSWERS, 1)
    returns, later = torch.zeros_like(r), torch.zeros(ANSWERS)
    for t in reversed(range(TOKENS)):
        later = r[:, t] + later
        returns[:, t] = later
        if fault:
            later = later * real[:, t]  # mask-cuts
    (-scored(actor, text) * returns * real).mean().backward()
    optimiser.step()


def grpo(fault, shape=(-1,)):
    actor = nn.Embedding(WORDS, WORDS)
    optimiser = torch.optim.SGD(actor.parameters(), 0.01)
    text = torch.randint(WORDS, (ANSWERS, TOKENS + 1))
    groups = text.float().mean(1).view(3, 4)
    relative = (groups - groups.mean(1, keepdim=True)) / groups.std(1, keepdim=True)
    weights = (relative.T if fault else relative).reshape(shape)  # misordered
    (-scored(actor, text) * weights.view(-1, 1)).mean().backward()
    optimiser.step()


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        *((ppo, fault) for fault in ("padding-leaks", "forwards", "no-values-added")),
        (reinforce, "mask-cuts"),
        (grpo, "misordered"),
        (partial(grpo, shape=(-1, 1)), "misordered"),
    ],
)
def test_a_slip_is_named_at_its_line(watched, script, fault):
    assert codes_and_lines(watched(script, fault)) == [(fault, f"{fault}\n")]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (ppo, "GAE advantages with γ = 1 and λ = 0.95"),
        (reinforce, "discounted returns with γ = 1"),
        (grpo, "its group of 4"),
        (partial(grpo, shape=(-1, 1)), "its group of 4"),
    ],
)
def test_the_healthy_twin_is_understood(watched, script, words):
    report = watched(script, None)
    assert not codes_and_lines(report)
    assert "rollout.returns" in report.checked
    assert words in report.data["learning"]["advantages"]["words"]


def with_kl(form):
    actor, reference = nn.Embedding(WORDS, WORDS), nn.Embedding(WORDS, WORDS)
    optimiser = torch.optim.SGD(actor.parameters(), 0.01)
    prompts, score = torch.randint(WORDS, (ANSWERS,)), torch.rand(ANSWERS)
    with torch.no_grad():
        text = actor(prompts).softmax(-1).multinomial(TOKENS + 1, replacement=True)
        old, other = scored(actor, text), scored(reference, text)
        gap = other - old if form == "swapped" else old - other  # swapped
        gap = gap.exp() - 1 - gap if form == "never negative" else gap
        r = gap * (0.05 if form in ("added", "cost") else -0.05)  # added
        r[:, -1] += -score if form == "cost" else score
        total = r.sum(1)
        weights = (total - total.mean()) / total.std()
    gain = (scored(actor, text) * weights[:, None]).mean()
    (gain if form == "cost" else -gain).backward()
    optimiser.step()


@pytest.mark.parametrize("form", ["added", "swapped", "subtracted", "cost", "never negative"])
def test_a_kl_term_in_the_rewards(watched, form):
    found = [f for f in watched(with_kl, form).findings if f.code == "policy.bonus"]
    lines = [linecache.getline(f.where.file, f.where.line).partition("# ")[2] for f in found]
    assert lines == [f"{form}\n"] * (form in ("added", "swapped"))
    assert all("rises by 0.05" in f.message for f in found)
