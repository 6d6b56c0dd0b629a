"""The economy in vectorised NumPy, written from its description and not from the kernel."""

import numpy as np


def plus(x):
    return np.maximum(x, 0)


class Economy:
    def __init__(self, copies, rules, dtype=np.float64, kappa=1.0, multipliers=(0.0, 0.0)):
        self.rules, self.copies, self.dtype, self.multipliers = rules, copies, dtype, multipliers
        quantiles = 1 - np.arange(rules.consumers) / rules.consumers
        self.theta = (kappa * 0.01 * quantiles**0.25).astype(dtype)
        self.alpha = np.resize(np.array(rules.exponents.split(), dtype), rules.firms)
        self.reset()
        self.first_obs = self.observe()

    def reset(self):
        rules, f = self.rules, self.rules.firms

        def full(width, value):
            return np.full((self.copies, width), value, self.dtype)

        self.p, self.w = full(f, rules.start_price), full(f, rules.start_wage)
        self.s, self.o, self.tau, self.sigma = (
            full(f, rules.start_stock),
            full(f, 0),
            full(1, 0),
            full(1, 0),
        )
        self.b, self.B = full(rules.consumers, rules.start_budget), full(f, 22000 * rules.consumers)
        self.K, self.t = full(f, np.where(np.arange(f) < f // 2, 5000, 10000)), 0

    def step(self, actions):
        """Observations, final ones, rewards, and whether the episode ended."""
        rules, f, real = self.rules, self.rules.firms, self.dtype
        chosen = actions["consumer"]
        q, h, employer = (
            chosen[..., :f].astype(real),
            260 * chosen[..., f].astype(real),
            chosen[..., -1],
        )
        bill, means = (q @ self.p[..., None])[..., 0], plus(self.b)
        d = q * np.where(bill > means, means / np.maximum(bill, 1e-30), 1)[..., None]
        wanted = np.einsum("ecf->ef", d)
        slots = (employer + f * np.arange(self.copies)[:, None]).ravel()
        labour = np.bincount(slots, h.ravel(), self.copies * f).reshape(-1, f).astype(real)
        short = (wanted > 0) & (wanted > self.s)
        c = d * np.where(short, self.s / np.maximum(wanted, 1e-30), 1)[:, None]
        sold = np.einsum("ecf->ef", c)
        pay = np.take_along_axis(self.w, employer, 1) * h
        exports = np.minimum(plus(self.s - sold), 100) * ((self.p >= 500) & rules.export_market)
        revenue = self.p * (sold + exports)
        margin = revenue - self.w * labour
        invested = plus(rules.investment_share * margin)
        taxed = self.sigma * plus(margin - invested)
        profit = margin - invested - taxed
        made = (
            0.01 * self.K ** (1 - self.alpha) * labour**self.alpha * (labour >= rules.labour_floor)
        )
        raised = self.tau * pay.sum(1, keepdims=True) + taxed.sum(1, keepdims=True)
        spent = (c @ self.p[..., None])[..., 0]
        b = self.b + 0.01 - spent + (1 - self.tau) * pay + raised / rules.consumers
        budgets = self.B + profit

        self.b, self.B = b + rules.interest * plus(b), budgets + rules.interest * plus(budgets)
        self.s, self.K, self.t = plus(self.s - sold - exports) + made, self.K + invested, self.t + 1
        self.o = short.astype(real)
        self.p, self.w = (
            (actions["firm"] // 5 * 500).astype(real),
            (actions["firm"] % 5 * 11).astype(real),
        )
        self.tau, self.sigma = (part.astype(real) / 5 for part in divmod(actions["government"], 6))

        rest, done = 1 - rules.curvature, self.t == rules.episode_steps
        joy = ((1 + c) ** rest - 1) / rest if rest else np.log1p(c)
        utility = np.einsum("ecf->ec", joy) - self.theta * h / 2
        firm = profit + rules.revenue_bonus * revenue * (budgets > 0)
        if done:
            utility = utility - self.multipliers[0] * plus(-self.b)
            firm = firm - self.multipliers[1] * plus(-self.B) / 100
        welfare = (utility.sum(1) + rules.firm_weight * firm.sum(1))[:, None]
        final = self.observe()
        if done:
            self.reset()
        rewards = {"consumer": utility, "firm": firm, "government": welfare}
        return self.first_obs if done else final, final, rewards, done

    def digits(self, x):
        scaled = x[..., None] / 10.0 ** np.arange(1, self.rules.digits + 1)
        return scaled - np.trunc(scaled)

    def observe(self):
        rules, copies = self.rules, self.copies
        time = np.full((copies, 1), self.t / rules.episode_steps)
        stocks = self.digits(self.s).reshape(copies, -1)
        parts = [self.p / 2500, self.w / 44, stocks, self.o, self.tau, self.sigma, time]
        public = np.concatenate(parts, 1, dtype=self.dtype)[:, None]

        def beside_public(agents, *own):
            parts = [
                np.broadcast_to(part, (copies, agents, part.shape[-1])) for part in (public, *own)
            ]
            return np.concatenate(parts, -1, dtype=self.dtype)

        firm = (
            self.digits(self.B),
            self.K[..., None] / 1e4,
            self.alpha[:, None],
            np.eye(rules.firms),
        )
        return {
            "consumer": beside_public(
                rules.consumers, self.digits(self.b), self.theta[:, None] / 0.01
            ),
            "firm": beside_public(rules.firms, *firm),
            "government": public,
        }
