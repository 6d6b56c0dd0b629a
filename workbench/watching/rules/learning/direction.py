"""Finds an update that moves the policy away from its better actions."""

from collections import Counter, deque
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.watching.backends.torch.tape import Entry
from workbench.watching.events import on
from workbench.watching.learning.accusing import Fault, LearningRule, correlation, points
from workbench.watching.learning.blame import Blame
from workbench.watching.learning.graph import (
    JOINS,
    Floats,
    Graph,
    Link,
    called_in,
    numbers,
    other_operand,
    sign_of,
    slope,
)
from workbench.watching.learning.keys import Keys, equal_pairs
from workbench.watching.learning.log import Log
from workbench.watching.learning.reader import CriticUnderstood, UpdateRead
from workbench.watching.learning.reading import Weighting, raw_forms
from workbench.watching.learning.steps import End
from workbench.watching.rules.learning.bonuses import BONUS
from workbench.watching.rules.learning.checks import DIRECTION
from workbench.watching.sites import Site

_FEWEST_ROWS = 12
_HORIZON, _DISCOUNT = 100, 0.97
_MINUS = "An optimiser lowers the loss, so the loss is −(log π × advantage), and advantage = return − value."


class Direction(LearningRule):
    """Compares each row's weight with its advantage or its return, and follows a critic's sign."""

    checks = (DIRECTION,)

    def setup(self) -> None:
        self._critics: dict[int, int] = {}
        """By head: the sign with which it estimates the rewards."""
        self._errors: deque[tuple[Keys, Floats, Floats, frozenset[int]]] = deque(maxlen=64)
        """Of the critic's latest batches: the keys, the targets, and the targets less the values."""
        self._has_critic = False
        self._pools: dict[Any, list[tuple[Floats, Floats, Any]]] = {}
        self._votes: Counter[Any] = Counter()
        self._errors_at = 0

    @on(CriticUnderstood)
    def see_critic(self, critic: CriticUnderstood) -> None:
        self._critics |= dict.fromkeys(critic.heads, critic.sign)

    @on(UpdateRead)
    def see_update(self, update: UpdateRead) -> None:
        self._note_errors(update)
        if not update.descent:
            return
        weightings = update.reading.weightings
        # A loop over time has a part for each step, all on one line.
        group = [each for each in weightings if each.entry.site.key == weightings[0].entry.site.key]
        with np.errstate(all="ignore"):
            fault = self._of_weights(update, group) if group else None
            faults = [fault, self._of_actor(update), _undetached(update, group)]
        for fault in filter(None, faults):
            self._votes[fault.slip] += 1
            if (
                self._votes[fault.slip] >= 2
                and self._votes[fault.slip] > self._votes[fault.slip, "sound"]
            ):
                fault.explains = (BONUS,) if fault.severity == "error" else ()
                self.accuse(fault, update.blame())

    def _note_errors(self, update: UpdateRead) -> None:
        if self._errors_at != self.clock.env_steps:
            self._errors_at = self.clock.env_steps
            self._errors.clear()
        graph, rows = update.reading.graph, update.rows
        for regression in update.reading.regressions if rows else ():
            prediction, target = regression.prediction, regression.target
            keys, values, targets = rows.keys(prediction), numbers(prediction), numbers(target)  # type: ignore[union-attr]
            if keys is None or values is None or targets is None or len(targets) != len(values):
                continue
            if len(keys) == 1 or (
                len(np.unique(keys)) > 1 and rows.of(prediction).keys.numel() == len(keys)
            ):  # type: ignore[union-attr]
                self._has_critic = True
                self._errors.append(
                    (keys, targets, targets - values, graph.heads(prediction, regression.entry))
                )

    # Policy gradients

    def _of_weights(self, update: UpdateRead, group: list[Weighting]) -> Fault | None:
        graph, first = update.reading.graph, group[0]
        if fault := _upside_down(graph, first) or _clip_signs(graph, first):
            return fault
        if update.rows and update.rows.any_found:
            verdict = self._against_log(update, group)
        else:
            verdict = self._against_score(update, first) if not update.log.streams else None
        if isinstance(verdict, Fault):
            return verdict
        optimistic = _optimistic(graph, first, update.descent)
        if verdict:
            self._votes["reversed", "sound"] += 1
            self.mark_checked()
            self.findings.not_checked.pop(DIRECTION.code, None)
        return optimistic

    def _against_log(self, update: UpdateRead, group: list[Weighting]) -> Fault | bool:
        rows, log = update.rows, update.log
        assert rows is not None
        keyed = [(rows.keys(w.path[-1].read, w.entry.outputs[0].shape), w) for w in group]
        keyed = [(keys, w) for keys, w in keyed if keys is not None]
        if not keyed:
            return False
        keys = np.concatenate([keys for keys, _ in keyed])[:4096]  # type: ignore[misc]
        weights = np.concatenate([w.weights for _, w in keyed])[:4096] * update.descent
        weights = np.where(weights == 0, np.nan, weights)
        states = log.find(keys).states
        states = (
            states.where(log.transitions["update"][states.at] == self.clock.rollout_step)
            if not self._has_critic
            else states
        )
        returns, ends = (
            states.agreed(_returns(log, states.at[:20_000]))
            if len(states.at) <= 20_000
            else np.full(len(keys), np.nan),
            np.nan_to_num(states.agreed(log.ends(states.at))),
        )
        truth, name, least = returns, "logged return", 0.5
        if self._has_critic:
            truth, name, least = (
                self._advantages(keys, returns),
                "advantage (the critic's target less its value)",
                0.7,
            )
        pool = self._pools.setdefault(group[0].entry.site.key, [])
        pool.append((weights, truth, np.stack([returns, ends])))
        if sum(len(each[0]) for each in pool) < _FEWEST_ROWS:
            return False
        weights, truth, (returns, ends) = (
            np.concatenate(parts, -1) for parts in zip(*pool, strict=True)
        )
        pool.clear()
        agreement, count = correlation(weights, truth), int(np.isfinite(weights * truth).sum())
        if count < _FEWEST_ROWS or abs(agreement) < least:
            return False
        plot = points(ends, weight=weights, returns=returns)
        way = "rises" if agreement > 0 else "falls"
        words = f"Each row's weight {way} with its {name}: the correlation is {agreement:.2f} over {count:,} rows."
        if agreement > 0:
            self.understanding.say("direction", words, correlation=round(agreement, 3), plot=plot)
            return True
        graph, first = update.reading.graph, group[0]
        forms = _forms(graph, first)
        source = np.concatenate([_spread(graph, w) for _, w in keyed])[:4096]
        is_one_batch = len(source) == len(truth)
        source_agrees = (
            correlation(source, truth) > 0 if is_one_batch else _push(update, first, forms) < 0
        )
        if (
            not source_agrees
            and not self._has_critic
            and _push(update, first, forms) > 0
            and not _has_baseline(graph, forms)
        ):
            self.understanding.say(
                "direction",
                f"{words} The script negates the rewards, so they are taken for costs.",
                correlation=round(agreement, 3),
                plot=plot,
            )
            return False
        self.understanding.say("direction", words, correlation=round(agreement, 3), plot=plot)
        message = f"The policy moves away from its better actions. {words}"
        fault = Fault(
            DIRECTION,
            "reversed",
            message,
            _MINUS,
            _line_of_sign(graph, first, forms),
            evidence={"correlation": agreement},
        )
        if not source_agrees and _push(update, first, forms) > 0:
            fault.used_at = first.entry.site
            fault.locate = partial(_line_of_advantage, forms[-1][0])
        return fault

    def _advantages(self, keys: Keys, returns: Floats) -> Floats:
        """By the script's own critic, if that is seen to estimate the rewards."""
        if not self._errors:
            return np.full(len(keys), np.nan)
        heads = (
            self._errors[-1][3]
            if len({each[3] for each in self._errors}) == 1
            else self._errors[0][3]
        )
        own = [each for each in self._errors if each[3] == heads]
        seen, targets, errors = (np.concatenate([each[part] for each in own]) for part in range(3))  # type: ignore[misc]
        if len(seen) >= len(keys) and np.array_equal(seen[-len(keys) :], keys):
            rows, at = np.arange(len(keys)), np.arange(len(seen) - len(keys), len(seen))
        elif len(np.unique(keys)) > 0.9 * len(keys):
            rows, at = equal_pairs(keys, seen, 100_000)
        else:
            return np.full(len(keys), np.nan)
        found = np.full((2, len(keys)), np.nan)
        found[:, rows] = targets[at], errors[at]
        signs = {self._critics[head] for head in heads if head in self._critics}
        sign = signs.pop() if len(signs) == 1 else int(correlation(found[0], returns) > 0.6)
        return found[1] * (sign if sign > 0 or sign < 0 else np.nan)

    def _against_score(self, update: UpdateRead, weighting: Weighting) -> Fault | bool:
        """Without an environment, the best guide is the score that the weights were made from."""
        graph = update.reading.graph
        forms = _forms(graph, weighting)
        scores, push = numbers(forms[-1][0]), _push(update, weighting, forms)
        if scores is None or not push or len(np.unique(scores)) < 2:
            return False
        is_score = len(forms) > 1 and _has_baseline(graph, forms)
        if push > 0:
            words = "The loss makes actions likelier the higher their score is."
            self.understanding.say("direction", words)
            return is_score or scores.min() >= 0
        negated = (
            len(forms) > 1
            and (maker := graph.tape.maker(forms[-2][0]))
            and maker.op.name == "neg"
            and len(forms) > 2
        )
        of_tokens = any(entry.op.name == "embedding" for entry in graph.differentiated)
        is_reward = of_tokens or scores.max() <= 0 or (scores.min() >= 0 and scores.max() <= 1)
        optimistic = _optimistic(graph, weighting, update.descent)
        if not optimistic and (negated or not is_reward or not (is_score or of_tokens)):
            self.understanding.say(
                "direction",
                "The loss makes actions rarer the higher their score is, so that is taken for a cost.",
            )
            self.findings.not_checked[DIRECTION.code] = (
                "without an environment, a cost that is lowered cannot be told from a reward"
            )
            return False
        message = (
            f"The loss makes actions rarer the higher their score is, in all {len(scores):,} rows "
            f"(the scores run from {scores.min():.3g} to {scores.max():.3g})."
        )
        self.understanding.say("direction", message)
        fix = f"{_MINUS} If the score is a cost, this is right as it is."
        return Fault(
            DIRECTION,
            "reversed",
            message,
            fix,
            _line_of_sign(graph, weighting, forms),
            severity="error" if optimistic else "warning",
        )

    # Actors that follow a critic

    def _of_actor(self, update: UpdateRead) -> Fault | None:
        graph = update.reading.graph
        pushes: list[tuple[int, list[Link]]] = []
        for entry in graph.entries:
            if entry.index not in graph.layers:
                continue
            heads = graph.heads(entry.outputs[0])
            signs = {self._critics.get(head, 0) for head in heads}
            if len(signs) == 1 and (sign := signs.pop()):
                for path in graph.paths(entry, partial(_is_loss, graph)):
                    if _is_objective(graph, entry, path) and (
                        turn := slope(path[-1].entry, path[-1].read)
                    ):
                        pushes.append((-sign * path[-1].sign * turn * update.descent, path))
        if not pushes:
            return None
        if any(push > 0 for push, _ in pushes):
            self.mark_checked()
            self.understanding.say(
                "direction", "The actor's loss raises the critic's value of its actions."
            )
            return None
        self.understanding.say(
            "direction", "The actor's loss lowers the critic's value of its actions."
        )
        message = "The actor's loss lowers the critic's value, which estimates the rewards: each step makes the policy worse."
        fix = "An optimiser lowers the loss, so the actor's is −Q(s, π(s))."
        severity = "error" if update.log.streams else "warning"
        return Fault(
            DIRECTION,
            "lowers-critic",
            message,
            fix,
            _line_on(graph, pushes[0][1]),
            severity=severity,
            key="actor",
        )  # type: ignore[arg-type]


