"""Faults that leave every value finite, written unlike the examples. Broken or repaired."""

import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional

from tests.watching.parts import fit, mlp

CASES = {}


def case(code, says="", severity="error"):
    def register(function):
        CASES[function.__name__] = function, code, severity, says
        return function

    return register


def column(vector, wanted):
    return vector[:, None] if wanted else vector


@case("shape.broadcast", "mse_loss")
def through_a_loss_function(broken):
    critic = mlp(3, 1)

    def loss(_):
        returns = column(torch.randn(16), not broken)
        return functional.mse_loss(critic(torch.randn(16, 3)), returns)  # blame

    fit(loss, critic)


@case("shape.broadcast", "[16, 16]")
def in_a_target_without_gradients(broken):
    online = mlp(3, 2)

    def loss(_):
        rewards, ended = torch.randn(16, 1), torch.rand(16, 1) < 0.2
        with torch.no_grad():
            best = online(torch.randn(16, 3)).max(1, keepdim=not broken).values
            future = best * ~ended  # blame
        chosen = online(torch.randn(16, 3)).gather(1, torch.randint(2, (16, 1)))
        return nn.SmoothL1Loss()(chosen, rewards + 0.9 * future)

    fit(loss, online)


@case("shape.broadcast")
def where_only_the_gradient_changes(broken):
    policy = mlp(3, 2)

    def loss(_):
        log_prob = policy(torch.randn(16, 3)).log_softmax(-1)[:, 0]
        ratio = (log_prob - log_prob.detach()).exp()
        return -(ratio * column(torch.randn(16), broken)).mean()  # blame

    fit(loss, policy)


@case("shape.broadcast")
def actions_as_a_column_in_log_prob(broken):
    policy = mlp(3, 4)

    def loss(_):
        actions = torch.randint(4, (16, 1) if broken else (16,))
        log_prob = Categorical(logits=policy(torch.randn(16, 3))).log_prob(actions)  # blame
        return -(log_prob * torch.randn(16)).mean()

    fit(loss, policy)


@case("shape.broadcast")
def hidden_by_a_sum_over_components(broken):
    policy = mlp(3, 1)

    def loss(_):
        actions = torch.randn((16,) if broken else (16, 1))
        log_prob = Normal(policy(torch.randn(16, 3)), 0.5).log_prob(actions)  # blame
        return -(log_prob.sum(-1) * torch.randn(16)).mean()

    fit(loss, policy)


@case("shape.broadcast")
def priorities_weigh_a_column(broken):
    critic = mlp(3, 1)

    def loss(_):
        weights = torch.from_numpy(np.random.rand(*((16,) if broken else (16, 1))).astype("f"))
        errors = functional.huber_loss(critic(torch.randn(16, 3)), torch.randn(16, 1), "none")
        return (weights * errors).sum()  # blame

    fit(loss, critic)


@case("shape.broadcast")
def data_that_was_made_long_before(broken):
    critic, obs, returns = mlp(3, 1), torch.randn(16, 3), torch.randn(16, 1)
    returns = returns[:, 0] if broken else returns
    for _ in range(15_000):
        obs.size(0), obs[0]
    fit(lambda _: (critic(obs) - returns).abs().mean(), critic)  # blame


@case("shape.broadcast")
def crossed_in_numpy(broken):
    critic = mlp(3, 1)

    def loss(_):
        target = np.random.randn(16, 1) + np.random.randn(*((16,) if broken else (16, 1)))
        error = critic(torch.randn(16, 3)) - torch.tensor(target).float()  # blame
        return (error * error).mean()

    fit(loss, critic)


@case("shape.broadcast", "gather")
def columns_indexed_in_place_of_a_gather(broken):
    online = mlp(3, 2)

    def loss(_):
        q, actions = online(torch.randn(16, 3)), torch.randint(2, (16,))
        chosen = q[:, actions] if broken else q[torch.arange(16), actions]  # blame
        return (chosen - torch.randn(16)).pow(2).mean()

    fit(loss, online)


@case("shape.broadcast", "[6, 6, 6]")
def as_many_steps_as_copies(broken):
    critic = mlp(3, 1)
    returns = torch.randn((6, 6) if broken else (6, 6, 1))
    fit(lambda _: (critic(torch.randn(6, 6, 3)) - returns).pow(2).mean(), critic)  # blame


@case("grad.missing", "torch.stack")
def log_probs_copied_into_a_new_tensor(broken):
    policy = mlp(3, 2)

    def loss(_):
        kept = [policy(torch.randn(3)).log_softmax(-1)[0] for _ in range(4)]
        log_probs = torch.tensor(kept, requires_grad=True) if broken else torch.stack(kept)  # blame
        return -(log_probs * torch.randn(4)).sum()

    fit(loss, policy)


