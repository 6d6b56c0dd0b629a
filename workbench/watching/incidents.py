"""Non-finite values that reached something that matters, each with its consequences."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.core.credentials import mask_arguments
from workbench.core.findings import Finding, Severity
from workbench.watching.births import WORDS, Account, Birth, Kind, Trail
from workbench.watching.ledger import Ledger
from workbench.watching.options import Options
from workbench.watching.sites import Site
from workbench.watching.skips import Skips

MAX_INCIDENTS = 5
MAX_CONSEQUENCES = 12
_LEAD_STEPS = 20
_HELD = "held"
_SURVIVED_STEPS, _USUAL = 5, 3
_STAGES = {
    "env": "the environment",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimiser",
    "network": "a network",
}


@dataclass(eq=False)
class _Incident:
    trail: Trail
    kind: Kind
    account: Account
    trace_from: int
    reached: dict[tuple[str, Any], dict[str, Any]] = field(default_factory=dict)
    stopped: bool = False
    times: int = 0
    remark: str = ""


class Incidents:
    def __init__(self, ledger: Ledger, options: Options) -> None:
        self._ledger, self._options = ledger, options
        self._incidents: list[_Incident] = []
        self._harmed = False
        self.skips = Skips()
        self.weights_ruined = False
        """From then on everything is NaN, and none of it is news."""
        self.outside_torch: Birth | None = None
        """The latest birth in an environment. NumPy carries such values where no trace can."""
        self.rollout_step: int | None = None
        """The optimiser step at which the latest rollout began."""
        self.on_first: list[Callable[[Birth], None]] = []
        self.name_module: Callable[[Any], str | None] = lambda module: None

    def __bool__(self) -> bool:
        return bool(self._incidents)

    @property
    def harmful(self) -> bool:
        """Whether one of them is an error."""
        return not all(self._is_handled(i) or self._is_skipped(i) for i in self._incidents)

    @property
    def oldest_recent_step(self) -> int:
        """Values from this optimiser step on may still be in the current batch."""
        step = self._ledger.step - 1
        return step if self.rollout_step is None else min(step, self.rollout_step)

    def reached(self, what: str, site: Site, kind: Kind, trail: Trail, follows: Any = None) -> None:
        """`what` is a loss, an observation or the like. If it `follows` one, it is no new fault."""
        first = not self._incidents
        incident = self._incidents[-1] if follows and not first else self._incident_of(trail, kind)
        if incident not in self._incidents:
            self._incidents.append(incident)
        elif incident.trail.birth is trail.birth and not incident.trail.hops:
            incident.trail = trail
        incident.times += 1
        self._harmed |= what != "the observation"
        self._follow(incident, f"value.{kind}", f"{WORDS[kind]} reached {what}", site, what=what)
        if first:
            for tell in self.on_first:
                tell(trail.birth)

    def held(
        self, names: list[str], site: Site, trail: Trail, since: int, severity: Severity, why: str
    ) -> None:
        """Tensors of a network hold a NaN, from after step `since`, that training has not met.

        It is no incident to the other sentinels, which go on as in a sound run.
        """
        what = names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1)
        incident = _Incident(trail, "nan", trail.birth.account(), since, remark=why)
        self._add(incident, "value.nan", f"NaN reached {what}", site, what=what)
        finding = replace(self._finding(incident), severity=severity)
        finding.evidence["tensors"] = names[:100]
        self._ledger.put(_HELD, finding)

    def withdraw_held(self) -> None:
        self._ledger.withdraw("value.nan", _HELD)

    def crashed(self, summary: str, site: Site, evidence: dict[str, Any]) -> None:
        message = f"The script failed with {summary}"
        self._follow(self._incidents[-1], "script.error", message, site, **evidence)

    def stopped(self) -> None:
        self._incidents[-1].stopped = True
        self._publish(self._incidents[-1])

    def remark(self, words: str) -> None:
        """Adds to the first finding what the flight recorder could not save."""
        self._incidents[0].remark = words
        self._publish(self._incidents[0])

    def settle(self) -> None:
        for incident in self._incidents:
            self._publish(incident)

    def _incident_of(self, trail: Trail, kind: Kind) -> _Incident:
        birth = trail.birth
        for incident in self._incidents:
            known = incident.trail.birth
            if known is birth or (known.stage, known.site.key) == (birth.stage, birth.site.key):
                return incident
        if self._incidents:
            latest = self._incidents[-1]
            full = len(self._incidents) >= MAX_INCIDENTS
            if full or self.weights_ruined or not birth.located:
                return latest
            if not latest.trail.birth.located and latest.trail.birth.stage == birth.stage:
                latest.trail, latest.account = trail, birth.account()  # it recurred under trace
                return latest
            if birth.stage == "env" and any(key[0] == "the action" for key in latest.reached):
                return latest
        start = max(0, min(self.oldest_recent_step, self._ledger.step - _LEAD_STEPS))
        return _Incident(trail, kind, birth.account(), start)

    def _follow(self, incident: _Incident, code: str, words: str, site: Site, **more: Any) -> None:
        if self._add(incident, code, words, site, **more):
            self._publish(incident)

    def _add(self, incident: _Incident, code: str, words: str, site: Site, **more: Any) -> bool:
        """Returns whether that consequence is new."""
        key = more.get("what", code), site.key
        room = len(incident.reached) < MAX_CONSEQUENCES or code == "script.error"
        if new := key not in incident.reached and room:
            place = site.describe() | {
                "step": self._ledger.step,
                "env_step": self._ledger.env_steps,
            }
            incident.reached[key] = {"code": code, "message": f"{words}."} | place | more
        return new

    def _publish(self, incident: _Incident) -> None:
        self._ledger.put(self._incidents.index(incident), self._finding(incident))

    def _finding(self, incident: _Incident) -> Finding:
        birth, account = incident.trail.birth, incident.account
        module = self.name_module(birth.site.module)
        reached = list(incident.reached.values())
        evidence = {
            "stage": birth.stage,
            "optimizer_step": birth.step,
            "op": birth.op,
            "module": module,
            "located": birth.located,
            **birth.site.describe(),
            **account.evidence,
            "path": _path(incident, reached),
            "consequences": reached,
        }
        turned = "It turned into NaN on its way." if birth.kind != incident.kind == "nan" else ""
        sentences = [_opening(birth, module), account.why, turned, _sequel(reached)]
        fix = account.fix
        severity: Severity = "error"
        if self._is_handled(incident):
            severity = "warning"
            place = f" at {birth.replaced_at.label}" if birth.replaced_at else ""
            sentences.append(f"The script seems to deal with it{place}: it went no further.")
        elif self._is_skipped(incident):
            severity = "warning"
            sentences.append(
                f"No optimiser stepped on its gradients: training went on without "
                f"{self.skips.count:,} such update{'s' * (self.skips.count > 1)}."
            )
        if incident.stopped and not self.weights_ruined:
            sentences.append("Training was stopped with the weights still finite.")
        sentences.append(incident.remark)
        if not birth.located and not self._traced_from(incident.trace_from):
            evidence |= {"trace_from": incident.trace_from, "command": self._command(incident)}
            fix = f"To find the line, run: {evidence['command']}\n{fix}".strip()
        indices = evidence.get("indices")
        where = birth.site.where(
            evidence.get("env_step", birth.step), tuple(indices[0]) if indices else None
        )
        message = " ".join(filter(None, sentences))
        return Finding(f"value.{incident.kind}", severity, message, fix, where, evidence)

    def _is_handled(self, incident: _Incident) -> bool:
        """As with a range sensor's ∞ that is clipped, or a mask. One NaN may just lie unused."""
        birth, sinks = incident.trail.birth, {what for what, _ in incident.reached}
        if birth.stage != "env" or not sinks <= {"the observation", "the reward"}:
            return False
        survived = self._ledger.step - birth.step >= _SURVIVED_STEPS and sinks == {
            "the observation"
        }
        usual = incident.kind == "inf" or sum(each.times for each in self._incidents) >= _USUAL
        return bool(birth.replaced_at) or (survived and usual and not self._harmed)

    def _is_skipped(self, incident: _Incident) -> bool:
        went_on = self._ledger.step > incident.trail.birth.step and self.skips.harmless
        return went_on and {what for what, _ in incident.reached} == {"the loss"}

    def _traced_from(self, step: int) -> bool:
        return self._options.trace_from is not None and self._options.trace_from <= step

    def _command(self, incident: _Incident) -> str:
        if not self._options.arguments:
            return f"workbench.watch(trace_from={incident.trace_from})"
        flag = ["--trace-from", str(incident.trace_from)]
        team = self._options.team
        launcher = ["torchrun", f"--nproc-per-node={team[2]}", "-m"] if team else []
        arguments = mask_arguments(self._options.arguments)
        return shlex.join([*launcher, "workbench", "watch", *flag, *arguments])