def _is_loss(graph: Graph, link: Link) -> bool:
    return any(output is graph.update.loss for output in link.entry.outputs)


def _is_objective(graph: Graph, head: Entry, path: list[Link]) -> bool:
    """Whether the policy is trained through the critic, or by its values under the policy's odds."""
    products = [link for link in path if link.entry.op.name == "mul"]
    learning = [
        o
        for k in products
        if torch.is_tensor(o := other_operand(k.entry, k.read)) and o.requires_grad
    ]
    if not learning:
        return (
            graph.gradient(head) is not None
            and graph.layers[head.index].requires_grad
            and any(
                entry.op.name == "cat"
                and any(
                    read.requires_grad and graph.from_network(read, entry) for read in entry.inputs
                )
                for entry in graph.behind(head.outputs[0], past_layers=True)
            )
        )
    odds = learning[0].detach()
    return odds.dim() > 1 and odds.shape[-1] > 1 and bool(((odds.sum(-1) - 1).abs() < 1e-2).all())


def _returns(log: Log, at: Any) -> Floats:
    """The discounted rewards from each transition on, as far as its episode and the log go."""
    rows, total = log.transitions, np.zeros(len(at))
    for ahead in range(_HORIZON):
        if not (alive := at >= 0).any():
            break
        total += _DISCOUNT**ahead * rows["reward"][at] * alive
        at = np.where(rows["end"][at] == End.NONE, log.step_from(at, 1), -1)
    return total


