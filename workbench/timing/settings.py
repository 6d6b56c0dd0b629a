"""Settings of the Timing view and `workbench bench`."""

import difflib
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, Literal

import param
from typing_extensions import Self

from workbench.auditing.settings import AuditSettings
from workbench.core.errors import SettingError
from workbench.core.settings import usable_cores
from workbench.samplers import catalogue
from workbench.samplers.settings import MAX_ACTIONS, DrawSettings

# The sweeps, each named after its horizontal axis.
BY_THREADS = "threads (rows)"
BY_ACTIONS = "actions K"
BY_COMPONENTS = "components of an action"
BY_ENVS = "environments"

OURS = catalogue.OURS
OURS_THROUGH = "ours via "
"""Before a launcher's name: our kernel through a launcher other than the one that serves."""
CATEGORICAL = "Categorical"
UNVALIDATED = "Categorical, no checks"
MULTINOMIAL = "multinomial"
TORCH_CUMSUM = "torch cumsum"
NUMPY_CUMSUM = "NumPy cumsum"
NORMAL, UNVALIDATED_NORMAL, TORCH_RANDN = "Normal", "Normal, no checks", "torch randn"
GYMNASIUM = "Gymnasium"
SAMPLER_CONTENDERS = (OURS, CATEGORICAL, UNVALIDATED, MULTINOMIAL, TORCH_CUMSUM, NUMPY_CUMSUM)
CARTPOLE_CONTENDERS = (OURS, GYMNASIUM)


QUICK_AUDIT_SECONDS = 2
_RESTART_SECONDS = 120


class TimingSettings(DrawSettings):
    """What the Timing view times, on how many threads, and in how many rounds.

    With an environment, or a sampler other than ours, that is raced. Otherwise our kernels are.
    """

    job = "workbench.timing.starting:timing_job"

    env = param.String(
        "",
        label="Environment",
        doc="A built-in name, a Gymnasium id, or file.py:factory. Used in place of a sampler.",
    )
    shape = param.String(
        "", label="Only this shape", doc="ENVS,AGENTS,K of the sampler's input. Empty: a sweep."
    )
    threads = param.Integer(
        None, bounds=(1, usable_cores()), label="CPU threads", doc="For both sides. Empty: all."
    )
    rounds = param.Integer(
        9, bounds=(3, 200), label="Rounds", doc="Timed batches of each contender, interleaved."
    )
    max_elements = param.Integer(
        1024 * 1024 * 4,
        bounds=(30, 10**12),
        label="Largest input",
        doc="The sweep stops at this many probabilities.",
    )
    samplers = param.Boolean(True, label="Samplers", doc="Ours beside torch's and NumPy's.")
    cartpole = param.Boolean(True, label="CartPole", doc="Ours beside Gymnasium's vector one.")
    ppo_seeds = param.Integer(
        0,
        bounds=(0, 20),
        label="PPO races",
        doc="Seeds to race against Stable-Baselines3, about a minute each.",
    )

    audit = peers = False  # Only the command has these.

    @classmethod
    def of_target(cls, target: str, values: Mapping[str, Any]) -> Self:
        """Returns the settings for a sampler as `audit` takes it, or for an environment."""
        is_id = re.fullmatch(r"([\w.]+:)?[\w/.-]+-v\d+", target)
        is_name = re.fullmatch(r"[\w-]+", target)
        if is_id or (
            is_name and not difflib.get_close_matches(target, catalogue.SAMPLERS, cutoff=0.8)
        ):
            return cls.from_values({**values, "env": target})
        own = {name: value for name, value in values.items() if name in DrawSettings.fields()}
        subject = AuditSettings.of_subject(target, own)
        return cls.from_values({**values, "sampler": subject.sampler, "own": subject.own})

    @property
    def has_a_subject(self) -> bool:
        return self.names_server_files or self.sampler != OURS

    @property
    def target(self) -> str:
        return str(self.env.strip() or self.subject_name)

    @property
    def short_name(self) -> str:
        return (
            PurePath(self.target).name if re.search(r"\.(py|cuh?)\b", self.target) else self.target
        )

    @property
    def subject_kind(self) -> Literal["categorical", "continuous", "environment"]:
        """As far as the settings tell. Only loading `own` shows if it makes an environment."""
        if self.env:
            return "environment"
        return "categorical" if self.sampler_kind == "categorical" else "continuous"

    @property
    def quick_audit(self) -> AuditSettings:
        changes = {"seconds": QUICK_AUDIT_SECONDS, "shape": self.shape}
        return AuditSettings.of_sampler(self).changed(changes)

    @property
    def names_server_files(self) -> bool:
        return bool(self.env) or super().names_server_files

    @property
    def is_live(self) -> bool:
        return False

    @property
    def time_limit(self) -> float:
        """With the user's code, a slice may wait out a hang and then start another process."""
        return super().time_limit + _RESTART_SECONDS * self.names_server_files

    def command_words(self) -> list[str]:
        if not self.has_a_subject:
            return ["bench", *self.as_assignments("ppo_seeds")]
        naming = (*DrawSettings.not_flags, "env")
        unnamed = self.changed({name: self.fields()[name].default for name in naming})
        inside = "" if self.env else self.name_in_source
        return ["bench", self.target + inside, *unnamed.as_assignments("max_elements")]

    def validate(self) -> None:
        super().validate()
        if (self.quick_audit.fixed_shape or (0, 0, 0))[2] > MAX_ACTIONS:
            raise SettingError("shape", f"our sampler, a rival, takes K up to {MAX_ACTIONS:,}.")
        is_asked = self.samplers or self.cartpole or self.audit or self.ppo_seeds
        if not (is_asked or self.has_a_subject):
            raise SettingError("samplers", "nothing is left to time.")


class ContestSettings(TimingSettings):
    """The settings of the process in which the user's code is timed."""

    job = "workbench.timing.contest.job:ContestJob"
    sizes = param.String("", doc="If given, as JSON, only the rivals are timed, at these sizes.")

    @property
    def time_limit(self) -> float:
        return super(TimingSettings, self).time_limit


class BenchSettings(TimingSettings):
    """The command's settings. By default it times more than the view does."""

    max_elements = param.Integer(100_000 * 64)
    ppo_seeds = param.Integer(1)
    audit = param.Boolean(True, doc="How many draws a second the audit counts.")
    peers = param.Boolean(True, doc="JAX, gymnax and EnvPool, if they are installed.")
