"""The presets of `workbench train` and the Training view."""

from collections.abc import Mapping
from typing import Any

from workbench.errors import InputError, SettingError, suggest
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
    return preset_named(changes.pop(keys["preset"]) if "preset" in keys else name).from_values(
        changes
    )


def preset_named(given: object) -> type[RunSettings]:
    name = str(given).strip().lower()
    if name not in PRESETS:
        raise SettingError("preset", f"{name!r} is unknown. {suggest(name, PRESETS)}")
    return PRESETS[name]


def stored_settings(stored: Mapping[str, Any], source: object) -> RunSettings:
    """A setting that is newer than the file has its default, which must do what was done before."""
    try:
        return settings_from(stored)
    except SettingError as error:
        raise InputError(
            f"{source} has settings that this version cannot use ({error}) "
            "If a later version wrote it, upgrade the workbench."
        ) from error
