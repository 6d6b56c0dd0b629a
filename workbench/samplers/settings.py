"""Settings that choose a sampler, and those of the Sampler and Randomness views."""

import os
import re
from pathlib import Path
from typing import Any

import param

from workbench.core.errors import InputError, SettingError, suggest
from workbench.core.settings import Settings
from workbench.samplers.catalogue import (
    CONTINUOUS,
    CUDA,
    FROM_EXAMPLES,
    LANGUAGES,
    MAX_SOURCE_BYTES,
    NUMBA,
    OURS,
    SAMPLERS,
)

MAX_ACTIONS, MAX_VOCABULARY = 65_536, 262_144
_LEAST_TEMPERATURE = 1e-6

DEFAULT_TABLE = """\
(.333,.333,.333) (.2,.5,.3) (.95,.02,.03) (.02,.95,.03) (.02,.03,.95) /
(.1,.7,.2) (.7,.2,.1) (.5,.5,0) (0,.5,.5) (.5,0,.5)"""


def _row(weights: list[float]) -> str:
    return "(" + ", ".join(f"{weight:.3g}" for weight in weights) + ")"


def _preset(table: str, envs: int | None = None, agents: int | None = None) -> dict[str, Any]:
    return {"table": table, "envs": envs, "agents": agents}


TARGET_PRESETS = {
    "Mixed, 2×5×3": _preset(DEFAULT_TABLE),
    "A fair die, 8×8×6": _preset("(1,1,1,1,1,1)", 8, 8),
    "Zeros first, middle and last": _preset("(0,.4,.6) (.4,0,.6) (.4,.6,0) (0,1,0)", 4),
    "One rare action": _preset("(.999,.001) (.9999,.0001) (.99999,.00001)", 4),
    "A long tail, 4×4×32": _preset(_row([1 / rank**2 for rank in range(1, 33)]), 4, 4),
    "Many agents, 16×2048×4": _preset("(.1,.2,.3,.4) (.4,.3,.2,.1)", 16, 2048),
}


