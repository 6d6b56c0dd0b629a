"""Draws: against the distribution that scores them, against a greedy choice, and against chance."""

import copy
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Categorical, Normal

from tests.watching.parts import blamed, mlp, serious
from workbench.watching.rules.distributions.checks import NOISE
from workbench.watching.rules.sampling.tally import BURST, Tally
from workbench.watching.sites import Site

ANSWERS, LENGTH = 12, 5


def only(report, code, mark):
    (finding,) = [f for f in report.findings if f.severity != "note"]
    assert (finding.code, mark in blamed(finding).partition("# ")[2].split()) == (code, True)
    return finding


def descend(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


class Writer(nn.Module):
    def __init__(self, words, dropout):
        super().__init__()
        self.embed, self.memory = nn.Embedding(words, 8), nn.GRU(8, 8, batch_first=True)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(8, words)

    def forward(self, text):
        return 4 * self.head(self.dropout(self.memory(self.embed(text))[0]))  # dropout


def next_token(logits, form):
    if form == "greedy":
        return logits.argmax(-1, keepdim=True)  # greedy
    if form == "gumbel":
        return (logits - (-torch.rand_like(logits).log()).log()).argmax(-1, keepdim=True)
    if form == "top-k":
        logits = logits.masked_fill(logits < logits.topk(3).values[:, -1:], -torch.inf)
    if form == "mask":
        logits[:, ::2] = -torch.inf
    if form == "mixture":
        return torch.multinomial(0.8 * logits.softmax(-1) + 0.2 / logits.shape[-1], 1)
    return torch.multinomial(logits.softmax(-1), 1)


def write(form="", drawn_at=0.7, scored_at=0.7, words=9):
    """REINFORCE on shuffled answers, whose last two tokens may be padding."""
    model = Writer(words, 0.3 if form in ("dropout", "train") else 0.0)
    if form == "train":
        model.train()  # train
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    text, drawn = torch.randint(1, words, (ANSWERS, 1)), []
    with torch.no_grad(), torch.autocast("cpu", enabled=form == "bfloat16"):
        for place in range(LENGTH):
            logits = model(text)[:, -1].float() / drawn_at
            token = next_token(logits, form)
            drawn.append(logits.log_softmax(-1).gather(1, token))
            is_padding = form in ("padding", "padding masked") and place >= LENGTH - 2
            is_padding |= form == "forced end" and place == LENGTH - 1
            text = torch.cat([text, token * (not is_padding)], 1)
    order = torch.randperm(ANSWERS)
    text, gains = text[order], torch.linspace(-1, 1, ANSWERS)[:, None]
    logits = model(text)
    logits = logits[:, 1:] if form == "shift" else logits[:, :-1]  # shift
    logits = logits / scored_at if scored_at != 1 else logits  # scaled
    scores = logits.log_softmax(-1).gather(2, text[:, 1:, None])[..., 0]  # temperature mask
    if form == "importance weight":
        gains = gains * (scores.detach() - torch.cat(drawn, 1)[order]).exp()
    losses = -scores if form == "imitation" else -scores * gains
    losses = losses * (text[:, 1:] > 0) if form == "padding masked" else losses
    descend(optimiser, losses.mean())  # padding


@pytest.mark.parametrize("form", ["", "gumbel", "top-k", "bfloat16"])
def test_a_temperature_that_only_draws_is_fitted(watched, form):
    finding = only(watched(write, form, 0.5, 1), "policy.scoring", "temperature")
    assert finding.evidence["drawn_temperature"] == pytest.approx(0.5, rel=0.02)


def test_a_temperature_that_only_scores_is_blamed_on_its_line_in_a_large_vocabulary(watched):
    finding = only(watched(write, "", 1, 2, 40_000), "policy.scoring", "scaled")
    assert (finding.severity, finding.evidence["scored_temperature"]) == ("error", 2)


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        *((fault, "policy.scoring") for fault in ("shift", "mask", "dropout")),
        ("padding", "data.unreal"),
        ("greedy", "acting.greedy"),
    ],
)
def test_a_fault_of_tokens_is_blamed_on_its_line(watched, fault, code):
    assert only(watched(write, fault), code, fault).evidence["slip"] == fault


def test_an_end_token_that_is_forced_at_the_limit_is_no_padding(watched):
    assert serious(watched(write, "forced end")) == []


def test_dropout_is_blamed_on_the_line_that_switched_it_on(watched):
    assert only(watched(write, "train"), "policy.scoring", "train").evidence["slip"] == "dropout"


@pytest.mark.parametrize("form", ["", "gumbel", "bfloat16", "padding masked"])
def test_tokens_that_are_scored_as_drawn_are_checked(watched, form):
    report = watched(write, form)
    assert serious(report) == []
    assert {"policy.scoring", "acting.greedy"} <= set(report.checked)


