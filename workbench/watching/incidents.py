"""Non-finite values that reached something that matters, each with its consequences."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.core.credentials import mask_arguments
from workbench.core.findings import Finding, Severity
from workbench.watching.origins import WORDS, Explanation, Origin, Kind, Taint
from workbench.watching.findings import Findings
from workbench.watching.options import Options
from workbench.watching.sites import Site

from dataclasses import dataclass
from typing import Any

MOST_IN_A_ROW = 16


@dataclass
class _Tally:
    """Of one line's backward passes, from its first non-finite loss on."""

    spoiled: int = 0
    sound: int = 0
    in_a_row: int = 0


class Skips:
    def __init__(self) -> None:
        self._tallies: dict[Any, _Tally] = {}
        self.unnoticed = False
        """Such a loss had finite gradients, so nothing will have skipped its update."""

    def see(self, line: Any, finite: bool) -> None:
        tally = self._tallies.get(line) if finite else self._tallies.setdefault(line, _Tally())
        if tally:
            tally.sound += finite
            tally.spoiled += not finite
            tally.in_a_row = 0 if finite else tally.in_a_row + 1

    @property
    def count(self) -> int:
        return sum(tally.spoiled for tally in self._tallies.values())

    @property
    def harmless(self) -> bool:
        """Each such line recovered, and gives a finite loss at least as often as not."""
        return not self.unnoticed and all(
            tally.sound >= tally.spoiled and tally.in_a_row < MOST_IN_A_ROW
            for tally in self._tallies.values()
        )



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
    taint: Taint
    kind: Kind
    explanation: Explanation
    trace_from: int
    reached: dict[tuple[str, Any], dict[str, Any]] = field(default_factory=dict)
    stopped: bool = False
    times: int = 0
    remark: str = ""


class Incidents:
    def __init__(self, findings: Findings, options: Options) -> None:
        self._findings, self._options = findings, options
        self._incidents: list[_Incident] = []
        self._harmed = False
        self.skips = Skips()
        self.weights_ruined = False
        """From then on everything is NaN, and none of it is news."""
        self.outside_torch: Origin | None = None
        """The latest origin in an environment. NumPy carries such values where no trace can."""
        self.rollout_step: int | None = None
        """The optimiser step at which the latest rollout began."""
        self.on_first: list[Callable[[Origin], None]] = []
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
        step = self._clock.step - 1
        return step if self.rollout_step is None else min(step, self.rollout_step)

    def reached(self, what: str, site: Site, kind: Kind, taint: Taint, follows: Any = None) -> None:
        """`what` is a loss, an observation or the like. If it `follows` one, it is no new fault."""
        first = not self._incidents
        incident = self._incidents[-1] if follows and not first else self._incident_of(taint, kind)
        if incident not in self._incidents:
            self._incidents.append(incident)
        elif incident.taint.origin is taint.origin and not incident.taint.hops:
            incident.taint = taint
        incident.times += 1
        self._harmed |= what != "the observation"
        self._follow(incident, f"value.{kind}", f"{WORDS[kind]} reached {what}", site, what=what)
        if first:
            for tell in self.on_first:
                tell(taint.origin)

    def held(
        self, names: list[str], site: Site, taint: Taint, since: int, severity: Severity, why: str
    ) -> None:
        """Tensors of a network hold a NaN, from after step `since`, that training has not met.

        It is no incident to the other hooks, which go on as in a sound run.
        """
        what = names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1)
        incident = _Incident(taint, "nan", taint.origin.explain(), since, remark=why)
        self._add(incident, "value.nan", f"NaN reached {what}", site, what=what)
        finding = replace(self._finding(incident), severity=severity)
        finding.evidence["tensors"] = names[:100]
        self._findings.put(_HELD, finding)

    def withdraw_held(self) -> None:
        self._findings.withdraw("value.nan", _HELD)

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

    def _incident_of(self, taint: Taint, kind: Kind) -> _Incident:
        origin = taint.origin
        for incident in self._incidents:
            known = incident.taint.origin
            if known is origin or (known.stage, known.site.key) == (origin.stage, origin.site.key):
                return incident
        if self._incidents:
            latest = self._incidents[-1]
            full = len(self._incidents) >= MAX_INCIDENTS
            if full or self.weights_ruined or not origin.located:
                return latest
            if not latest.taint.origin.located and latest.taint.origin.stage == origin.stage:
                latest.taint, latest.explanation = taint, origin.explain()  # it recurred under trace
                return latest
            if origin.stage == "env" and any(key[0] == "the action" for key in latest.reached):
                return latest
        start = max(0, min(self.oldest_recent_step, self._clock.step - _LEAD_STEPS))
        return _Incident(taint, kind, origin.explain(), start)

    def _follow(self, incident: _Incident, code: str, words: str, site: Site, **more: Any) -> None:
        if self._add(incident, code, words, site, **more):
            self._publish(incident)

    def _add(self, incident: _Incident, code: str, words: str, site: Site, **more: Any) -> bool:
        """Returns whether that consequence is new."""
        key = more.get("what", code), site.key
        room = len(incident.reached) < MAX_CONSEQUENCES or code == "script.error"
        if new := key not in incident.reached and room:
            place = site.describe() | {
                "step": self._clock.step,
                "env_step": self._clock.env_steps,
            }
            incident.reached[key] = {"code": code, "message": f"{words}."} | place | more
        return new

    def _publish(self, incident: _Incident) -> None:
        self._findings.put(self._incidents.index(incident), self._finding(incident))

    def _finding(self, incident: _Incident) -> Finding:
        origin, explanation = incident.taint.origin, incident.explanation
        module = self.name_module(origin.site.module)
        reached = list(incident.reached.values())
        evidence = {
            "stage": origin.stage,
            "optimizer_step": origin.step,
            "op": origin.op,
            "module": module,
            "located": origin.located,
            **origin.site.describe(),
            **explanation.evidence,
            "path": _path(incident, reached),
            "consequences": reached,
        }
        turned = "It turned into NaN on its way." if origin.kind != incident.kind == "nan" else ""
        sentences = [_opening(origin, module), explanation.why, turned, _sequel(reached)]
        fix = explanation.fix
        severity: Severity = "error"
        if self._is_handled(incident):
            severity = "warning"
            place = f" at {origin.replaced_at.label}" if origin.replaced_at else ""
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
        if not origin.located and not self._traced_from(incident.trace_from):
            evidence |= {"trace_from": incident.trace_from, "command": self._command(incident)}
            fix = f"To find the line, run: {evidence['command']}\n{fix}".strip()
        indices = evidence.get("indices")
        where = origin.site.where(
            evidence.get("env_step", origin.step), tuple(indices[0]) if indices else None
        )
        message = " ".join(filter(None, sentences))
        return Finding(f"value.{incident.kind}", severity, message, fix, where, evidence)

    def _is_handled(self, incident: _Incident) -> bool:
        """As with a range sensor's ∞ that is clipped, or a mask. One NaN may just lie unused."""
        origin, sinks = incident.taint.origin, {what for what, _ in incident.reached}
        if origin.stage != "env" or not sinks <= {"the observation", "the reward"}:
            return False
        survived = self._clock.step - origin.step >= _SURVIVED_STEPS and sinks == {
            "the observation"
        }
        usual = incident.kind == "inf" or sum(each.times for each in self._incidents) >= _USUAL
        return bool(origin.replaced_at) or (survived and usual and not self._harmed)

    def _is_skipped(self, incident: _Incident) -> bool:
        went_on = self._clock.step > incident.taint.origin.step and self.skips.harmless
        return went_on and {what for what, _ in incident.reached} == {"the loss"}

    def _traced_from(self, step: int) -> bool:
        return self._options.trace_from is not None and self._options.trace_from <= step

    def _command(self, incident: _Incident) -> str:
        if not self._options.arguments:
            return f"workbench.watch(trace_from={incident.trace_from})"
        flag = ["--trace-from", str(incident.trace_from)]
        group = self._options.group
        launcher = ["torchrun", f"--nproc-per-node={group[2]}", "-m"] if group else []
        arguments = mask_arguments(self._options.arguments)
        return shlex.join([*launcher, "workbench", "watch", *flag, *arguments])