def _forms(graph: Graph, weighting: Weighting) -> list[tuple[Any, int]]:
    """The factor and what it was made from, each with whether the factor rises with it."""
    if not isinstance(weighting.factor, torch.Tensor):
        return [(weighting.factor, 1)]
    tensors, forms, sign = raw_forms(graph, weighting.factor), [], 1
    for tensor, earlier in zip(tensors, [*tensors[1:], None], strict=True):
        forms.append((tensor, sign))
        if earlier is not None and (maker := graph.tape.maker(tensor)):
            sign *= slope(maker, earlier) or int(not earlier.is_floating_point())
    return forms


def _spread(graph: Graph, weighting: Weighting) -> Floats:
    """The factor's earliest form, with a number for each weight."""
    raw = _forms(graph, weighting)[-1][0]
    if isinstance(raw, torch.Tensor):
        raw = raw.reshape(weighting.factor.shape).expand(weighting.entry.outputs[0].shape)  # type: ignore[union-attr]
    found = numbers(raw)
    return (
        np.full(len(weighting.weights), np.nan)
        if found is None
        else np.resize(found, len(weighting.weights))
    )


def _push(update: UpdateRead, weighting: Weighting, forms: list[tuple[Any, int]]) -> int:
    """+1 if the loss makes an action likelier the higher the factor's earliest form is."""
    gradient = sign_of(update.reading.graph.gradient(weighting.entry))
    return -gradient * weighting.path[-1].sign * forms[-1][1] * update.descent


