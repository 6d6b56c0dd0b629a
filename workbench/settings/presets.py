"""The presets of `workbench train` and the Training view."""

from collections.abc import Mapping
from typing import Any

from workbench.errors import SettingError, suggest
from workbench.settings.base import setting_name
from workbench.settings.offline import CatchSettings, OfflineSettings, UnpluggedSettings
from workbench.settings.runs import RunSettings
from workbench.settings.training import TrainSettings

_KINDS: tuple[type[RunSettings], ...] = (
    TrainSettings,
    CatchSettings,
    UnpluggedSettings,
    OfflineSettings,
)  # fmt: skip
PRESETS = {kind.preset: kind for kind in _KINDS}


def settings_from(values: Mapping[str, Any]) -> RunSettings:
    """The key `preset` names the one to start from. The other keys change it."""
    changes = dict(values)
    name = TrainSettings.preset
    for key in values:
        if setting_name(key) == "preset":
            name = str(changes.pop(key)).strip().lower()
    if name not in PRESETS:
        raise SettingError("preset", f"{name!r} is unknown. {suggest(name, PRESETS)}")
    return PRESETS[name].from_values(changes)
