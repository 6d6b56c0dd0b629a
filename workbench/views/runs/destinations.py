"""Where the list's buttons lead."""

from collections.abc import Sequence

from workbench.core.errors import InputError
from workbench.reporting.profiled import PROFILE_SECTION
from workbench.runs.entry import DAMAGED, RunEntry
from workbench.views.common.destination import Destination
from workbench.views.common.run_picker import MOST_OVERLAYS, NO_OVERLAY
from workbench.views.common.run_view import RunView
from workbench.views.training.comparison import MAX_SIDE, by_settings


def opening(entry: RunEntry) -> Destination:
    """A watched script's findings are in Debug, a profile in Timing, and the rest in Training."""
    if entry.command == "profile":
        return Destination("Timing", {"section": PROFILE_SECTION, "run": entry.key, "against": ""})
    if entry.command == "watch":
        return Destination("Debug", {"section": "Watched scripts", "run": entry.key})
    return Destination("Training", {"run": entry.key, "overlay": NO_OVERLAY, "compare": ""})


def resuming(entry: RunEntry) -> Destination:
    def resume(view: RunView) -> None:
        if view.folder == entry.folder:  # Otherwise the view says why it could not be opened.
            view.run()

    if not entry.can_resume:
        raise InputError(f"{entry.label} cannot be resumed: it is {entry.state}.")
    return opening(entry)._replace(then=resume)


def overlaying(entries: Sequence[RunEntry]) -> Destination:
    """Shows the newest of the runs, over the others."""
    _require_several(entries, "overlay")
    if len(entries) > 1 + MOST_OVERLAYS:
        raise InputError(
            f"Up to {1 + MOST_OVERLAYS} runs can be overlaid, and {len(entries):,} are ticked."
        )
    newest, *others = (entry.key for entry in reversed(_oldest_first(entries)))
    return Destination("Training", {"run": newest, "overlay": ",".join(others), "compare": ""})


def comparing(entries: Sequence[RunEntry]) -> Destination:
    """Sorts the runs into two sides, by their settings or, if those are all alike, by age.

    Two profiles are set side by side in Timing instead.
    """
    _require_several(entries, "compare")
    if [entry.command for entry in entries] == ["profile"] * 2:
        before, after = _oldest_first(entries)
        view, settings, _ = opening(after)
        return Destination(view, settings | {"against": before.key})
    sides = by_settings(ordered := _oldest_first(entries))
    if len(sides) == 1:
        sides = [ordered[: len(ordered) // 2], ordered[len(ordered) // 2 :]]
    if len(sides) > 2:
        raise InputError(
            f"A comparison has two sides, but apart from seeds these runs have {len(sides)} sets "
            "of settings. Tick two runs or two sets of seeds, or press Overlay."
        )
    if (most := max(map(len, sides))) > MAX_SIDE:
        raise InputError(f"A side can have {MAX_SIDE} runs, and one of these has {most:,}.")
    keys = (",".join(entry.key for entry in side) for side in sides)
    return Destination("Training", {"compare": "/".join(keys)})


def _oldest_first(entries: Sequence[RunEntry]) -> list[RunEntry]:
    return sorted(entries, key=lambda entry: (entry.started, entry.last_start))


def _require_several(entries: Sequence[RunEntry], verb: str) -> None:
    if len(entries) < 2:
        raise InputError(f"Tick two or more runs to {verb} them.")
    for entry in entries:
        if entry.state == DAMAGED:
            raise InputError(f"{entry.label} is damaged. Untick it to {verb} the others.")
