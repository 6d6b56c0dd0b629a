"""A ratio is judged however it is put together, as in language-model RL."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.watching.parts import blamed, serious
from workbench.watching.backends.torch import tape

WORDS, ROWS, LENGTH = 7, 6, 5


class Model(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(WORDS, 8), nn.Dropout(dropout), nn.Tanh())
        self.head = nn.Linear(8, WORDS, bias=False)

    def forward(self, tokens):
        return self.head(self.body(tokens))


def picked(logits, chosen):
    return logits.gather(-1, chosen[..., None])[..., 0] - logits.logsumexp(-1)


def whole(model, tokens):
    return picked(model(tokens[:, :-1]), tokens[:, 1:])


def in_chunks(model, tokens):
    return torch.cat([whole(model, chunk) for chunk in tokens.split(4)])


def into_a_buffer(model, tokens):
    scores = torch.zeros(len(tokens), LENGTH - 1)
    for row, one in enumerate(tokens):
        scores[row] = whole(model, one[None])[0]
    return scores


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, chosen, in_numpy):
        ctx.save_for_backward(hidden, weight, chosen)
        scores = torch.empty(chosen.shape)
        for row in range(len(hidden)):
            scores[row] = picked(hidden[row] @ weight.T, chosen[row])
        return torch.from_numpy(scores.numpy().copy()) if in_numpy else scores

    @staticmethod
    def backward(ctx, slope):
        hidden, weight, chosen = ctx.saved_tensors
        error = slope[..., None] * (torch.eye(WORDS)[chosen] - (hidden @ weight.T).softmax(-1))
        return error @ weight, error.flatten(0, 1).T @ hidden.flatten(0, 1), None, None


def fused(model, tokens, in_numpy=False):
    return Fused.apply(model.body(tokens[:, :-1]), model.head.weight, tokens[:, 1:], in_numpy)


def checkpointed(model, tokens):
    def rest(embedded):
        return picked(model.head(model.body[1:](embedded)), tokens[:, 1:])

    embedded = model.body[0](tokens[:, :-1])
    learns = embedded.requires_grad
    return checkpoint(rest, embedded, use_reentrant=True) if learns else rest(embedded)


def clipped(ratio, advantage):
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)


def by_token(new, old, mask, advantage):
    return (clipped((new - old).exp(), advantage) * mask).mean()


def of_probabilities(new, old, mask, advantage):
    return (clipped(new.exp() / (old.exp() + 1e-10), advantage) * mask).mean()


def by_sequence(new, old, mask, advantage):
    ratio = (((new - old) * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)).exp()
    return clipped(ratio, advantage).mean()


def selected(new, old, mask, advantage):
    return clipped(torch.where(mask, new - old, 0.0).sum(1).exp(), advantage[:, 0]).mean()


def row_by_row(new, old, mask, advantage):
    rows = zip(new, old, mask, advantage[:, 0], strict=True)
    return sum(clipped((n[m].sum() - o[m].sum()).exp(), a) for n, o, m, a in rows)


def joined_ratios(new, old, mask, advantage):
    ratio = torch.stack([(n - o).exp() for n, o in zip(new, old, strict=True)])
    return (clipped(ratio, advantage) * mask).mean()


def joined_differences(new, old, mask, advantage):
    gaps = [n - o for n, o in zip(new.split(2), old.split(2), strict=True)]
    return (clipped(torch.cat(gaps).exp(), advantage) * mask).mean()


def masked_in_place(new, old, mask, advantage):
    gap = new - old
    gap *= mask
    return clipped(gap.exp(), advantage).mean()


def as_a_constant(new, old, mask, advantage):
    with torch.no_grad():
        weight = (new - old).exp().clamp(0.8, 1.2)
    return -(weight * advantage * new * mask).mean()


def train(score, loss_of, dropout=0.0, parts=1, spoil=None, warm_up=0, by_hand=False):
    model = Model(dropout)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(warm_up):
        (-whole(model, torch.randint(WORDS, (ROWS, LENGTH))).mean()).backward()
        optimiser.step()
        optimiser.zero_grad()
    tokens, advantage = torch.randint(WORDS, (ROWS, LENGTH)), torch.randn(ROWS, 1)
    mask = torch.arange(LENGTH - 1) < torch.randint(1, LENGTH, (ROWS, 1))
    with torch.no_grad():
        old = score(model, tokens).masked_fill(~mask, -1.0)
        if spoil:
            old[spoil] -= 0.1
    for _ in range(2):
        for rows in torch.arange(ROWS).chunk(parts):
            loss_of(score(model, tokens[rows]), old[rows], mask[rows], advantage[rows]).backward()
            if by_hand:
                model.head.weight.data -= model.head.weight.grad
        optimiser.step()
        optimiser.zero_grad()


def is_right(report):
    return serious(report) == [] and "ppo.ratio" in report.checked


def fault_in(report):
    (finding,) = (each for each in report.findings if each.code == "ppo.ratio")
    assert finding.severity == "error"
    return finding


SCORES = [in_chunks, into_a_buffer, fused, lambda *given: fused(*given, True), checkpointed]
LOSSES = [of_probabilities, by_sequence, selected, row_by_row, joined_ratios, joined_differences]
LOSSES += [masked_in_place]


@pytest.mark.parametrize("score", SCORES)
def test_dropout_is_named_behind_any_scores(watched, score):
    assert "Dropout" in fault_in(watched(train, score, by_token, 0.3)).message
    assert is_right(watched(train, score, by_token))


@pytest.mark.parametrize("loss", LOSSES)
def test_one_wrong_row_is_found_in_any_form_of_ratio(watched, loss):
    assert "exp()" in blamed(fault_in(watched(train, whole, loss, 0.0, 1, ROWS - 1)))
    assert is_right(watched(train, whole, loss))


def test_a_weight_without_gradients_is_only_a_warning(watched):
    found = watched(train, whole, as_a_constant, 0.3).findings
    assert [f.severity for f in found if f.code == "ppo.ratio"] == ["warning"]
    assert is_right(watched(train, whole, as_a_constant))


def test_a_pass_that_is_too_large_for_the_tape(watched, monkeypatch):
    monkeypatch.setattr(tape, "KEPT_BYTES", 1_000_000)

    def wide(model, tokens):
        hidden = model.body(tokens[:, :-1]).expand(1000, -1, -1, -1).tanh().sin().mean(0)
        return picked(model.head(hidden), tokens[:, 1:])

    assert "Dropout" in fault_in(watched(train, wide, by_token, 0.3)).message


def test_each_loss_before_the_first_step_is_judged(watched):
    assert "Before any" in fault_in(watched(train, whole, by_token, 0.0, 3, ROWS - 1)).message
    assert is_right(watched(train, whole, by_token, 0.0, 3))
    by_hand = watched(lambda: train(whole, by_token, parts=3, by_hand=True))
    assert "ppo.ratio" not in [finding.code for finding in by_hand.findings]


def test_the_first_rollout_may_follow_supervised_steps(watched):
    assert fault_in(watched(lambda: train(whole, by_token, dropout=0.3, warm_up=3)))
    assert is_right(watched(lambda: train(whole, by_token, warm_up=3)))


@pytest.mark.parametrize(
    ("level", "dropout"), [("token", True), ("sequence", True), ("token", False)]
)
def test_trls_grpo(watched, tmp_path, level, dropout):
    trainer = grpo(tmp_path, importance_sampling_level=level, disable_dropout=not dropout)
    report = watched(trainer.train)
    assert "Dropout" in fault_in(report).message if dropout else is_right(report)
    assert report.data["series"]["reward"]["count"] == 2


def grpo(folder, **options):
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
    from trl import GRPOConfig, GRPOTrainer

    words = {word: number for number, word in enumerate(["_", ".", *"uvwxyz"])}
    splitter = Tokenizer(models.WordLevel(words, unk_token="_"))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = {"vocab_size": len(words), "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
    options |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    options |= {"max_steps": 4, "logging_steps": 1, "num_iterations": 2, "disable_tqdm": True}
    options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    torch.manual_seed(0)
    return GRPOTrainer(
        GPT2LMHeadModel(GPT2Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=1)),
        lambda completions, **_: [float(len(set(text))) for text in completions],
        GRPOConfig(str(folder), num_generations=4, max_completion_length=4, **options),
        Dataset.from_dict({"prompt": ["u", "v w", "x y z", "w"] * 2}),
        processing_class=PreTrainedTokenizerFast(
            tokenizer_object=splitter, pad_token="_", eos_token=".", padding_side="left"
        ),
    )
