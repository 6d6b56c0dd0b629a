"""Training scripts with sleeps and busy loops planted in their phases, whose time they add up."""

PRELUDE = """
import collections, json, threading, time
import numpy as np

spent = collections.Counter()

def rest(phase, ms):
    start = time.perf_counter()
    time.sleep(ms / 1000)  # rests
    spent[phase] += time.perf_counter() - start

def spin(phase, ms):
    ms *= 3  # A busy loop that loses its core loses samples, so it needs more of them.
    start = time.perf_counter()
    while time.perf_counter() - start < ms / 1000: pass  # spins
    spent[phase] += time.perf_counter() - start
"""
TORCH = """
import torch
from torch import nn
from torch.distributions import Categorical, Normal

torch.manual_seed(0)
torch.set_num_threads(1)  # On a busy machine, waits for threads would outweigh what is planted.

class Net(nn.Module):
    def __init__(self, outputs=2, acting=0, learning=0):
        super().__init__()
        self.layer, self.acting, self.learning = nn.Linear(4, outputs), acting, learning

    def forward(self, x):
        is_learning = x.ndim > 1 and len(x) > 4
        if ms := self.learning if is_learning else self.acting:
            rest("update" if is_learning else "policy", ms)
        return self.layer(x)
"""
GYM = """
import gymnasium as gym

class Slow(gym.Wrapper):
    def step(self, action):
        rest("environment", 2)
        return self.env.step(action)

def make():
    return Slow(gym.make("CartPole-v1", max_episode_steps=8))
"""
OWN = """
class World:
    def reset(self):
        self.age = 0
        return np.zeros(4, np.float32)

    def step(self, action):
        rest("environment", 2)
        self.age += 1
        return np.ones(4, np.float32), 1.0, self.age >= 6, {}
"""
ENDING = '\njson.dump(spent, open("spent.json", "w"))\n'

