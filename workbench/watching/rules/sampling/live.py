"""Tests the script's own draws while it runs, and says how they look."""

from typing import Any

from torch.distributions import Categorical

from workbench.core.findings import Finding, Severity
from workbench.samplers.checks import CORRELATED, DUPLICATE, FROZEN, SERIAL
from workbench.watching.backends.torch.tensors import capturing, dense, measurable, unobserved
from workbench.watching.events import Backward, Draw, EnvStep, Finish, on
from workbench.watching.rule import Rule
from workbench.watching.rules.distributions.checks import NOISE
from workbench.watching.rules.sampling.checks import DRAWS
from workbench.watching.rules.sampling.draws import Drawn
from workbench.watching.rules.sampling.tally import BURST, MOST_TALLIES, Tally
from workbench.watching.sites import Site, is_repeated

# Correlations that earn a warning. Greedy episodes cause some, where the draws are not seen.
_STRONG, _STRONG_IF_UNSEEN = 0.3, 0.6
_AT_ONCE = "Draw fresh noise for each environment, with the shape of the whole batch."
_OVER_TIME = "Draw fresh noise at each step, and seed the generator once, before the loop."


class Sampling(Rule):
    """Keeps a tally for each line that draws, and describes the one that acts the most."""

    checks = (DRAWS,)

    def setup(self) -> None:
        self._tallies: dict[Any, Tally] = {}
        self._latest: Tally | None = None
        self._drawn_at = 0, 0
        """The optimiser step of the latest draw, and the environments' step that comes next."""

    def _tally(self, site: Site, rows: int, actions: int | None, is_exact: bool) -> Tally | None:
        """That of a line and a shape; None once there are too many."""
        tally = self._tallies.get(key := (site.key, rows, actions))
        if tally is None and len(self._tallies) < MOST_TALLIES:
            tally = self._tallies[key] = Tally(site._replace(module=None), rows, actions, is_exact)
        return tally

    @on(Draw)
    def see_distribution(self, draw: Draw) -> None:
        law, sample = draw.distribution, draw.sample
        is_discrete = isinstance(law, Categorical)
        given = law.probs if is_discrete else law.scale
        if not (measurable(given) and dense(sample)) or sample.shape != law.batch_shape:
            return
        width = given.shape[-1] if given.dim() else 1
        rows = given.numel() // width
        self._latest = tally = self._tally(draw.site, rows, width if is_discrete else None, True)
        self._drawn_at = self.clock.step, self.clock.env_steps + 1
        if tally is None or not draw.in_a_row or capturing():
            return
        if is_discrete:
            tally.add_discrete(given.reshape(rows, -1), sample.reshape(-1))
        else:
            tally.add_noise(((sample - law.loc) / given).reshape(rows, -1)[:, 0])
        self._count(tally)

    @on(Drawn)
    def see_traced(self, drawn: Drawn) -> None:
        if (drawn.by_torch and not is_repeated(drawn.site)) or (table := drawn.table) is None:
            return
        actions = table.shape[1] if drawn.mean is None else None
        tally = self._tally(drawn.site, len(table), actions, drawn.how != "outside")
        if tally is None or not tally.wants_next():
            return
        # The tape is read late. But a rollout's draws need no gradient, unlike an update's.
        tally.acts |= drawn.mean is None or not drawn.actions.requires_grad
        if drawn.mean is None:
            tally.add_discrete(table, drawn.actions[:, 0])
        else:
            tally.add_noise((drawn.actions[:, 0] - drawn.mean[:, 0]) / table[:, 0])
        self._count(tally)

    @on(EnvStep)
    def see_step(self, step: EnvStep) -> None:
        if self._latest and self._drawn_at == (self.clock.step, self.clock.env_steps):
            self._latest.acts = True

    @on(Backward)
    def see_backward(self, backward: Backward) -> None:
        self._latest = None

    @on(Finish)
    def count_the_rest(self, event: Finish) -> None:
        with unobserved():
            for tally in self._tallies.values():
                self._count(tally, at_once=True)
            self.deferred.flush()
            for tally in self._tallies.values():
                self._judge(tally)

    def _count(self, tally: Tally, at_once: bool = False) -> None:
        def count(draws: Any) -> None:
            tally.count(draws)
            self._judge(tally)

        if (at_once or tally.is_due) and (draws := tally.take_waiting()) is not None:
            self.deferred.read(draws, count)

    def _chooses_actions(self, tally: Tally) -> bool:
        """Without an environment, only discrete draws are taken for actions."""
        return tally.acts if self.clock.env_steps else tally.actions is not None

    def _judge(self, tally: Tally) -> None:
        if tally.steps < BURST or not self._chooses_actions(tally):
            return
        self.mark_checked()
        judgement = tally.judge()
        rejection = judgement.finding(f"the draws at {tally.site.label}")
        if rejection:
            self._report(tally, rejection)
        others = filter(self._chooses_actions, self._tallies.values())
        if judgement.draws < max(other.steps * other.rows for other in others):
            return
        words = "They follow the policy's probabilities, and show no dependence."
        if rejection:
            words = self._describe(tally, rejection)
        some = f", from the first {tally.rows} of {tally.all_rows:,} rows" * (
            tally.all_rows > tally.rows
        )
        self.understanding.say(
            "sampling",
            f"{judgement.draws:,} draws at {tally.site.label} were tested{some}. {words}",
            draws=judgement.draws,
            evidence=round(judgement.alarm, 3),
            plot=tally.figures(),
        )

    def _describe(self, tally: Tally, rejection: Finding) -> str:
        if "correlation" not in rejection.evidence:
            drawn, expected = (rejection.evidence[name] for name in ("drawn", "expected"))
            kind = "actions" if tally.actions else "values of the noise"
            return (
                f"They do not follow the policy's probabilities: some {kind} came {drawn:,.0f} "
                f"times, where those give {expected:,.1f}."
            )
        others = "environments" if self.clock.env_steps else "rows"
        which = f"neighbouring {others}" if _is_at_once(rejection) else "nearby steps"
        return (
            f"The draws of {which} have a correlation of {rejection.evidence['correlation']:.2f}, "
            "where independent ones would have none."
        )

    def _report(self, tally: Tally, rejection: Finding) -> None:
        if any(finding.code == NOISE.code for finding in self.findings.in_order()):
            return
        strength = abs(rejection.evidence.get("correlation", 0))
        is_strong = strength > (_STRONG if tally.is_exact else _STRONG_IF_UNSEEN)
        is_strong &= tally.is_exact or tally.explored > 0.6 * tally.expected_to_explore
        is_strong &= rejection.code in (DUPLICATE.code, CORRELATED.code, FROZEN.code, SERIAL.code)
        known = self.findings.get(DRAWS, tally.site.key)
        if known and (known.severity == "warning" or not is_strong):
            return
        message = (
            f"A sequential test rejects the script's draws. {self._describe(tally, rejection)}"
        )
        fix = "Nothing, if the script explores at random or plays greedily on purpose."
        if is_strong:
            fix = _AT_ONCE if _is_at_once(rejection) else _OVER_TIME
        evidence = rejection.evidence | {"draws": tally.steps * tally.rows}
        severity: Severity = "warning" if is_strong else "note"
        self.report(DRAWS, severity, message, fix, tally.site, evidence, tally.site.key)


def _is_at_once(rejection: Finding) -> bool:
    return rejection.code in (DUPLICATE.code, CORRELATED.code)
