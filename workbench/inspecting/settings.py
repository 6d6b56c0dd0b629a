"""Settings of `inspect` and `check-env`, and of following logs."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import param

from workbench.core.errors import SettingError
from workbench.core.findings import Report
from workbench.core.settings import Settings

_ORDERS = {"c": "C", "row": "C", "f": "F", "fortran": "F", "column": "F"}
_ORDERS |= {"little": "little", "<": "little", "big": "big", ">": "big"}


class InspectSettings(Settings):
    """The settings of `workbench inspect`: a path, and how to read what does not say itself."""

    not_flags = ("path", "seed", "device")
    repeatable = ("order",)

    path = param.String("", label="Path on the server", doc="A file, or a folder of logs.")
    dtype = param.String("", label="Type", doc="Of raw bytes, such as float64. Empty: a guess.")
    shape = param.String("", label="Shape", doc="Of raw bytes, such as 100,3 or -1,3.")
    order = param.String(
        "", label="Order", doc="Of raw bytes: C or F for the axes, little or big for the bytes."
    )
    gamma = param.Number(
        None,
        bounds=(0, 1),
        label="γ",
        doc="The discount. Empty: a rollout's own, or fitted; 0.99 to judge a policy.",
    )
    gae_lambda = param.Number(
        None, bounds=(0, 1), label="λ", doc="A rollout's λ. Empty: the file's, or fitted."
    )
    max_episode_steps = param.Integer(
        None,
        bounds=(1, 10**9),
        label="Time limit",
        doc="The time limit of a dataset that does not flag it.",
    )

    @property
    def names_server_files(self) -> bool:
        return True

    @property
    def files_read(self) -> tuple[str, ...]:
        return (self.path,)

    @property
    def time_limit(self) -> float:
        return 1800

    @property
    def sizes(self) -> tuple[int, ...] | None:
        if not self.shape.strip():
            return None
        parts = [part for part in re.split(r"[,x×\s]+", self.shape.strip("()[] ")) if part]
        valid = all(re.fullmatch(r"-1|[1-9]\d{0,14}", part) for part in parts)
        if not (valid and 0 < len(parts) <= 32) or parts.count("-1") > 1:
            problem = f"must be lengths such as 100,3, of which one may be -1; not {self.shape!r}."
            raise SettingError("shape", problem)
        return tuple(map(int, parts))

    @property
    def orders(self) -> set[str]:
        words = re.findall(r"[a-z]+|[^\s,'a-z-]", self.order.lower())
        found = {_ORDERS.get(word, "") for word in words if word not in ("major", "endian")}
        if "" in found or found >= {"C", "F"} or found >= {"little", "big"}:
            problem = f"must be C or F, little or big, or one of each; not {self.order!r}."
            raise SettingError("order", problem)
        return found

    def command_words(self) -> list[str]:
        return ["inspect", self.path, *self.as_flags(InspectSettings.flag_names())]

    def validate(self) -> None:
        _ = self.sizes, self.orders


class BrowseSettings(InspectSettings):
    """An inspection in the page, with the part of it that the viewer is looking at."""

    job = "workbench.inspecting.jobs:BrowseJob"

    title = param.String("", doc="What to call the file.")
    array = param.String("", label="Array")
    selection = param.String("", label="Slice", doc="As in NumPy, such as 0, :, 10:20.")
    mended = param.Boolean(True, label="As it should be read")
    env = param.Integer(None, bounds=(0, 2**53), label="Environment", doc="The one that is drawn.")

    def command_words(self) -> list[str]:
        name = re.sub(r" \(\d+\)$", "", self.title)  # The page numbers uploads of one name.
        return ["inspect", name, *self.as_flags(InspectSettings.flag_names())]


class FollowSettings(Settings):
    """The logs that the page follows while they grow."""

    job = "workbench.inspecting.jobs:FollowJob"
    paths = param.String("", doc="Of logs or their folders, one to a line.")

    @property
    def names_server_files(self) -> bool:
        return True

    @property
    def files_read(self) -> tuple[str, ...]:
        return tuple(self.paths.split("\n"))

    @property
    def follows_files(self) -> bool:
        return True


class PointsSettings(FollowSettings):
    """One log, and those of its series whose every point is wanted for a CSV file."""

    job = "workbench.inspecting.jobs:PointsJob"
    series = param.String("[]", doc="Their names, as a list in JSON.")

    @classmethod
    def of(cls, path: Path, names: Iterable[str]) -> "PointsSettings":
        return cls.from_values({"paths": str(path), "series": json.dumps(sorted(names))})


class EnvSettings(Settings):
    """The settings of `check-env`."""

    job = "workbench.inspecting.environments.job:EnvJob"
    not_flags = ("own",)
    reports_a_crash = True

    own = param.String(
        "cartpole", label="Environment", doc="A built-in name, a Gymnasium id, or file.py:factory."
    )
    against = param.String(
        "", label="Reference", doc="A reference environment, stepped with the same actions."
    )
    steps = param.Integer(3000, bounds=(10, 100_000), label="Steps", doc="Of each environment.")
    num_envs = param.Integer(
        64,
        bounds=(1, 1_000_000),
        label="Environments",
        doc="For a built-in, or a factory that asks.",
    )
    timeout = param.Number(
        60.0,
        bounds=(0.5, 86_400),
        label="Timeout",
        doc="Longest wait for loading or a call, in seconds.",
    )

    @property
    def names_server_files(self) -> bool:
        return True

    @property
    def time_limit(self) -> float:
        return float(self.timeout)

    def empty_report(self) -> Report:
        return Report("check-env", self.own, "unknown")

    def command_words(self) -> list[str]:
        return ["check-env", self.own, *self.as_flags(self.flag_names())]
