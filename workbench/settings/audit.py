"""Settings of an audit."""

import re
from typing import Any

import param

from workbench.errors import SettingError
from workbench.settings.base import Settings
from workbench.settings.sampling import DrawSettings

LAST_STAGE = "invalid rows"


class AuditSettings(DrawSettings):
    seconds = param.Number(10.0, bounds=(0.1, 86_400), label="Seconds", doc="How long to draw for.")
    draws = param.Integer(
        None, bounds=(1, 10**15), label="Draws", doc="About how many to make, in place of seconds."
    )
    alpha = param.Number(
        0.001, bounds=(1e-12, 0.5), label="Alpha", doc="The greatest chance of a false alarm."
    )
    shape = param.String("", label="Shape", doc="ENVS,AGENTS,K, if the function takes no other.")

    @classmethod
    def of_sampler(cls, settings: Settings) -> "AuditSettings":
        shared: dict[str, Any] = {name: getattr(settings, name) for name in DrawSettings.fields()}
        return cls.from_values(shared)

    @property
    def fixed_shape(self) -> tuple[int, int, int] | None:
        if not self.shape.strip():
            return None
        sizes = [
            int(n) if n.isdecimal() else 0 for n in re.split(r"[,x×\s]+", self.shape.strip("()[] "))
        ]
        least = 2 if self.sampler_kind == "categorical" else 1
        if len(sizes) != 3 or min(sizes) < 1 or not least <= sizes[2] <= 65_536:
            problem = f"must be ENVS,AGENTS,K, with K from {least} to 65,536; not {self.shape!r}."
            raise SettingError("shape", problem)
        return sizes[0], sizes[1], sizes[2]

    def validate(self) -> None:
        super().validate()
        _ = self.fixed_shape