@case("grad.missing", "clamp", "warning")
def free_bits_that_are_never_exceeded(broken):
    prior = mlp(3, 1)
    fit(lambda _: prior(torch.randn(8, 3)).pow(2).mean().clamp(min=9 * broken), prior)  # blame


@case("shape.broadcast", "3 values at once")
def log_prob_leaks_into_an_mse_target(broken):
    critic = mlp(3, 1)

    def loss(_):
        log_prob = Normal(torch.zeros(16, 3), 1.0).log_prob(torch.randn(16, 3))
        soft = torch.randn(16, 1)
        soft = soft - 0.2 * (log_prob if broken else log_prob.sum(1, keepdim=True))  # blame
        return functional.mse_loss(critic(torch.randn(16, 3)), torch.randn(16, 1) + 0.9 * soft)

    fit(loss, critic)


@case("shape.broadcast", "So far", "note")
def a_difference_and_then_a_mean(broken):
    actor = mlp(3, 2)

    def loss(_):
        out = actor(torch.randn(16, 3))
        return (0.2 * out[:, 0] - (out[:, 1:] if broken else out[:, 1])).mean()  # blame

    fit(loss, actor)


@case("shape.mismatch", "transposed")
def time_and_copies_swapped(broken):
    critic = mlp(3, 1)

    def loss(_):
        returns = torch.randn((5, 8) if broken else (8, 5))
        return (critic(torch.randn(8, 5, 3))[..., 0] - returns).pow(2).mean()  # blame

    fit(loss, critic)


@case("shape.mismatch", "[16, 2]")
def mismatch_inside_a_loss_function(broken):
    critic = mlp(3, 2)
    wanted = torch.randn(16, 3 if broken else 2)
    fit(lambda _: functional.mse_loss(critic(torch.randn(16, 3)), wanted), critic)  # blame


@case("shape.mismatch", "[4, 3]")
def mismatch_in_numpy(broken):
    obs, mean = np.zeros((4, 3)), np.zeros(4 if broken else 3)
    return obs - mean  # blame


@case("grad.missing", "turned into a number")
def loss_rebuilt_from_a_number(broken):
    critic = mlp(3, 1)

    def loss(_):
        error = critic(torch.randn(8, 3)).pow(2).mean()
        return torch.tensor(error.item(), requires_grad=True) if broken else error  # blame

    fit(loss, critic)


@case("grad.missing", "without gradients")
def encoder_under_no_grad(broken):
    encoder, head = mlp(3, 4), mlp(4, 1)

    def loss(_):
        with torch.set_grad_enabled(not broken):
            features = encoder(torch.randn(8, 3))  # blame
        return head(features).pow(2).mean()

    fit(loss, encoder, head)


@case("optimizer.loop", "zero_grad")
def cleared_before_the_step(broken):
    critic = mlp(3, 1)
    optimiser = torch.optim.SGD(critic.parameters(), 0.01)
    for _ in range(8):
        critic(torch.randn(8, 3)).pow(2).mean().backward()
        if broken:
            optimiser.zero_grad()  # blame
        optimiser.step()
        optimiser.zero_grad()


@case("grad.missing", "cancel")
def rsample_with_a_learned_deviation(broken):
    trunk, mean, log_std = mlp(3, 8), nn.Linear(8, 2), nn.Linear(8, 2)

    def loss(_):
        features = trunk(torch.randn(16, 3))
        distribution = Normal(mean(features), log_std(features).exp())
        action = distribution.rsample() if broken else distribution.sample()  # blame
        return -(distribution.log_prob(action).sum(-1) * torch.randn(16)).mean()

    fit(loss, trunk, mean, log_std)


@case("grad.missing", "round")
def rounded_actions(broken):
    actor = mlp(3, 1)

    def loss(_):
        action = actor(torch.randn(8, 3))
        action = action.round() if broken else action  # blame
        return (action - 1).pow(2).mean()

    fit(loss, actor)


class Ddpg:
    def __init__(self):
        self.critic = mlp(3, 1)
        self.slow_critic = copy.deepcopy(self.critic)

    def train(self, follow):
        def loss(step):
            follow(step)
            with torch.no_grad():
                target = 1 + 0.9 * self.slow_critic(torch.randn(8, 3))
            return (self.critic(torch.randn(8, 3)) - target).pow(2).mean()

        fit(loss, self.critic, steps=40)


def polyak(sources, targets):
    for source, target in zip(sources, targets, strict=False):
        target.data.copy_(0.005 * source.data + 0.995 * target.data)  # blame


@case("target.stale", "copied from itself", "warning")
def averaged_with_itself(broken):
    agent = Ddpg()
    source = agent.slow_critic if broken else agent.critic
    agent.train(lambda _: polyak(source.parameters(), agent.slow_critic.parameters()))


