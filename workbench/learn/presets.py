"""The presets of `workbench train` and the Training view."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError, SettingError, suggest
from workbench.core.settings import setting_name
from workbench.learn.offline import settings as offline
from workbench.learn.ppo import curriculum
from workbench.learn.ppo import settings as ppo
from workbench.learn.sac import settings as sac
from workbench.learn.settings import RunSettings
from workbench.runs.folder import latest_start, read_manifest

PRESETS: dict[str, type[RunSettings]] = {
    kind.preset: kind for module in (ppo, curriculum, sac, offline) for kind in module.PRESETS
}


def settings_from(values: Mapping[str, Any]) -> RunSettings:
    """Starts from the preset that `preset`, or else `env`, names, and applies the other values."""
    changes = dict(values)
    keys = {setting_name(key): key for key in values}
    if (
        "preset" not in keys
        and "env" in keys
        and str(values[keys["env"]]).strip().lower() in PRESETS
    ):
        keys["preset"] = keys["env"]
    name = (ppo.OwnEnvSettings if "env" in keys else ppo.TrainSettings).preset
    return preset_named(changes.pop(keys["preset"]) if "preset" in keys else name).from_values(
        changes
    )


def preset_named(given: object) -> type[RunSettings]:
    name = str(given).strip().lower()
    if name not in PRESETS:
        raise SettingError("preset", f"{name!r} is unknown. {suggest(name, PRESETS)}")
    return PRESETS[name]


def settings_of_run(run: Path) -> RunSettings:
    """Reads the settings with which a training run was last started."""
    manifest = read_manifest(run)
    if manifest.get("command") != "train":
        raise InputError(f"{run} was not made by `workbench train`, so it has no checkpoint.")
    return stored_settings(latest_start(manifest)["settings"], run)


def stored_settings(stored: Mapping[str, Any], source: object) -> RunSettings:
    """Reads a saved run's settings.

    A setting that is newer than the file gets its default, which must keep the old behaviour.
    """
    try:
        return settings_from(stored)
    except SettingError as error:
        raise InputError(
            f"{source} has settings that this version cannot use ({error}) "
            "If a later version wrote it, upgrade the workbench."
        ) from error
