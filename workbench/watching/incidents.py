"""Reports each NaN or infinity that reached something that matters, with its consequences."""

import shlex
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TYPE_CHECKING, Any

from workbench.core.checks import Check
from workbench.core.common_checks import NAN
from workbench.core.credentials import mask_arguments
from workbench.core.findings import Finding, Severity
from workbench.watching.comments import accepts
from workbench.watching.context import Context
from workbench.watching.events import Alarm, Finish, FirstNonFinite, Review, TorchLoaded, on
from workbench.watching.findings import SCRIPT_ERROR
from workbench.watching.origins import CHECKS, WORDS, Explanation, Kind, Origin, Taint
from workbench.watching.sites import Site

if TYPE_CHECKING:
    from workbench.watching.backends.torch.models import Models

MOST_IN_A_ROW = 16


@dataclass
class _Tally:
    """Of one line's backward passes, from its first non-finite loss on."""

    spoiled: int = 0
    sound: int = 0
    in_a_row: int = 0


class Skips:
    """Tells non-finite losses that the script or its scaler drops from those that end learning."""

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


class Sink(str, Enum):
    """A place where a non-finite value matters."""

    ACTION = "action"
    OBSERVATION = "observation"
    REWARD = "reward"
    LOSS = "loss"
    GRADIENT = "gradient"
    WEIGHTS = "weights"
    OPTIMISER = "optimizer"
    NETWORK = "network"
    """A weight or a buffer that training has not met."""
    CRASH = "crash"

    __str__ = str.__str__


@dataclass(eq=False)
class _Incident:
    """One origin of a non-finite value, and all that the value reached."""

    taint: Taint
    kind: Kind
    explanation: Explanation
    trace_from: int
    reached: dict[tuple[str, Any], dict[str, Any]] = field(default_factory=dict)
    stopped: bool = False
    times: int = 0
    remark: str = ""

    @property
    def sinks(self) -> set[Sink]:
        return {Sink(item["sink"]) for item in self.reached.values()}

    @property
    def is_accepted(self) -> bool:
        """Whether a comment on the line of its origin accepts it."""
        return accepts(CHECKS[self.kind].code, self.taint.origin.site.where())