@case("target.stale", "2.weight", "warning")
def only_the_first_layer_follows(broken):
    agent = Ddpg()
    source = agent.critic[0] if broken else agent.critic
    agent.train(lambda _: polyak(source.parameters(), agent.slow_critic.parameters()))


def ppo(policy, score, act=None, updates=6):
    """Rollouts pass through NumPy, as in a buffer."""
    optimiser = torch.optim.Adam(policy.parameters(), 1e-3)
    for _ in range(updates):
        obs = torch.randn(64, 3)
        with torch.no_grad():
            actions, old = (x.float().numpy().copy() for x in act(obs))
        for rows in torch.randperm(64).split(32):
            new = score(obs[rows], torch.tensor(actions[rows]))
            ratio = torch.exp(new - torch.tensor(old[rows]))  # blame
            gain = torch.randn(32)
            loss = torch.max(-gain * ratio, -gain * torch.clamp(ratio, 0.8, 1.2)).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()


def categorical_ppo(policy, rollout_logits):
    def act(obs):
        distribution = Categorical(logits=rollout_logits(obs))
        actions = distribution.sample()
        return actions, distribution.log_prob(actions)

    ppo(policy, lambda obs, a: Categorical(logits=policy(obs)).log_prob(a), act)  # blame


@case("ppo.ratio", "Dropout")
def dropout_in_the_policy(broken):
    policy = mlp(3, 4, nn.Dropout(0.1 if broken else 0))
    categorical_ppo(policy, policy)


@case("ppo.ratio", "half precision")
def rollout_in_bfloat16(broken):
    policy = mlp(3, 4)

    def logits(obs):
        with torch.autocast("cpu", enabled=broken):
            return policy(obs).float()

    categorical_ppo(policy, logits)


@case("ppo.ratio", "Batch normalisation")
def batch_norm_in_the_policy(broken):
    policy = mlp(3, 4, nn.BatchNorm1d(16) if broken else nn.LayerNorm(16))
    categorical_ppo(policy, policy)


@case("ppo.ratio", "clipped")
def clipped_action_is_stored(broken):
    policy = mlp(3, 1)

    def act(obs):
        distribution = Normal(policy(obs), 0.7)
        action = distribution.sample()
        return action.clamp(-1, 1) if broken else action, distribution.log_prob(action).sum(-1)

    ppo(policy, lambda obs, actions: Normal(policy(obs), 0.7).log_prob(actions).sum(-1), act)


@case("ppo.ratio", "temperature of 2")
def old_policy_copy_with_a_temperature(broken):
    policy = mlp(3, 4)
    old = copy.deepcopy(policy)

    def logits(obs):
        old.load_state_dict(policy.state_dict())
        return old(obs) / (2 if broken else 1)

    categorical_ppo(policy, logits)


@case("policy.collapse", "deviation", "warning")
def deviation_shrinks_to_nothing(broken):
    actor = mlp(3, 1)
    actor.log_std = nn.Parameter(torch.zeros(1))

    def loss(_):
        log_std = actor.log_std if broken else actor.log_std.clamp(min=-1)
        action = Normal(actor(torch.randn(8, 3)), log_std.exp()).rsample()  # blame
        return action.pow(2).mean() + 0.1 * log_std.sum()

    fit(loss, actor, steps=90, lr=0.2)


@case("policy.collapse", "entropy is 0", "warning")
def logits_so_large_that_probabilities_underflow(broken):
    policy = mlp(3, 3)

    def loss(_):
        probs = (policy(torch.randn(8, 3)) * (1e7 if broken else 1)).softmax(-1)
        actions = probs.multinomial(1)  # blame
        return probs.gather(1, actions).mean() + sum(w.pow(2).sum() for w in policy.parameters())

    fit(loss, policy)


@case("policy.saturated", "stuck", "warning")
def clipped_draws_far_outside_their_bounds(broken):
    actor = mlp(3, 1)

    def loss(_):
        distribution = Normal(actor(torch.randn(8, 3)) + 9 * broken, 0.5)
        action = distribution.sample().clamp(-1, 1)  # blame
        return -(distribution.log_prob(action) * torch.randn(8, 1)).mean()

    fit(loss, actor, steps=20)


@case("policy.saturated", "2,000 terms", "warning")
def all_agents_as_one_action(broken):
    actor = mlp(3, 1)

    def loss(_):
        distribution = Normal(actor(torch.randn(2, 2000, 3)), 0.5)
        log_prob = distribution.log_prob(distribution.sample())
        log_prob = log_prob.sum((1, 2) if broken else 2)  # blame
        return -(log_prob * torch.randn_like(log_prob)).mean()

    fit(loss, actor)


@case("policy.saturated", "component 0", "warning")
def actions_pinned_in_an_environment(broken):
    env = gym.make("Pendulum-v1")
    env.reset(seed=0)
    for _ in range(100):
        env.step(2 * np.tanh(np.random.randn(1) + (30 if broken else 0)).astype("f"))  # blame


