"""A NaN that appears in any network's weights or buffers is found, though no loss meets it."""

import copy
import gc
import math

import pytest
import torch
from torch import nn

from tests.watching.parts import blamed, fit, mlp
from workbench.watching.backends.torch import networks


def train(critic, between=lambda step: None, steps=12):
    def loss_of(step):
        between(step)
        return critic(torch.randn(8, 3)).pow(2).mean()

    fit(loss_of, critic, steps=steps)


def spoil(tensor, broken=True):
    tensor.data.mul_(torch.tensor(-1.0 if broken else 1.0).sqrt())  # blame


def with_buffer(value):
    module = mlp(3, 1)
    module.register_buffer("best", torch.tensor([value]))
    return module


def after_the_last_step(broken, kept):
    critic = mlp(3, 1)
    train(critic)
    spoil(critic[0].weight, broken)


def loose_weight(broken, kept):
    log_alpha = torch.ones(1, requires_grad=True)
    optimiser = torch.optim.SGD([log_alpha])
    log_alpha.pow(2).sum().backward()
    optimiser.step()
    spoil(log_alpha, broken)


def idle_target(broken, kept):
    critic = mlp(3, 1)
    target = copy.deepcopy(critic)
    train(critic, lambda step: step == 3 and spoil(target[2].bias, broken))


def acting_copy_that_recovers(broken, kept):
    critic = mlp(3, 1)
    actor = copy.deepcopy(critic)

    def act(step):
        if step == 2:
            spoil(actor[0].weight, broken)
        if step == 10:
            actor.load_state_dict(critic.state_dict())
        with torch.no_grad():
            actor(torch.randn(4, 3)).argmax()

    train(critic, act)


def final_average(broken, kept):
    critic = mlp(3, 1)
    train(critic)
    kept.append(copy.deepcopy(critic))
    spoil(kept[0][2].weight, broken)


BROKEN = {
    after_the_last_step: "critic.0.weight",
    loose_weight: "log_alpha",
    idle_target: "target.2.bias",
    acting_copy_that_recovers: "actor.0.weight",
    final_average: "Linear.weight",
}


@pytest.mark.parametrize("script", BROKEN)
def test_a_nan_that_training_never_meets_is_blamed_on_its_birth(watched, script):
    report = watched(script, True, [])
    (finding,) = report.findings
    assert (finding.code, finding.severity) == ("value.nan", "error")
    assert finding.evidence["tensors"] == [BROKEN[script]]
    assert BROKEN[script] in finding.message
    assert "# blame" in blamed(finding)
    assert report.data["state"] == "finished"
    healthy = watched(script, False, [])
    assert (healthy.verdict, healthy.findings) == ("pass", [])


def test_a_dropped_network_that_is_too_large_to_keep_is_read_at_once(watched, monkeypatch):
    monkeypatch.setattr(networks, "MAX_DROPPED_BYTES", 0)

    def script():
        critic = mlp(3, 1)
        idle = copy.deepcopy(critic)
        train(critic)
        idle[0].bias.detach().numpy()[0] = math.nan

    (finding,) = watched(script).findings
    assert (finding.severity, finding.evidence["tensors"]) == ("warning", ["idle.0.bias"])


def test_spoiled_statistics_are_named_though_no_line_is_known(watched):
    def script():
        critic = mlp(3, 1, nn.BatchNorm1d(16))
        train(critic, lambda step: step == 6 and critic(torch.full((8, 3), math.nan)))

    (finding,) = watched(script).findings
    assert (finding.code, finding.severity) == ("value.nan", "error")
    assert finding.evidence["tensors"] == ["critic.2.running_mean", "critic.2.running_var"]


def test_a_buffer_of_unknown_use_is_a_warning(watched):
    def script():
        critic = with_buffer(1.0)
        train(critic, lambda step: step == 6 and spoil(critic.best))

    (finding,) = watched(script).findings
    assert (finding.severity, finding.evidence["tensors"]) == ("warning", ["critic.best"])


def test_an_acting_normaliser_that_a_batch_spoiled_is_an_error(watched):
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(3))

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            return x - self.mean

    def script():
        centre = Centre()
        train(mlp(3, 1), lambda step: centre(torch.full((8, 3), math.nan if step == 2 else 1.0)))

    (finding,) = watched(script).findings
    assert (finding.severity, finding.evidence["tensors"]) == ("error", ["centre.mean"])


def test_a_nan_that_goes_on_to_the_loss_is_one_finding(watched):
    def script():
        critic, target = mlp(3, 1), mlp(3, 1)

        def loss_of(step):
            spoil(target[0].weight, step == 2)
            x = torch.randn(8, 3)
            return (critic(x) - (target(x).detach() if step > 6 else 0)).pow(2).mean()

        fit(loss_of, critic)

    (finding,) = watched(script).findings
    assert "reached the loss" in finding.message


def unwritten(kept):
    blank = nn.utils.skip_init(nn.Linear, 3, 3)
    blank.weight.detach().numpy()[:] = math.nan  # as fresh memory may be
    kept += [blank, copy.deepcopy(blank), nn.Linear(3, 3, device="meta"), nn.LazyBatchNorm1d()]
    train(mlp(3, 1))


def placeholder(kept):
    critic = with_buffer(math.nan)
    train(critic, lambda step: critic.best.fill_(1.0 if 2 < step < 7 else math.nan))


def reset_to_placeholder(kept):
    critic = with_buffer(1.0)
    train(critic)
    critic.best = torch.tensor([math.nan])


def garbage(kept):
    candidates = [mlp(3, 1)]
    vars(candidates[0])["cycle"] = candidates[0]
    gc.collect()  # It is old now, and so outlasts the small collections.
    train(mlp(3, 1), lambda step: step == 2 and spoil(candidates.pop()[0].weight))


def masked(kept):
    kept.append(with_buffer(0.0))
    train(mlp(3, 1))
    kept[0].best.fill_(-math.inf)
    kept[0][0].bias.data[0] = -math.inf


def freed(kept):
    kept.append(mlp(3, 1))
    train(mlp(3, 1))
    kept[0][0].weight.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    "script", [unwritten, placeholder, reset_to_placeholder, garbage, masked, freed]
)
def test_what_only_looks_spoiled_passes_beside_an_earlier_runs_ruin(watched, script):
    earlier = mlp(3, 1, nn.BatchNorm1d(16))
    for tensor in (earlier[0].weight, earlier[2].running_mean):
        spoil(tensor)
    report = watched(script, [])
    assert (report.verdict, report.findings) == ("pass", [])


@pytest.mark.parametrize(("warms_up", "verdict"), [(False, "inconclusive"), (True, "pass")])
def test_steps_at_a_learning_rate_of_0_are_no_training(watched, warms_up, verdict):
    def script():
        critic = mlp(3, 1)
        optimiser = torch.optim.AdamW(critic.parameters())
        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: warms_up * step / 6)
        for _ in range(6):
            optimiser.zero_grad()
            critic(torch.randn(8, 3)).pow(2).mean().backward()
            optimiser.step()
            schedule.step()

    report = watched(script)
    assert (report.verdict, "learning rate" in report.reason) == (verdict, not warms_up)