def _has_baseline(graph: Graph, forms: list[tuple[Any, int]]) -> bool:
    makers = (graph.tape.maker(tensor) for tensor, _ in forms[:-1])
    return any(
        maker and maker.op.name in ("sub", "rsub") and slope(maker, earlier)
        for maker, (earlier, _) in zip(makers, forms[1:], strict=True)
    )


def _line_of_sign(graph: Graph, weighting: Weighting, forms: list[tuple[Any, int]]) -> Site:
    """Where a sign is turned once too often, or else where the missing minus belongs."""
    for (tensor, _), (earlier, _) in zip(forms, forms[1:], strict=False):
        maker = graph.tape.maker(tensor)
        if maker and maker.op.name in ("sub", "rsub") and slope(maker, earlier) < 0:
            return maker.site
    path = next(graph.paths(weighting.entry, partial(_is_loss, graph)), [])
    turns = [
        link.entry
        for link in (*weighting.path[:-1], *path)
        if slope(link.entry, link.read) < 0
        and not called_in(link.entry)
        and link.entry.site.key != weighting.start.site.key
    ]
    turns += [
        m
        for (t, _), (e, _) in zip(forms, forms[1:], strict=False)
        if (m := graph.tape.maker(t)) and slope(m, e) < 0
    ]
    if turns and weighting.start.op.name != "pow":
        return max(turns, key=lambda entry: entry.index).site
    return _line_on(
        graph,
        [Link(weighting.entry, weighting.path[-1].read, 1), *path],
        minus_in=len(weighting.weights) > 1,
    )


def _line_on(graph: Graph, path: list[Link], minus_in: bool = True) -> Site:
    """The last line on which a term is still by itself, or where its sign is turned."""
    turns = [link for link in path if slope(link.entry, link.read) < 0 and link is not path[0]]
    if turns:
        return turns[-1].entry.site
    for place, link in enumerate(path):
        entry = link.entry
        others = [read for read in entry.inputs if read is not link.read and read.requires_grad]
        if place and (entry.op.name in JOINS and not minus_in):
            return path[place - 1].entry.site
        if place and entry.op.name in ("add", "sub") and others:
            return path[place - 1].entry.site if link.read.numel() == 1 else entry.site
    return path[-1].entry.site


def _line_of_advantage(advantages: Any, blame: Blame) -> Site | None:
    values = numbers(advantages)
    return (
        None
        if values is None
        else blame.site(blame.first_holding(values, 2e-6 * np.abs(values).max()))
    )


