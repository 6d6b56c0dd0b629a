"""Families of logs whose true values are known exactly, for measuring how often intervals hold.

Each is a small Markov decision process. The rules for intervals were chosen on TUNED, and then
measured on HELD_OUT.
"""

import functools
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from workbench.formats.datasets.dataset import Dataset
from workbench.learn.offline.checks import findings_about
from workbench.learn.offline.evaluation import behaviour_of, estimate_all, ratios_of
from workbench.learn.offline.models import cross_fitted, scores_of


def gaussian(deviation):
    return lambda random, means: means + deviation * random.normal(size=means.shape)


def lognormal(sigma):
    return lambda random, means: means * random.lognormal(-(sigma**2) / 2, sigma, means.shape)


def pareto(alpha):
    return lambda random, means: means * (alpha - 1) * random.pareto(alpha, means.shape)


def student(freedom):
    return lambda random, means: means + random.standard_t(freedom, means.shape)


def rare(chance, then=lambda random, means: means):
    return lambda random, means: then(
        random, means * (random.random(means.shape) < chance) / chance
    )


def fined(chance, size):
    """Takes `size` from a few rewards, and adds what that costs on average to all."""
    return lambda random, means: means + size * (chance - (random.random(means.shape) < chance))


NOISELESS = gaussian(0)


@dataclass(frozen=True)
class Family:
    moves: np.ndarray
    """[states, actions, states]. What a row lacks of 1 is the chance that the episode ends."""
    rewards: np.ndarray
    behaviour: np.ndarray
    policy: np.ndarray
    starts: np.ndarray
    horizon: int
    episodes: int = 300
    gamma: float = 1.0
    noise: Callable = NOISELESS
    """Draws rewards with the given means."""
    model: str = "table"
    """`table` is fitted as `evaluate_offline` does; `zero` and `wrong` ignore the data."""
    estimated: bool = False
    cut_early: float = 0.0
    """The share of episodes whose logging stops at a random step."""

    def but(self, **changes):
        return replace(self, **changes)

    @functools.cached_property
    def true_return(self):
        values = np.zeros(len(self.starts))
        for _ in range(self.horizon):
            values = (self.policy * (self.rewards + self.gamma * self.moves @ values)).sum(1)
        return self.starts @ values

    def logs(self, seed):
        random, count = np.random.default_rng(seed), len(self.starts)

        def draw(chances):
            return (chances.cumsum(1) < random.random((len(chances), 1))).sum(1)

        early = random.random(self.episodes) < self.cut_early
        limits = np.where(early, random.integers(self.horizon, size=len(early)) + 1, self.horizon)
        ids, steps = np.arange(self.episodes), []
        states = random.choice(count, self.episodes, p=self.starts)
        while len(ids):
            actions = draw(self.behaviour[states])
            following = draw(self.moves[states, actions])
            ended = following == count
            cut = ~ended & (limits[ids] == len(steps) + 1)
            steps.append(np.stack([ids, states, actions, following, ended, cut]))
            ids, states = ids[~ended & ~cut], following[~ended & ~cut]
        rows = np.concatenate(steps, 1)
        _, states, actions, following, ended, cut = rows[:, np.argsort(rows[0], kind="stable")]
        return Dataset(
            name="logs",
            format="arrays",
            states=np.arange(count + 1, dtype=np.float32)[:, None],
            at=states,
            next_at=following,
            actions=actions,
            rewards=self.noise(random, self.rewards[states, actions]),
            terminated=ended > 0,
            truncated=cut > 0,
            source_rows=np.arange(len(states)),
            action_count=self.policy.shape[1],
            probabilities=self.behaviour[states, actions],
        )

    def judge(self, seed):
        """The data of a report on one seeded dataset, and the true values by unit."""
        logs, cpu = self.logs(seed), torch.device("cpu")
        chances, discounts = self.policy[logs.at], logs.step_discounts(self.gamma)
        if self.model == "table":
            later = self.policy[logs.next_at % len(self.policy)]
            *models, _ = cross_fitted(logs, later, discounts, 0, 0, cpu)
        else:
            errors = np.random.default_rng(0).normal(1, 1, (2, *self.rewards.shape))
            sizes = np.abs(self.rewards).mean(), abs(self.true_return)
            models = [
                (self.model == "wrong") * size * error[logs.at, None]
                for size, error in zip(sizes, errors, strict=True)
            ]
        behaviour = behaviour_of(logs, [], self.estimated, 0, cpu)
        ratios, scores = (
            ratios_of(logs, chances, behaviour.taken),
            scores_of(logs, chances, *models),
        )
        data = estimate_all(
            logs, ratios, behaviour.origin, discounts, scores, behaviour.no_interval
        )
        step = (chances * self.rewards[logs.at]).sum(1).mean()
        return data, {"step": step, "episode": self.true_return}


