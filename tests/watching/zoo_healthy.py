"""Sound scripts that look suspicious. None may get an error or a warning."""

import copy
import math

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.distributions import Categorical, Normal
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import workbench
from tests.watching.parts import fit, mlp

CASES = {}
B = 8


def case(function):
    CASES[function.__name__] = function
    return function


def from_outputs(loss_of, width=B):
    """The network is as wide as the batch is long, which makes any shapes look crossed."""
    network = mlp(3, width)
    fit(lambda _: loss_of(network(torch.randn(B, 3))), network)


@case
def masked_logits():
    def loss(out):
        logits = out + torch.log((torch.arange(B) > 2).float())
        distribution = Categorical(logits=logits.masked_fill(torch.arange(B) == 5, -math.inf))
        gain = distribution.log_prob(distribution.sample()) * torch.randn(B)
        return -(gain + 0.01 * distribution.entropy()).mean()

    from_outputs(loss)


@case
def causal_attention():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    mask = nn.Transformer.generate_square_subsequent_mask(B)
    fit(lambda _: (layer(torch.randn(B, B, 8), mask) - torch.randn(B, B, 8)).pow(2).mean(), layer)


@case
def buffers_that_start_unwritten():
    critic, memory = mlp(3, 1), torch.full((100, 3), math.nan)
    spare = torch.empty(100, 3).fill_(math.inf)

    def loss(step):
        memory[step] = spare[step] = torch.randn(3)
        rows = torch.randint(step + 1, (B,))
        return critic(memory[rows] + spare[: step + 1].mean(0)).pow(2).mean()

    fit(loss, critic)


@case
def nan_in_the_logs():
    def loss(out):
        workbench.log({"return": torch.tensor([]).mean(), "best": -math.inf})
        return out.pow(2).mean()

    from_outputs(loss)


@case
def nan_that_is_replaced():
    from_outputs(lambda out: (out * torch.nan_to_num(torch.zeros(B, B) / 0, 1.0)).pow(2).mean())


@case
def steps_that_a_scaler_skips():
    for fused in (False, True):
        critic = mlp(3, 1)
        optimiser = torch.optim.Adam(critic.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
        for _ in range(40):
            with torch.autocast("cpu", torch.float16):
                loss = functional.mse_loss(critic(torch.randn(B, 3)), torch.ones(B, 1))
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimiser)
            nn.utils.clip_grad_norm_(critic.parameters(), 1.0)
            scaler.step(optimiser)
            scaler.update()
        assert 1 < scaler.get_scale() < 2.0**30


@case
def a_script_that_skips_bad_steps_itself():
    critic = mlp(3, 1)
    optimiser = torch.optim.Adam(critic.parameters())
    for step in range(12):
        optimiser.zero_grad()
        (critic(torch.randn(B, 3)).abs() * (step % 3)).sqrt().mean().backward()
        if nn.utils.clip_grad_norm_(critic.parameters(), 1.0).isfinite():
            optimiser.step()


@case
def bias_as_long_as_the_batch():
    network = mlp(3, 1)
    network.bias = nn.Parameter(torch.randn(B))
    fit(lambda _: (network(torch.randn(B, 3)) + network.bias).pow(2).mean(), network)


@case
def sequence_mask():
    def loss(out):
        mask = torch.arange(B) < torch.randint(1, B, (B, 1))
        return (out.pow(2) * mask).sum() / mask.sum()

    from_outputs(loss)


@case
def duelling_heads():
    def loss(out):
        value, gains = out[:, :1], out[:, 1:]
        q = value + gains - gains.mean(1, keepdim=True)
        return functional.mse_loss(q.gather(1, torch.randint(B, (B, 1))), torch.randn(B, 1))

    from_outputs(loss, B + 1)


@case
def pairwise_distances():
    def loss(out):
        other, score = torch.randn(B, B), out[:, 0]
        expanded = out.pow(2).sum(1, keepdim=True) + other.pow(2).sum(1) - 2 * out @ other.T
        direct = (out[:, None] - other).norm(dim=-1)
        nearest = (score[:, None] - other[:, 0]).abs().min(1).values
        ranking = functional.softplus(score.unsqueeze(1) - score)
        spelled_out = (score[:, None] - other[:, 1][None, :]).pow(2)
        return sum(x.mean() for x in (expanded, direct, nearest, ranking, spelled_out))

    from_outputs(loss)


@case
def quantile_loss():
    def loss(out):
        target = torch.randn(B, 1) + 0.9 * torch.randn(B, B)
        errors = target[:, None, :] - out[:, :, None]
        taus = ((torch.arange(B) + 0.5) / B)[:, None]
        huber = functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
        return ((taus - (errors < 0).float()).abs() * huber).mean()

    from_outputs(loss)