class DrawSettings(Settings):
    """Which sampler to draw from, and how it is called: a built-in, a function or a kernel."""

    not_flags = ("sampler", "own", "source", "language", "kernel", "function")
    repeatable = ("include", "define")
    is_disposable = True

    sampler: param.Selector[str] = param.Selector(
        default=OURS,
        objects={label: name for name, label in SAMPLERS.items()},
        label="Sampler",
        doc="The built-in kernel under test.",
    )
    own = param.String(
        "",
        label="file.py:function",
        doc="Or file.cu:kernel. Used in place of the built-in one. Reset loads it again.",
    )
    kind: param.Selector[str] = param.Selector(
        default="categorical",
        objects=["categorical", *CONTINUOUS],
        label="Kind",
        doc="categorical is fn(probs); the others are fn(mean, log_std).",
    )
    dtype: param.Selector[str] = param.Selector(
        default="float32",
        objects=["float32", "float64", "float16", "bfloat16"],
        label="Input type",
        doc="The type that the function is given.",
    )
    logits = param.Boolean(
        False, label="Logits", doc="The function takes logits, not probabilities."
    )
    numpy = param.Boolean(False, label="NumPy", doc="The function takes NumPy arrays, not tensors.")
    mask = param.Boolean(
        False, label="Mask", doc="The function is fn(probs, mask); true means allowed."
    )
    std = param.Boolean(
        False, label="Takes σ", doc="A continuous sampler is fn(mean, std), not fn(mean, log_std)."
    )
    temperature = param.Number(
        None,
        bounds=(0, 100),
        label="Temperature",
        doc="What a sampler of tokens divides the logits by; 0 is greedy. Empty: 1.",
    )
    top_k = param.Integer(
        None,
        bounds=(-1, 2**31 - 1),
        label="Top-k",
        doc="It keeps so many of the likeliest tokens; 0 or -1 is all. Empty: all.",
    )
    top_p = param.Number(
        None,
        bounds=(0, 1),
        label="Top-p",
        doc="It keeps the fewest likeliest tokens that reach this probability. Empty: 1.",
    )
    min_p = param.Number(
        None,
        bounds=(0, 1),
        label="Min-p",
        doc="It keeps tokens with at least this share of the likeliest's probability. Empty: 0.",
    )
    low = param.Number(
        None,
        bounds=(-1e30, 1e30),
        label="Low",
        doc="The lowest continuous action. Empty: -1 if squashed.",
    )
    high = param.Number(
        None,
        bounds=(-1e30, 1e30),
        label="High",
        doc="The highest continuous action. Empty: 1 if squashed.",
    )
    theta = param.Number(0.15, bounds=(0, 1e9), label="OU θ", doc="The OU noise's pull towards 0.")
    dt = param.Number(1.0, bounds=(1e-9, 1e9), label="OU dt", doc="The OU noise's time step.")
    timeout = param.Number(
        None,
        bounds=(1, 3600),
        label="Timeout (s)",
        doc="Longest wait, in seconds. Empty: 30 for loading or a call, 5 for a kernel's block.",
    )
    source = param.String("", label="Source", doc="A kernel's text, in place of a file.")
    language: param.Selector[str] = param.Selector(
        default=CUDA, objects=list(LANGUAGES), label="Language", doc="That of the source."
    )
    function = param.String(
        "sample", label="Function", doc="The source's Python function that launches its kernel."
    )
    kernel = param.String("", label="Kernel", doc="Which of the source's. Empty: guessed.")
    args = param.String("", label="Arguments", doc="Each kernel parameter's role. Empty: guessed.")
    init = param.String("", label="Set-up kernel", doc="A set-up kernel, run once. Empty: guessed.")
    init_args = param.String(
        "",
        label="Set-up arguments",
        doc="The roles of the set-up kernel's parameters. Empty: guessed.",
    )
    include = param.String("", label="Include folders", doc="Folders of headers.")
    define = param.String("", label="Macros", doc="Macros, such as K={k} or FAST.")
    block = param.String(
        "", label="Block", doc="Threads in a block, as X[,Y,Z]. Empty: one for each agent."
    )
    grid = param.String(
        "", label="Grid", doc="Blocks, as X[,Y,Z]. Empty: enough for a thread for each row."
    )
    shared = param.String(
        "", label="Shared bytes", doc="Bytes of extern __shared__. Empty: 48 KB. More opts in."
    )

    @property
    def names_server_files(self) -> bool:
        return bool(self.own or self.source)

    @property
    def subject_name(self) -> str:
        return self.editor_file if self.source else str(self.own or self.sampler)

    @property
    def editor_file(self) -> str:
        return LANGUAGES[self.language].editor_file

    @property
    def name_in_source(self) -> str:
        """What follows the file's name in a command: a colon and a name, if there is one."""
        name = self.function if self.source and self.is_numba_text else self.kernel
        return f":{name}" if name else ""

    @property
    def kernel_file(self) -> tuple[str, str] | None:
        """The file and the kernel, if `own` names CUDA source."""
        found = re.fullmatch(r"(?is)(.*\.cuh?)(?::(.*))?", self.own.strip())
        return (found[1], found[2] or "") if found else None

    @property
    def is_plain_cuda(self) -> bool:
        if self.names_server_files:
            return self.language == CUDA if self.source else bool(self.kernel_file)
        return FROM_EXAMPLES.get(self.sampler) == CUDA

    @property
    def is_numba_text(self) -> bool:
        """Whether it is Numba code without a file: the editor's, or a built-in sampler's."""
        if self.names_server_files:
            return bool(self.source) and self.language == NUMBA
        return FROM_EXAMPLES.get(self.sampler) == NUMBA

    @property
    def is_live(self) -> bool:
        return not (self.is_plain_cuda or self.is_numba_text)

    @property
    def kernel_timeout(self) -> float:
        return float(self.timeout or 5)

    @property
    def names_a_recording(self) -> bool:
        return not (self.own.endswith(".py") or self.is_plain_cuda) and _is_file(self.own)

    @property
    def time_limit(self) -> float:
        if not self.names_server_files or self.names_a_recording:
            return super().time_limit
        if self.is_plain_cuda:  # The compiler and the emulator have limits of their own.
            return 60 + 4 * self.kernel_timeout
        return max(self.timeout or 30.0, 5)  # The checks between calls need a moment too.

    @property
    def sampler_kind(self) -> str:
        return str(self.kind) if self.names_server_files else self.kind_of(self.sampler)

    @property
    def takes_token_options(self) -> bool:
        is_own = self.names_server_files and not self.names_a_recording
        return is_own and self.sampler_kind == "categorical"

    @property
    def samples_tokens(self) -> bool:
        """Whether any of `TOKEN_OPTIONS` is declared, if only at its neutral value."""
        is_declared = any(getattr(self, name) is not None for name in TOKEN_OPTIONS)
        return is_declared and self.takes_token_options

    @staticmethod
    def kind_of(built_in: str) -> str:
        return built_in if built_in in CONTINUOUS else "categorical"

    @property
    def applicable_options(self) -> tuple[str, ...]:
        """Those of `OPTIONS` that mean something for this sampler, in the order of a form."""
        kind, bounds = self.sampler_kind, ("low", "high")
        noise = ("theta", "dt") if kind == "ou" else ()
        if not self.names_server_files:
            return bounds if kind in ("tanh", "softsign") else noise
        if self.names_a_recording:
            return ()
        if self.is_plain_cuda:  # A kernel's mask is one of its arguments.
            inputs, own = ["logits"], [*["kernel"] * bool(self.source), *KERNEL_OPTIONS]
        else:
            inputs, own = ["logits", "mask"], ["numpy", *["function"] * bool(self.source)]
        given = (*inputs, *TOKEN_OPTIONS) if kind == "categorical" else ("std", *bounds, *noise)
        return ("kind", "dtype", *given, *own, "timeout")

    @property
    def bounds(self) -> tuple[float, float] | None:
        if self.low is None and self.high is None:
            return None
        return -1.0 if self.low is None else self.low, 1.0 if self.high is None else self.high

    def command_words(self) -> list[str]:
        """Returns the command that audits this sampler."""
        return self.audit_words(DrawSettings.flag_names())

    def audit_words(self, flags: list[str]) -> list[str]:
        return ["audit", self.subject_name + self.name_in_source, *self.as_flags(flags)]

    def validate(self) -> None:
        if len(self.source) > MAX_SOURCE_BYTES:
            raise SettingError("source", f"it is longer than {MAX_SOURCE_BYTES:,} characters.")
        if self.bounds and self.bounds[0] >= self.bounds[1]:
            raise SettingError("low", f"must be below high, which is {self.bounds[1]:g}.")
        if self.theta * self.dt > 1:
            raise SettingError("theta", "theta × dt must be at most 1.")
        if self.numpy and (self.dtype == "bfloat16" or self.device == "cuda"):
            raise SettingError("numpy", "NumPy has neither bfloat16 nor GPU arrays.")
        if self.top_p == 0:
            raise SettingError(
                "top_p", "0 would keep no token. 1 keeps all; for greedy, use top-k 1."
            )
        if 0 < (self.temperature or 1) < _LEAST_TEMPERATURE:
            raise SettingError(
                "temperature", f"must be 0, for greedy, or at least {_LEAST_TEMPERATURE:g}."
            )
        if self.names_server_files:
            self.refuse_unused_token_options()

    def refuse_unused_token_options(self) -> None:
        for name in TOKEN_OPTIONS:
            if getattr(self, name) is not None and not self.takes_token_options:
                raise SettingError(name, "it is for a categorical function or kernel of your own.")


