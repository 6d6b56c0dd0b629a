"""Slips in an optimiser's loop, its rate and its weights, and in copies of a network."""

import copy
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, Adam, lr_scheduler

import workbench
from tests.watching.parts import blamed, fit, mlp, serious
from workbench.watching.backends.torch import loop
from workbench.watching.rules.optimiser import accounts

FAULTS, HEALTHY = {}, {}
STEPS = 12


def fault(code, says, severity="error", forms=(None,)):
    """The script takes `broken`, and a form if it has several."""

    def register(script):
        for form in forms:
            name = f"{script.__name__} {getattr(form, '__name__', form or '')}".strip()
            FAULTS[name] = script, () if form is None else (form,), code, severity, says
        return script

    return register


def healthy(script):
    HEALTHY[script.__name__] = script
    return script


def obs():
    return torch.randn(8, 3)


def error_of(network):
    return (network(obs()) - 1).pow(2).mean()


def descend(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def with_adam(network):
    return network, Adam(network.parameters(), 0.01)


# Clearing


def by_the_optimiser(network, optimiser):
    optimiser.zero_grad()  # blame


def by_the_module(network, optimiser):
    network.zero_grad(set_to_none=False)  # blame


def through_data(network, optimiser):
    for weight in network.parameters():
        if weight.grad is not None:
            weight.grad.data.zero_()  # blame


def by_none(network, optimiser):
    for weight in network.parameters():
        weight.grad = None


@fault("optimizer.loop", "not cleared", forms=(by_the_module, through_data, by_none))
def never_cleared(broken, clear):
    critic, optimiser = with_adam(mlp(3, 1))
    for _ in range(STEPS):
        broken or clear(critic, optimiser)
        error_of(critic).backward()
        for weight in critic.parameters():
            weight.grad.data.clamp_(-0.1, 0.1)
        optimiser.step()  # blame


@fault("optimizer.loop", "not cleared")
def cleared_once_an_epoch(broken):
    critic, optimiser = with_adam(mlp(3, 1))
    for step in range(STEPS):
        if step % 3 == 0 or not broken:
            optimiser.zero_grad()
        error_of(critic).backward()
        clip_grad_norm_(critic.parameters(), 0.1)
        optimiser.step()  # blame


@fault("optimizer.loop", "not cleared")
def closure_that_does_not_clear(broken):
    critic, optimiser = with_adam(mlp(3, 1))
    for _ in range(STEPS):
        optimiser.step(lambda: (broken or critic.zero_grad(), error_of(critic).backward()))  # blame


@fault("optimizer.loop", "between", forms=(by_the_optimiser, by_the_module, through_data))
def cleared_too_late(broken, clear):
    critic = mlp(3, 1)
    optimiser = torch.optim.AdamW(critic.parameters())
    for _ in range(STEPS):
        broken or clear(critic, optimiser)
        error_of(critic).backward()
        broken and clear(critic, optimiser)
        optimiser.step()


@fault("optimizer.loop", "comes before the backward")
def stepped_too_early(broken):
    critic, optimiser = with_adam(mlp(3, 1))
    for _ in range(STEPS):
        optimiser.zero_grad()
        broken and optimiser.step()  # blame
        error_of(critic).backward()
        broken or optimiser.step()


@fault("optimizer.loop", "only the last", "warning")
def accumulation(broken):
    critic, optimiser = with_adam(mlp(3, 1))
    for batch in range(3 * STEPS):
        if broken or batch % 3 == 0:
            optimiser.zero_grad()  # blame
        error_of(critic).backward()
        if batch % 3 == 2:
            optimiser.step()


class ActorCritic:
    def __init__(self):
        self.actor, self.for_actor = with_adam(mlp(3, 3))
        self.critic, self.for_critic = with_adam(mlp(3, 1))

    def actor_loss(self):
        return -self.critic(self.actor(obs())).mean()


@fault("optimizer.loop", "trains other weights")
def actor_leaks_into_the_critic(broken):
    agent = ActorCritic()
    for step in range(2 * STEPS):
        broken or agent.for_critic.zero_grad()
        error_of(agent.critic).backward()
        agent.for_critic.step()  # blame
        agent.for_critic.zero_grad()
        if step % 2:
            descend(agent.for_actor, agent.actor_loss())


@fault("optimizer.loop", "trains other weights", "warning")
def both_losses_before_both_steps(broken):
    agent = ActorCritic()
    for _ in range(STEPS):
        agent.for_actor.zero_grad(), agent.for_critic.zero_grad()
        agent.actor_loss().backward(inputs=None if broken else list(agent.actor.parameters()))
        error_of(agent.critic).backward()
        agent.for_critic.step()  # blame
        agent.for_actor.step()


@fault("optimizer.loop", "not cleared")
def the_wrong_optimiser_is_cleared(broken):
    agent = ActorCritic()
    for _ in range(STEPS):
        (agent.for_actor if broken else agent.for_critic).zero_grad()
        error_of(agent.critic).backward()
        agent.for_critic.step()  # blame
        descend(agent.for_actor, agent.actor_loss())


# Stepping


@fault("optimizer.loop", "never steps", forms=("actor", "critic"))
def one_of_two_never_steps(broken, which):
    agent = ActorCritic()
    for _ in range(STEPS):
        agent.for_critic.zero_grad()
        error_of(agent.critic).backward()  # blame critic
        (broken and which == "critic") or agent.for_critic.step()
        agent.for_actor.zero_grad()
        agent.actor_loss().backward()  # blame actor
        (broken and which == "actor") or agent.for_actor.step()


@fault("optimizer.loop", "never steps")
def nothing_steps(broken):
    critic, optimiser = with_adam(mlp(3, 1))
    for _ in range(STEPS):
        optimiser.zero_grad()
        error_of(critic).backward()  # blame
        broken or optimiser.step()


@fault("optimizer.loop", "steps another optimiser")
def the_wrong_optimiser_steps(broken):
    agent = ActorCritic()
    for _ in range(STEPS):
        descend(agent.for_actor, error_of(agent.actor))
        agent.for_critic.zero_grad()
        error_of(agent.critic).backward()
        (agent.for_actor if broken else agent.for_critic).step()  # blame


# Clipping


def by_norm(network):
    clip_grad_norm_(network.parameters(), 0.1)  # blame


def by_value(network):
    nn.utils.clip_grad_value_(network.parameters(), clip_value=0.1)  # blame


def by_hand(network):
    for weight in network.parameters():
        weight.grad.data.clamp_(-0.1, 0.1)  # blame


@fault("optimizer.loop", "unclipped", forms=(by_norm, by_value, by_hand))
def clipped_after_the_step(broken, clip):
    critic, optimiser = with_adam(mlp(3, 1))
    for _ in range(STEPS):
        optimiser.zero_grad()
        error_of(critic).backward()
        broken or clip(critic)
        optimiser.step()
        clip(critic)


@fault("optimizer.loop", "raises them all", "warning")
def one_loss_for_actor_and_critic(broken):
    actor, critic = mlp(3, 4), mlp(3, 4)
    optimiser = Adam([*actor.parameters(), *critic.parameters()], 0.01)
    for _ in range(6):
        logs, values = actor(seen := obs()).log_softmax(-1), critic(seen)
        gains = logs.exp() * ((values if broken else values.detach()) - 0.2 * logs)  # blame
        conservative = (logs.exp().detach() * values).sum(-1).mean()
        fitted = (values[:, 0] - seen[:, 0]).square().mean() + 0.1 * conservative
        descend(optimiser, fitted - gains.sum(-1).mean())


@fault("target.copy", "is overwritten with", "warning")
def acting_copy_is_loaded_onto_the_learner(broken):
    learner, optimiser = with_adam(mlp(3, 4))
    actor = copy.deepcopy(learner)
    source, into = (actor, learner) if broken else (learner, actor)
    for step in range(STEPS):
        with torch.no_grad():
            acting = Categorical(logits=actor(seen := obs()))
        actions = acting.sample()
        scores = Categorical(logits=learner(seen)).log_prob(actions)
        weights = (scores.detach() - acting.log_prob(actions)).exp().clamp(max=1)
        descend(optimiser, -(scores * (weights * torch.randn(8))).mean())
        if step % 2:
            into.load_state_dict(source.state_dict())  # blame


@fault("optimizer.loop", "unclipped")
def clipped_before_the_backward_pass(broken):
    critic, optimiser = with_adam(mlp(3, 1))
    for _ in range(STEPS):
        optimiser.zero_grad()
        broken and by_norm(critic)
        error_of(critic).backward()
        optimiser.step()


# The rate


@fault("optimizer.rate", "negative")
def annealed_below_zero(broken):
    critic, optimiser = with_adam(mlp(3, 1))
    for step in range(STEPS + 2):
        for group in optimiser.param_groups:
            group["lr"] = 0.01 * (1 - step / (3 if broken else STEPS))  # blame
        descend(optimiser, error_of(critic))


def linear(optimiser, steps):
    return lr_scheduler.LinearLR(optimiser, 1, 0, steps)  # blame


def formula(optimiser, steps):
    def share(step):
        return min(step / 2, max(0, 1 - step / steps))  # blame

    return lr_scheduler.LambdaLR(optimiser, share)


@fault("optimizer.rate", "learn nothing", forms=(linear, formula))
def annealed_too_soon(broken, schedule):
    critic, optimiser = with_adam(mlp(3, 1))
    scheduler = schedule(optimiser, 4 if broken else 22)
    for _ in range(24):
        descend(optimiser, error_of(critic))
        scheduler.step()


@fault("optimizer.rate", "was 0 at 20 of 20")
def made_with_no_rate(broken):
    critic = mlp(3, 1)
    optimiser = SGD(critic.parameters(), 0 if broken else 0.01)  # blame
    for _ in range(20):
        descend(optimiser, error_of(critic))


# The weights


class Gaussian(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.mean, self.value = mlp(3, 4), nn.Linear(4, 2), nn.Linear(4, 1)
        self.log_std = nn.Parameter(torch.zeros(2))

    def forward(self, given):
        return Normal(self.mean(self.trunk(given)), self.log_std.exp())

    def loss(self):
        given = obs()
        gain = self(given).log_prob(torch.randn(8, 2)).sum(1) * torch.randn(8)
        return (self.value(self.trunk(given)) - 1).pow(2).mean() - gain.mean()


@fault("optimizer.parameters", "No optimiser", "warning", ("log_std", "value", "trunk"))
def part_left_out(broken, part):
    agent = Gaussian()
    weights = [w for name, w in agent.named_parameters() if not (broken and name.startswith(part))]
    optimiser = Adam(weights)  # blame
    for _ in range(STEPS):
        descend(optimiser, agent.loss())


@fault("optimizer.parameters", "trains nothing else")
def second_critic_left_out(broken):
    (actor, for_actor), first, second = with_adam(mlp(3, 3)), mlp(3, 1), mlp(3, 1)
    optimiser = Adam([*first.parameters(), *([] if broken else second.parameters())])  # blame
    for _ in range(STEPS):
        descend(optimiser, error_of(first) + error_of(second))
        action = actor(obs())
        descend(for_actor, -torch.min(first(action), second(action)).mean())


@fault("optimizer.parameters", "rest of their network", "warning")
def deep_head_left_out(broken):
    trunk, actor, critic = mlp(3, 4), mlp(4, 2), mlp(4, 1)
    optimiser = Adam(nn.ModuleList([trunk, actor, critic][: 3 - broken]).parameters())  # blame
    for _ in range(STEPS):
        features = trunk(obs())
        descend(optimiser, (critic(features) - 1).pow(2).mean() - actor(features).tanh().mean())


def td_error(online, target):
    with torch.no_grad():
        wanted = torch.rand(8, 1) + 0.9 * target(obs())
    return functional.mse_loss(online(obs()), wanted)


@fault("optimizer.parameters", "holds target.0.bias")
def optimiser_of_the_target(broken):
    online = mlp(3, 1)
    target = copy.deepcopy(online)
    optimiser = Adam((target if broken else online).parameters())  # blame
    for _ in range(STEPS):
        descend(optimiser, td_error(online, target))
        lerped(online, target)


@fault("optimizer.parameters", "instead")
def two_optimisers_of_the_critic(broken):
    actor, (critic, for_critic) = mlp(3, 3), with_adam(mlp(3, 1))
    for_actor = Adam((critic if broken else actor).parameters())  # blame
    for _ in range(STEPS):
        descend(for_critic, error_of(critic))
        descend(for_actor, -critic(actor(obs())).mean())


# Copies


def pairs(source, into):
    return zip(source.parameters(), into.parameters(), strict=True)


def loaded(source, into):
    into.load_state_dict(source.state_dict())  # blame


def copied(source, into):
    for new, old in pairs(source, into):
        old.data.copy_(0.01 * new.data + 0.99 * old.data)  # blame


def lerped(source, into):
    with torch.no_grad():
        torch._foreach_lerp_(list(into.parameters()), list(source.parameters()), 0.01)  # blame


def scaled_and_added(source, into):
    for new, old in pairs(source, into):
        old.data.mul_(0.99).add_(new.data, alpha=0.01)  # blame


def assigned(source, into):
    for new, old in pairs(source, into):
        old.data = 0.01 * new.data + 0.99 * old.data  # blame


COPIES = (loaded, copied, lerped, scaled_and_added, assigned)


@fault("target.copy", "undoes", forms=COPIES)
def copied_the_wrong_way(broken, follow):
    online, optimiser = with_adam(mlp(3, 1))
    target = copy.deepcopy(online)
    for step in range(2 * STEPS):
        descend(optimiser, td_error(online, target))
        if step % 3 == 2:
            follow(target, online) if broken else follow(online, target)


@fault("target.copy", "1.00% of the way")
def one_call_of_a_helper_is_swapped(broken):
    first, second = mlp(3, 1), mlp(3, 1)
    slow_first, slow_second = copy.deepcopy(first), copy.deepcopy(second)

    def follow(source, into):
        for new, old in pairs(source, into):
            old.data.lerp_(new.data, 0.01)

    def loss(_):
        follow(first, slow_first)
        follow(*(second, slow_second)[:: -1 if broken else 1])  # blame
        return td_error(first, slow_first) + td_error(second, slow_second)

    fit(loss, first, second)


@fault("target.alias", "onto itself", "warning", COPIES)
def target_is_the_learner(broken, follow):
    learner, optimiser = with_adam(mlp(3, 1))
    lagging = copy.deepcopy(learner)
    if broken:
        lagging = learner  # blame alias
    for _ in range(STEPS):
        descend(optimiser, td_error(learner, lagging))
        follow(learner, lagging)


def sampled(own, reference):
    chosen = torch.randint(3, (8, 1))
    gap = reference.log_softmax(1).gather(1, chosen) - own.log_softmax(1).gather(1, chosen)
    return (gap.exp() - gap - 1).mean()


def exact(own, reference):
    return kl_divergence(Categorical(logits=own), Categorical(logits=reference)).mean()


def by_kl_div(own, reference):
    return functional.kl_div(own.log_softmax(1), reference.softmax(1), reduction="batchmean")


def of_normals(own, reference):
    return kl_divergence(Normal(own, 1.0), Normal(reference, 1.0)).mean()


@fault("target.alias", "both sides", "warning", (sampled, exact, by_kl_div, of_normals))
def reference_is_the_policy(broken, distance):
    policy, optimiser = with_adam(mlp(3, 3))
    anchor = copy.deepcopy(policy)
    if broken:
        anchor = policy.eval()  # blame alias
    for _ in range(STEPS):
        given = obs()
        with torch.no_grad():
            reference = anchor(given)
        descend(optimiser, error_of(policy) + 0.1 * distance(policy(given), reference))


def several_epochs(policy, score_reference, weights):
    optimiser = Adam(weights, 0.01)
    for _ in range(4):
        given = obs()
        with torch.no_grad():
            old, reference = policy(given).log_softmax(1), score_reference(given).log_softmax(1)
        for _ in range(4):
            own = policy(given).log_softmax(1)
            gain = (own - old).exp() * torch.randn(8, 3)
            descend(optimiser, (0.1 * (own - reference).pow(2) - gain).mean())


@fault("target.alias", "both sides", "warning")
def reference_is_scored_once_a_rollout(broken):
    tuned = mlp(3, 3)
    original = copy.deepcopy(tuned)
    if broken:
        original = tuned  # blame alias
    several_epochs(tuned, original, tuned.parameters())


@pytest.mark.parametrize("name", FAULTS)
def test_a_slip_is_named_at_its_line_and_its_repair_passes(watched, name):
    script, form, code, severity, says = FAULTS[name]
    (finding,) = watched(script, True, *form).findings
    assert (finding.code, finding.severity) == (code, severity)
    assert says in finding.message
    mark = {"target.alias": "alias"}.get(code, form[0] if script is one_of_two_never_steps else "")
    assert f"# blame {mark}".strip() in blamed(finding)
    repaired = watched(script, False, *form)
    assert (serious(repaired), repaired.verdict) == ([], "pass")


@healthy
def frozen_networks_left_with_gradients():
    for distance in (sampled, exact, by_kl_div, functional.mse_loss):
        agent = nn.ModuleDict({"student": mlp(3, 3), "teacher": mlp(3, 3, nn.Linear(16, 16))})
        reference, judge = copy.deepcopy(agent.student), mlp(3, 1)

        def loss(_, agent=agent, distance=distance, reference=reference, judge=judge):
            own = agent.student(given := obs())
            kept_near = distance(own, agent.teacher(given)) + distance(own, reference(given))
            return kept_near - judge(own).mean()

        fit(loss, agent.student)


@healthy
def teacher_in_a_term_of_its_own():
    student, teacher = mlp(3, 3), mlp(3, 3)

    def loss(_):
        given = obs()
        own, theirs = (each(given).log_softmax(1)[:, 0].mean() for each in (student, teacher))
        return own - theirs

    fit(loss, student)


@healthy
def pretrained_encoder():
    encoder, head = mlp(3, 4), mlp(4, 1)
    encoder.load_state_dict(mlp(3, 4).state_dict())
    fit(lambda _: error_of(nn.Sequential(encoder, head)), head)


@healthy
def inputs_with_gradients():
    critic, given = mlp(3, 1), obs().requires_grad_()
    fit(lambda _: critic(given).pow(2).mean(), critic)


@healthy
def trunk_in_two_optimisers_or_in_its_own():
    for shared in (True, False):
        trunk, heads = mlp(3, 4), [mlp(4, 1), mlp(4, 1)]
        networks = [nn.Sequential(trunk, head) for head in heads]
        optimisers = [Adam(each.parameters()) for each in (networks if shared else heads)]
        own = Adam(trunk.parameters())
        for _ in range(STEPS):
            own.zero_grad()
            for network, optimiser in zip(networks, optimisers, strict=True):
                descend(optimiser, error_of(network))
            shared or own.step()


@healthy
def one_loss_for_optimisers_of_different_paces():
    agent = ActorCritic()
    for step in range(2 * STEPS):
        descend(agent.for_actor, agent.actor_loss() + error_of(agent.critic))
        if step % 2:
            agent.for_critic.step(), agent.for_critic.zero_grad()


@healthy
def actor_that_waits_for_its_critic():
    agent = ActorCritic()
    for step in range(2 * STEPS):
        descend(agent.for_critic, error_of(agent.critic))
        agent.for_actor.zero_grad()
        agent.actor_loss().backward()
        step < 20 or agent.for_actor.step()


@healthy
def gradients_set_by_hand():
    agent = ActorCritic()
    for _ in range(STEPS):
        weights = list(agent.critic.parameters())
        for weight, new in zip(
            weights, torch.autograd.grad(error_of(agent.critic), weights), strict=True
        ):
            weight.grad = new if weight.grad is None else weight.grad.copy_(new)
        clip_grad_norm_(weights, 0.1)
        agent.for_critic.step()
        descend(agent.for_actor, agent.actor_loss())


@healthy
def actor_moved_by_hand():
    actor, critic = mlp(3, 1), mlp(3, 1)
    optimiser = Adam([*actor.parameters(), *critic.parameters()])
    for _ in range(STEPS):
        optimiser.zero_grad()
        error_of(actor).backward()
        for weight in actor.parameters():
            weight.data -= 0.01 * weight.grad + 0.001 * weight.data
        descend(optimiser, error_of(critic))


@healthy
def sharpness_aware_steps():
    critic, optimiser = with_adam(mlp(3, 1))
    for _ in range(STEPS):
        kept = copy.deepcopy(critic.state_dict())
        for climbs in (True, False):
            optimiser.zero_grad()
            error_of(critic).backward()
            for weight in critic.parameters() if climbs else ():
                weight.data += 0.01 * weight.grad
        critic.load_state_dict(kept)
        optimiser.step()
        clip_grad_norm_(critic.parameters(), float("inf"))


@healthy
def resets_checkpoints_and_averages():
    online, optimiser = with_adam(mlp(3, 1))
    target, initial, slow = (copy.deepcopy(online) for _ in range(3))
    for step in range(30):
        descend(optimiser, td_error(online, target))
        copied(online, slow)
        if step % 4 == 3:
            loaded(online, target), slow(obs()), loaded(slow, online)
        if step % 10 == 9:
            loaded(initial, online)


@healthy
def encoder_shared_with_the_target():
    encoder = mlp(3, 4)
    online, target = (nn.Sequential(encoder, mlp(4, 1)) for _ in range(2))
    fit(lambda _: (copied(online, target), td_error(online, target))[1], online)


@healthy
def no_target_network():
    online = mlp(3, 1)
    fit(lambda _: td_error(online, online), online)


@healthy
def one_step_on_each_rollout():
    policy, critic = mlp(3, 3), mlp(3, 1)

    def loss(_):
        given = obs()
        with torch.no_grad():
            old, old_value = Categorical(logits=policy(given)), critic(given)
            action = old.sample()
        new = Categorical(logits=policy(given))
        ratio = (new.log_prob(action) - old.log_prob(action)).exp()
        value = old_value + (critic(given) - old_value).clamp(-0.2, 0.2)
        return (kl_divergence(old, new) - ratio * torch.randn(8)).mean() + value.pow(2).mean()

    fit(loss, policy, critic)


@healthy
def adapters_switched_off():
    base, adapter = mlp(3, 3).requires_grad_(False), nn.Linear(3, 3, bias=False)
    nn.init.zeros_(adapter.weight)

    def loss(_):
        own = base(given := obs()) + adapter(given)
        return own.pow(2).mean() + sampled(own, base(given))

    fit(loss, adapter, lr=1e-9)


@healthy
def adapters_scaled_to_zero():
    base, adapter = mlp(3, 3).requires_grad_(False), nn.Linear(3, 3, bias=False)
    nn.init.zeros_(adapter.weight)

    def policy(given, scale=1.0):
        return base(given) + scale * adapter(given)

    several_epochs(policy, lambda given: policy(given, 0.0), adapter.parameters())


@pytest.mark.parametrize("name", HEALTHY)
def test_a_sound_loop_that_looks_odd_passes(watched, name):
    report = watched(HEALTHY[name])
    assert (serious(report), "optimizer.loop" in report.checked) == ([], True)


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.permutations(["clear", "backward", "clip", "step"]), st.booleans())
def test_only_the_rotations_of_the_right_order_pass(order, to_none):
    with workbench.watch() as report:
        critic, optimiser = with_adam(nn.Linear(3, 1))
        calls = {
            "clear": lambda: optimiser.zero_grad(to_none),
            "backward": lambda: error_of(critic).backward(),
            "clip": lambda: by_norm(critic),
            "step": optimiser.step,
        }
        for name in itertools.islice(itertools.cycle(order), 4 * 9):
            calls[name]()
    is_right = "clear backward clip step" in " ".join(2 * order)
    assert [found.code for found in report.findings] == ["optimizer.loop"] * (not is_right)


def test_gradients_are_no_longer_read_after_the_first_updates(watched, monkeypatch):
    reads, read = [], accounts.samples_of
    monkeypatch.setattr(accounts, "samples_of", lambda tensors: reads.append(1) or read(tensors))
    critic, counts = nn.Linear(3, 1), []
    watched(lambda: fit(lambda _: counts.append(len(reads)) or error_of(critic), critic, steps=60))
    assert 0 < counts[loop.PASSES + 4] == counts[-1]