def _upside_down(graph: Graph, weighting: Weighting) -> Fault | None:
    ratio = weighting.ratio
    if ratio is None or weighting.path[-1].sign > 0:
        return None
    turns = [
        link
        for link in weighting.path
        if slope(link.entry, link.read) < 0 and link.entry.index <= ratio.entry.index
    ]
    is_down = (
        ratio.sign < 0 if ratio.entry.op.name == "exp" else ratio.entry.args[0] is not ratio.read
    )
    gaps = [
        k
        for k in weighting.path
        if k.entry.op.name == "sub" and k.entry.index < ratio.entry.index and not called_in(k.entry)
    ]
    if not is_down or not turns:
        return None
    message = (
        "The probability ratio is upside down: it is old / new, so it falls as an action becomes "
        f"likelier, and all {len(weighting.weights):,} rows' gradients have the wrong sign."
    )
    return Fault(
        DIRECTION,
        "ratio",
        message,
        "Use exp(new_log_prob − old_log_prob).",
        (gaps or turns)[-1].entry.site,
    )


def _clip_of(graph: Graph, weighting: Weighting) -> tuple[Entry, Entry] | None:
    """The choice between the plain and the clipped gain, and the product that gives the latter."""
    if weighting.ratio is None:
        return None
    for path in graph.paths(
        weighting.entry, lambda link: link.entry.op.name in ("minimum", "maximum")
    ):
        choice = path[-1].entry
        for entry in graph.behind(other_operand(choice, path[-1].read), choice):
            makers = [graph.maker(read, entry) for read in entry.inputs if read.requires_grad]
            if entry.op.name == "mul" and any(m and m.op.name == "clamp" for m in makers):
                return choice, entry
    return None


def _clip_signs(graph: Graph, weighting: Weighting) -> Fault | None:
    clip = _clip_of(graph, weighting)
    sides = [numbers(side) for side in clip[0].inputs] if clip else []
    if not clip or sides[0] is None or sides[1] is None or sides[0].shape != sides[1].shape:
        return None
    if (agreement := correlation(sides[0], sides[1])) > -0.9:
        return None
    message = f"The clipped and the unclipped gain have opposite signs (correlation {agreement:.2f}), so the loss follows the size of the advantage and not its sign."
    # With a maximum of losses both have a minus, and with a minimum of gains neither has.
    negated = [
        sum(
            e.op.name == "neg"
            for e in graph.behind(side, clip[0])
            if e.site.key == product.site.key
        )
        for side, product in zip(
            clip[0].inputs,
            sorted(
                (weighting.entry, clip[1]),
                key=lambda e: not any(b is e for b in graph.behind(clip[0].inputs[0], clip[0])),
            ),
            strict=True,
        )
    ]
    odd = negated.index(min(negated) if clip[0].op.name == "maximum" else max(negated))
    maker = graph.maker(clip[0].inputs[odd], clip[0]) or clip[0]
    return Fault(DIRECTION, "clip", message, "Give both the same sign.", maker.site)


def _optimistic(graph: Graph, weighting: Weighting, descent: int) -> Fault | None:
    if not (clip := _clip_of(graph, weighting)):
        return None
    choice = clip[0]
    loss_rises = sign_of(graph.gradient(choice)) * descent
    if loss_rises != (1 if choice.op.name == "minimum" else -1):
        return None
    message = (
        "The clip takes the optimistic side: of the plain and the clipped objective, the loss keeps "
        "the better. So it limits the steps that undo a change, and none that go too far."
    )
    fix = "Take the minimum of the two gains, or the maximum of the two losses."
    return Fault(DIRECTION, "clip", message, fix, choice.site)


def _undetached(update: UpdateRead, group: list[Weighting]) -> Fault | None:
    factor = group[0].factor if group else None
    graph = update.reading.graph
    if not isinstance(factor, torch.Tensor) or not factor.requires_grad:
        return None
    gradient = numbers(graph.trace.gradient_through(group[0].entry.outputs[0], factor))
    critics = {
        head for r in update.reading.regressions for head in graph.heads(r.prediction, r.entry)
    }
    if gradient is None or not gradient.any() or not graph.heads(factor, group[0].entry) & critics:
        return None
    message = (
        "The advantage is not detached, so the policy's loss also trains the critic: it pushes "
        f"each value by its action's log-probability, with a gradient of {np.abs(gradient).mean():.2g} a row."
    )
    # The critic's own loss may need that very difference with its gradient.
    maker = graph.maker(factor, group[0].entry)
    is_shared = maker is None or maker.op.name != "sub" or len(graph.uses(maker)) > 1
    site = group[0].entry.site if is_shared or maker is None else maker.site
    return Fault(
        DIRECTION,
        "undetached",
        message,
        "Use advantage.detach().",
        site,
        severity="warning",
        key="undetached",
    )
