"""The economy's curriculum: when each role learns, and when each action becomes allowed."""

import bisect
from collections import defaultdict

from bokeh.models import FactorRange, NumeralTickFormatter, Range1d, Span

from workbench.envs.economy_rules import PRICES, ROLES, TAXES, WAGES
from workbench.learn.ppo.curriculum import EconomySettings
from workbench.views.plots import BLUE, GREEN, ORANGE, add_hover, empty_source, new_plot

_CHOICES = {"price": PRICES, "wage": WAGES, "tax": TAXES}
_LANES = [*(f"{role} learns" for role in ROLES), *(f"{name} allowed" for name in _CHOICES)]


class Timeline:
    def __init__(self) -> None:
        self.plot = plot = new_plot(
            "Curriculum",
            "iteration (the dashed line is now)",
            "",
            height=200,
            explain="When each role learns, and when each price, wage and tax may first be chosen.",
            x_range=Range1d(0, 1),
            y_range=FactorRange(*reversed(_LANES)),
        )
        plot.xaxis.formatter, plot.grid.visible = NumeralTickFormatter(format="0.[0]a"), False
        self._bars = empty_source("lane", "first", "end", "what", "colour")
        self._labels = empty_source("lane", "first", "label")
        bars = plot.hbar(
            "lane", 0.8, "end", "first", source=self._bars, color="colour", line_color="white"
        )
        plot.text(
            "first",
            "lane",
            "label",
            source=self._labels,
            x_offset=3,
            text_baseline="middle",
            text_font_size="11px",
            text_color="white",
        )
        add_hover(plot, [bars], from_iteration="@first{0,0}", what="@what")
        self._now = Span(
            location=0, dimension="height", line_color=ORANGE, line_width=2, line_dash="dashed"
        )
        plot.add_layout(self._now)

    def plan(self, settings: EconomySettings | None) -> None:
        end = settings.iterations if settings else 1
        bars = [*_turns(settings), *_openings(settings)] if settings else []
        self._bars.data = {name: [bar[i] for bar in bars] for i, name in enumerate(self._bars.data)}
        # A label needs room before the next one. The others are a hover away.
        labels = [
            (lane, first, what)
            for (lane, first, _, what, _), after in zip(bars, [*bars[1:], None], strict=False)
            if not after or after[0] != lane or after[1] - first > end * len(what) / 150
        ]
        self._labels.data = {
            name: [x[i] for x in labels] for i, name in enumerate(self._labels.data)
        }
        self.plot.x_range.end = end

    def move_to(self, iteration: float) -> None:
        self._now.location = iteration


_Bar = tuple[str, float, float, str, str]


def _turns(settings: EconomySettings) -> list[_Bar]:
    bars = []
    for role in ROLES:
        spans, period = settings.turns(role)
        what = f"every {period}" if period > 1 else ""
        for first, end in spans[:50]:
            bars.append((f"{role} learns", first, min(end, settings.iterations), what, GREEN))
    return [bar for bar in bars if bar[1] < bar[2]]


def _openings(settings: EconomySettings) -> list[_Bar]:
    """Each bar covers the end of the one before."""
    end, bars = settings.iterations, []
    for name, choices in _CHOICES.items():
        lane, pinned = f"{name} allowed", settings.pinned_choice(name)
        opened = defaultdict(list)
        for value in () if pinned else choices:

            def allowed(iteration: int, name: str = name, value: float = value) -> bool:
                return settings.allows(name, value, iteration)

            opened[bisect.bisect_left(range(end), True, key=allowed)].append(f"{value:g}")
        bars += [(lane, 0, end, f"pinned to {pinned}", BLUE)] if pinned else []
        for first, values in sorted(opened.items()):
            bars += [(lane, first, end, "+ " * bool(first) + ", ".join(values), BLUE)] * (
                first < end
            )
    return list(bars)
