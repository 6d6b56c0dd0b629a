"""A small training loop with places for lines to try, and `Slowness` around all but its start."""

import runpy
import textwrap
import time
from pathlib import Path

import torch

from workbench.core.findings import Report
from workbench.timing.profile.slowness import Slowness
from workbench.timing.profile.slowness.findings import judge

LOOP = """
import time
import numpy as np
import torch
import torch.nn.functional as F

torch.manual_seed(0)
device = torch.device(DEVICE)
net = torch.nn.Linear(4, 3).to(device)
optimiser = torch.optim.Adam(net.parameters())
state = torch.zeros(8, 4, device=device)
rng = np.random.default_rng(0)

def step(action):
    global state
    state = 0.9 * state + 0.1 * action[:, None] + torch.randn(8, 4, device=device)
    return state, state[:, 0], state[:, 1] > 0

def host_step(action):
    return rng.normal(size=(8, 4)).astype("float32"), np.ones(8), np.zeros(8, bool)

obs = state
{setup}
for iteration in range({iterations}):
    if iteration == 1:
        start_window()
{before}
    for t in range({steps}):
        with torch.no_grad():
            logits = net(obs)
        action = logits.argmax(1)
{stepping}
{step}
{between}
    for _ in range({updates}):
        loss = net(obs).pow(2).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        slowness.see_optimiser_step(optimiser)
{update}
{after}
"""
ON_DEVICE = """
obs, reward, done = result = step(action)
slowness.see_env_step(action, result)
"""
ON_HOST = """
result = host_step(sent := action.cpu().numpy())
slowness.see_env_step(sent, result)
obs = torch.as_tensor(result[0], device=device)
"""
_INDENTS = {
    "setup": 0,
    "before": 1,
    "stepping": 2,
    "step": 2,
    "between": 1,
    "update": 2,
    "after": 1,
}


def run_loop(folder, device="cpu", steps=10, updates=2, iterations=3, ignored=(), **parts):
    """Returns the report. Its `data` also has the script's variables, under `script`."""
    parts = dict.fromkeys(_INDENTS, "") | {"stepping": ON_DEVICE} | parts
    parts = {
        name: textwrap.indent(textwrap.dedent(text).strip("\n"), "    " * _INDENTS[name])
        for name, text in parts.items()
    }
    path = Path(folder, f"loop{len(list(Path(folder).iterdir()))}.py")
    path.write_text(LOOP.format(steps=steps, updates=updates, iterations=iterations, **parts))
    slowness, began = Slowness(), time.perf_counter()
    given = {"slowness": slowness, "DEVICE": device, "start_window": lambda: slowness.start(began)}
    try:
        script = runpy.run_path(str(path), given)
    finally:
        slowness.close()
    report = Report("profile", path.name, device)
    judge(report, slowness.result(), ignored)
    report.data["script"] = script
    return report


def crossings(report, kind, every="step"):
    """How many reads or uploads each line of source has."""
    found = {}
    for row in report.data["slowness"][kind]:
        if row["every"] == every:
            found[row["source"]] = found.get(row["source"], 0) + row["each"]
    return found


class Card(torch.overrides.TorchFunctionMode):
    """Stands in for an accelerator called `cpu:0`, by tagging the tensors that would be on it."""

    DEVICE = torch.device("cpu", 0)

    @staticmethod
    def holds(value):
        return isinstance(value, torch.nn.Parameter) or getattr(value, "on_card", False)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        given, result = [*args, *(kwargs or {}).values()], func(*args, **kwargs or {})
        named = [
            each
            for each in given
            if isinstance(each, torch.device) or (type(each), each) == (str, "cpu")
        ]
        given += [part for each in given if isinstance(each, list | tuple) for part in each]
        is_on = named == [self.DEVICE] if named else any(map(self.holds, given))
        is_on &= func is not torch.Tensor.cpu
        if args and result is args[0] and self.holds(result) != is_on:
            result = result.clone()
        for each in result if isinstance(result, tuple) else [result]:
            if isinstance(each, torch.Tensor):
                each.on_card = is_on
        return result


