"""The command that does in a terminal what some settings do in the page."""

import shlex

from workbench.auditing.settings import AuditSettings
from workbench.core.settings import Settings
from workbench.inspecting.settings import BrowseSettings, EnvSettings, InspectSettings
from workbench.learn.settings import RunSettings
from workbench.samplers.settings import DrawSettings
from workbench.timing.settings import TimingSettings

_REPEATED = ("include", "define")


def command_for(settings: Settings) -> str:
    """Empty if there is none."""
    if isinstance(settings, RunSettings):
        words = ["train", settings.preset, *_assignments(settings)]
    elif isinstance(settings, TimingSettings):
        words = ["bench", *_assignments(settings, always="ppo_seeds")]
    elif isinstance(settings, DrawSettings):
        audit = (
            settings if isinstance(settings, AuditSettings) else AuditSettings.of_sampler(settings)
        )
        target = audit.target_name + (f":{audit.kernel}" if audit.kernel else "")
        words = [
            "audit",
            target,
            *_flags(audit, AuditSettings, "sampler", "own", "source", "kernel"),
        ]
    elif isinstance(settings, EnvSettings):
        words = ["check-env", settings.own, *_flags(settings, EnvSettings, "own")]
    elif isinstance(settings, InspectSettings):
        name = settings.title if isinstance(settings, BrowseSettings) else settings.path
        words = ["inspect", name, *_flags(settings, InspectSettings, "path")]
    else:
        return ""
    return shlex.join(["workbench", *words])


def _assignments(settings: Settings, always: str = "") -> list[str]:
    words = ["--seed", str(settings.seed)]
    for name, field in settings.fields().items():
        value = getattr(settings, name)
        if name == always or (name != "seed" and value != field.default):
            words += ["--set", f"{name}={'' if value is None else value}"]
    return words


def _flags(settings: Settings, kind: type[Settings], *skipped: str) -> list[str]:
    words = []
    for name, field in kind.fields().items():
        value, flag = getattr(settings, name), f"--{name.replace('_', '-')}"
        if name in skipped or value == field.default:
            continue
        values = shlex.split(value) if name in _REPEATED else [value]
        words += [flag if one is True else f"{flag}={one}" for one in values]
    return words