@case("rollout.boundary", "one step late")
def cleanrl_style_advantages_use_the_wrong_flags(broken):
    envs, critic = gym.make_vec("CartPole-v1", 4), mlp(4, 1)
    optimiser, gamma, gae_lambda = torch.optim.Adam(critic.parameters()), 0.99, 0.95
    obs, rewards, dones, values = (torch.zeros(48, 4, *more) for more in ((4,), (), (), ()))
    next_obs, next_done = torch.tensor(envs.reset(seed=0)[0]), torch.zeros(4)
    for _ in range(2):
        for step in range(48):
            obs[step], dones[step] = next_obs, next_done
            values[step] = critic(next_obs).detach().flatten()
            next_obs, reward, terminations, truncations, _ = envs.step(np.random.randint(2, size=4))
            rewards[step], next_obs = torch.tensor(reward), torch.tensor(next_obs)
            next_done = torch.tensor(terminations | truncations).float()
        next_value, advantages, last = (
            critic(next_obs).detach().reshape(1, -1),
            torch.zeros(48, 4),
            0,
        )
        for t in reversed(range(48)):
            going = 1 - (dones[t] if broken else next_done if t == 47 else dones[t + 1])  # blame
            delta = (
                rewards[t] + gamma * (next_value if t == 47 else values[t + 1]) * going - values[t]
            )
            advantages[t] = last = delta + gamma * gae_lambda * going * last
        returns = advantages + values
        optimiser.zero_grad()
        (critic(obs)[..., 0] - returns).pow(2).mean().backward()
        optimiser.step()


@case("shape.broadcast", "[1, 16]")
def returns_made_a_row(broken):
    critic = mlp(3, 1)

    def loss(_):
        returns = torch.randn(16).unsqueeze(0 if broken else 1)
        return (critic(torch.randn(16, 3)) - returns).pow(2).mean()  # blame

    fit(loss, critic)


@case("shape.broadcast", "[1, 16]")
def advantages_in_a_nested_list(broken):
    policy = mlp(3, 2)

    def loss(_):
        gains = np.random.randn(16).tolist()
        gains = torch.tensor([gains] if broken else [[gain] for gain in gains])
        chosen = policy(torch.randn(16, 3)).log_softmax(-1).gather(1, torch.randint(2, (16, 1)))
        return -(chosen * gains).mean()  # blame

    fit(loss, policy)


@case("shape.broadcast", "keepdim")
def as_many_actions_as_samples(broken):
    policy = mlp(3, 4)

    def loss(_):
        scores = policy(torch.randn(4, 3)).exp()
        probs = scores / scores.sum(1, keepdim=not broken)  # blame
        return -(probs[:, 0].log() * torch.randn(4)).mean()

    fit(loss, policy)


@case("shape.broadcast", "4 of both")
def advantages_along_the_components(broken):
    policy, obs, gains = mlp(3, 4), torch.randn(64, 3), torch.randn(64)

    def loss(_):
        rows = np.random.permutation(64)[:4]
        log_prob = Normal(policy(obs[rows]), 1.0).log_prob(torch.randn(4, 4))
        return -(log_prob * column(gains[rows], not broken)).mean()  # blame

    fit(loss, policy)


@case("shape.broadcast", "ignore this", "warning")
def a_baseline_along_the_components(broken):
    policy, critic = mlp(3, 4), mlp(3, 1)

    def loss(_):
        obs = torch.randn(4, 3)
        gains = column(torch.randn(4) - critic(obs).squeeze(1).detach(), not broken)
        return -(Normal(policy(obs), 1.0).log_prob(torch.randn(4, 4)) * gains).mean()  # blame

    fit(loss, policy)


@case("grad.missing", "detached")
def detached_inside_a_closure(broken):
    encoder, head = mlp(3, 3), mlp(3, 1)
    optimiser = torch.optim.Adam([*encoder.parameters(), *head.parameters()])

    def closure():
        features = encoder(torch.randn(16, 3))
        features = features.detach() if broken else features  # blame
        optimiser.zero_grad()
        head(features).pow(2).mean().backward()

    for _ in range(8):
        optimiser.step(closure)


@case("shape.broadcast")
def after_steps_inside_the_backward_pass(broken):
    critic = mlp(3, 1)
    optimisers = {weight: torch.optim.SGD([weight], 0.01) for weight in critic.parameters()}
    for weight in optimisers:
        weight.register_post_accumulate_grad_hook(lambda weight: optimisers[weight].step())
    for step in range(4):
        critic.zero_grad()
        returns = column(torch.randn(16), not broken or step < 2)
        (critic(torch.randn(16, 3)) - returns).pow(2).mean().backward()  # blame