# A line in each step, and how many reads and uploads it makes on a GPU.
LINES = {
    "x = reward.sum().item()": (1, 0),
    "x = reward.cpu()": (1, 0),
    "x = reward.cpu().numpy()": (1, 0),
    "x = reward.detach().cpu().float().numpy().sum()": (1, 0),
    "x = reward.cpu().sum().item()": (1, 0),
    "x = reward.to('cpu')\nx = x[0].item() + x[1].item()": (1, 0),
    "x = done.cpu().numpy(); x = bool(done.any())": (2, 0),
    "x = reward.cpu().detach().cpu()": (1, 0),
    "x = reward.tolist()": (1, 0),
    "x = float(reward[0]) + int(action[0])": (2, 0),
    "x = [each.item() for each in reward]": (8, 0),
    "x = 1 if done.any() else 0": (1, 0),
    "assert torch.isfinite(obs).all()": (1, 0),
    "x = f'{reward.mean():.2f}'": (1, 0),
    "x = done.nonzero()": (1, 0),
    "x = torch.where(done)": (1, 0),
    "x = reward[done]": (1, 0),
    "x = obs.clone(); x[done] = obs[done]": (2, 0),
    "x = reward.masked_select(done)": (1, 0),
    "x = reward[action[0]]": (1, 0),
    "x = [0, 1, 2][action[0]]": (1, 0),
    "x = torch.zeros(action[0], device=device)": (1, 0),
    "x = torch.equal(reward, reward + 1)": (1, 0),
    "x = torch.distributions.Categorical(logits=logits, validate_args=True)": (1, 0),
    "x = torch.normal(reward, reward.exp())": (1, 0),
    "x = torch.tensor([1.0, 2.0], device=device)": (0, 1),
    "x = torch.tensor(0.5, device=device)": (0, 1),
    "x = torch.as_tensor(rng.random(8), device=device)": (0, 1),
    "x = torch.from_numpy(rng.random(8)).float().unsqueeze(0).to(device).to(device)": (0, 1),
    "x = torch.Tensor(rng.random(8)).to(device)": (0, 1),
    "x = torch.FloatTensor([1, 2]).to(device)": (0, 1),
    "x = torch.randn(8).to(device)": (0, 1),
    "x = reward.new_tensor([1, 2])": (0, 1),
    "x = obs.clone().copy_(torch.from_numpy(rng.random((8, 4))))": (0, 1),
    "x = obs[np.array([0, 2])]": (0, 1),
    "x = obs[:, [0, 2]]": (0, 1),
    "x = torch.tensor([reward[0], reward[1]], device=device)": (2, 1),
    "x = torch.from_numpy(reward.cpu().numpy() * 2).to(device)": (1, 1),
    # None of these touches the device's queue.
    "x = obs.clone(); x[done] = 0": (0, 0),
    "x = torch.where(done, reward, 0.0)": (0, 0),
    "x = logits[torch.arange(8, device=device), action]": (0, 0),
    "x = F.one_hot(action, 3)": (0, 0),
    "x = obs.to(device).float().to(torch.float64)": (0, 0),
    "x = torch.as_tensor(obs, device=device)": (0, 0),
    "x = len(obs) + obs.shape[0] + obs.numel()": (0, 0),
    "x = torch.rand(1).item() + torch.randint(3, (2,)).tolist()[0]": (0, 0),
    "x = torch.from_numpy(rng.random(8)).sum().item()": (0, 0),
    "x = torch.FloatTensor([1, 2]).mean().item()": (0, 0),
    "x = torch.zeros(3, device='cpu').tolist()": (0, 0),
    "x = reward * torch.tensor(0.5)": (0, 0),
    "x = torch.distributions.Normal(reward, reward.exp(), validate_args=False).rsample()": (0, 0),
}
# Torch may wait more than once for these, so only a line's first wait is compared with a GPU's.
ROUGH_LINES = {
    "x = str(reward)": (1, 0),
    "x = action.unique()": (1, 0),
    "x = action.bincount()": (1, 0),
    "x = F.one_hot(action)": (1, 0),
    "x = reward.repeat_interleave(action)": (1, 0),
    "x = obs.clone(); x[action] = 0": (0, 1),
}
