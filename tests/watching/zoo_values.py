"""Non-finite values, written unlike the examples. Each runs broken or repaired."""

import io
import math

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Normal

from tests.watching.parts import fit, mlp

CASES = {}


def case(code, stage, **evidence):
    def register(function):
        CASES[function.__name__] = function, code, {"stage": stage, **evidence}
        return function

    return register


class SquashedActor(nn.Module):
    def __init__(self, margin):
        super().__init__()
        self.body, self.margin = mlp(3, 2), margin

    def log_prob(self, obs, action):
        raw = torch.atanh(action.clamp(-1 + self.margin, 1 - self.margin))  # blame
        return Normal(self.body(obs), 1.0, validate_args=False).log_prob(raw).sum(-1)


@case("value.inf", "forward", op="atanh")
def saturated_tanh_inverted(broken):
    actor = SquashedActor(0 if broken else 1e-6)
    actions = (20 * torch.randn(32, 2)).tanh()
    fit(lambda _: -actor.log_prob(torch.randn(32, 3), actions).mean(), actor)


class Scale(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.broken = broken

    def forward(self, x):
        return torch.log(x if self.broken else x.abs() + 1)  # blame


@case("value.nan", "forward", op="log", module="policy.2")
def log_inside_a_module_crashes_a_distribution(broken):
    policy = mlp(3, 2, Scale(broken))
    fit(
        lambda _: (
            Normal(policy(torch.randn(8, 3)), 1.0).entropy().mean() + policy(torch.ones(3)).sum()
        ),
        policy,
    )


@case("value.nan", "forward", op="log")
def stored_in_a_buffer_and_used_much_later(broken):
    critic, memory = mlp(3, 1), torch.zeros(50_000, 3)
    for row in range(600):
        level = torch.full((3,), -1.0 if broken and row == 7 else 2.0)
        memory[row] = level.log()  # blame
    fit(lambda step: critic(memory[100 - 10 * step :][:32]).pow(2).mean(), critic, steps=11)


@case("value.nan", "forward", op="div")
def in_place_normalising(broken):
    critic = mlp(3, 1)

    def loss(step):
        returns = torch.ones(16) if step == 5 else torch.randn(16)
        returns -= returns.mean()
        returns /= returns.std() + (0 if broken else 1e-8)  # blame
        returns *= 0.5
        return (critic(torch.randn(16, 3))[:, 0] - returns).abs().mean()

    fit(loss, critic)


@case("value.nan", "forward")
def born_in_numpy(broken):
    critic = mlp(3, 1)

    def loss(step):
        returns = np.ones(16, np.float32) if step == 5 else np.random.randn(16).astype("f")
        returns = (returns - returns.mean()) / (returns.std() + (0 if broken else 1e-6))  # blame
        return (critic(torch.randn(16, 3))[:, 0] - torch.from_numpy(returns)).pow(2).mean()

    fit(loss, critic)


@case("value.nan", "forward", op="sqrt")
def carried_through_numpy(broken):
    critic = mlp(3, 1)

    def loss(step):
        bonus = (torch.randn(16) + (0 if broken else 9)).sqrt()  # blame
        stored = np.array(bonus.detach().numpy().tolist(), np.float32)
        return (critic(torch.randn(16, 3))[:, 0] - torch.tensor(stored)).pow(2).mean()

    fit(loss, critic)


@case("value.nan", "forward")
def every_action_masked(broken):
    policy = mlp(3, 4)

    def loss(step):
        legal = torch.ones(8, 4, dtype=torch.bool)
        legal[:, 0], legal[5] = False, not (broken and step == 3)
        logits = torch.where(legal, policy(torch.randn(8, 3)), -math.inf)
        distribution = Categorical(logits=logits)  # blame
        return distribution.log_prob(distribution.sample()).mean()

    fit(loss, policy)


@case("value.nan", "forward", op="mean")
def mean_of_nothing(broken):
    critic = mlp(3, 1)

    def loss(step):
        errors, alive = critic(torch.randn(8, 3)).pow(2), torch.full((8,), step != 4 or not broken)
        return errors[alive].mean()  # blame

    fit(loss, critic)


@case("value.nan", "forward", op="log")
def not_the_harmless_one_that_came_first(broken):
    critic = mlp(3, 1)

    def loss(step):
        float(torch.tensor([]).mean())  # no episode has finished yet
        weights = torch.log(torch.rand(8, 1) - (0.5 if broken and step == 6 else 0))  # blame
        return (weights * critic(torch.randn(8, 3))).mean()

    fit(loss, critic)


def distance(a, b, epsilon):
    return ((a - b).pow(2).sum(-1) + epsilon).sqrt()  # blame


@case("value.nan", "backward", op="sqrt")
def root_at_zero_in_a_helper(broken):
    encoder = mlp(3, 4)

    def loss(step):
        obs = torch.randn(8, 3)
        goal = obs if step == 3 else torch.randn(8, 3)
        return distance(encoder(obs), encoder(goal), 0 if broken else 1e-8).mean()

    fit(loss, encoder)


@case("value.nan", "backward")
def padded_rows(broken):
    critic = mlp(3, 1)

    def loss(step):
        lengths = torch.tensor([3.0, 2, 0, 4])
        total = critic(torch.randn(4, 3))[:, 0]
        mean = total / (lengths if broken else lengths.clamp(min=1))  # blame
        return mean[lengths > 0].pow(2).mean()

    fit(loss, critic)


@case("value.nan", "backward", op="sqrt")
def backward_then_clipping(broken):
    critic = mlp(3, 1)
    optimiser = torch.optim.SGD(critic.parameters(), 0.01)
    for _ in range(8):
        spread = (critic(torch.randn(8, 3)).relu() * 0 + (0 if broken else 1)).sqrt()  # blame
        optimiser.zero_grad()
        (spread.mean() + critic(torch.randn(8, 3)).mean()).backward()
        nn.utils.clip_grad_norm_(critic.parameters(), 1.0)
        optimiser.step()


@case("value.nan", "backward", op="sqrt")
def no_optimiser_and_no_module(broken):
    weights = torch.zeros(3, requires_grad=True)
    for _ in range(5):
        penalty = (weights.pow(2).sum() + (0 if broken else 1e-6)).sqrt()  # blame
        (penalty + (torch.randn(8, 3) @ weights - 1).pow(2).mean()).backward()
        with torch.no_grad():
            weights -= 0.1 * weights.grad
        weights.grad = None


@case("value.nan", "backward", op="sqrt")
def hidden_by_a_gradient_scaler(broken):
    critic = mlp(3, 1)
    optimiser, scaler = torch.optim.SGD(critic.parameters(), 0.01), torch.amp.GradScaler("cpu")
    for _ in range(24):
        value = critic(torch.randn(8, 3))
        loss = (value - value + (0 if broken else 1)).sqrt().mean() + value.mean()  # blame
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()


@case("value.nan", "backward", op="sqrt")
def with_anomaly_detection_on(broken):
    critic = mlp(3, 1)

    def loss(_):
        value = critic(torch.randn(8, 3))
        safe = value.abs().sqrt()
        return torch.where(value > 9, (value - 9 * broken + 5).sqrt(), safe).mean()  # blame

    with torch.autograd.set_detect_anomaly(True):
        fit(loss, critic)


@case("value.nan", "forward", located=True)
def a_spoiled_checkpoint(broken):
    critic, file = mlp(3, 1), io.BytesIO()
    saved = {name: value.numpy().copy() for name, value in critic.state_dict().items()}
    torch.save({name: torch.from_numpy(value) for name, value in saved.items()}, file)
    raw = file.getvalue()
    spoiled = raw.replace(saved["2.bias"].tobytes(), np.float32(math.nan).tobytes())
    tensors = torch.load(io.BytesIO(spoiled if broken else raw))  # blame
    critic.load_state_dict(tensors)
    fit(lambda _: critic(torch.randn(8, 3)).pow(2).mean(), critic)


@case("value.nan", "env", env_step=3, copies=[1])
def an_environment_defined_late_and_without_reset(broken):
    policy = mlp(2, 1)
    fit(lambda _: policy(torch.randn(8, 2)).pow(2).mean(), policy)

    class Drift:
        def __init__(self):
            self.state = torch.tensor([[9.0, 9], [9, 2.5 if broken else 9]])

        def step(self):
            self.state = self.state - 1
            return self.state.sqrt(), torch.zeros(2), torch.zeros(2), {}  # blame

    env = Drift()
    for _ in range(5):
        env.step()


@case("value.nan", "optimizer")
def schedule_makes_a_nan_rate(broken):
    critic = mlp(3, 1)
    optimiser = torch.optim.RMSprop(critic.parameters(), 0.01)
    for step in range(8):
        optimiser.param_groups[0]["lr"] = math.nan if broken and step == 5 else 0.01
        optimiser.zero_grad()
        critic(torch.randn(8, 3)).pow(2).mean().backward()
        optimiser.step()  # blame


class Particles:
    """A batched torch environment with no base class."""

    def __init__(self, floor):
        self.floor, self.time = floor, 0

    def reset(self):
        self.mass, self.speed = torch.ones(6), torch.zeros(6)
        return torch.stack([self.mass, self.speed, self.speed], 1)

    def step(self, push):
        self.time += 1
        self.mass[4] -= 0.25
        self.speed += (push * 0) / self.mass.clamp(min=self.floor)  # blame
        obs = torch.stack([self.mass, torch.zeros(6), self.speed], 1)
        return obs, -push.pow(2), torch.zeros(6, dtype=torch.bool), {}


@case("value.nan", "env", env_step=4, copies=[4], columns=[2], op="div")
def batched_torch_environment(broken):
    policy, env = mlp(3, 1), Particles(0 if broken else 0.1)
    state = [env.reset()]

    def loss(step):
        distribution = Normal(policy(state[0])[:, 0], 1.0)
        action = distribution.sample()
        state[0], reward, _, _ = env.step(action)
        return -(distribution.log_prob(action) * reward).mean()

    fit(loss, policy)


class Tank(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, leaks_at):
        self.leaks_at, self.best, self.last_return = leaks_at, -math.inf, math.nan

    def reset(self, *, seed=None, options=None):
        self.time, self.level = 0, 1.0
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.time += 1
        limit = math.inf
        if self.time == self.leaks_at:
            self.level = limit - limit  # blame
        obs = np.array([0, min(self.level, limit), action], np.float32)
        return obs, 1.0, False, False, {}


@case("value.nan", "env", env_step=9, copies=[2], columns=[1], environment="Tank")
def one_copy_of_a_vector_environment(broken):
    makers = [lambda i=i: Tank(9 if broken and i == 2 else None) for i in range(3)]
    envs = gym.wrappers.vector.ClipReward(gym.vector.SyncVectorEnv(makers), -1, 1)
    envs.reset()
    for _ in range(20):
        envs.step(np.zeros(3, int))


@case("value.inf", "env", env_step=6, field="reward")
def a_function_given_to_a_library_wrapper(broken):
    rewards = iter([1.0] * 5 + [math.inf if broken else 1.0] * 5)

    def shaped(reward):
        return reward * next(rewards)  # blame

    env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), shaped)
    env.reset(seed=0)
    for step in range(8):
        env.step(step % 2)


@case("value.nan", "forward", op="sqrt")
def an_action_that_the_environment_clips(broken):
    actor, env = mlp(3, 1), gym.make("Pendulum-v1", disable_env_checker=True)
    obs, _ = env.reset(seed=0)
    for _ in range(5):
        with torch.no_grad():
            action = (actor(torch.as_tensor(obs)) + (-9 if broken else 1)).sqrt()  # blame
        obs, *_ = env.step(np.clip(action.numpy(), -2, 2))
