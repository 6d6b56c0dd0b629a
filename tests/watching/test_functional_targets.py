"""Target networks that are bare tensors are judged like modules."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict, from_module, from_modules
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.func import functional_call, stack_module_state, vmap
from torch.nn import functional
from torchrl import modules, objectives
from torchrl.data import Bounded, OneHot

from tests.watching.parts import blamed, mlp, serious
from workbench.watching.backends.torch import schedule

STEPS = 24


def cloned(weights):
    return {name: weight.detach().clone() for name, weight in weights.items()}


def dictionary():
    net = mlp(3, 2)
    online = dict(net.named_parameters())
    return online, cloned(online), lambda weights, obs: functional_call(net, weights, obs)


def ensemble(inputs=3):
    online, _ = stack_module_state([mlp(inputs, 2), mlp(inputs, 2)])
    base = mlp(inputs, 2).to("meta")
    run = vmap(lambda weights, obs: functional_call(base, weights, obs), (0, None))
    return online, cloned(online), run


def tensordict(stacked):
    base = mlp(3, 2)
    online = from_modules(mlp(3, 2), mlp(3, 2), as_module=True) if stacked else from_module(base)

    def run(weights, obs):
        with weights.to_module(base):
            return base(obs)

    return online, online.data.clone(), vmap(run, (0, None)) if stacked else run


def by_hand(related=True):
    """The first matrix has the shape of a batch."""

    def made():
        return [0.3 * torch.randn(shape) for shape in ((8, 3), (8,), (8, 2), (2,))]

    def run(weights, obs):
        return functional.linear(obs, *weights[:2]).tanh() @ weights[2] + weights[3]

    online = [weight.requires_grad_() for weight in made()]
    return online, [weight.detach().clone() for weight in online] if related else made(), run


STYLES = {
    "functional_call": dictionary,
    "stack_module_state": ensemble,
    "from_module": lambda: tensordict(False),
    "from_modules": lambda: tensordict(True),
    "list": by_hand,
    "never copied": lambda: by_hand(related=False),
}


def keys(weights):
    if isinstance(weights, list):
        return range(len(weights))
    return list(weights if isinstance(weights, dict) else weights.keys(True, True))


def soft(online, target, step):
    for key in keys(online):
        target[key].lerp_(online[key], 0.01)


def replaced(online, target, step, every=10):
    for key in keys(online) if step % every == every - 1 else ():
        target[key] = online[key].detach().clone()


def swapped(online, target, step):
    for key in keys(online):
        target[key].data = 0.9 * target[key].data + 0.1 * online[key].data


def forgotten(online, target, step):
    pass


def matrices_only(online, target, step):
    for key in list(keys(online))[::2]:
        target[key].copy_(online[key])


def from_itself(online, target, step):
    for key in keys(online):
        target[key] = 0.5 * target[key] + 0.5 * target[key]


def backwards(online, target, step):
    for key in keys(online):
        online[key].lerp_(target[key], 0.05)  # blame


def learn(style, follow, steps=STEPS):
    online, target, run = STYLES[style]()
    optimiser = torch.optim.Adam([online[key] for key in keys(online)], 1e-2)
    for step in range(steps):
        with torch.no_grad():
            goal = torch.rand(8) + 0.9 * run(target, torch.randn(8, 3)).amax(-1)  # use
        loss = (run(online, torch.randn(8, 3))[..., 0] - goal).pow(2).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        with torch.no_grad():
            follow(online, target, step)


def is_quiet(report):
    return serious(report) == [] and {"target.stale", "target.copy"} <= set(report.checked)


@pytest.mark.parametrize("style", STYLES)
def test_a_forgotten_target_is_named_where_it_is_used(watched, style):
    (finding,) = watched(learn, style, forgotten).findings
    assert (finding.code, finding.evidence["target"]) == ("target.stale", "target")
    assert "# use" in blamed(finding)
    assert len(finding.evidence["parameters"]) == 4
    assert is_quiet(watched(learn, style, soft))


@pytest.mark.parametrize("follow", [replaced, swapped])
def test_new_tensors_in_the_place_of_the_old_are_an_update(watched, follow):
    assert is_quiet(watched(learn, "functional_call", follow))


def test_so_are_those_that_come_after_the_trace(watched, monkeypatch):
    monkeypatch.setattr(schedule, "OPENING_OPS", 300)
    assert is_quiet(watched(learn, "list", lambda *given: replaced(*given, every=70), 80))


@pytest.mark.parametrize(
    ("follow", "words"), [(matrices_only, "partly"), (from_itself, "not moved")]
)
def test_an_update_that_leaves_weights_behind(watched, follow, words):
    (finding,) = watched(learn, "list", follow).findings
    assert (finding.code, words in finding.message) == ("target.stale", True)


@pytest.mark.parametrize("style", ["functional_call", "stack_module_state", "list"])
def test_an_average_the_wrong_way_round(watched, style):
    (finding,) = watched(learn, style, backwards).findings
    assert (finding.code, finding.severity) == ("target.copy", "error")
    assert "# blame" in blamed(finding)
    assert "target[" in finding.message


def test_a_dictionary_of_views_is_the_learner_itself(watched):
    def script():
        net = mlp(3, 1)
        lagging = {name: weight.detach() for name, weight in net.named_parameters()}  # blame
        optimiser = torch.optim.Adam(net.parameters())
        for step in range(6):
            goal = 1 + 0.9 * functional_call(net, lagging, torch.randn(8, 3))
            optimiser.zero_grad()
            functional.mse_loss(net(torch.randn(8, 3)), goal).backward()
            optimiser.step()
            soft(net.state_dict(), lagging, step)

    (finding,) = watched(script).findings
    assert (finding.code, "# blame" in blamed(finding)) == ("target.alias", True)


def test_references_and_fixed_features_are_no_targets(watched):
    def script():
        policy, critic = mlp(3, 4), mlp(16, 1, nn.Linear(16, 16))
        start, slow = cloned(dict(policy.named_parameters())), copy.deepcopy(critic)
        lift, mix = torch.randn(16, 3), torch.randn(16, 16) / 4
        optimiser = torch.optim.Adam([*policy.parameters(), *critic.parameters()], 1e-2)
        for _ in range(STEPS):
            obs = torch.randn(2, 16, 3)
            now, after = functional.linear(functional.linear(obs, lift).tanh(), mix)
            own = policy(obs[0]).log_softmax(1)
            reference = functional_call(policy, start, obs[0]).log_softmax(1)
            loss = (own.exp() * (own - reference - torch.randn(16, 4))).mean()
            loss = loss + functional.mse_loss(critic(now), 1 + 0.9 * slow(after).detach())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            slow.load_state_dict(critic.state_dict())

    assert is_quiet(watched(script))


def torchrl_loss(name):
    if name == "DQN":
        actor = modules.QValueActor(mlp(3, 2), in_keys=["observation"], spec=OneHot(2))
        return objectives.DQNLoss(actor, action_space="one_hot", delay_value=True), OneHot(2)
    spec = Bounded(-1, 1, (1,))
    critic = modules.ValueOperator(modules.MLP(4, 1, num_cells=[8]), ["observation", "action"])
    if name == "SAC":
        net = nn.Sequential(mlp(3, 2), NormalParamExtractor())
        net = TensorDictModule(net, ["observation"], ["loc", "scale"])
        actor = modules.ProbabilisticActor(
            net, ["loc", "scale"], spec=spec, distribution_class=modules.TanhNormal
        )
        return objectives.SACLoss(actor, critic), spec
    actor = modules.Actor(nn.Sequential(mlp(3, 1), nn.Tanh()), spec=spec)
    if name == "TD3":
        return objectives.TD3Loss(actor, critic, action_spec=spec), spec
    return objectives.DDPGLoss(actor, critic), spec


def torchrl(name, hard, stepped):
    losses, spec = torchrl_loss(name)
    updater = (
        objectives.HardUpdate(losses, value_network_update_interval=10)
        if hard
        else objectives.SoftUpdate(losses, tau=0.005)
    )
    optimiser = torch.optim.Adam(losses.parameters(), 3e-3)
    ends = dict.fromkeys(("done", "terminated"), torch.zeros(8, 1, dtype=torch.bool))
    for _ in range(STEPS):
        after = {"observation": torch.randn(8, 3), "reward": torch.rand(8, 1), **ends}
        batch = {"observation": torch.randn(8, 3), "action": spec.rand((8,)), "next": after}
        terms = losses(TensorDict(batch, [8]))
        optimiser.zero_grad()
        sum(term for key, term in terms.items() if key.startswith("loss")).backward()
        optimiser.step()
        if stepped:
            updater.step()


@pytest.mark.parametrize(
    ("name", "hard", "targets"),
    [
        ("DQN", True, {"value"}),
        ("SAC", False, {"qvalue"}),
        ("TD3", False, {"actor", "qvalue"}),
        ("DDPG", True, {"value"}),
    ],
)
def test_torchrl_with_and_without_the_updaters_step(watched, name, hard, targets):
    found = watched(torchrl, name, hard, False).findings
    assert {(finding.code, finding.evidence.get("target")) for finding in found} == {
        ("target.stale", f"losses.target_{target}_network_params") for target in targets
    }
    assert all("losses(" in blamed(finding) for finding in found)
    assert is_quiet(watched(torchrl, name, hard, True))


def mapped_critics(masks):
    env = gym.make("CartPole-v1")
    obs, rows = env.reset(seed=0)[0], []
    for action in torch.randint(2, (300,)).tolist():
        after, reward, ended, _, _ = env.step(action)
        rows.append((obs, action, reward, after, ended))
        obs = env.reset()[0] if ended else after
    columns = [torch.as_tensor(np.array(column)) for column in zip(*rows, strict=True)]
    online, target, run = ensemble(inputs=4)
    optimiser = torch.optim.Adam(online.values())
    for step in range(12):
        picked = torch.randint(len(rows), (64,))
        obs, action, reward, after, ended = (column[picked] for column in columns)
        best = run(target, after).amax(2).amin(0)
        goal = reward.float() + 0.9 * (best * ~ended if masks else best)
        values = run(online, obs).gather(2, action.expand(2, -1)[..., None])[..., 0]
        optimiser.zero_grad()
        (values - goal).pow(2).mean().backward()
        optimiser.step()
        with torch.no_grad():
            soft(online, target, step)


def test_the_target_of_mapped_critics_is_compared_with_what_happened(watched):
    report = watched(mapped_critics, True)
    assert (serious(report), report.data["learning"]["target"]["terminations"]) == ([], "stops")
    assert [finding.code for finding in watched(mapped_critics, False).findings] == ["value.target"]


def test_values_that_are_computed_under_vmap_explain_the_returns(watched):
    def script():
        env, critic = gym.make("CartPole-v1"), mlp(4, 1)
        optimiser = torch.optim.Adam(critic.parameters())
        obs, rows = env.reset(seed=0)[0], []
        for action in torch.randint(2, (128,)).tolist():
            after, _, ended, _, _ = env.step(action)
            rows.append((obs, after, ended))
            obs = env.reset()[0] if ended else after
        obs, after, ended = (torch.as_tensor(np.array(each)) for each in zip(*rows, strict=True))
        with torch.no_grad():
            values, later = vmap(critic)(torch.stack([obs, after]))[..., 0]
            errors = 1 + 0.9 * later * ~ended - values
            for step in reversed(range(127)):
                errors[step] += 0.9 * 0.8 * ~ended[step] * errors[step + 1]
        functional.mse_loss(critic(obs)[:, 0], errors + values).backward()
        optimiser.step()

    target = watched(script).data["learning"]["target"]
    assert (target["gamma"], target["gae_lambda"]) == pytest.approx((0.9, 0.8), abs=1e-3)