def maze(seed, horizon, gap, states=6, actions=3, ending=0.0, **more):
    """Random moves and rewards. The policy is the behaviour, moved by `gap` to the best reward."""
    random = np.random.default_rng(seed)
    rewards = random.random((states, actions))
    behaviour = random.dirichlet(np.full(actions, 8), states)
    return Family(
        random.dirichlet(np.full(states, 0.5), (states, actions)) * (1 - ending),
        rewards,
        behaviour,
        (1 - gap) * behaviour + gap * np.eye(actions)[rewards.argmax(1)],
        np.full(states, 1 / states),
        horizon,
        **{"noise": gaussian(0.5)} | more,
    )


def bandit(seed, gap, **more):
    return maze(seed, 1, gap, ending=1, **more)


def rare_action(logged, wanted, worth, horizon=1, **more):
    """The best action is hardly ever logged."""
    behaviour, policy = (np.array([[(1 - p) / 2, (1 - p) / 2, p]]) for p in (logged, wanted))
    rewards = np.array([[0.2, 0.5, worth]])
    more = {"noise": gaussian(0.5)} | more
    return Family(np.ones((1, 3, 1)), rewards, behaviour, policy, np.ones(1), horizon, **more)


def climb(steps, needed, wanted, logged=0.5, cost=0.0, **more):
    """The last step earns 1 if action 1 was taken `needed` times."""
    step, height = np.divmod(np.arange(steps**2), steps)
    moves, going = np.zeros((steps**2, 2, steps**2)), np.flatnonzero(step < steps - 1)
    for action in (0, 1):
        moves[going, action, np.minimum(going + steps + action, steps**2 - 1)] = 1
    won = (step == steps - 1)[:, None] & (height[:, None] + [0, 1] >= needed)
    behaviour, policy = (np.tile([1 - p, p], (steps**2, 1)) for p in (logged, wanted))
    return Family(moves, won - cost, behaviour, policy, np.eye(steps**2)[0], steps, **more)


def corridor(length, horizon, wanted, cost=0.0, **more):
    """A random walk, which ends with a reward of 1 at the far end."""
    moves = np.stack([np.eye(length, k=-1), np.eye(length, k=1)], 1)
    moves[0, 0, 0] = 1
    behaviour, policy = (np.tile([1 - p, p], (length, 1)) for p in (0.5, wanted))
    rewards = 1 - moves.sum(2) - cost
    return Family(moves, rewards, behaviour, policy, np.eye(length)[0], horizon, **more)


