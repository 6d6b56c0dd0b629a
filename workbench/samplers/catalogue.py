"""The samplers that can be chosen by name, and the example kernels that the page's editor shows."""

from pathlib import Path
from typing import NamedTuple

from workbench.core.common_checks import CRASH, HANG, RACE
from workbench.samplers.checks import (
    BAD_INPUT,
    BARRIER,
    BIAS,
    CORRELATED,
    DUPLICATE,
    FROZEN,
    IMPOSSIBLE_ACTION,
    LAYOUT,
    LOG_PROB,
    OUT_OF_BOUNDS,
    OUT_OF_RANGE,
    SERIAL,
    SHIFTED,
    TAIL,
    UNWRITTEN_OUTPUT,
)

OURS = "workbench"
PLAIN = "plain"
CONTINUOUS = {
    "gaussian": "Gaussian",
    "tanh": "Gaussian, squashed by tanh",
    "softsign": "Gaussian, squashed by softsign",
    "ou": "Ornstein–Uhlenbeck noise",
}

MAX_SOURCE_BYTES = 1_000_000


class Language(NamedTuple):
    """A language of the editor."""

    label: str
    suffix: str
    example: str
    """The file in `cuda` that holds a correct sampler. The examples agree line for line."""

    @property
    def editor_file(self) -> str:
        return f"editor{self.suffix}"


CUDA, NUMBA = "cuda", "numba"
LANGUAGES = {
    CUDA: Language("CUDA C++", ".cu", "example.cu"),
    NUMBA: Language("Numba", ".py", "example.py.txt"),
}


class Broken(NamedTuple):
    """A correct kernel with `right` replaced by `wrong`."""

    label: str
    code: str
    right: str
    wrong: str


def _bits(label: str, code: str, wrong: str) -> Broken:
    return Broken(label, code, "bits = word(thread, step);", f"bits = {wrong};")


# Edits of cuda/kernels/gallery.cu.
BROKEN = {
    "shared-stream": _bits(
        "environments share a stream", DUPLICATE.code, "word(thread % agents, step)"
    ),
    "shifted-stream": _bits("one stream, at offsets", SHIFTED.code, "word(0, step + 3 * thread)"),
    "related-streams": _bits(
        "neighbours mirror each other",
        CORRELATED.code,
        "word(thread, step) % 8 ? word(thread, step) : ~word(thread ^ 1, step)",
    ),
    "frozen-stream": _bits("the state is not stored", FROZEN.code, "word(thread, step * 0)"),
    "stale-stream": _bits(
        "a number is sometimes reused",
        SERIAL.code,
        "word(thread, step - (word(thread, step) % 8 == 0))",
    ),
    "softmax-twice": Broken(
        "softmax applied twice",
        BIAS.code,
        "return double(at(k));",
        "return double(wb::exp(at(k)));",
    ),
    "slight-bias": Broken(
        "a bias of 0.001",
        BIAS.code,
        "point = uniform * total;",
        "point = (uniform < 0.001 ? 1 - uniform : uniform) * total;",
    ),
    "missing-mass": Broken(
        "assumes that rows sum to 1",
        IMPOSSIBLE_ACTION.code,
        "point = uniform * total;",
        "point = uniform;",
    ),
    "past-the-end": Broken(
        "runs past the last action",
        OUT_OF_RANGE.code,
        "actions[thread] = action;",
        "actions[thread] = uniform < total ? action : width;",
    ),
    "coarse-noise": Broken(
        "eight bits of noise",
        TAIL.code,
        "uniform = (bits + 0.5) * 0x1p-32;",
        "uniform = ((bits >> 24) + 0.5) * 0x1p-8;",
    ),
    "ignores-strides": Broken(
        "ignores strides",
        LAYOUT.code,
        "return probs[thread * row_stride + k * column_stride];",
        "return probs[thread * width + k];",
    ),
    "wrong-log-prob": Broken(
        "returns p for log p",
        LOG_PROB.code,
        "log_probs[thread] = wb::log(weight(action) / total);",
        "log_probs[thread] = weight(action) / total;",
    ),
    "unchecked": Broken(
        "accepts invalid rows", BAD_INPUT.code, "return negative || !(total > 0);", "return 0;"
    ),
}

# Edits of cuda/example.cu, which is plain CUDA. They would break a GPU's context, so are emulated.
BROKEN_KERNELS = {
    "no-bounds-test": Broken(
        "no bounds test",
        OUT_OF_BOUNDS.code,
        "if (i >= threads) return;",
        "// every thread runs",
    ),
    "skips-a-write": Broken(
        "action 0 is never stored",
        UNWRITTEN_OUTPUT.code,
        "actions[i] = action;",
        "if (action) actions[i] = action;",
    ),
    "split-barrier": Broken(
        "a barrier in a branch",
        BARRIER.code,
        "states[i] = state;",
        "states[i] = state; if (action) __syncthreads();",
    ),
    "shared-total": Broken(
        "threads share a variable",
        RACE.code,
        "float total = 0;",
        "volatile __shared__ float total; total = 0;",
    ),
    "null-pointer": Broken(
        "a null pointer",
        CRASH.code,
        "const float* row = probs + i * k;",
        "const float* row = i ? probs + i * k : nullptr;",
    ),
    "endless-loop": Broken(
        "an endless loop", HANG.code, "sum <= point; ++j) {", "sum <= point; j += row[j] > 0) {"
    ),
    "uniform-of-one": Broken(
        "forgets that a uniform can be 1",
        IMPOSSIBLE_ACTION.code,
        "if (row[j] > 0) action = j;",
        "action = j;",
    ),
}
BROKEN_NUMBA = {
    "numba-no-bounds-test": Broken(
        "spare threads run, in Numba",
        OUT_OF_BOUNDS.code,
        "if i >= threads: return",
        "# every thread runs",
    ),
}
GALLERY = BROKEN | BROKEN_KERNELS | BROKEN_NUMBA

_EXAMPLES = {f"example-{language}": language for language in LANGUAGES}
FROM_EXAMPLES = _EXAMPLES | dict.fromkeys(BROKEN_KERNELS, CUDA) | dict.fromkeys(BROKEN_NUMBA, NUMBA)
"""The language of each sampler that is an example of the editor's, as it is or broken."""

_SHOWN_IN_BOTH = (
    *("frozen-stream", "no-bounds-test", "skips-a-write", "split-barrier", "shared-total"),
    *("null-pointer", "numba-no-bounds-test"),
)
SHOWN_LIVE = {
    "sampler": (*_SHOWN_IN_BOTH, "softmax-twice", "endless-loop"),
    "randomness": (
        *_SHOWN_IN_BOTH,
        *("shared-stream", "shifted-stream", "related-streams", "stale-stream"),
    ),
}
"""By live view: the faults that it shows with its default settings. A test measures this."""

SAMPLERS = {
    OURS: "workbench.Sampler",
    PLAIN: "A plain, correct kernel",
    **CONTINUOUS,
    **{name: f"The example, in {LANGUAGES[key].label}" for name, key in _EXAMPLES.items()},
    **{name: f"Broken: {broken.label}" for name, broken in GALLERY.items()},
}


def example_source(language: str = CUDA) -> str:
    """A correct kernel: the editor starts with it, and the gallery breaks it."""
    return (Path(__file__).parents[1] / "cuda" / LANGUAGES[language].example).read_text("utf-8")


def built_in_source(name: str) -> str:
    """Returns the text of one of `FROM_EXAMPLES`."""
    text, broken = example_source(FROM_EXAMPLES[name]), GALLERY.get(name)
    return text.replace(broken.right, broken.wrong) if broken else text
