"""The rules of the real-business-cycle economy."""

import re
from typing import Any

import param

from workbench.core.errors import SettingError
from workbench.core.settings import Rules

ROLES = ("consumer", "firm", "government")
ORDER_LEVELS, HOUR_LEVELS = 11, 5
HOURS = tuple(260 * k for k in range(HOUR_LEVELS))
PRICES = tuple(500 * k for k in range(6))
WAGES = tuple(11 * k for k in range(5))
TAXES = tuple(k / 5 for k in range(6))
FIRM_ACTIONS = tuple((price, wage) for price in PRICES for wage in WAGES)
GOVERNMENT_ACTIONS = tuple((income, corporate) for income in TAXES for corporate in TAXES)


def amount(default: float, label: str, doc: str, most: float = 1e30) -> Any:
    return param.Number(default, bounds=(0, most), label=label, doc=doc)


class EconomyRules(Rules):
    consumers = param.Integer(100, bounds=(1, 10**6), label="Consumers", doc="In each copy.")
    firms = param.Integer(10, bounds=(1, 1000), label="Firms", doc="In each copy.")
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


class SmallEconomyRules(EconomyRules):
    consumers = param.Integer(10)
    firms = param.Integer(2)
    exponents = param.String("0.6 0.8")
    start_stock = param.Number(2000.0)
    digits = param.Integer(6)
