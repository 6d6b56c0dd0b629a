"""Settings of the Timing view and `workbench bench`."""

import param

from workbench.core.errors import SettingError
from workbench.core.settings import Settings, usable_cores

# The sweeps, each named after its horizontal axis.
BY_THREADS = "threads (rows)"
BY_ACTIONS = "actions K"
BY_ENVS = "environments"

OURS = "workbench"
CATEGORICAL = "Categorical"
UNVALIDATED = "Categorical, no checks"
MULTINOMIAL = "multinomial"
TORCH_CUMSUM = "torch cumsum"
NUMPY_CUMSUM = "NumPy cumsum"
GYMNASIUM = "Gymnasium"
SAMPLER_CONTENDERS = (OURS, CATEGORICAL, UNVALIDATED, MULTINOMIAL, TORCH_CUMSUM, NUMPY_CUMSUM)
CARTPOLE_CONTENDERS = (OURS, GYMNASIUM)


class TimingSettings(Settings):
    """What the Timing view times, on how many threads, and in how many rounds."""

    job = "workbench.timing.job:TimingJob"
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

    def command_words(self) -> list[str]:
        return ["bench", *self.as_assignments("ppo_seeds")]

    def validate(self) -> None:
        if not (self.samplers or self.cartpole or self.audit or self.ppo_seeds):
            raise SettingError("samplers", "nothing is left to time.")


class BenchSettings(TimingSettings):
    """The command's settings. By default it times more than the view does."""

    max_elements = param.Integer(100_000 * 64)
    ppo_seeds = param.Integer(1)
    audit = param.Boolean(True, doc="How many draws a second the audit counts.")
    peers = param.Boolean(True, doc="JAX, gymnax and EnvPool, if they are installed.")