@case
def quantiles_of_one_sample():
    def loss(out):
        errors = torch.randn(B) - out[0].unsqueeze(-1)
        taus = torch.linspace(0.05, 0.95, B).unsqueeze(-1)
        return (errors * (taus - (errors < 0).float())).mean(1).sum()

    from_outputs(loss)


@case
def categorical_value_support():
    support = torch.linspace(-5, 5, B)

    def loss(out):
        shifted = (torch.randn(B, 1) + 0.9 * support * (torch.rand(B, 1) > 0.1)).clamp(-5, 5)
        return ((out.softmax(-1) * shifted).sum(-1) - 1).pow(2).mean()

    from_outputs(loss)


@case
def ensemble_against_one_target():
    from_outputs(lambda out: (out - torch.randn(B, 1)).pow(2).mean(), 5)


@case
def spread_about_a_mean():
    from_outputs(lambda out: (out - out.mean(1, keepdim=True)).pow(2).mean() + out.mean(), 5)


@case
def crossed_only_for_a_log():
    def loss(out):
        float((out[:, :1] - torch.randn(B)).pow(2).mean().detach())
        return out.pow(2).mean()

    from_outputs(loss)


@case
def shape_error_that_is_caught():
    def loss(out):
        try:
            return out @ torch.ones(3, 3)
        except RuntimeError:
            return out.pow(2).mean()

    from_outputs(loss)


@case
def frozen_layers_and_a_late_actor():
    critic, actor = mlp(3, 1, nn.Linear(16, 16), nn.Linear(16, 16)), mlp(3, 1)
    critic[2].requires_grad_(False)

    def loss(step):
        late = actor(torch.randn(B, 3)).mean() if step > 70 and step % 2 else 0
        return critic(torch.randn(B, 3)).pow(2).mean() + late

    fit(loss, critic, actor, steps=80)


@case
def bias_of_a_preference_model():
    reward = mlp(3, 1)

    def loss(_):
        better, worse = reward(torch.randn(B, 3)), reward(torch.randn(B, 3))
        return -functional.logsigmoid(better - worse).mean()

    fit(loss, reward)


@case
def last_layer_starts_at_zero():
    critic = mlp(3, 1)
    nn.init.zeros_(critic[-1].weight)
    fit(lambda _: (critic(torch.randn(B, 3)) - 1).pow(2).mean(), critic)


def bootstrapped(online, target_of, steps=90):
    def loss(step):
        with torch.no_grad():
            target = 1 + 0.5 * target_of(step)(torch.randn(B, 3))
        return (online(torch.randn(B, 3)) - target).pow(2).mean()

    fit(loss, online, steps=steps)


@case
def target_copied_rarely():
    online = mlp(3, 1)
    target = copy.deepcopy(online)

    def target_of(step):
        if step == 80:
            target.load_state_dict(online.state_dict())
        return target

    bootstrapped(online, target_of)


@case
def target_that_is_in_the_optimiser():
    online = mlp(3, 1)
    target = copy.deepcopy(online)

    def loss(step):
        if step == 12:
            target.load_state_dict(online.state_dict())
        return (online(torch.randn(B, 3)) - target(torch.randn(B, 3)).detach()).pow(2).mean()

    fit(loss, online, target, steps=10)
    fit(loss, online, target, steps=30)


@case
def target_made_anew():
    online, targets = mlp(3, 1), {}

    def target_of(step):
        if step % 30 == 0:
            targets["now"] = copy.deepcopy(online)
        return targets["now"]

    bootstrapped(online, target_of)


@case
def random_network_distillation():
    predictor, fixed = mlp(3, 4), mlp(3, 4).requires_grad_(False)

    def loss(_):
        obs = torch.randn(B, 3)
        return (predictor(obs) - fixed(obs)).pow(2).mean()

    fit(loss, predictor, steps=40)


@case
def importance_weights_from_another_policy():
    policy, behaviour = mlp(3, 4), mlp(3, 4)

    def loss(_):
        obs = torch.randn(B, 3)
        with torch.no_grad():
            actions = (drawn := Categorical(logits=behaviour(obs))).sample()
        log_prob = Categorical(logits=policy(obs)).log_prob(actions)
        ratio = (log_prob - drawn.log_prob(actions)).exp()
        return -(ratio * torch.randn(B) + ratio.clamp(max=1).detach() * log_prob).mean()

    fit(loss, policy)


@case
def ratio_that_is_off_by_rounding():
    policy = mlp(3, 20)
    optimiser = torch.optim.Adam(policy.parameters(), 0.01)
    for _ in range(4):
        obs = torch.randn(B, 3)
        with torch.no_grad():
            rows = [Normal(policy(row), 0.05) for row in obs]
            actions = torch.stack([row.sample() for row in rows])
            old = torch.stack([r.log_prob(a).sum() for r, a in zip(rows, actions, strict=True)])
        for _ in range(3):
            ratio = (Normal(policy(obs), 0.05).log_prob(actions).sum(-1) - old).exp()
            gain = torch.randn(B)
            optimiser.zero_grad()
            (-torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain)).mean().backward()
            optimiser.step()


