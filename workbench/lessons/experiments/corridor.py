"""Q-learning in a corridor whose true values are known, run under the watcher.

The learner chooses the target's formula, and the order of the lines that gather the data.
"""

from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

from workbench.cuda.backend import Backend
from workbench.lessons.experiments.outcome import Chart, Outcome, Trace
from workbench.lessons.experiments.scripts import run_watched
from workbench.lessons.experiments.settings import ORDERS, TARGETS, CorridorSettings
from workbench.reporting.results import Table

_GAMMA, _TIME_LIMIT, _BATCH, _SHOWN_STEPS = 0.8, 4, 128, 8
_CELLS = np.arange(-2, 3)
_ACTIONS = ("left", "right")
_LINES = {
    "step": "next_obs, reward, terminated, truncated, _ = env.step(action)",
    "store": "buffer.append((obs, action, reward, next_obs, terminated, truncated))",
    "move on": "obs = next_obs",
    "choose": "action = random_action()",
}
_SCRIPT = """\
obs, action = env.reset()[0], random_action()
for step in range(400):
    {gathering}
    if terminated or truncated:
        obs = env.reset()[0]
    if step >= 200:
        s, a, r, s2, ended, cut = sample(buffer)
        with torch.no_grad():
            target = {target}
        update(mse_loss(q(s).gather(1, a), target))
"""


class Corridor(gymnasium.Env[Any, Any]):
    """Five cells, from −2 to 2. Leaving on the right pays 1, and leaving on the left nothing.

    The position is seen with a little noise, so that each step can be told from every other.
    """

    observation_space = gymnasium.spaces.Box(-4, 4, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._cell, self._steps = rng, 0, 0
        self.happened: list[tuple[int, int, float, int]] = []
        """Each step's cell, action, reward and next cell."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._cell, self._steps = int(self._rng.choice(_CELLS)), 0
        return self._observation(), {}

    def step(self, action: int) -> Any:
        before = self._cell
        self._cell, self._steps = before + 2 * action - 1, self._steps + 1
        reward, terminated = float(self._cell > _CELLS[-1]), self._cell not in _CELLS
        truncated = self._steps >= _TIME_LIMIT and not terminated
        self.happened.append((before, action, reward, self._cell))
        return self._observation(), reward, terminated, truncated, {}

    def _observation(self) -> Any:
        return np.array([self._cell + self._rng.uniform(-0.05, 0.05)], np.float32)


def true_values() -> Any:
    """Returns the best discounted return for each cell and first action."""
    right = _GAMMA ** (_CELLS[-1] - _CELLS)
    return np.stack([np.append(0, _GAMMA * right[:-1]), right], 1)


def run(settings: CorridorSettings, backend: Backend) -> Outcome:
    torch.manual_seed(settings.seed)
    rng, device = np.random.default_rng(settings.seed), backend.device
    q = nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 2)).to(device)
    optimiser = torch.optim.Adam(q.parameters(), 0.01, betas=(0.8, 0.99))
    env, buffer, losses = Corridor(rng), list[Any](), list[float]()

    def sample(rows: list[Any]) -> list[torch.Tensor]:
        chosen = [rows[at] for at in rng.integers(len(rows), size=_BATCH)]
        columns = [np.array(part).reshape(_BATCH, 1) for part in zip(*chosen, strict=True)]
        columns[2] = columns[2].astype(np.float32)
        return [torch.as_tensor(column, device=device) for column in columns]

    def update(loss: torch.Tensor) -> None:
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())

    gathering = "\n    ".join(_LINES[line] for line in ORDERS[settings.order].split(", "))
    source = _SCRIPT.format(gathering=gathering, target=TARGETS[settings.target])
    names = {
        "γ": _GAMMA,
        "best": lambda states: q(states).amax(1, keepdim=True),
        "random_action": lambda: int(rng.integers(2)),
        "mse_loss": nn.functional.mse_loss,
    }
    report = run_watched(source, env=env, buffer=buffer, q=q, sample=sample, update=update, **names)
    cells = torch.tensor(_CELLS[:, None], dtype=torch.float32, device=device)
    learnt, true = q(cells).detach().cpu().numpy(), true_values()
    measures = {
        "error": float(np.abs(learnt - true).mean()),
        "preference": float(np.diff(learnt).mean()),
        "last_loss": losses[-1],
    }
    first_steps = _beside_the_buffer(env.happened, buffer)
    tables = {"The first steps": first_steps} if settings.show_buffer else {}
    return Outcome(report, "", measures, (_values_chart(learnt, true),), source, tables=tables)


def _values_chart(learnt: Any, true: Any) -> Chart:
    traces = (
        Trace("learnt: right", _CELLS, learnt[:, 1], "dots"),
        Trace("learnt: left", _CELLS, learnt[:, 0], "dots"),
        Trace("true: right", _CELLS, true[:, 1]),
        Trace("true: left", _CELLS, true[:, 0]),
    )
    explain = "The value of going each way from each cell. Good dots lie on their lines."
    return Chart("After training", "cell", "value", explain, traces, height=230)


def _beside_the_buffer(happened: list[Any], buffer: list[Any]) -> Table:
    def told(cell: int, action: int, reward: float, reached: int) -> str:
        return f"in {cell} went {_ACTIONS[action]}, got {reward:g}, reached {reached}"

    stored = [(round(s.item()), a, r, round(s2.item())) for s, a, r, s2, *_ in buffer]
    rows = [[str(at + 1), told(*happened[at]), told(*stored[at])] for at in range(_SHOWN_STEPS)]
    return Table(["what happened", "what the buffer holds"], rows)
