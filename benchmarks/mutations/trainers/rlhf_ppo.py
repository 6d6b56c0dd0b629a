"""Token-level PPO for a recurrent language model, with a value head and a KL-shaped reward."""

import copy

import torch
from torch import nn
from torch.distributions import Categorical

PAD, STOP, WORDS = 0, 1, 9
QUERY, REPLY = 3, 7


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 16)
        self.rnn = nn.GRU(16, 16, batch_first=True)
        self.to_words = nn.Linear(16, WORDS)
        self.to_value = nn.Linear(16, 1)

    def forward(self, text):
        hidden, _ = self.rnn(self.embed(text))
        return self.to_words(hidden), self.to_value(hidden).squeeze(-1)


def never_pad(logits):
    return logits.masked_fill(torch.arange(WORDS) == PAD, -1e4)


def masked_mean(x, real):
    return (x * real).sum() / real.sum()


def whiten(x, real):
    x = x - masked_mean(x, real)
    return x * torch.rsqrt(masked_mean(x**2, real) + 1e-8)


def judge(reply):
    """Stand in for a reward model: high words are good, and so is stopping in time."""
    return 0.5 * (reply >= 6).sum(1) + (reply == STOP).any(1) - 1.0


def read(model, text):
    """Return the distribution and the value before each token of the reply."""
    logits, values = model(text)
    logits = never_pad(logits[:, QUERY - 1 : -1])
    return Categorical(logits=logits), values[:, QUERY - 1 : -1]


class Trainer:
    gamma, lam, kl_coef = 1.0, 0.9, 0.1

    def __init__(self):
        self.model = Writer()
        self.sft = copy.deepcopy(self.model)
        self.opt = torch.optim.Adam(self.model.parameters(), lr=8e-3)

    def respond(self, text):
        stopped = torch.zeros(len(text), dtype=torch.bool)
        for _ in range(REPLY):
            last = self.model(text)[0][:, -1]
            word = Categorical(logits=never_pad(last)).sample()
            text = torch.cat([text, torch.where(stopped, PAD, word)[:, None]], 1)
            stopped |= word == STOP
        return text

    def estimate(self, rewards, values):
        advantages = torch.zeros_like(rewards)
        running = 0.0
        for t in reversed(range(REPLY)):
            following = values[:, t + 1] if t < REPLY - 1 else 0.0
            delta = rewards[:, t] + self.gamma * following - values[:, t]
            running = delta + self.gamma * self.lam * running
            advantages[:, t] = running
        return advantages

    @torch.no_grad()
    def experience(self, queries):
        text = self.respond(queries)
        reply = text[:, QUERY:]
        real = (reply != PAD).float()
        dist, values = read(self.model, text)
        logp = dist.log_prob(reply)
        sft_logp = read(self.sft, text)[0].log_prob(reply)
        rewards = -self.kl_coef * (logp - sft_logp) * real
        final = real.sum(1).long() - 1
        rewards[torch.arange(len(text)), final] += judge(reply)
        values = values * real
        advantages = self.estimate(rewards, values)
        returns = advantages + values
        return text, real, logp, whiten(advantages, real), returns

    def step(self, text, real, old_logp, advantages, returns):
        dist, predicted = read(self.model, text)
        ratio = (dist.log_prob(text[:, QUERY:]) - old_logp).exp()
        pg = torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
        vf = (predicted - returns) ** 2
        loss = masked_mean(pg, real) + 0.5 * masked_mean(vf, real)
        self.opt.zero_grad()
        loss.backward()
        self.opt.step()

    def run(self, rounds):
        for _ in range(rounds):
            queries = torch.randint(2, WORDS, (32, QUERY))
            text, real, logp, adv, ret = self.experience(queries)
            for _ in range(2):
                for mb in torch.randperm(len(text)).split(16):
                    self.step(text[mb], real[mb], logp[mb], adv[mb], ret[mb])


if __name__ == "__main__":
    torch.manual_seed(8)
    Trainer().run(rounds=12)
