"""Ways to write a policy's distribution. A broken one has `# blame` on the line at fault."""

import math
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.distributions import (
    Bernoulli,
    Categorical,
    Independent,
    Normal,
    TanhTransform,
    TransformedDistribution,
    kl_divergence,
)
from torch.nn import functional

from tests.watching.parts import fit, mlp

BROKEN, HEALTHY = {}, {}
"""By name: a script, its check's code and, if broken, its slip. A healthy one has a code only if
it must be listed as checked."""
B, A = 16, 3
ROWS = torch.arange(B)


def forms(trainer, code):
    """Gives a decorator that makes a function one of the trainer's forms."""

    def form(slip=None, *, checked=True):
        def register(function):
            cases = BROKEN if slip else HEALTHY
            assert function.__name__ not in BROKEN | HEALTHY
            cases[function.__name__] = (lambda: trainer(function), checked and code, slip)
            return function

        return register

    return form


def reinforce(score):
    network = mlp(4, A)
    fit(lambda _: -(score(network(torch.randn(B, 4))) * torch.randn(B)).mean(), network, steps=3)


discrete = forms(reinforce, "policy.density")


def own_draw(policy):
    return policy.log_prob(policy.sample())


def actions():
    return torch.randint(A, (B,))


@discrete()
def from_logits(out):
    return own_draw(Categorical(logits=out))


@discrete()
def from_probabilities(out):
    return own_draw(Categorical(0.9 * out.softmax(-1) + 0.1 / A))


@discrete()
def log_softmax_twice(out):
    return own_draw(Categorical(logits=out.log_softmax(-1).log_softmax(1)))


@discrete()
def logged_probabilities_as_logits(out):
    return own_draw(Categorical(logits=(out.softmax(-1) + 1e-8).log() / 0.7))


@discrete()
def actions_on_the_first_axis(out):
    return own_draw(Categorical(out.T.softmax(0).T)) + out.T.log_softmax(0)[actions(), ROWS]


@discrete()
def weights_over_the_batch(out):
    weights = torch.randn(B, A).softmax(0)
    return (weights * out.log_softmax(1)).sum(1) + own_draw(Categorical(logits=out))


@discrete("axis")
def expectation_of_a_softmax_over_time(out):
    logs = out.view(4, 4, A).log_softmax(1)  # blame
    values = torch.randn(4, 4, A)
    for _ in range(310):  # as long as a recurrent critic's pass
        values = -values
    return (logs.exp() * values).sum(-1).flatten()


@discrete(checked=False)
def pooling_over_time(out):
    weights = out.view(4, 4, A).softmax(1)
    return (weights * torch.randn(4, 4, A)).sum(1).sum(-1).repeat(4)


@discrete(checked=False)
def contrastive_columns(out):
    scores = (out @ torch.randn(A, B)).log_softmax(0)
    return scores[ROWS, ROWS] + scores.gather(1, ROWS[:, None])[:, 0]


@discrete(checked=False)
def attention_over_the_batch(out):
    return ((out @ out.T).softmax(0) @ out).gather(1, actions()[:, None])[:, 0]


def atoms(out):
    return (out[:, :, None] * torch.randn(7)).sin()


@discrete()
def value_atoms(out):
    masses = atoms(out).softmax(2)
    chosen = masses.gather(1, actions().view(B, 1, 1).expand(B, 1, 7))[:, 0]
    means = (masses * torch.linspace(-1, 1, 7)).sum(2)
    return (chosen + masses[ROWS, actions()]).log().sum(1) + means.sum(1)


@discrete("axis")
def atoms_over_the_actions(out):
    masses = atoms(out).softmax(1)  # blame
    return (masses * torch.linspace(-1, 1, 7)).sum(2)[ROWS, actions()]


@discrete("axis")
def softmax_over_the_batch(out):
    probs = out.softmax(0)  # blame
    return own_draw(Categorical(probs))


