"""Settings of an audit."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

import param

from workbench.core.errors import SettingError
from workbench.core.findings import Report
from workbench.core.settings import Settings
from workbench.samplers.settings import (
    KERNEL_OPTIONS,
    MAX_ACTIONS,
    MAX_VOCABULARY,
    DrawSettings,
    subject_setting,
)


class AuditSettings(DrawSettings):
    """Which sampler to audit, for how long, and at what chance of a false alarm."""

    job = "workbench.auditing.job:audit_job"
    reports_a_crash = True

    seconds = param.Number(10.0, bounds=(0.1, 86_400), label="Seconds", doc="How long to draw for.")
    draws = param.Integer(
        None,
        bounds=(1, 10**15),
        label="Draws",
        doc="About how many draws to make, in place of seconds.",
    )
    alpha = param.Number(
        0.001, bounds=(1e-12, 0.5), label="Alpha", doc="The greatest chance of a false alarm."
    )
    shape = param.String("", label="Shape", doc="ENVS,AGENTS,K, if the function takes no other.")

    @classmethod
    def of_sampler(cls, settings: Settings) -> "AuditSettings":
        shared: dict[str, Any] = {name: getattr(settings, name) for name in DrawSettings.fields()}
        return cls.from_values(shared)

    @classmethod
    def of_subject(cls, subject: str, options: Mapping[str, Any]) -> "AuditSettings":
        """Returns the settings for what the command, or `workbench.audit`, was given."""
        settings = cls.from_values(kernel_options_as_text(options) | subject_setting(subject))
        for name in KERNEL_OPTIONS:
            if getattr(settings, name) and not settings.kernel_file:
                raise SettingError(name, f"it is for file.cu:kernel, and {subject} is none.")
        settings.refuse_unused_token_options()
        return settings

    @property
    def fixed_shape(self) -> tuple[int, int, int] | None:
        if not self.shape.strip():
            return None
        sizes = [
            int(n) if n.isdecimal() and len(n) < 20 else 0
            for n in re.split(r"[,x×\s]+", self.shape.strip("()[] "))
        ]
        least = 2 if self.sampler_kind == "categorical" else 1
        if len(sizes) != 3 or min(sizes) < 1 or not least <= sizes[2] <= MAX_VOCABULARY:
            problem = f"must be ENVS,AGENTS,K, with K from {least} to {MAX_VOCABULARY:,}"
            raise SettingError("shape", f"{problem}; not {self.shape!r}.")
        if sizes[2] > MAX_ACTIONS and not self.takes_token_options:
            problem = (
                f"K above {MAX_ACTIONS:,} is for your own sampler of tokens; not {self.shape!r}."
            )
            raise SettingError("shape", problem)
        return sizes[0], sizes[1], sizes[2]

    @property
    def samples_tokens(self) -> bool:
        """Also without an option, if the shape is a vocabulary's: it is then a plain softmax."""
        return super().samples_tokens or (self.fixed_shape or (0, 0, 0))[2] > MAX_ACTIONS

    @property
    def is_live(self) -> bool:
        return False

    def empty_report(self) -> Report:
        return Report("audit", self.subject_name, "unknown")

    def command_words(self) -> list[str]:
        return self.audit_words(self.flag_names())

    def validate(self) -> None:
        super().validate()
        _ = self.fixed_shape


def kernel_options_as_text(options: Mapping[str, Any]) -> dict[str, Any]:
    """Turns a kernel's options into text, from numbers, paths, lists or a dictionary of macros."""
    converted = dict(options)
    for name in KERNEL_OPTIONS:
        value = options.get(name, "")
        if isinstance(value, Mapping):
            value = [f"{macro}={text}" for macro, text in value.items()]
        if name in options and not isinstance(value, str):
            parts = map(str, value if isinstance(value, list | tuple) else [value])
            converted[name] = (
                shlex.join(parts) if name in AuditSettings.repeatable else ",".join(parts)
            )
    return converted