@pytest.mark.parametrize(
    "design", [("top-k",), ("mixture",), ("importance weight", 0.5, 1), ("imitation", 0.5, 1)]
)
def test_a_difference_by_design_is_not_accused(watched, design):
    assert serious(watched(write, *design)) == []


class Targets(gym.Env):
    """Each of several players sees a point, and is paid for an action near its first number."""

    num_envs = 8

    def reset(self, *, seed=None, options=None):
        self.points = np.random.randn(self.num_envs, 3).astype(np.float32)
        return self.points, {}

    def step(self, action):
        pay = -np.abs(np.reshape(action, (self.num_envs, -1))[:, 0] - self.points[:, 0])
        ended = np.ones(self.num_envs, bool)
        return self.reset()[0], pay, ended, ~ended, {}


def play(act, score, outputs=3, rollouts=3, steps=12, evaluate=None, keep=np.array, send=np.array):
    env, policy = Targets(), mlp(3, outputs)
    optimiser = torch.optim.SGD(policy.parameters(), 0.01)
    seen = env.reset()[0]
    for _ in range(rollouts):
        for _ in range(steps if evaluate else 0):
            seen = env.step(evaluate(policy(torch.tensor(seen)).detach()))[0]
        rows = []
        for _ in range(steps):
            with torch.no_grad():
                action = act(policy(torch.tensor(seen)))
            following, pay, *_ = env.step(send(action))  # step
            rows.append((seen, keep(action), pay))  # store
            seen = following
        points, actions, pay = (torch.tensor(np.concatenate(p)) for p in zip(*rows, strict=True))
        scores = score(policy(points), actions)
        descend(optimiser, -(scores * (pay - pay.mean()).float()).mean())


def categorical(logits, actions):
    return Categorical(logits=logits).log_prob(actions)


def gaussian(mean, actions):
    return Normal(mean, 0.5).log_prob(actions).sum(-1)


def gaussian_by_hand(mean, actions):
    return (-0.5 * ((actions - mean) / 0.5) ** 2).sum(-1)


def by_torch(logits):
    return Categorical(logits=logits).sample().numpy()


def by_numpy(logits, temperature=1):
    probs = (logits / temperature).double().softmax(-1).numpy()  # hot
    return np.array([np.random.choice(len(row), p=row) for row in probs])


def numpy_argmax(logits):
    probs = logits.softmax(-1).numpy()
    return probs.argmax(1)  # greedy


def the_mean(mean):
    policy = Normal(mean, 0.5)
    action = policy.mean  # greedy
    return action.numpy()


def with_noise(mean, deviation=0.5):
    return (mean + deviation * torch.randn_like(mean)).numpy()  # variance


def with_a_variance(mean):
    policy = Normal(mean, torch.full((3,), 0.25))  # variance
    return policy.sample().numpy()


def one_uniform(logits):
    return (logits.softmax(-1).numpy().cumsum(1) < np.random.rand()).sum(1).clip(max=2)


def seeded_again(logits):
    torch.manual_seed(1)
    return Categorical(logits=logits).sample().numpy()  # again


@pytest.mark.parametrize(
    ("act", "score", "code", "mark"),
    [
        (lambda logits: by_numpy(logits, 2), categorical, "policy.scoring", "hot"),
        (lambda mean: with_noise(mean, 0.25), gaussian_by_hand, "policy.scoring", "variance"),
        (with_a_variance, gaussian, "policy.scoring", "variance"),
        (numpy_argmax, categorical, "acting.greedy", "greedy"),
        (the_mean, gaussian, "acting.greedy", "greedy"),
        (one_uniform, categorical, "acting.draws", "step"),
        (seeded_again, categorical, "acting.draws", "again"),
    ],
)
def test_a_fault_of_acting_is_blamed_on_its_line(watched, act, score, code, mark):
    only(watched(play, act, score), code, mark)


@pytest.mark.parametrize(
    ("act", "score", "evaluate"),
    [
        (by_torch, categorical, lambda logits: logits.argmax(1).numpy()),
        (by_numpy, categorical, None),
        (with_noise, gaussian_by_hand, torch.Tensor.numpy),
        (lambda mean: Normal(mean, 0.5).sample().numpy(), gaussian, None),
    ],
)
def test_healthy_draws_are_checked_and_described(watched, act, score, evaluate):
    report = watched(lambda: play(act, score, evaluate=evaluate))
    assert report.findings == []
    assert {"policy.scoring", "acting.greedy", "acting.draws"} <= set(report.checked)
    said = report.data["learning"]["sampling"]
    assert (said["draws"], said["evidence"] < 1) == (3 * 12 * 8, True)
    assert sum(said["plot"]["counts"]) == pytest.approx(sum(said["plot"]["expected"]), rel=1e-3)