@discrete("axis")
def softmax_of_one_row(out):
    probs = [out[row : row + 1].softmax(0) for row in range(B)]  # blame
    return torch.cat([own_draw(Categorical(row)) for row in probs])


@discrete("axis")
def gathered_from_columns(out):
    logs = functional.log_softmax(out, dim=0)  # blame
    return logs.gather(1, actions()[:, None])[:, 0]


@discrete("axis")
def indexed_from_columns(out):
    logs = out - out.logsumexp(0, keepdim=True)  # blame
    return logs[ROWS, actions()]


@discrete("axis")
def one_hot_of_columns(out):
    powers = out.exp()
    probs = powers / powers.sum(0, keepdim=True)  # blame
    return (probs.log() * functional.one_hot(actions(), A)).sum(1)


@discrete("axis")
def divided_by_the_whole_sum(out):
    powers = out.exp()
    probs = powers / powers.sum()  # blame
    return probs[ROWS, actions()].log()


@discrete("axis")
def tokens_normalised_over_time(out):
    logs = out.view(4, 4, A).log_softmax(1)  # blame
    return functional.nll_loss(logs.view(B, A), actions(), reduction="none")


@discrete("logits")
def probabilities_as_logits(out):
    probs = out.softmax(-1)
    return own_draw(Categorical(logits=probs))  # blame


@discrete("logits")
def masked_probabilities_in_cross_entropy(out):
    probs = out.log_softmax(-1).exp().masked_fill(torch.rand(B, A) < 0.1, -9) / 0.5
    return functional.cross_entropy(probs, actions(), reduction="none")  # blame


@discrete("logits")
def binary_probabilities_as_logits(out):
    probs = out.sigmoid()
    return Bernoulli(logits=probs).log_prob(torch.ones(B, A)).sum(1)  # blame


@discrete("probabilities")
def logarithms_as_probabilities(out):
    policy = Categorical(out.log_softmax(-1))  # blame
    return own_draw(policy)


@discrete("logarithm")
def probability_for_its_logarithm(out):
    probs = out.softmax(1)
    return probs.gather(1, actions()[:, None]).squeeze(1)  # blame


@discrete()
def ratio_of_probabilities(out):
    probs = out.softmax(1)[ROWS, actions()]
    return probs * (1 / probs.detach())


def gaussian_policy_gradient(score):
    network, log_std = mlp(4, A), nn.ParameterList([torch.full((A,), -0.3)])

    def loss(_):
        policy = Normal(network(torch.randn(B, 4)), log_std[0].exp())
        return -(score(policy) * torch.randn(B)).mean()

    fit(loss, network, log_std, steps=3)


continuous = forms(gaussian_policy_gradient, "policy.density")


@continuous()
def scores_the_unsquashed_draw(policy):
    drawn = policy.sample()
    reward = -drawn.tanh().square().sum(1)
    return policy.log_prob(drawn).sum(-1) * reward


@continuous("squashing")
def scores_the_squashed_draw(policy):
    action = policy.sample().tanh()
    return policy.log_prob(action).sum(-1)  # blame


@continuous("joint")
def averages_the_dimensions(policy):
    return policy.log_prob(policy.sample()).mean(-1)  # blame


@continuous("joint")
def scores_one_dimension(policy):
    return policy.log_prob(policy.sample())[:, 0]  # blame


@continuous(checked=False)
def undoes_its_average(policy):
    return policy.log_prob(policy.sample()).mean(-1) * A


@continuous()
def density_written_out(policy):
    gap, variance = policy.sample() - policy.loc, policy.scale**2
    return (torch.exp(-(gap * gap) / (2 * variance)) / (2 * math.pi * variance).sqrt()).log().sum(1)


@continuous("gaussian")
def density_without_its_deviation(policy):
    return (-0.5 * ((policy.sample() - policy.loc) / policy.scale) ** 2).sum(1)  # blame


