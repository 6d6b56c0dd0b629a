"""Both games of Tag in vectorised NumPy, written from their description, not from the kernels."""

import numpy as np

F = np.float32
MOVES = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], np.int32)


class Game:
    def step(self, actions):
        """[copies, agents, ...] to observations, final ones, rewards and ends."""
        self.t += 1
        final, rewards, done = self.advance(actions)
        obs = final
        if done.any():
            self.reset(done)
            obs = final.copy()
            obs[done] = self.first_obs
        return obs, final, rewards, done


class Grid(Game):
    def __init__(self, copies, rules):
        self.rules, self.n = rules, rules.taggers + 1
        self.types = (np.arange(self.n) == self.n - 1).astype(F)
        self.at, self.t = np.zeros((copies, self.n, 2), np.int32), np.zeros(copies, np.int32)
        self.reset(slice(None))
        self.first_obs = self.observe()[0]

    def reset(self, which):
        self.at[which] = (self.rules.size // 2 * (1 - self.types))[:, None]
        self.t[which] = 0

    def advance(self, actions):
        rules = self.rules
        wanted = self.at + MOVES.take(actions, 0)
        self.at = wanted.clip(0, rules.size)
        bumped, same = wanted != self.at, self.at[:, :-1] == self.at[:, -1:]
        caught = (same[..., 0] & same[..., 1]).any(1)
        on_catch = np.where(self.types, -rules.tag_penalty, rules.tag_reward).astype(F)
        otherwise = np.where(self.types, rules.step_cost, -rules.step_cost).astype(F)
        rewards = np.where(caught[:, None], on_catch, otherwise)
        rewards -= F(rules.wall_penalty) * (bumped[..., 0] | bumped[..., 1])
        return self.observe(), rewards, caught | (self.t >= rules.episode_steps)

    def observe(self):
        n, scaled = self.n, self.at.astype(F) / self.rules.size
        obs = np.empty((len(scaled), n, 4 * n + 1 if self.rules.full_view else 6), F)
        if self.rules.full_view:
            obs[..., : 2 * n] = scaled.transpose(0, 2, 1).reshape(-1, 1, 2 * n)
            obs[..., 2 * n : 4 * n] = np.hstack([np.tile(self.types, (n, 1)), np.eye(n, dtype=F)])
        else:
            nearest = ((self.at[:, :-1] - self.at[:, -1:]) ** 2).sum(-1).argmin(1)
            obs[..., :2], obs[:, :-1, 2:4], obs[..., 4] = scaled, scaled[:, -1:], self.types
            obs[:, -1, 2:4] = scaled[np.arange(len(scaled)), nearest]
        obs[..., -1] = (self.t / self.rules.episode_steps)[:, None]
        return obs


class Continuous(Game):
    """`tags` and `start` are the layout, which is drawn at random and so must be given."""

    def __init__(self, copies, rules, tags, start):
        self.rules, self.tags, self.start, n = rules, tags, start, len(tags)
        self.x, self.y, self.phi, self.v, self.a, self.z = np.zeros((6, copies, n), F)
        self.t = np.zeros(copies, np.int32)
        self.tables = [
            np.r_[0, np.linspace(-limit, limit, rules.levels)].astype(F)
            for limit in (rules.max_push, rules.max_turn)
        ]
        self.top = F(rules.top_speed) * np.where(tags, F(rules.tagger_skill), F(rules.runner_skill))
        self.wage = np.where(tags, rules.tagger_step_reward, rules.runner_step_reward).astype(F)
        self.reset(slice(None))
        self.first_obs = self.observe()[0]

    def reset(self, which):
        self.x[which], self.y[which], self.phi[which] = self.start
        self.v[which] = self.a[which] = self.t[which] = 0
        self.z[which] = 1

    def advance(self, actions):
        rules, tags, z, turn = self.rules, self.tags, self.z, F(2 * np.pi)
        self.phi = z * ((self.phi + self.tables[1][actions[..., 1]]) % turn % turn)
        self.a += self.tables[0][actions[..., 0]]
        self.v = z * (self.v + self.a).clip(0, self.top)
        self.a[(self.v == 0) | (self.v == self.top)] = 0
        x, y = self.x + self.v * np.cos(self.phi), self.y + self.v * np.sin(self.phi)
        self.x, self.y = x.clip(0, rules.size), y.clip(0, rules.size)
        rewards = z * (self.wage + F(rules.edge_reward) * ((x != self.x) | (y != self.y)))
        obs = self.observe()

        dx, dy = (axis[:, ~tags, None] - axis[:, None, tags] for axis in (self.x, self.y))
        squares = dx * dx + dy * dy
        near = np.sqrt(squares.min(-1)) < rules.reach * rules.size
        copy, runner = np.nonzero(near & (z[:, ~tags] == 1))
        tagger = np.flatnonzero(tags)[squares[copy, runner].argmin(-1)]
        runner = np.flatnonzero(~tags)[runner]
        rewards[copy, runner] -= rules.tag_penalty
        np.add.at(rewards, (copy, tagger), rules.tag_reward)
        z[copy, runner] = not rules.remove_caught
        over = self.t >= rules.episode_steps
        rewards += z * (over[:, None] & ~tags)
        return obs, rewards, over | ~z[:, ~tags].any(1)

    def observe(self):
        rules, (copies, n), z = self.rules, self.x.shape, self.z
        if rules.neighbours:
            others, present = self.nearest(rules.neighbours)
        else:
            others = np.nonzero(~np.eye(n, dtype=bool))[1].reshape(1, n, n - 1)
            present = np.ones((copies, n, n - 1), bool)
        flat = others + n * np.arange(copies)[:, None, None]
        k, sees = flat.shape[-1], present * z[..., None]
        knows = sees if rules.neighbours else present
        obs = np.empty((copies, n, 7 * k + 1), F)
        lengths = [rules.size * 2**0.5] * 2 + [rules.top_speed] * 2 + [2 * np.pi]
        for i, value in enumerate((self.x, self.y, self.v, self.a, self.phi)):
            obs[..., i * k : (i + 1) * k] = (
                (value.take(flat) - value[..., None]) * sees / lengths[i]
            )
        obs[..., 5 * k : 6 * k] = self.tags.take(others) * knows
        obs[..., 6 * k : 7 * k] = z.take(flat) * knows
        obs[..., -1] = z * (self.t / rules.episode_steps)[:, None]
        return obs

    def nearest(self, k):
        n = len(self.tags)
        dx, dy = (axis[:, None, :] - axis[:, :, None] for axis in (self.x, self.y))
        squares = dx * dx + dy * dy + np.where(self.z == 1, F(0), F(np.inf))[:, None, :]
        squares[:, np.arange(n), np.arange(n)] = np.inf
        # The index in the low half breaks ties. Sorting such keys is NumPy's fastest exact way.
        keys = squares.view(np.int32).astype(np.int64) << 32 | np.arange(n)
        keys.sort(-1)
        keys = keys[..., np.minimum(np.arange(k), n - 1)]
        return keys & 0xFFFFFFFF, keys >> 32 < F(np.inf).view(np.int32)