@pytest.mark.parametrize(
    ("keep", "slip", "severity"),
    [
        (lambda action: 2 * np.tanh(action), "squashed", "error"),
        (lambda action: 3 * action + 1, "scaled", "error"),
        (lambda action: action.clip(-0.6, 0.6), "clipped", "warning"),
    ],
)
def test_a_changed_action_is_blamed_on_its_store(watched, keep, slip, severity):
    report = watched(lambda: play(with_noise, gaussian, keep=keep, send=keep))
    finding = only(report, "policy.scoring", "store")
    assert (finding.evidence["slip"], finding.severity) == (slip, severity)


def test_only_the_environments_copy_may_be_squashed(watched):
    assert serious(watched(lambda: play(with_noise, gaussian, send=np.tanh))) == []


def test_a_mean_that_is_squashed_for_the_step_is_blamed_where_it_is_chosen(watched):
    only(watched(lambda: play(the_mean, gaussian, send=np.tanh)), "acting.greedy", "greedy")


def test_noise_that_numpy_shares_is_blamed_on_its_draw(watched):
    def explore():
        env, actor = Targets(), mlp(3, 2)
        optimiser, seen = torch.optim.SGD(actor.parameters(), 0.01), env.reset()[0]
        for _ in range(30):
            action = actor(torch.tensor(seen)).detach().numpy()
            noise = np.random.normal(0, 0.1, 2)  # draw
            seen = env.step(action + noise)[0]
            descend(optimiser, actor(torch.tensor(seen)).square().mean())

    only(watched(explore), NOISE.code, "draw")


@pytest.mark.parametrize("given", [{"legal": torch.arange(6) % 2 == 0}, {"temperature": 0.5}])
def test_a_helper_that_both_passes_share_is_blamed_at_the_updates_call(watched, given):
    def train():
        policy, points = mlp(3, 6), torch.randn(32, 3)

        def law(legal=None, temperature=1.0):
            logits = policy(points) / temperature
            logits = logits if legal is None else logits.masked_fill(~legal, -1e8)
            return Categorical(logits=logits)

        actions = law(**given).sample()
        scores = law().log_prob(actions)  # call
        descend(torch.optim.SGD(policy.parameters(), 0.1), -(scores * torch.randn(32)).mean())

    only(watched(train), "policy.scoring", "call")


def test_greedy_evaluation_beside_numpys_draws_is_no_warning(watched):
    assert serious(watched(lambda: play(by_numpy, categorical, evaluate=numpy_argmax))) == []


def test_a_policy_that_has_become_deterministic_is_not_greedy(watched):
    report = watched(play, lambda x: by_numpy(1e4 * x), lambda x, a: categorical(1e4 * x, a))
    assert "acting.greedy" not in [finding.code for finding in report.findings]


def test_an_actor_that_lags_at_another_temperature_is_not_judged(watched):
    def train():
        policy = mlp(3, 4)
        actor, optimiser = copy.deepcopy(policy), torch.optim.SGD(policy.parameters(), 0.1)
        descend(optimiser, policy(torch.randn(8, 3)).square().mean())
        points = torch.randn(32, 3)
        actions = Categorical(logits=actor(points).detach() / 2).sample()
        descend(optimiser, -(categorical(policy(points), actions) * torch.randn(32)).mean())

    report = watched(train)
    assert (serious(report), "policy.scoring" in report.not_checked) == ([], True)


def test_dropout_in_a_pass_that_both_draws_and_scores_is_healthy(watched):
    def train():
        policy = mlp(3, 4, nn.Dropout(0.5))
        law = Categorical(logits=policy(torch.randn(32, 3)))
        loss = -(law.log_prob(law.sample()) * torch.randn(32)).mean()
        descend(torch.optim.SGD(policy.parameters(), 0.1), loss)

    report = watched(train)
    assert (serious(report), "policy.scoring" in report.checked) == ([], True)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 20), st.integers(2, 100), st.floats(0, 6), st.integers(0, 99))
def test_a_correct_sampler_stays_within_chance_whatever_its_rows(rows, actions, spread, seed):
    random, tally = torch.Generator().manual_seed(seed), Tally(Site(), rows, actions, True)
    for _ in range(3):
        for probs in (spread * torch.randn(BURST, rows, actions, generator=random)).softmax(-1):
            tally.add_discrete(probs, torch.multinomial(probs, 1, generator=random)[:, 0])
        tally.count(tally.take_waiting().numpy())
    figures = tally.figures()
    assert (tally.judge().alarm < 1, sum(figures["counts"])) == (True, 3 * BURST * tally.rows)
    assert np.abs(figures["correlations"]).max() < figures["correlation_bound"]
    assert np.abs(figures["worst_lags"]).max() < figures["lag_bound"]


def test_the_sequential_tests_do_not_load_scipy():
    script = "import sys, workbench.auditing.statistics.policy_draws; print('scipy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