class Incidents:
    """Groups the non-finite values that the hooks meet by their origin, one finding for each.

    It is no rule, since the hooks ask it whether to stop the run and what is still news.
    """

    def __init__(self, context: Context) -> None:
        self._findings, self._clock, self._options = (
            context.findings,
            context.clock,
            context.options,
        )
        self._emit, self._attention = context.events.emit, context.attention
        self._incidents: list[_Incident] = []
        self._harmed = False
        self._models: Models | None = None
        self.skips = Skips()
        self.weights_ruined = False
        """From then on everything is NaN, and none of it is news."""
        self.outside_torch: Origin | None = None
        """The latest origin in an environment. NumPy carries such values where no trace can."""
        context.events.subscribe(self)

    @on(TorchLoaded)
    def _see_torch(self, event: TorchLoaded) -> None:
        self._models = event.tracing.models

    def __bool__(self) -> bool:
        return bool(self._incidents)

    @property
    def harmful(self) -> bool:
        """Whether one of them is an error."""
        return not all(
            self._is_handled(i) or self._is_skipped(i) or i.is_accepted for i in self._incidents
        )

    def unsettled(self) -> set[str]:
        """Gives the codes of those that the script may yet turn out to deal with."""
        harmless = {Sink.OBSERVATION, Sink.REWARD}, {Sink.LOSS}
        return {
            CHECKS[each.kind].code
            for each in self._incidents
            if any(each.sinks <= sinks for sinks in harmless)
            and not (self._is_handled(each) or self._is_skipped(each))
        }

    def reached(
        self,
        sink: Sink,
        site: Site,
        kind: Kind,
        taint: Taint,
        follows: bool = False,
        what: str = "",
    ) -> None:
        """Records that a value has reached the sink, which `what` may name more exactly.

        If it `follows` from the latest incident, it is no new fault.
        """
        what = what or f"the {sink}"
        first = not self._incidents
        incident = self._incidents[-1] if follows and not first else self._incident_of(taint, kind)
        if incident not in self._incidents:
            self._incidents.append(incident)
        elif incident.taint.origin is taint.origin and not incident.taint.hops:
            incident.taint = taint
        incident.times += 1
        self._harmed |= sink is not Sink.OBSERVATION
        words = f"{WORDS[kind]} reached {what}"
        if self._add(incident, sink, CHECKS[kind], words, site, what=what):
            self._publish(incident)
        if first:
            self._attention.ask(self, updates=True, environments=True)
            self._emit(Alarm())
            self._emit(FirstNonFinite(taint.origin))

    def held(
        self, names: list[str], site: Site, taint: Taint, since: int, severity: Severity, why: str
    ) -> None:
        """Tensors of a network hold a NaN, from after step `since`, that training has not met.

        It is no incident to the hooks, which go on as in a sound run.
        """
        what = names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1)
        incident = _Incident(taint, "nan", taint.origin.explain(), since, remark=why)
        self._add(incident, Sink.NETWORK, NAN, f"NaN reached {what}", site, what=what)
        finding = replace(self._finding(incident), severity=severity)
        finding.evidence["tensors"] = names[:100]
        self._findings.put(_HELD, finding)

    def foresee(self, sink: Sink, site: Site, kind: Kind, taint: Taint, what: str) -> None:
        """As `reached`, for a `Review`: it makes the finding, and remembers nothing."""
        if not self.harmful:
            incident = _Incident(taint, kind, taint.origin.explain(), self._clock.step)
            incident.trace_from = max(0, taint.origin.step - _LEAD_STEPS)
            self._add(
                incident, sink, CHECKS[kind], f"{WORDS[kind]} reached {what}", site, what=what
            )
            self._findings.put(0, self._finding(incident))

    def withdraw_held(self) -> None:
        self._findings.withdraw(NAN, _HELD)

    def crashed(self, summary: str, site: Site, evidence: dict[str, Any]) -> None:
        """The script has failed as a consequence of the latest incident."""
        latest, words = self._incidents[-1], f"The script failed with {summary}"
        if self._add(latest, Sink.CRASH, SCRIPT_ERROR, words, site, **evidence):
            self._publish(latest)

    def stopped(self) -> None:
        self._incidents[-1].stopped = True
        self._publish(self._incidents[-1])

    def remark(self, words: str) -> None:
        """Adds to the first finding what the flight recorder could not save."""
        self._incidents[0].remark = words
        self._publish(self._incidents[0])

    @on(Review)
    @on(Finish)
    def review(self, event: Finish | Review | None = None) -> None:
        """Later steps may have shown that the script deals with a value."""
        for incident in self._incidents:
            self._publish(incident)

    def _incident_of(self, taint: Taint, kind: Kind) -> _Incident:
        origin = taint.origin
        for incident in self._incidents:
            known = incident.taint.origin
            # What an environment made on a GPU has been passed on before that is known.
            stages = (
                (known.stage, "forward") if known.stage == "env" and known.op else (known.stage,)
            )
            if known is origin or (origin.stage in stages and origin.site.key == known.site.key):
                return incident
        if self._incidents:
            latest = self._incidents[-1]
            full = sum(not each.is_accepted for each in self._incidents) >= MAX_INCIDENTS
            may_recur = not latest.is_accepted or latest.taint.origin.stage == origin.stage
            if full or self.weights_ruined or (not origin.located and may_recur):
                return latest
            if not latest.taint.origin.located and latest.taint.origin.stage == origin.stage:
                latest.taint, latest.explanation = (
                    taint,
                    origin.explain(),
                )  # it recurred under trace
                return latest
            if origin.stage == "env" and Sink.ACTION in latest.sinks:
                return latest
        start = max(0, min(self._clock.oldest_recent_step, self._clock.step - _LEAD_STEPS))
        return _Incident(taint, kind, origin.explain(), start)

    def _add(
        self, incident: _Incident, sink: Sink, check: Check, words: str, site: Site, **more: Any
    ) -> bool:
        """Adds a consequence, and returns whether it is new."""
        key = more.get("what", check.code), site.key
        room = len(incident.reached) < MAX_CONSEQUENCES or check is SCRIPT_ERROR
        if new := key not in incident.reached and room:
            place = site.describe() | {
                "step": self._clock.step,
                "env_step": self._clock.env_steps,
            }
            said = {"code": check.code, "sink": sink.value, "message": f"{words}."}
            incident.reached[key] = said | place | more
        return new

    def _publish(self, incident: _Incident) -> None:
        self._findings.put(self._incidents.index(incident), self._finding(incident))

    def _finding(self, incident: _Incident) -> Finding:
        origin, explanation = incident.taint.origin, incident.explanation
        module = self._models.name(origin.site.module) if self._models else None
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
        return CHECKS[incident.kind].finding(severity, message, fix, where, evidence)

    def _is_handled(self, incident: _Incident) -> bool:
        """As with a range sensor's ∞ that is clipped, or a mask. One NaN may just lie unused."""
        origin, sinks = incident.taint.origin, incident.sinks
        if origin.stage != "env" or not sinks <= {Sink.OBSERVATION, Sink.REWARD}:
            return False
        survived = self._clock.step - origin.step >= _SURVIVED_STEPS and sinks == {Sink.OBSERVATION}
        usual = incident.kind == "inf" or sum(each.times for each in self._incidents) >= _USUAL
        return bool(origin.replaced_at) or (survived and usual and not self._harmed)

    def _is_skipped(self, incident: _Incident) -> bool:
        went_on = self._clock.step > incident.taint.origin.step and self.skips.harmless
        return went_on and incident.sinks == {Sink.LOSS}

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
    verb = "originated in" if origin.located or origin.stage == "env" else "appeared in"
    when = "" if origin.stage == "env" else f" at optimiser step {origin.step:,}"
    op = f", in {origin.op}" if origin.op else ""
    inside = f" of {module}" if module and origin.op else ""
    library = origin.site.describe().get("library") if origin.located else None
    under = f" ({library})" if library else ""
    return f"{WORDS[origin.kind]} {verb} {_STAGES[origin.stage]}{when}{op}{inside}{under}."