@continuous("gaussian")
def deviation_that_is_not_squared(policy):
    distance = (policy.sample() - policy.loc) ** 2 / (2 * policy.scale)
    return (-distance - policy.scale.log()).sum(1)  # blame


def soft_actor_critic(act, width=2, loss_of=None, frozen=False):
    actor, critics = mlp(4, 2 * width), nn.ModuleList(mlp(4 + width, 1) for _ in range(2))
    optimisers = [torch.optim.Adam(network.parameters()) for network in (critics, actor)]

    def value(obs, action):
        return torch.min(*(critic(torch.cat([obs, action], 1)) for critic in critics))[:, 0]

    def policy(obs):
        mean, log_std = actor(obs).chunk(2, 1)
        return act(mean, log_std.clamp(-5, 2).exp())

    def step(optimiser, loss):
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    for _ in range(2):
        obs, following = torch.randn(2, B, 4)
        with torch.no_grad():
            action, log_prob = policy(following)
            target = torch.randn(B) + 0.9 * (value(following, action) - 0.2 * log_prob)
        step(optimisers[0], functional.mse_loss(value(obs, torch.rand(B, width)), target))
        critics.requires_grad_(not frozen)
        action, log_prob = policy(obs)
        q = value(obs, action)
        step(optimisers[1], loss_of(log_prob, q) if loss_of else (0.2 * log_prob - q).mean())
        critics.requires_grad_(True)


squashed = forms(soft_actor_critic, "policy.density")


def drawn_and_scored(mean, std):
    policy = Normal(mean, std)
    drawn = policy.rsample()
    return drawn, policy.log_prob(drawn)


@squashed()
def corrected_in_place(mean, std):
    drawn, log_prob = drawn_and_scored(mean, std)
    action = drawn.tanh()
    log_prob -= (2 * (1 - action.pow(2)) + 1e-6).log()
    return 2 * action + 1, log_prob.sum(1)


@squashed()
def corrected_by_softplus(mean, std):
    noise = torch.randn_like(mean)
    drawn = torch.addcmul(mean, std, noise)
    log_prob = (-0.5 * noise.square() - std.log()).sum(1)
    return drawn.tanh(), log_prob - 2 * (math.log(2) - drawn - functional.softplus(-2 * drawn)).sum(
        1
    )


@squashed()
def transformed_distribution(mean, std):
    policy = Independent(TransformedDistribution(Normal(mean, std), TanhTransform()), 1)
    action = policy.rsample()
    return action, policy.log_prob(action.clamp(-0.999999, 0.999999))


@squashed()
def correction_cancels_against_a_prior(mean, std):
    drawn, log_prob = drawn_and_scored(mean, std)
    return drawn.tanh(), (log_prob - Normal(0.0, 1.0).log_prob(drawn)).sum(1)


@squashed(checked=False)
def entropy_in_closed_form(mean, std):
    action = Normal(mean, std).rsample().tanh()
    return action, -(Normal(mean, std).entropy() + (1 - action**2 + 1e-6).log()).sum(1)


@squashed("squashing")
def no_correction(mean, std):
    drawn = mean + std * torch.randn_like(mean)
    log_prob = Normal(mean, std).log_prob(drawn).sum(1)  # blame
    return drawn.tanh(), log_prob


@squashed("squashing")
def correction_added_in_place(mean, std):
    drawn, log_prob = drawn_and_scored(mean, std)
    action = drawn.tanh()
    log_prob += (1 - action.pow(2) + 1e-6).log()  # blame
    return action, log_prob.sum(1)


@squashed("squashing")
def correction_of_the_action(mean, std):
    drawn, log_prob = drawn_and_scored(mean, std)
    action = drawn.tanh()
    slope = 2 * (math.log(2) - action - functional.softplus(-2 * action))  # blame
    return action, (log_prob - slope).sum(1)


@squashed("squashing")
def correction_of_the_mean(mean, std):
    drawn, log_prob = drawn_and_scored(mean, std)
    slope = (1 - mean.tanh() ** 2 + 1e-6).log()  # blame
    return drawn.tanh(), (log_prob - slope).sum(1)


