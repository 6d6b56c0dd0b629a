"""`workbench.SAC` in a training run: the loop that a user would write, with its environments."""

import json
import statistics
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from workbench.core.common_checks import BROADCAST, GROWTH
from workbench.core.errors import InputError
from workbench.core.files import strict_json
from workbench.core.findings import Finding, Report
from workbench.learn.checks import RESTARTED
from workbench.learn.learner import InvalidRunError, Learner
from workbench.learn.sac import inputs
from workbench.learn.sac.agent import SAC
from workbench.learn.sac.environments import SacEnvs, envs_opener
from workbench.learn.sac.inputs import FaultError
from workbench.learn.sac.networks import torchscript
from workbench.learn.sac.noise import PROBING, WARMING_UP, Noise
from workbench.learn.sac.planted_bugs import PLANTED_BUGS, PlantedBug
from workbench.learn.sac.plots import MOST_AGENTS, at_bounds, plot_data
from workbench.learn.sac.settings import PLOTS, WALL, AgentSettings, SacSettings
from workbench.learn.sac.update import Update
from workbench.learn.seeds import derived_seed
from workbench.watching.api import watch_briefly
from workbench.watching.rules.gradients import MISSING
from workbench.watching.rules.saturation import SATURATED
from workbench.watching.rules.targets import STALE

POLICY = "policy.pt"
UPDATES_PER_SLICE = 96
WATCHED_STEPS = 16
RECENT_EPISODES = 10
MOST_EVALUATION_STEPS = 10_000
_WATCH_GAP = 16  # The updates grow by this factor from one traced iteration to the next.
_WATCHED = tuple(check.code for check in (BROADCAST, MISSING, STALE, SATURATED, GROWTH))
_EVALUATED_ENVS = 10


class _Agent(SAC):
    """The public agent, with a run's settings and its planted bug."""

    def __init__(self, settings: SacSettings, envs: SacEnvs, bug: PlantedBug, device: str) -> None:
        sizes = [envs.state_size, len(envs.low)]
        generator = torch.Generator().manual_seed(settings.seed)
        policy = bug.network and bug.network(sizes, generator)
        own = {name: getattr(settings, name) for name in AgentSettings.fields()}
        own["device"] = device
        self._update_type = bug.update
        bounds = envs.low, envs.high
        super().__init__(sizes[0], sizes[1], *bounds, policy=policy, **own)
        self._replay.allocate(envs.agents)

    @property
    def update(self) -> Update:
        return self._update


