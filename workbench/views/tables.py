"""A report's tables, with their columns explained."""

from collections.abc import Mapping

from workbench.inspecting.tables import Table
from workbench.views.text import Element, table

_COLUMNS = {
    "nonfinite": "How many of its points are NaN or infinite.",
    "nan": "How many of its values are NaN; min and max leave them out.",
    "inf": "How many of its values are infinite; min and max leave them out.",
    "per": "Whether it estimates the reward of one step, or the discounted return of an episode.",
    "90% interval": "Where the true value lies 9 times in 10 or more, or why the logs cannot tell.",
    "true": "What the policy earns when it is run in the environment.",
    "logged": "What the policy that made the logs earned.",
}


def listed(tables: Mapping[str, Table]) -> list[Element | None]:
    return [
        table(title[:1].upper() + title[1:], ["name", *headings], rows, _COLUMNS)
        for title, (headings, rows) in tables.items()
    ]