INPUT_OPTIONS = ("dtype", "logits", "numpy", "mask", "std")
"""These describe the user's function, and mean nothing for a built-in one."""
TOKEN_OPTIONS = ("temperature", "top_k", "top_p", "min_p")
KERNEL_OPTIONS = ("args", "init", "init_args", "include", "define", "block", "grid", "shared")
OPTIONS = (
    *INPUT_OPTIONS,
    *TOKEN_OPTIONS,
    *KERNEL_OPTIONS,
    "kernel",
    "function",
    "kind",
    "low",
    "high",
    "theta",
    "dt",
    "timeout",
)
"""All that describe a sampler, beside the settings that name one."""


def _is_file(name: str) -> bool:
    """Whether the name is a file's. Unlike `Path.is_file`, this never raises."""
    return os.path.isfile(os.path.expanduser(name))  # noqa: PTH111, PTH113


def subject_setting(subject: str) -> dict[str, str]:
    """Returns the setting and its value for what `workbench audit` was given."""
    if subject in SAMPLERS:
        return {"sampler": subject}
    if ":" in subject or subject.endswith((".py", ".cu")) or _is_file(subject):
        return {"own": subject}
    if re.search(r"[./]", subject):
        near = sorted(file.name for file in Path(subject).parent.glob("*.*"))[:30]
        raise InputError(
            f"There is no file {subject}. {suggest(Path(subject).name, near) if near else ''}"
        )
    raise InputError(
        f"{subject!r} is not a built-in sampler, file.py:function or file.cu:kernel. "
        + suggest(subject, SAMPLERS)
    )


class SamplerSettings(DrawSettings):
    """Settings of the Sampler view: a sampler, and the probabilities that it is to follow."""

    job = "workbench.auditing.tokens.live:sampler_job"
    plain_text = ("table",)

    table = param.String(
        DEFAULT_TABLE,
        label="Target",
        doc="One row of probabilities per agent, in brackets or on its own line. "
        "A slash or a blank line starts the next environment.",
    )
    envs = param.Integer(
        None, bounds=(1, 10**9), label="Envs", doc="Repeats the table. Empty: as typed."
    )
    agents = param.Integer(
        None, bounds=(1, 10**9), label="Agents", doc="Repeats the table. Empty: as typed."
    )
    vocabulary = param.Integer(
        4096,
        bounds=(2, MAX_VOCABULARY),
        label="Vocabulary",
        doc="Tokens in a row. Their logits are made up, to fall off as a language model's do.",
    )
    mean = param.Number(0.5, bounds=(-3, 3), label="Mean", doc="Before any squash.")
    log_std = param.Number(-0.5, bounds=(-5, 0.5), label="Log std", doc="Of the noise.")


class RandomnessSettings(DrawSettings):
    """Settings of the Randomness view: a sampler, and the size of its uniform draws."""

    job = "workbench.auditing.live:RandomnessJob"
    envs = param.Integer(8, bounds=(1, 10**9), label="Environments", doc="Each has its own agents.")
    agents = param.Integer(8, bounds=(1, 10**9), label="Agents", doc="One thread each.")
    actions = param.Integer(4, bounds=(2, 256), label="Actions", doc="All equally likely.")