def _opening(origin: Origin, module: str | None) -> str:
    verb = "was born in" if origin.located or origin.stage == "env" else "appeared in"
    when = "" if origin.stage == "env" else f" at optimiser step {origin.step:,}"
    op = f", in {origin.op}" if origin.op else ""
    inside = f" of {module}" if module and origin.op else ""
    library = origin.site.describe().get("library") if origin.located else None
    under = f" ({library})" if library else ""
    return f"{WORDS[origin.kind]} {verb} {_STAGES[origin.stage]}{when}{op}{inside}{under}."


def _sequel(reached: list[dict[str, Any]]) -> str:
    things = list(dict.fromkeys(item["what"] for item in reached if "what" in item))
    words = f"It reached {', then '.join(things[:4])}." if things else ""
    crash = next((item for item in reached if item["code"] == "script.error"), None)
    return f"{words} As a consequence, t{crash['message'][1:]}".strip() if crash else words


def _path(incident: _Incident, reached: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """From origin to crash, for the page to draw."""
    origin = incident.taint.origin
    path: list[dict[str, Any]] = []
    if origin.cause:
        path.append({"role": "cause", "what": f"Infinity from {origin.cause.op}"})
        path[0] |= origin.cause.site.describe()
    what = f"{WORDS[origin.kind]} {'born' if origin.located else 'first seen'}"
    what += f" in {origin.op or _STAGES[origin.stage]}"
    path.append({"role": "birth", "what": what, **origin.site.describe()})
    path += [{"role": "through", "what": op, **site.describe()} for site, op in incident.taint.hops]
    for item in reached:
        role = "crash" if item["code"] == "script.error" else "reached"
        place = {name: item.get(name) for name in ("file", "line", "source", "library")}
        path.append({"role": role, "what": item["message"].removesuffix("."), **place})
    return path