@squashed("squashing")
def gaussian_at_the_action(mean, std):
    action = (mean + std * Normal(0.0, 1.0).sample(mean.shape)).tanh()
    log_prob = Normal(mean, std).log_prob(action)  # blame
    log_prob -= (1 - action.pow(2) + 1e-6).log()
    return action, log_prob.sum(1)


@squashed("joint")
def squashed_and_averaged(mean, std):
    drawn, log_prob = drawn_and_scored(mean, std)
    action = drawn.tanh()
    return action, (log_prob - (1 - action.pow(2) + 1e-6).log()).mean(1)  # blame


def scored(mean, std, drawn):
    action = drawn.tanh()
    return action, (Normal(mean, std).log_prob(drawn) - (1 - action**2 + 1e-6).log()).sum(1)


pathwise = forms(soft_actor_critic, "policy.detached")
with_frozen_critics = forms(lambda act: soft_actor_critic(act, frozen=True), "policy.detached")


@pathwise()
def reparameterised(mean, std):
    return scored(mean, std, Normal(mean, std).rsample())


@pathwise("detached")
def sampled_without_a_gradient(mean, std):
    drawn = Normal(mean, std).sample()  # blame
    return scored(mean, std, drawn)


@with_frozen_critics("detached")
def detached_before_a_frozen_critic(mean, std):
    action, log_prob = scored(mean, std, Normal(mean, std).rsample())
    return action.detach(), log_prob  # blame


@forms(lambda loss_of: soft_actor_critic(reparameterised, 2, loss_of), "policy.detached")(
    "detached"
)
def value_detached_in_the_loss(log_prob, q):
    value = q.detach()  # blame
    return (0.2 * log_prob - value).mean()


@forms(lambda loss_of: soft_actor_critic(reparameterised, 2, loss_of), "policy.detached")("entropy")
def log_probability_detached(log_prob, q):
    return (0.2 * log_prob.detach() - q).mean()  # blame


@forms(reinforce, "policy.detached")(checked=False)
def baseline_of_old_log_probabilities(out):
    action = actions()
    old = Categorical(logits=out).log_prob(action).detach()
    return Categorical(logits=out).log_prob(action) - old


def with_a_bonus(bonus_of):
    network = mlp(4, A)

    def loss(_):
        policy = Categorical(logits=network(torch.randn(B, 4)))
        return -(own_draw(policy) * torch.randn(B)).mean() - 0.01 * bonus_of(policy)

    fit(loss, network, steps=2)


@forms(with_a_bonus, "policy.detached")("entropy")
def entropy_detached(policy):
    return policy.entropy().mean().detach()  # blame


def two_networks(loss_of, trains_actor=True):
    actor, critic, multiplier = mlp(4, 4), mlp(6, 1), nn.ParameterList([torch.ones(())])

    def value_of(obs, action):
        return critic(torch.cat([obs, action], 1))

    def loss(_):
        obs = torch.randn(B, 4)
        mean, log_std = actor(obs).chunk(2, 1)
        action, log_prob = reparameterised(mean, log_std.exp())
        value = partial(value_of, obs)
        return loss_of(value, action, log_prob, multiplier[0])

    fit(loss, actor if trains_actor else multiplier, steps=3)


@forms(two_networks, "policy.detached")("detached")
def stored_action_for_the_critic(value, action, log_prob, _):
    return (0.2 * log_prob - value(torch.rand(B, 2))[:, 0]).mean()  # blame


@forms(lambda loss_of: two_networks(loss_of, False), "policy.detached")(checked=False)
def multiplier_of_a_cost(value, action, log_prob, multiplier):
    return -multiplier * (value(action).detach() - 1).mean()


def score_function(loss_of):
    soft_actor_critic(lambda mean, std: scored(mean, std, Normal(mean, std).sample()), 2, loss_of)


