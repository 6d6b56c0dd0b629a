"""The presets of `workbench train` and the Training view."""

from collections.abc import Mapping
from typing import Any

from workbench.core.errors import InputError, SettingError, suggest
from workbench.core.settings import setting_name
from workbench.learn.curriculum import CurriculumSettings, EconomySettings, SmallEconomySettings
from workbench.learn.offline.settings import CatchSettings, OfflineSettings, UnpluggedSettings
from workbench.learn.on_policy.settings import OwnEnvSettings, TrainSettings
from workbench.learn.on_policy.tag_presets import TagContinuousSettings, TagGridSettings
from workbench.learn.sac.settings import SacSettings, WallSettings
from workbench.learn.settings import RunSettings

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