def _sequel(reached: list[dict[str, Any]]) -> str:
    things = list(dict.fromkeys(item["what"] for item in reached if "what" in item))
    words = f"It reached {', then '.join(things[:4])}." if things else ""
    error = next((item["error"] for item in reached if "error" in item), None)
    return f"{words} As a consequence, the script failed with {error}.".strip() if error else words


def _path(incident: _Incident, reached: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The lines from the origin to the crash, for the page to draw."""
    origin = incident.taint.origin
    path: list[dict[str, Any]] = []
    if origin.cause:
        path.append({"role": "cause", "what": f"Infinity from {origin.cause.op}"})
        path[0] |= origin.cause.site.describe()
    what = f"{WORDS[origin.kind]} {'made' if origin.located else 'first seen'}"
    what += f" in {origin.op or _STAGES[origin.stage]}"
    path.append({"role": "birth", "what": what, **origin.site.describe()})
    path += [{"role": "through", "what": op, **site.describe()} for site, op in incident.taint.hops]
    for item in reached:
        role = "crash" if item["code"] == SCRIPT_ERROR.code else "reached"
        place = {name: item.get(name) for name in ("file", "line", "source", "library")}
        place |= {"cell": item["cell"]} if "cell" in item else {}
        path.append({"role": role, "what": item["message"].removesuffix("."), **place})
    return path