class SacLearner(Learner):
    """Trains `workbench.SAC` in a run, and traces a few of its steps as `workbench watch` does."""

    settings: SacSettings

    def __init__(self, settings: SacSettings) -> None:
        super().__init__(settings)
        self.checked = inputs.CHECKED + _WATCHED * settings.watch
        self._on_wall, self._bug = settings.env == WALL, PLANTED_BUGS[settings.pitfall]
        open_envs = envs_opener(settings.env, self.backend)
        self._envs = open_envs(settings.num_envs)
        self._agents = self._envs.agents
        self.agent = _Agent(settings, self._envs, self._bug, self.backend.name)
        self._envs.restart(settings.seed)
        together = settings.eval_episodes if self._on_wall else _EVALUATED_ENVS
        self._evaluated = open_envs(min(settings.eval_episodes, together))
        self._pictured = open_envs(MOST_AGENTS if self._on_wall else 1)
        self._noise = Noise(self.backend, settings.seed, WARMING_UP)
        self._running = torch.zeros(self._agents, device=self.backend.device)
        self._recent = self._running[:0]
        self._found: list[Finding] = []
        self._watch_from = 0

    @property
    def mean_return(self) -> float | None:
        """The mean of as many of the last returns as there are agents, or RECENT_EPISODES."""
        return float(self._recent.mean()) if len(self._recent) else None

    @property
    def weights(self) -> list[Tensor]:
        return list(self.agent.update.networks.parameters())

    def findings(self) -> list[Finding]:
        return [*self._found, *self.agent.findings]

    def iterate(self) -> dict[str, float]:
        settings, measured = self.settings, []
        left = -(-(settings.total_steps - self.step) // self._agents)
        steps = min(left, max(1, UPDATES_PER_SLICE // settings.updates_per_step))
        watched = min(steps, WATCHED_STEPS) if self._watch_is_due() else 0
        for count, closely in ((watched, watched > 0), (steps - watched, False)):
            with self._checks(closely):
                for _ in range(count):
                    measured += self._advance()
        metrics = {} if self.mean_return is None else {"return": self.mean_return}
        for name in measured[0] if measured else ():
            metrics[name] = statistics.fmean(update[name] for update in measured)
        return metrics

    def _advance(self) -> list[dict[str, float]]:
        """One step of all agents: explore, advance, store, and train if ready."""
        settings, agent, envs = self.settings, self.agent, self._envs
        warming_up = self.step < settings.warm_up_steps * self._agents
        states = self._bug.convert_states(envs.states)
        actions = self._warm_up_actions() if warming_up else agent.explore(states)
        step = envs.step(actions)
        self._count_returns(step.rewards, step.terminated | step.truncated)
        stored = envs.without_idle_rows(states, actions, *step)
        states, actions, next_states, rewards, terminated, truncated = stored
        if warming_up and settings.normalize_states:
            agent.warm_up(states)
        if warming_up and settings.normalize_rewards:
            agent.warm_up(rewards=rewards)
        next_states = self._bug.convert_states(next_states)
        agent.store(states, actions, next_states, rewards, terminated, truncated)
        self.step += self._agents
        if warming_up or not agent.ready:
            return []
        saturation = {"saturation": float(at_bounds(agent.policy.squashed(actions)))}
        return [agent.train() | saturation for _ in range(settings.updates_per_step)]

    def _warm_up_actions(self) -> Tensor:
        shape = torch.Size([self._agents, self.agent.action_size])
        if self._on_wall:
            return torch.ones(shape, device=self.backend.device)
        return self.agent.policy.physical(self._noise.normal(shape).div(2**0.5).erf())  # uniform

    def _count_returns(self, rewards: Tensor, ended: Tensor) -> None:
        self._running = self._running + rewards
        if ended.any():
            kept = max(RECENT_EPISODES, self._agents)
            self._recent = torch.cat([self._recent, self._running[ended]])[-kept:].clone()
            self._running = self._running.masked_fill(ended, 0)

    def _watch_is_due(self) -> bool:
        """Whether to trace this iteration: the first, the first that trains, then ever fewer."""
        settings, updates = self.settings, self.agent.updates
        trains = self.step >= settings.warm_up_steps * self._agents and self.agent.ready
        if trains and updates >= self._watch_from:
            self._watch_from = _WATCH_GAP * max(updates, UPDATES_PER_SLICE)
            return bool(settings.watch)
        return bool(settings.watch and not self.step)

    @contextmanager
    def _checks(self, watched: bool = False) -> Iterator[None]:
        """Ends the run on an input that the agent refuses, with its origin if that was traced."""
        report = Report("watch", "", "")
        watching = watch_briefly() if watched else nullcontext(report)
        try:
            with watching as report, warnings.catch_warnings():
                warnings.simplefilter("ignore", inputs.InputWarning)  # The run reports them.
                yield
        except FaultError as error:
            origins = (f for f in report.findings if f.evidence.get("located"))
            raise InvalidRunError(next(origins, error.finding)) from error
        self._found += [
            finding
            for finding in report.findings
            if finding.severity != "note" and all(finding.code != f.code for f in self._found)
        ]

    def evaluate(self) -> float:
        """Plays one whole episode per agent with `predict`, so short ones are not favoured."""
        envs, wanted = self._evaluated, self.settings.eval_episodes
        returns: list[float] = []
        with self._checks():
            while len(returns) < wanted:
                envs.restart(derived_seed(self.settings.seed, "evaluation", len(returns)))
                returns += self._play(envs).tolist()
        return statistics.fmean(returns[:wanted])

    def _play(self, envs: SacEnvs) -> Tensor:
        total = torch.zeros_like(envs.states[:, 0])
        playing = torch.ones_like(total, dtype=torch.bool)
        for _ in range(MOST_EVALUATION_STEPS):
            _, rewards, terminated, truncated = envs.step(self.agent.predict(envs.states))
            total += torch.where(playing, rewards, 0)
            playing &= ~(terminated | truncated)
            if not playing.any():
                break
        return total

    def documents(self) -> dict[str, dict[str, Any]]:
        self._pictured.restart(derived_seed(self.settings.seed, "pictures"))
        noise = Noise(self.backend, self.settings.seed, PROBING)
        drawn = plot_data(self.agent.update, self._pictured, noise, self._on_wall)
        return {PLOTS: {"step": self.step, "updates": self.agent.updates, **drawn}}

    def files(self, final: bool) -> dict[str, bytes]:
        return {POLICY: torchscript(self.agent.policy)} if final else {}

    def results(self) -> dict[str, Any]:
        return {"updates": self.agent.updates}

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "sac": self.agent.state_dict(),
            "simulation": self._envs.state_dict(),
            "noise": self._noise.state_dict(),
            "running": self._running,
            "recent": self._recent,
            "watch_from": self._watch_from,
            "found": strict_json(Report("train", "", "", self.findings()).to_dict()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self._watch_from = state["step"], state["watch_from"]
        self.agent.load_state_dict(state["sac"])
        self._noise.load_state_dict(state["noise"])
        self._running = state["running"].to(self.backend.device)
        self._recent = state["recent"].to(self.backend.device)
        self._found = Report.from_dict(json.loads(state["found"])).findings
        if not self._envs.load_state_dict(state["simulation"]):
            self._running.zero_()
            self._found = [finding for finding in self._found if finding.code != RESTARTED.code]
            why = "a vector environment cannot be restored"
            self._found.append(
                RESTARTED.note(f"The episodes in progress were started afresh, since {why}.")
            )

    @staticmethod
    def saved_policy(state: dict[str, Any], role: str | None) -> nn.Module:
        if role is not None:
            raise InputError(f"A SAC run has one policy, and no role {role!r}.")
        without_buffer = state["sac"] | {"replay": {"added": 0, "rows": None}}
        return SAC.from_state_dict(without_buffer, "cpu").policy

    def close(self) -> None:
        for envs in (self._envs, self._evaluated, self._pictured):
            envs.close()
