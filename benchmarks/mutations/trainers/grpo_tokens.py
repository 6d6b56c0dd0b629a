"""GRPO on a one-layer transformer that is paid for repeating its prompt's first token."""

import copy

import torch
from torch import nn

VOCAB, PAD, EOS = 8, 0, 1
PROMPT_LEN, MAX_NEW, WIDTH = 3, 6, 16
PROMPTS, GROUP = 4, 6
TEMPERATURE, BETA, CLIP = 0.7, 0.05, 0.2


class TinyLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, WIDTH)
        self.places = nn.Embedding(PROMPT_LEN + MAX_NEW, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.drop = nn.Dropout(0.2)
        self.norm = nn.LayerNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]))
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.lm_head(self.drop(self.norm(x)))


@torch.no_grad()
def generate(model, ids):
    finished = torch.zeros(len(ids), 1, dtype=torch.bool)
    for _ in range(MAX_NEW):
        probs = torch.softmax(model(ids)[:, -1] / TEMPERATURE, dim=-1)
        token = torch.multinomial(probs, 1)
        ids = torch.cat([ids, token.masked_fill(finished, PAD)], dim=1)
        finished = finished | (token == EOS)
    return ids


def completion_mask(completions):
    """Mark the tokens up to and including the first end of sequence."""
    is_eos = (completions == EOS).long()
    return (is_eos.cumsum(1) - is_eos == 0).float()


def score(ids):
    completions = ids[:, PROMPT_LEN:]
    kept = completion_mask(completions)
    hits = ((completions == ids[:, :1]) * kept).sum(1)
    return hits - 0.1 * kept.sum(1)


def token_logps(model, ids, temperature):
    logits = model(ids)[:, PROMPT_LEN - 1 : -1]
    logps = torch.log_softmax(logits / temperature, dim=-1)
    return logps.gather(2, ids[:, PROMPT_LEN:, None]).squeeze(2)


def grpo_loss(logps, old_logps, ref_logps, advantages, mask):
    ratio = torch.exp(logps - old_logps)
    clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
    gain = torch.min(ratio * advantages[:, None], clipped * advantages[:, None])
    gap = ref_logps - logps
    kl = gap.exp() - gap - 1
    per_token = -gain + BETA * kl
    return ((per_token * mask).sum(1) / mask.sum(1)).mean()


def main():
    torch.manual_seed(7)
    policy = TinyLM()
    policy.eval()
    reference = copy.deepcopy(policy)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=5e-3, weight_decay=0.0)

    for iteration in range(16):
        prompts = torch.randint(2, VOCAB, (PROMPTS, PROMPT_LEN))
        ids = generate(policy, prompts.repeat_interleave(GROUP, dim=0))
        mask = completion_mask(ids[:, PROMPT_LEN:])
        rewards = score(ids).view(PROMPTS, GROUP)
        centred = rewards - rewards.mean(dim=1, keepdim=True)
        advantages = (centred / (rewards.std(dim=1, keepdim=True) + 1e-4)).flatten()
        with torch.no_grad():
            old_logps = token_logps(policy, ids, TEMPERATURE)
            ref_logps = token_logps(reference, ids, TEMPERATURE)

        for _ in range(3):
            new_logps = token_logps(policy, ids, TEMPERATURE)
            loss = grpo_loss(new_logps, old_logps, ref_logps, advantages, mask)
            loss.backward()
            nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if iteration % 5 == 0:
            print(f"iteration {iteration}: reward {rewards.mean():.2f}")


if __name__ == "__main__":
    main()