def _opening(birth: Birth, module: str | None) -> str:
    verb = "was born in" if birth.located or birth.stage == "env" else "appeared in"
    when = "" if birth.stage == "env" else f" at optimiser step {birth.step:,}"
    op = f", in {birth.op}" if birth.op else ""
    inside = f" of {module}" if module and birth.op else ""
    library = birth.site.describe().get("library") if birth.located else None
    under = f" ({library})" if library else ""
    return f"{WORDS[birth.kind]} {verb} {_STAGES[birth.stage]}{when}{op}{inside}{under}."


def _sequel(reached: list[dict[str, Any]]) -> str:
    things = list(dict.fromkeys(item["what"] for item in reached if "what" in item))
    words = f"It reached {', then '.join(things[:4])}." if things else ""
    crash = next((item for item in reached if item["code"] == "script.error"), None)
    return f"{words} As a consequence, t{crash['message'][1:]}".strip() if crash else words


def _path(incident: _Incident, reached: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """From birth to crash, for the page to draw."""
    birth = incident.trail.birth
    path: list[dict[str, Any]] = []
    if birth.cause:
        path.append({"role": "cause", "what": f"Infinity from {birth.cause.op}"})
        path[0] |= birth.cause.site.describe()
    what = f"{WORDS[birth.kind]} {'born' if birth.located else 'first seen'}"
    what += f" in {birth.op or _STAGES[birth.stage]}"
    path.append({"role": "birth", "what": what, **birth.site.describe()})
    path += [{"role": "through", "what": op, **site.describe()} for site, op in incident.trail.hops]
    for item in reached:
        role = "crash" if item["code"] == "script.error" else "reached"
        place = {name: item.get(name) for name in ("file", "line", "source", "library")}
        path.append({"role": role, "what": item["message"].removesuffix("."), **place})
    return path
