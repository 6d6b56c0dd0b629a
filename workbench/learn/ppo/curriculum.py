"""The economy's presets: how it is trained, and what its curriculum allows at each iteration."""

import functools
import math
import re
from typing import Any

import param

from workbench.core.errors import SettingError
from workbench.envs.options import (
    FIRM_ACTIONS,
    GOVERNMENT_ACTIONS,
    PRICES,
    ROLES,
    WAGES,
    EconomyOptions,
    SmallEconomyOptions,
    amount,
)
from workbench.learn.ppo.settings import PPOSettings, RoleConfig, choice

_SLACK = 1e-9  # so that a limit which equals an action allows it
_PHASE = re.compile(r"(\d+)\s*[-–]\s*(\d*)")
_TURNS = "Empty follows the curriculum. Or: `every 3`, or iterations such as `0-100 300-`."


def _count(default: int, label: str, doc: str, least: int = 0) -> Any:
    return param.Integer(default, bounds=(least, 10**12), label=label, doc=doc)


def _pin(actions: int, label: str, doc: str) -> Any:
    return param.Integer(None, bounds=(0, actions - 1), allow_None=True, label=label, doc=doc)


class EconomySettings(PPOSettings, EconomyOptions):
    """The full-size economy's preset. Its methods are the curriculum, by iteration."""

    preset = "rbc"
    learner = "workbench.learn.ppo.economy:EconomyTrainer"
    plain_text = ("exponents", *(f"{role}_turns" for role in ROLES))
    featured = (
        "total_steps",
        "learning_rate",
        "consumers",
        "firms",
        "curriculum_span",
        "decay_length",
        "sampler",
        "best_response",
        "start_from",
    )

    total_steps = param.Integer(200_000 * 128 * 10)
    num_envs = param.Integer(128)
    rollout_steps = param.Integer(10, doc="A whole episode: it must equal the episode steps.")
    epochs = param.Integer(2)
    minibatches = param.Integer(1)
    learning_rate = param.Number(1e-3)
    anneal = param.Boolean(False)
    gamma = param.Number(0.9999)
    gae_lambda = param.Number(1.0)
    clip = param.Number(0.1)
    entropy_coef = param.Number(0.5, doc="β₀. It decays to a tenth once a role has begun to learn.")
    value_coef = param.Number(1.0)
    value_loss = choice("huber", "mse")
    value_clip = param.Number(0.1)
    max_grad_norm = param.Number(2.0)
    reward_scale = param.Number(1 / 5, doc="Multiplies the consumers' rewards.")
    hidden = param.Integer(128)
    activation = choice("relu", "tanh")
    shared_layers = param.Boolean(True)
    eval_episodes = param.Integer(128)
    checkpoint_seconds = param.Number(30.0)
    start_wage = param.Number(0.0)

    firm_reward_scale = amount(1 / 30_000, "Firm scale", "Multiplies the firms' rewards.")
    government_reward_scale = amount(1 / 1000, "Government scale", "Multiplies its rewards.")
    government_rate = amount(0.05, "Government rate", "Multiplies its learning rate.")
    curriculum_span = _count(
        30_000,
        "Curriculum span",
        "N: firms learn from it, the government from twice it. 0 is none.",
    )
    decay_length = _count(
        10_000,
        "Decay length",
        "M: iterations in which entropy falls and work aversion rises. 0 is none.",
    )
    first_price = amount(1000.0, "First price", "The allowed prices widen from this one.")
    first_wage = amount(22.0, "First wage", "The allowed wages widen from this one.")
    consumer_turns = param.String("", label="Consumers learn", doc=_TURNS)
    firm_turns = param.String("", label="Firms learn", doc=_TURNS)
    government_turns = param.String("", label="Government learns", doc=_TURNS)
    firm_action = _pin(len(FIRM_ACTIONS), "Pin firms to", "An action. 12 is price 1000, wage 22.")
    government_action = _pin(len(GOVERNMENT_ACTIONS), "Pin government to", "0 is no tax.")
    debt_multiplier = amount(0.0, "Debt multiplier", "λ at the start: the price of final debt.")
    debt_rate = amount(0.0, "Multiplier rate", "ρ: how fast λ follows the mean final debt.")
    debt_tolerance = amount(0.01, "Debt tolerance", "With less mean final debt, λ falls.")
    debt_period = _count(1, "Multiplier period", "Updates of a role between changes of λ.", 1)
    best_response = choice(
        "none", *ROLES, label="Best response of", doc="Only this role learns, from `start_from`."
    )
    networks_every = _count(
        10_000, "Keep networks every", "Iterations; also at the end. 0 keeps only the checkpoint."
    )
    log_every = _count(2000, "Dense log every", "Iterations; also at the end. 0 writes none.")

    @property
    def environment(self) -> tuple[str, dict[str, Any]]:
        return "rbc", EconomyOptions.options_in(self)

    @property
    def responder(self) -> str | None:
        """The one role that learns in a best-response run."""
        return None if self.best_response == "none" else str(self.best_response)

    @property
    def keeps_start_rules(self) -> bool:
        return self.responder is not None

    @property
    def scored_role(self) -> str | None:
        return self.responder or "consumer"

    @property
    def is_ppo(self) -> bool:
        return super().is_ppo and not self.responder

    @property
    def subject(self) -> str:
        return f"{self.preset}-{self.responder}-response" if self.responder else self.preset

    @property
    def iterations(self) -> int:
        return -(-int(self.total_steps) // self.batch_size)

    def role_config(self, role: str) -> RoleConfig:
        slowed = role == "government" and not self.responder
        scale = getattr(self, f"{role}_reward_scale", self.reward_scale)
        pinned = None if role == self.responder else getattr(self, f"{role}_action", None)
        rate = self.learning_rate * (self.government_rate if slowed else 1)
        return RoleConfig(rate, scale, pinned=pinned)

    def turns(self, role: str) -> tuple[list[tuple[int, float]], int]:
        """The half-open intervals of iterations in which a role learns, and at which period."""
        if self.role_config(role).pinned is not None or self.responder not in (None, role):
            return [], 1
        if self.responder:
            return [(0, math.inf)], 1
        text = getattr(self, f"{role}_turns").strip().lower()
        every = re.fullmatch(r"every\s+([1-9]\d{0,11})", text)
        if every or not text:
            start = 0 if every else ROLES.index(role) * self.curriculum_span
            return [(start, math.inf)], int(every[1]) if every else 1
        spans = [(int(a[:15]), int(b[:15]) if b else math.inf) for a, b in _PHASE.findall(text)]
        if _PHASE.sub("", text).strip(" ,;") or any(end <= start for start, end in spans):
            raise SettingError(f"{role}_turns", f"{text[:40]!r} is not understood. {_TURNS}")
        return sorted(spans), 1

    def learns(self, role: str, iteration: int) -> bool:
        spans, period = self.turns(role)
        return iteration % period == 0 and any(a <= iteration < b for a, b in spans)

    def aversion(self, iteration: int) -> float:
        """The work aversion κ, which rises from 0 to 1."""
        if self.responder or not self.decay_length:
            return 1.0
        return 1 - math.exp(-iteration / self.decay_length)

    def entropy_weight(self, role: str, iteration: int) -> float:
        """The entropy bonus β, which decays to a tenth from the role's first turn on."""
        if self.responder:
            return float(0.1 * self.entropy_coef)
        spans, _ = self.turns(role)
        since = max(0, iteration - spans[0][0]) if spans else 0
        decay = math.exp(-since / self.decay_length) if self.decay_length else 1
        return float(self.entropy_coef * max(decay, 0.1))

    def allows(self, name: str, value: float, iteration: int) -> bool:
        """Whether that price, wage or tax may be chosen. Once allowed, it stays so."""
        if self.responder or not self.curriculum_span:
            return True
        progress = iteration / self.curriculum_span
        if name == "tax":
            return bool(value <= max(progress - 1, 0) + _SLACK)
        first, most = (
            (self.first_price, PRICES[-1]) if name == "price" else (self.first_wage, WAGES[-1])
        )
        return bool(
            -first * progress - _SLACK <= value - first <= (most - first) * progress + _SLACK
        )

    def allowed(self, iteration: int) -> dict[str, list[bool]]:
        """The masks of the firms and the government."""
        allows = functools.partial(self.allows, iteration=iteration)
        return {
            "firm": [allows("price", p) and allows("wage", w) for p, w in FIRM_ACTIONS],
            "government": [allows("tax", max(taxes)) for taxes in GOVERNMENT_ACTIONS],
        }

    def pinned_choice(self, name: str) -> str:
        """The price, the wage or the taxes of a pinned role, in words. Empty if it is free."""
        action = self.role_config("government" if name == "tax" else "firm").pinned
        if action is None:
            return ""
        if name == "tax":
            return "{:g} and {:g}".format(*GOVERNMENT_ACTIONS[action])
        return str(FIRM_ACTIONS[action][name == "wage"])

    def validate(self) -> None:
        super().validate()
        for role in ROLES:
            self.turns(role)
        if self.rollout_steps != self.episode_steps:
            raise SettingError(
                "rollout_steps",
                f"an iteration plays one episode, so it must equal episode_steps "
                f"({self.episode_steps}), not {self.rollout_steps}.",
            )
        if self.responder and not self.start_from:
            raise SettingError(
                "best_response", "needs a run to respond to, in start_from (--from)."
            )
        if self.firm_action is None and not any(self.allowed(0)["firm"]):
            name, choices = (
                ("first_wage", WAGES) if self.first_price in PRICES else ("first_price", PRICES)
            )
            raise SettingError(
                name,
                f"with {getattr(self, name):g}, the curriculum's mask would forbid every action "
                f"of the firms. Choose from: {', '.join(map(str, choices))}.",
            )


class SmallEconomySettings(EconomySettings):
    """The small economy's preset in which only the consumers learn."""

    preset = "rbc-small"

    consumers = param.Integer(SmallEconomyOptions.consumers)
    firms = param.Integer(SmallEconomyOptions.firms)
    exponents = param.String(SmallEconomyOptions.exponents)
    start_stock = param.Number(SmallEconomyOptions.start_stock)
    start_wage = param.Number(SmallEconomyOptions.start_wage)
    digits = param.Integer(SmallEconomyOptions.digits)

    total_steps = param.Integer(300 * 16 * 10)
    num_envs = param.Integer(16)
    learning_rate = param.Number(3e-3)
    gamma = param.Number(0.99)
    clip = param.Number(0.2)
    entropy_coef = param.Number(0.02)
    value_clip = param.Number(0.0)
    hidden = param.Integer(64)
    checkpoint_seconds = param.Number(1.0)
    curriculum_span = param.Integer(0)
    decay_length = param.Integer(0)
    firm_action = param.Integer(12, allow_None=True)
    government_action = param.Integer(0, allow_None=True)

    @property
    def goal(self) -> float | None:
        pinned = (self.firm_action, self.government_action, self.responder) == (12, 0, None)
        return 110 if pinned and SmallEconomyOptions.are_default(self) else None


class CurriculumSettings(SmallEconomySettings):
    """The small economy's preset in which all three roles learn, one after another."""

    preset = "rbc-curriculum"

    total_steps = param.Integer(2400 * 32 * 10)
    num_envs = param.Integer(32)
    learning_rate = param.Number(2e-3)
    entropy_coef = param.Number(0.1)
    government_rate = param.Number(0.5)
    government_reward_scale = param.Number(1 / 200)
    checkpoint_seconds = param.Number(2.0)
    curriculum_span = param.Integer(600)
    decay_length = param.Integer(200)
    networks_every = param.Integer(600)
    log_every = param.Integer(600)
    firm_action = param.Integer(None, allow_None=True)
    government_action = param.Integer(None, allow_None=True)


PRESETS = (SmallEconomySettings, CurriculumSettings, EconomySettings)