@forms(score_function, "policy.detached")(checked=False)
def value_weights_the_score(log_prob, q):
    return (log_prob * (0.2 * log_prob - q).detach()).mean()


@forms(score_function, "policy.detached")(checked=False)
def surrogate_that_keeps_its_value(log_prob, q):
    return -(log_prob * q.detach() + q).mean()


def smoothed_target(perturb):
    actor, critic = nn.Sequential(mlp(4, A), nn.Tanh()), mlp(4 + A, 1)

    def loss(_):
        obs = torch.randn(B, 4)
        with torch.no_grad():
            action = perturb(actor, obs).clamp(-1, 1)
        return critic(torch.cat([obs, action], 1)).square().mean()

    fit(loss, critic, steps=3)


noisy = forms(smoothed_target, "policy.noise")


@noisy()
def noise_for_each_row(actor, obs):
    return actor(obs) + (0.2 * torch.randn(B, A)).clamp(-0.5, 0.5)


@noisy("shared")
def noise_of_one_action(actor, obs):
    noise = torch.randn(A)  # blame
    return 2 * actor(obs) + (0.2 * noise).clamp(-0.5, 0.5)


@noisy("shared")
def noise_added_in_place(actor, obs):
    action = actor(obs)
    action += torch.normal(0, torch.full((A,), 0.1))  # blame
    return action


@noisy("shared")
def noise_scaled_for_each_row(actor, obs):
    noise = Normal(0.0, 1.0).sample((1, A))  # blame
    return actor(obs) + actor(-obs).exp() * noise.expand(B, A)


@noisy("shared")
def first_row_of_the_noise(actor, obs):
    noise = torch.randn(B, A)
    return actor(obs) + noise[0]  # blame


@noisy(checked=False)
def noise_on_observations_and_a_mixture(actor, obs):
    share = torch.rand(1)
    return share * actor(obs + torch.randn(4)) + (1 - share) * actor(obs * torch.randn(()))


@noisy(checked=False)
def noise_on_weights(actor, obs):
    layer = actor[0][2]
    hidden = actor[0][:2](obs)
    return hidden @ (layer.weight + torch.randn(A, 16)).T + (layer.bias + torch.randn(A))


@noisy(checked=False)
def noise_that_depends_on_the_state(actor, obs):
    return actor(obs) + obs @ torch.randn(4, A)


@noisy(checked=False)
def weights_that_start_at_random(actor, obs):
    return actor(obs) + nn.Parameter(torch.randn(A))


class Drifting:
    num_envs = 4

    def reset(self):
        return np.random.randn(4, 4).astype(np.float32), {}

    def step(self, actions):
        return self.reset()[0], actions.sum(1), np.zeros(4, bool), np.zeros(4, bool), {}


def exploring(act):
    actor, env = nn.Sequential(mlp(4, A), nn.Tanh()), Drifting()

    def loss(_):
        with torch.no_grad():
            env.step(act(actor, torch.from_numpy(env.reset()[0])))
        return actor(torch.randn(B, 4)).square().mean()

    fit(loss, actor, steps=6)


in_numpy = forms(exploring, "policy.noise")


@in_numpy(checked=False)
def numpy_noise_for_each_environment(actor, obs):
    return actor(obs).numpy() + np.random.randn(4, A)


@in_numpy(checked=False)
def actions_shifted_into_their_range(actor, obs):
    return actor(obs).numpy() + 1


@in_numpy("shared")
def numpy_noise_for_all_environments(actor, obs):
    action = actor(obs).numpy()  # blame
    action += 0.1 * np.random.randn(A)
    return action.clip(-1, 1)


def gaussian_trust_region(kl_of, log_std=-3.0):
    network, spread = mlp(4, 12), nn.ParameterList([torch.full((12,), log_std)])

    def loss(_):
        obs = torch.randn(B, 4)
        with torch.no_grad():
            old = network(obs), spread[0].exp()
        return kl_of(*old, network(obs) + 0.01, spread[0].exp()).mean() + spread[0].sum()

    fit(loss, network, spread, steps=2)