TUNED = {
    "healthy": {
        "dense": maze(0, 8, 0.2),
        "dense, wrong model": maze(1, 8, 0.2, model="wrong"),
        "dense, 2,000 episodes": maze(2, 5, 0.3, episodes=2000),
        "uneven lengths": maze(3, 40, 0.15, ending=0.15, gamma=0.95),
        "bandit": bandit(4, 0.8, episodes=1000),
        "frequent goal": climb(6, 4, 0.6, episodes=500),
        "estimated behaviour": maze(5, 6, 0.2, estimated=True),
    },
    "sparse": {
        "goal in 1%": climb(10, 9, 0.65, episodes=200),
        "goal in 1%, 1,000 episodes": climb(10, 9, 0.65, episodes=1000),
        "goal in 3%, no model": climb(8, 7, 0.7, episodes=200, model="zero"),
        "goal in 1%, step cost": climb(10, 9, 0.65, cost=0.01, episodes=200),
        "goal hardly ever": climb(10, 10, 0.65, episodes=100),
        "goal in 3%, noisy steps": climb(8, 7, 0.6, episodes=500, noise=gaussian(0.01)),
        "rare crashes": maze(25, 5, 0.2, noise=lambda random, m: 2 * m - rare(0.002)(random, m)),
        "clicks": bandit(6, 0.7, episodes=1000, noise=rare(0.005)),
        "jackpots amid noise": bandit(7, 0.5, episodes=1000, noise=rare(0.005, gaussian(1))),
    },
    "heavy-tailed rewards": {
        "lognormal 1": maze(8, 4, 0.3, noise=lognormal(1)),
        "lognormal 2": bandit(9, 0.5, noise=lognormal(2)),
        "lognormal 3": bandit(9, 0.5, noise=lognormal(3)),
        "Pareto 1.5": maze(10, 4, 0.3, noise=pareto(1.5)),
        "Pareto 1.2": bandit(11, 0.3, episodes=500, noise=pareto(1.2)),
    },
    "heavy-tailed weights": {
        "30 steps": maze(12, 30, 0.2, episodes=500, model="wrong"),
        "greedy, no model": maze(13, 3, 1, episodes=1200, model="zero"),
        "low gamma": maze(14, 25, 0.4, gamma=0.7, episodes=1000, model="zero"),
        "late goal": climb(16, 11, 0.75, gamma=0.7, episodes=400, model="zero"),
        "rare action": rare_action(0.004, 0.1, 2, episodes=500),
        "action never logged": rare_action(0, 0.02, 2, 10, episodes=500),
    },
    "few or cut episodes": {
        "12 episodes": maze(15, 20, 0.1, episodes=12),
        "40 episodes": maze(16, 5, 0.1, episodes=40, noise=lognormal(1)),
        "3% cut early": maze(17, 10, 0.1, episodes=1000, cut_early=0.03),
        "30% cut early": maze(17, 10, 0.1, cut_early=0.3),
        "estimated from few visits": maze(18, 4, 0.3, states=60, estimated=True, episodes=150),
    },
}
HELD_OUT = {
    "healthy": {
        "on-policy, 50 steps": maze(20, 50, 0, episodes=100, gamma=0.99),
        "wins and losses": maze(21, 5, 0.25, states=10, actions=2, noise=rare(0.5)),
        "corridor": corridor(4, 60, 0.55, cost=0.02, episodes=400, gamma=0.98),
        "10 arms, wrong model": bandit(22, 0.5, actions=10, episodes=2000, model="wrong"),
        "exponential rewards": maze(23, 6, 0.2, noise=lambda random, m: random.exponential(m)),
        "estimated bandit": bandit(24, 0.6, episodes=600, estimated=True),
    },
    "sparse": {
        "long corridor": corridor(10, 20, 0.6, episodes=300, gamma=0.97),
        "corridor, wrong model": corridor(8, 16, 0.6, episodes=400, model="wrong"),
        "goal in 2%, estimated": climb(12, 10, 0.6, episodes=400, estimated=True),
        "goal that the policy avoids": climb(8, 7, 0.35, episodes=400),
        "rare fines": maze(39, 8, 0.15, episodes=250, noise=fined(0.002, 200)),
        "rare fines, bandit": bandit(40, 0.6, episodes=700, noise=fined(0.01, 50)),
        "rare large payments": maze(26, 3, 0.3, episodes=800, noise=rare(0.01, lognormal(1))),
    },
    "heavy-tailed rewards": {
        "Student 1.5": maze(27, 3, 0.3, noise=student(1.5)),
        "Student 3": bandit(28, 0.7, noise=student(3), episodes=150),
        "Pareto 2, no model": maze(29, 6, 0.2, noise=pareto(2), model="zero"),
        "Pareto 1.3": bandit(30, 0.6, episodes=2000, noise=pareto(1.3)),
        "lognormal 2.5 losses": maze(
            31, 2, 0.4, noise=lambda random, m: -lognormal(2.5)(random, -m)
        ),
    },
    "heavy-tailed weights": {
        "100 steps": maze(32, 100, 0.08, episodes=200, gamma=0.99, model="wrong"),
        "greedy, 20 arms": bandit(33, 1, actions=20, episodes=800, model="zero"),
        "greedy, low gamma": maze(34, 12, 1, actions=2, gamma=0.4, episodes=2000, model="wrong"),
        "rare action, 5 steps": rare_action(0.01, 0.05, 3, 5, episodes=400, model="zero"),
        "cautious logs": climb(6, 3, 0.4, logged=0.15, episodes=600, model="wrong"),
    },
    "few or cut episodes": {
        "25 episodes": maze(35, 40, 0.1, episodes=25, noise=lognormal(1)),
        "50 episodes": bandit(36, 0.3, episodes=50, noise=rare(0.3)),
        "corridor, 8% cut early": corridor(4, 40, 0.55, episodes=1500, cut_early=0.08),
        "uneven lengths, 20% cut": maze(37, 30, 0.1, ending=0.2, episodes=1000, cut_early=0.2),
    },
}
BEYOND_REACH = {
    "a jackpot that most logs lack": bandit(38, 0.3, noise=rare(0.001, gaussian(0.5))),
}
"""No interval can hold here: most datasets look just like those of a world without the jackpot."""


def measure(family, name, count):
    """Of `count` datasets: the share with a warning, and a row for each interval that was given.

    A row has whether it held, its width, and the estimate's error.
    """
    rows, warned = defaultdict(list), 0
    for seed in range(count):
        data, true = family.judge([zlib.crc32(name.encode()), seed])
        warned += any(doubt.severity == "warning" for doubt in findings_about(data))
        for key, each in data["estimates"].items():
            low, high, wanted = each["low"], each["high"], true[each["per"]]
            if not np.isnan(low):
                rows[key].append((low <= wanted <= high, high - low, each["value"] - wanted))
    return warned / count, {key: np.array(found) for key, found in rows.items()}