SCRIPTS = {
    "ppo": TORCH + GYM + """
def advantages(rewards):
    rest("update", 8)
    return torch.tensor(np.array(rewards), dtype=torch.float32).flatten()

envs, net = gym.vector.SyncVectorEnv([make] * 2), Net(acting=3, learning=4)
optimiser = torch.optim.Adam(net.parameters())
obs, _ = envs.reset(seed=0)
for iteration in range(9):
    seen, rewards = [], []
    for _ in range(6):
        with torch.no_grad():
            action = Categorical(logits=net(torch.as_tensor(obs))).sample()
        seen.append(torch.as_tensor(obs))
        obs, reward, *_ = envs.step(action.numpy())
        rewards.append(reward)
        rest("other", 1)
    gains = advantages(rewards)
    for epoch in range(2):
        rest("update", 3)
        loss = (net(torch.cat(seen))[:, 0] * gains).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    rest("other", 15)
""",
    "dqn": TORCH + GYM + """
class Replay(list):
    def sample(self):
        rest("update", 3)
        return torch.tensor(np.array(self[-8:]))

def log():
    rest("other", 2)

env, q, target, replay = make(), Net(acting=3), Net(learning=3), Replay()
optimiser = torch.optim.SGD(q.parameters(), 0.01)
obs, _ = env.reset(seed=0)
for t in range(80):
    with torch.no_grad():
        action = int(q(torch.as_tensor(obs)).argmax())
    obs, reward, terminated, truncated, _ = env.step(action)
    replay.append(obs)
    log()
    if terminated or truncated:
        obs, _ = env.reset()
    if t >= 8:
        batch = replay.sample()
        with torch.no_grad():
            goal = target(batch)
        loss = (q(batch) - goal).pow(2).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if t % 4 == 0:
            rest("other", 4)
""",
    "reinforce": TORCH + OWN + """
def choose(obs):
    draws = Categorical(logits=net(torch.as_tensor(obs)))
    rest("policy", 2)
    action = draws.sample()
    return action.item(), draws.log_prob(action)

def learn(scores):
    rest("update", 20)
    optimiser.zero_grad()
    (-torch.stack(scores).sum()).backward()
    optimiser.step()

net, world = Net(acting=2), World()
optimiser = torch.optim.Adam(net.parameters())
for episode in range(12):
    obs, done, scores = world.reset(), False, []
    while not done:
        action, score = choose(obs)
        obs, reward, done, _ = world.step(action)
        scores.append(score)
    rest("other", 10)
    learn(scores)
""",
    "sac": TORCH + OWN + """
class Agent:
    def __init__(self):
        self.actor, self.critic, self.target = Net(acting=3, learning=2), Net(learning=2), Net()
        self.optimisers = [torch.optim.SGD(n.parameters(), 0.01) for n in (self.actor, self.critic)]

    def act(self, obs):
        return Normal(self.actor(torch.as_tensor(obs)), 1.0).sample()

    def step(self, obs):
        rest("update", 2)
        for net, optimiser in zip((self.actor, self.critic), self.optimisers):
            optimiser.zero_grad()
            net(torch.randn(8, 4)).mean().backward()
            optimiser.step()
        for old, new in zip(self.target.parameters(), self.critic.parameters()):
            old.data.lerp_(new.data, 0.01)

    def reset(self):
        pass

def main():
    agent, world = Agent(), World()
    obs = world.reset()
    for t in range(60):
        obs, reward, done, _ = world.step(agent.act(obs))
        agent.step(obs)
        rest("other", 2)

main()
""",
    "simulator-with-networks": TORCH + """
class Simulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.physics = nn.Linear(2, 4)
        self.physics.register_forward_hook(lambda *_: rest("environment", 4))

    def reset(self):
        return torch.zeros(4, 4)

    def step(self, action):
        return self.physics(action).detach(), torch.ones(4), torch.zeros(4, dtype=torch.bool)

class Buffer(list):
    def estimate(self):
        rest("update", 15)
        self.gains = torch.ones(4 * len(self))

def collect(buffer, obs):
    buffer.clear()
    for _ in range(6):
        action = net(obs).detach()
        obs, reward, done = simulator.step(action)
        buffer.append(obs)
    buffer.estimate()
    return obs

def learn(buffer):
    (net(torch.cat(buffer))[:, 0] * buffer.gains).mean().backward()
    optimiser.step()

simulator, net, buffer = Simulator(), Net(acting=2, learning=5), Buffer()
optimiser, obs = torch.optim.SGD(net.parameters(), 0.01), simulator.reset()
for iteration in range(10):
    obs = collect(buffer, obs)
    learn(buffer)
    rest("other", 10)
""",
    "plain-function": TORCH + """
def simulate(state, action):
    rest("environment", 4)
    return state + action.sum(1, keepdim=True), state[:, 0], state[:, 0] > 1

net, state = Net(acting=2, learning=15), torch.zeros(4, 4)
optimiser = torch.optim.SGD(net.parameters(), 0.01)
for iteration in range(13):
    for _ in range(6):
        action = net(state).detach()
        state, reward, done = simulate(state, action)
    net(torch.zeros(8, 4)).mean().backward()
    optimiser.step()
    rest("other", 10)
""",
    "numpy": OWN + """
def choose(table):
    rest("policy", 3)
    return int(table.argmax())

def improve(table, action, reward):
    rest("update", 4)
    table[action] += 0.1 * (reward - table[action])

table, world = np.zeros(2), World()
for episode in range(12):
    obs, done = world.reset(), False
    while not done:
        action = choose(table)
        obs, reward, done, _ = world.step(action)
        improve(table, action, reward)
    rest("other", 12)
""",
    "dataset": TORCH + """
net = Net(learning=6)
optimiser = torch.optim.SGD(net.parameters(), 0.01)
for step in range(50):
    loss = net(torch.zeros(8, 4)).mean()
    rest("update", 3)
    loss.backward()
    optimiser.step()
    rest("other", 4)
""",
    "by-hand": TORCH + OWN + """
net, world = Net(acting=3, learning=10), World()
obs = world.reset()
for iteration in range(18):
    for _ in range(4):
        obs, *_ = world.step(net(torch.as_tensor(obs)).argmax().item())
    net(torch.zeros(8, 4)).mean().backward()
    net.layer.weight.data -= 0.01 * net.layer.weight.grad
    rest("other", 6)
""",
    "learner-thread": TORCH + OWN + """
import queue

def learn():
    while (batch := batches.get()) is not None:
        net(batch).mean().backward()
        optimiser.step()
        done.put(None)

net, world, batches, done = Net(acting=3, learning=15), World(), queue.Queue(), queue.Queue()
optimiser, obs = torch.optim.SGD(net.parameters(), 0.01), world.reset()
(learner := threading.Thread(target=learn, name="learner")).start()
for iteration in range(16):
    for _ in range(4):
        action = net(torch.as_tensor(obs)).argmax().item()
        obs, *_ = world.step(action)
    rest("other", 8)
    batches.put(torch.zeros(8, 4))
    done.get()
batches.put(None)
learner.join()
""",
    "stable-baselines3": TORCH + GYM + """
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor

class Features(FlattenExtractor):
    def forward(self, obs):
        rest(*(("update", 20) if len(obs) > 4 else ("policy", 4)))
        return obs

class Logs(BaseCallback):
    def _on_step(self):
        rest("other", 2)
        return True

options = {"features_extractor_class": Features}
model = PPO("MlpPolicy", make(), n_steps=8, batch_size=8, n_epochs=2, policy_kwargs=options)
model.learn(64, Logs())
""",
}  # fmt: skip


def script(name, planted="rest"):
    """`planted` is `spin` for busy loops in place of the sleeps."""
    return PRELUDE + SCRIPTS[name].replace("rest(", f"{planted}(") + ENDING
