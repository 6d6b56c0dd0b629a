"""The presets of `workbench train` and the Training view."""

from collections.abc import Mapping
from typing import Any

from workbench.errors import SettingError, suggest
from workbench.settings.base import setting_name
from workbench.settings.curriculum import CurriculumSettings, EconomySettings, SmallEconomySettings
from workbench.settings.offline import CatchSettings, OfflineSettings, UnpluggedSettings
from workbench.settings.runs import RunSettings
from workbench.settings.sac import SacSettings, WallSettings
from workbench.settings.tag import TagContinuousSettings, TagGridSettings
from workbench.settings.training import OwnEnvSettings, TrainSettings

_KINDS: tuple[type[RunSettings], ...] = (
    TrainSettings,
    TagGridSettings,
    TagContinuousSettings,
    SmallEconomySettings,
    CurriculumSettings,
    EconomySettings,
    OwnEnvSettings,
    WallSettings,
    SacSettings,
    CatchSettings,
    UnpluggedSettings,
    OfflineSettings,
)  # fmt: skip
PRESETS = {kind.preset: kind for kind in _KINDS}


def settings_from(values: Mapping[str, Any]) -> RunSettings:
    """The key `preset` names the one to start from, or else `env` does. The others change it."""
    changes = dict(values)
    keys = {setting_name(key): key for key in values}
    if (
        "preset" not in keys
        and "env" in keys
        and str(values[keys["env"]]).strip().lower() in PRESETS
    ):
        keys["preset"] = keys["env"]
    name = (OwnEnvSettings if "env" in keys else TrainSettings).preset
    if "preset" in keys:
        name = str(changes.pop(keys["preset"])).strip().lower()
    if name not in PRESETS:
        raise SettingError("preset", f"{name!r} is unknown. {suggest(name, PRESETS)}")
    return PRESETS[name].from_values(changes)