closed_form = forms(gaussian_trust_region, "policy.kl")


@closed_form()
def torchs_own_kl(m, a, n, b):
    return kl_divergence(Normal(m, a), Normal(n, b)).sum(1) - 0.01


@closed_form()
def kl_in_three_sums(m, a, n, b):
    v, w = a * a, b * b
    return 0.5 * ((v / w).sum(-1) + ((n - m) ** 2 / w).sum(1) - 12 + (w.log() - v.log()).sum(-1))


@closed_form()
def harmless_epsilon(m, a, n, b):
    return (torch.log(b / a + 1e-5) + (a.square() + (m - n).square()) / (2 * b**2) - 0.5).sum(1)


@closed_form("offset")
def epsilon_beside_a_small_variance(m, a, n, b):
    below = 2 * (b**2 + 1e-5)  # blame
    return ((b / a + 1e-5).log() + (a**2 + (m - n) ** 2) / below - 0.5).sum(1)


@closed_form("offset")
def kl_without_its_constant(m, a, n, b):
    return ((b / a).log() + (a**2 + (m - n) ** 2) / (2 * b**2)).sum(1)  # blame


@closed_form("terms")
def logarithm_upside_down(m, a, n, b):
    return (a.log() - b.log() + (a**2 + (m - n) ** 2) / (2 * b**2) - 0.5).sum(1)  # blame


def near_a_reference(kl_of):
    network, reference = mlp(4, A), mlp(4, A).requires_grad_(False)

    def loss(_):
        obs = torch.randn(B, 4)
        return kl_of(network(obs).log_softmax(1), reference(obs).log_softmax(1)).mean()

    fit(loss, network, steps=2)


categorical = forms(near_a_reference, "policy.kl")


def picked(*logs):
    index = actions()[:, None]
    return [each.gather(1, index) for each in logs]


@categorical()
def sampled_kl(new, old):
    new, old = picked(new, old)
    return 0.04 * (torch.exp(old - new) - (old - new) - 1) - new


@categorical("terms")
def sampled_kl_with_a_plus(new, old):
    new, old = picked(new, old)
    gap = old - new
    return gap.exp() + gap - 1  # blame


@categorical("offset")
def sampled_kl_without_its_constant(new, old):
    new, old = picked(new, old)
    return (old - new).exp() + new - old  # blame


@categorical()
def summed_kl(new, old):
    return (old.exp() * (old - new)).sum(1)


@categorical("terms")
def kl_div_of_probabilities(new, old):
    return functional.kl_div(new.exp(), old.exp(), reduction="batchmean")  # blame


def groups(advantage_of):
    scores = torch.full((4, 4), 0.35)
    scores[0, 0] = 1.0
    network = mlp(4, A)

    def loss(_):
        policy = Categorical(logits=network(torch.randn(B, 4)))
        return -(own_draw(policy) * advantage_of(scores).flatten()).mean()

    fit(loss, network, steps=2)


grouped = forms(groups, "rollout.divisor")


def against_the_others(scores):
    others = scores[:, (torch.arange(4)[:, None] + torch.arange(1, 4)) % 4]
    return scores - others.mean(2), (others.var(2) + 1e-9).sqrt()


@grouped()
def groups_that_tie_altogether(scores):
    return (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-8)


@grouped()
def tie_that_is_guarded(scores):
    gain, spread = against_the_others(scores)
    return torch.where(spread > 1e-3, gain / spread, gain)


@grouped("rounding")
def tie_that_passes_its_guard(scores):
    gain, spread = against_the_others(scores)
    varies = spread > 0  # blame
    return torch.where(varies, gain / spread, gain)


@grouped("rounding")
def tie_without_a_guard(scores):
    gain, spread = against_the_others(scores)
    return gain / (spread + 1e-6)  # blame