@case
def reward_is_found_late():
    critic = mlp(3, 1)
    fit(lambda t: (critic(torch.randn(B, 3)) - 5000 * (t > 5)).pow(2).mean(), critic)


@case
def wrapper_that_mends_its_environment():
    spoiled = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: math.nan)
    env = gym.wrappers.TransformReward(spoiled, lambda reward: float(np.nan_to_num(reward)))
    env.reset(seed=0)
    for step in range(8):
        env.step(step % 2)
    from_outputs(lambda out: out.pow(2).mean())


class Trainer:
    """Has an environment's method names, and reports NaN until an episode has ended."""

    def reset(self):
        return np.full(3, np.nan)

    def step(self, batch):
        return torch.tensor(math.nan), 0.5, math.nan


@case
def an_object_that_is_no_environment():
    from_outputs(lambda out: (Trainer().reset(), Trainer().step(out), out.pow(2).mean())[2])


@case
def less_usual_autograd():
    network, table = mlp(3, 1), nn.Embedding(10, 3, sparse=True)
    sparse, lbfgs = (
        torch.optim.SparseAdam(table.parameters()),
        torch.optim.LBFGS(network.parameters(), 0.1, 2),
    )
    for _ in range(6):
        obs = torch.randn(B, 3, requires_grad=True)

        def closure(obs=obs):
            lbfgs.zero_grad()
            (slope,) = torch.autograd.grad(network(obs).sum(), obs, create_graph=True)
            value = checkpoint(network, table(torch.arange(B)), use_reentrant=True)
            loss = slope.pow(2).mean() + checkpoint(network, obs, use_reentrant=False).pow(2).mean()
            (loss + value.pow(2).mean()).backward()
            return loss

        lbfgs.step(closure)
        sparse.step()
        torch.func.vmap(torch.func.grad(lambda row: network(row).sum()))(obs.detach())
        torch.fft.rfft(obs.detach()).abs(), torch.eye(3).to_sparse() @ obs.detach().T
        torch.empty(3, device="meta") + 1, nn.Parameter(torch.zeros(2)).as_subclass(torch.Tensor)


@case
def rows_that_are_meant():
    def loss(out):
        score, other = out[:, :1], torch.randn(B)
        turned = (score - torch.randn(B, 1).T).pow(2)
        ranking = functional.softplus(score - other.unsqueeze(0))
        kernel = (score - other[None]).pow(2).neg().exp().sum(1)
        centred = out - out.mean(0, keepdim=True) * out.mean(1, keepdim=True)
        outer = score * out[:1]
        return sum(x.pow(2).mean() for x in (turned, ranking, kernel, centred, outer))

    from_outputs(loss)


@case
def features_as_many_as_samples():
    network, embedding, scale = mlp(3, B), mlp(B, 1), torch.rand(B)

    def loss(_):
        out = network(torch.randn(B, 3))
        standardised = (out - out.mean(0)) / (out.std(0) + 1)
        of_actions = out + embedding(torch.eye(B)).squeeze(1)
        by_column = out.T / out.exp().sum(1) + (out @ out.T) * out[:, 0]
        chosen = out * scale[torch.randperm(B)] + out[0]
        return sum(x.pow(2).mean() for x in (standardised, of_actions, by_column, chosen))

    fit(loss, network, embedding)


@case
def a_scale_that_keeps_growing():
    critic = mlp(3, 1)
    optimiser = torch.optim.Adam(critic.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    for _ in range(24):
        optimiser.zero_grad()
        (scaler.scale(critic(torch.randn(B, 3)).pow(2).mean()) / 2).backward()
        scaler.step(optimiser)
        scaler.update()


@case
def tensors_without_memory():
    def loss(out):
        with forward_ad.dual_level():
            forward_ad.make_dual(torch.ones(3), torch.ones(3)) * torch.ones(3)
        (torch.ones(64) + 1).untyped_storage().resize_(0)  # as FSDP frees a gathered weight
        return out.pow(2).mean()

    from_outputs(loss)


class Pushing:
    def reset(self):
        return torch.zeros(2)

    def step(self, state, action):
        return state + action, (state * action).sum(), (state > 1).any(), {}


@case
def an_environment_under_vmap():
    policy, env = mlp(2, 2), Pushing()
    env.reset()
    rewards = torch.func.vmap(lambda state: env.step(state, policy(state))[1])
    fit(lambda _: rewards(torch.randn(B, 2)).mean(), policy)
