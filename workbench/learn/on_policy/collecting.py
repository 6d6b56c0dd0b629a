"""One role's side of the steps played: its rollout, its episodes' returns and its audit."""

import itertools
import statistics
from collections import deque
from typing import Any, NamedTuple

import torch

from workbench.cuda.target import Target
from workbench.learn.on_policy.draw_audit import DrawAudit, Measured
from workbench.learn.on_policy.role import RoleLearner, Rollout
from workbench.learn.on_policy.stepping import Step
from workbench.learn.returns import finished_returns

RECENT_EPISODES = 100


class Share(NamedTuple):
    """What every rank needs of one rank's steps."""

    returns: list[float]
    measured: Measured | None


class Collector:
    """`all_copies` counts those of all ranks, and `audits` the groups of heads of all roles."""

    def __init__(
        self,
        name: str,
        learner: RoleLearner,
        target: Target,
        copies: int,
        all_copies: int,
        audits: int,
    ) -> None:
        self._name, self._learner, self._target = name, learner, target
        self._all_copies, self._window = all_copies, max(RECENT_EPISODES, all_copies)
        self.audit = DrawAudit(name, learner.heads, audits)
        self.running_returns = torch.zeros(copies, device=target.device)
        self.recent_returns: deque[float] = deque(maxlen=self._window)

    @property
    def mean_return(self) -> float | None:
        """None until about every copy has ended an episode: the first to end are the short ones."""
        enough = len(self.recent_returns) >= self._all_copies
        return statistics.fmean(self.recent_returns) if enough else None

    @torch.no_grad()
    def collect(self, steps: list[Step]) -> tuple[Rollout, Share]:
        name, outcomes = self._name, [step.outcome for step in steps]
        actions = torch.stack([step.draws[name].actions for step in steps])
        rollout = Rollout(
            obs=torch.stack([step.sight.obs[name] for step in steps]),
            masks=None,
            actions=actions if actions.is_floating_point() else actions.long(),
            log_probs=actions.new_empty(0),
            rewards=torch.stack([outcome.rewards[name] for outcome in outcomes]),
            terminated=torch.stack([outcome.terminated for outcome in outcomes]),
            truncated=torch.stack([outcome.truncated for outcome in outcomes]),
            final_obs=_stack([each.final_obs and each.final_obs[name] for each in outcomes]),
            idle=_stack([outcome.idle for outcome in outcomes]),
            next_obs=outcomes[-1].observation.obs[name],
        )
        rewards, ended = rollout.rewards.mean(-1), rollout.terminated | rollout.truncated
        returns = finished_returns(self._target, rewards, ended, self.running_returns)
        measured = None
        if self._learner.plan.pinned is None:
            rollout, measured = self._audited(rollout, steps)
        return rollout, Share(returns[-self._window :].tolist(), measured)

    def pool(self, shares: list[Share]) -> float:
        """Takes every rank's. Returns the evidence against the sampler."""
        in_turn = itertools.chain(*itertools.zip_longest(*(share.returns for share in shares)))
        self.recent_returns.extend(value for value in in_turn if value is not None)
        measured = [share.measured for share in shares if share.measured]
        return self.audit.add(measured) if measured else 0.0

    def _audited(self, rollout: Rollout, steps: list[Step]) -> tuple[Rollout, Measured]:
        name, heads, actions = self._name, self._learner.heads, rollout.actions
        outputs = torch.stack([step.outputs[name] for step in steps])
        if (log_std := self._learner.networks.log_std) is not None:
            log_probs, _ = heads.judge(outputs, log_std, None, actions)
            measured = self.audit.measure_normal((actions - outputs) / log_std.exp())
            return rollout._replace(log_probs=log_probs), measured
        masks = None
        if any(name in step.sight.masks for step in steps):
            every = torch.ones_like(outputs[0], dtype=torch.bool)
            masks = torch.stack([s.sight.masks.get(name, every).expand_as(every) for s in steps])
        tables = heads.log_tables(outputs, masks)
        log_probs = heads.log_prob(tables, actions)
        measured = self.audit.measure(tables, actions)
        drew_masked = bool(measured.found)
        if (claimed := _stack([step.draws[name].claimed_log_probs for step in steps])) is not None:
            measured.found.extend(self.audit.compare_log_probs(claimed, log_probs))
            log_probs = claimed  # as in a trainer that trusts its sampler
        if drew_masked and masks is not None:
            # Learning goes on as if those had been allowed, or their ratios would be infinite.
            for group in heads.groups:
                group.of(masks).scatter_(-1, actions[..., group.heads, None], True)
            log_probs = heads.log_prob(heads.log_tables(outputs, masks), actions)
        return rollout._replace(masks=masks, log_probs=log_probs), measured

    def state_dict(self) -> dict[str, Any]:
        """Of what all ranks have alike."""
        return {"audit": self.audit.state_dict(), "recent": list(self.recent_returns)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.audit.load_state_dict(state["audit"])
        self.recent_returns = deque(state["recent"], maxlen=self._window)


def _stack(parts: list[Any]) -> torch.Tensor | None:
    return None if parts[0] is None else torch.stack(parts)
