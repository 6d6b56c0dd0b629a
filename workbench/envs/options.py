"""The options of the built-in environments that have many: both games of Tag, and the economy.

Their presets inherit them as settings, so this module imports neither torch nor Gymnasium.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import param
from typing_extensions import Self

from workbench.core.errors import SettingError
from workbench.core.settings import Settings

MAX_AGENTS = 100_000  # of one role in Tag

# The economy's roles, and what their actions stand for.
ROLES = ("consumer", "firm", "government")
ORDER_LEVELS, HOUR_LEVELS = 11, 5
HOURS = tuple(260 * k for k in range(HOUR_LEVELS))
PRICES = tuple(500 * k for k in range(6))
WAGES = tuple(11 * k for k in range(5))
TAXES = tuple(k / 5 for k in range(6))
FIRM_ACTIONS = tuple((price, wage) for price in PRICES for wage in WAGES)
GOVERNMENT_ACTIONS = tuple((income, corporate) for income in TAXES for corporate in TAXES)


class EnvOptions(Settings):
    """The options of a built-in environment. A preset inherits them as settings."""

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        return cls.from_values({name: _plain(value) for name, value in options.items()})

    @classmethod
    def options_in(cls, settings: Settings) -> dict[str, Any]:
        names = (name for name in cls.fields() if name not in Settings.fields())
        return {name: getattr(settings, name) for name in names}

    @classmethod
    def are_default(cls, settings: Settings) -> bool:
        return cls.options_in(settings) == cls.options_in(cls())

    def constants(self, *left_out: str) -> dict[str, Any]:
        """Returns the options under the names that the kernel's source uses."""
        options = self.options_in(self)
        return {name.upper(): value for name, value in options.items() if name not in left_out}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def amount(default: float, label: str, doc: str, most: float = 1e30, least: float = 0) -> Any:
    return param.Number(default, bounds=(least, most), label=label, doc=doc)


def _reward(default: float, label: str, doc: str) -> Any:
    return amount(default, label, doc, least=-1e30)


class TagOptions(EnvOptions):
    """The options that both games of Tag have."""

    taggers = param.Integer(4, bounds=(1, MAX_AGENTS), label="Taggers", doc="In each environment.")
    episode_steps = param.Integer(
        100, bounds=(1, 10**6), label="Episode steps", doc="T: when a game ends at the latest."
    )
    tag_reward = _reward(10.0, "Tag reward", "R: what a catch pays a tagger.")
    tag_penalty = _reward(5.0, "Tag penalty", "P: what a catch costs the runner.")


class GridOptions(TagOptions):
    """The options of `tag-grid`."""

    size = param.Integer(
        20, bounds=(1, 30_000), label="Board size", doc="L: coordinates run from 0 to this."
    )
    wall_penalty = _reward(0.1, "Wall penalty", "W: what walking into a wall costs.")
    step_cost = _reward(0.01, "Step cost", "c: taggers pay it each step, and the runner gains it.")
    full_view = param.Boolean(
        True, label="Full view", doc="Each sees every agent, or else itself and one opponent."
    )


class ContinuousOptions(TagOptions):
    """The options of `tag-continuous`."""

    taggers = param.Integer(10)
    runners = param.Integer(
        100, bounds=(1, MAX_AGENTS), label="Runners", doc="In each environment."
    )
    episode_steps = param.Integer(500)
    tag_penalty = param.Number(10.0)
    size = amount(20.0, "Field size", "L: the side of the square.", least=1e-6)
    reach = param.Number(
        0.02, bounds=(0, 2), label="Reach", doc="δ: a catch is nearer than this share of the size."
    )
    neighbours = param.Integer(
        10,
        bounds=(0, 64),
        label="Neighbours seen",
        doc="k: the nearest active ones. 0 is all agents.",
    )
    levels = param.Integer(
        20, bounds=(2, 1000), label="Action levels", doc="n: in each head, beside doing nothing."
    )
    max_push = amount(0.1, "Largest push", "The limit of a change of acceleration.")
    max_turn = param.Number(
        2.356, bounds=(0, 2 * math.pi), label="Largest turn", doc="In radians, either way."
    )
    top_speed = amount(1.0, "Top speed", "Distance per step, before skill.", least=1e-6)
    tagger_skill = amount(1.0, "Tagger skill", "Multiplies their top speed.")
    runner_skill = amount(1.0, "Runner skill", "Multiplies their top speed.")
    tagger_step_reward = _reward(0.0, "Tagger step reward", "Paid at every step.")
    runner_step_reward = _reward(0.0, "Runner step reward", "Paid at every step while active.")
    edge_reward = _reward(0.0, "Edge reward", "Paid for running into the edge.")
    remove_caught = param.Boolean(
        True, label="Remove caught runners", doc="Or else they can be caught again."
    )
    layout = param.Integer(
        0, bounds=(0, 2**32 - 1), label="Layout", doc="Seeds the roles and the starting places."
    )


class EconomyOptions(EnvOptions):
    """The options of `rbc`, the real-business-cycle economy."""

    consumers = param.Integer(100, bounds=(1, 10**6), label="Consumers", doc="In each environment.")
    firms = param.Integer(10, bounds=(1, 1000), label="Firms", doc="In each environment.")
    episode_steps = param.Integer(10, bounds=(1, 10**4), label="Episode steps", doc="T")
    exponents = param.String(
        "0.2 0.3 0.4 0.6 0.8", label="Labour exponents", doc="α: the firms take them in turn."
    )
    start_price = amount(1000.0, "Start price", "Of every good, until the firms' choices apply.")
    start_wage = amount(22.0, "Start wage", "Per hour, until the firms' choices apply.")
    start_stock = amount(0.0, "Start stock", "Of each firm.")
    start_budget = amount(2000.0, "Start budget", "Of each consumer.")
    interest = amount(0.0, "Interest", "r: paid on positive budgets at every step.")
    investment_share = amount(0.1, "Investment share", "ι: of a firm's positive margin.", 1)
    curvature = amount(0.1, "Utility curvature", "η: 0 is linear, and 1 logarithmic.", 10)
    export_market = param.Boolean(
        True, label="Export market", doc="Buys up to 100 spare units at a price of 500 or more."
    )
    labour_floor = amount(0.0, "Labour floor", "With fewer hours, a firm produces nothing.")
    revenue_bonus = amount(0.0, "Revenue bonus", "Share of revenue that rewards a solvent firm.")
    firm_weight = amount(0.0025, "Firms' weight", "ω: of their rewards in the government's.")
    digits = param.Integer(
        10, bounds=(1, 30), label="Digits", doc="n: features that stand for a stock or a budget."
    )

    @property
    def labour_exponents(self) -> list[float]:
        words = re.findall(r"[^\s,;()\[\]]+", self.exponents)
        try:
            values = [float(word) for word in words]
        except ValueError:
            values = []
        if not (values and all(0 < value <= 1 for value in values)):
            raise SettingError("exponents", "must be numbers above 0 and up to 1, as in: 0.6 0.8")
        return [values[firm % len(values)] for firm in range(self.firms)]

    def validate(self) -> None:
        super().validate()
        _ = self.labour_exponents


class SmallEconomyOptions(EconomyOptions):
    """The options of `rbc-small`."""

    consumers = param.Integer(10)
    firms = param.Integer(2)
    exponents = param.String("0.6 0.8")
    start_stock = param.Number(2000.0)
    digits = param.Integer(6)
