"""The codes in the source, in docs/findings.md and in the released list are the same."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
CODE = re.compile(r"[a-z]+\.[a-z]+(-[a-z]+)*")
FILE_TYPES = (".cpp", ".cu", ".npz", ".o", ".pt")

# Add a new code here. None may be removed or renamed: users' scripts test for them.
_RELEASED = """
audit: power
bytes: dtype guess layout order
column: constant scale
dataset: action aliased broken coverage discount dropped order probability shards time-limit unused
device: build-failed gpu-differs gpu-failed no-compiler no-driver no-gpu no-nvrtc no-pycuda
device: wrong-result
env: aliased autoreset differs duplicate mask reset space
file: cut-off no-data skipped
grad: missing
kernel: barrier crash guess hang limit out-of-bounds race undefined unwritten
ope: estimated-behaviour few-episodes no-interval no-probabilities no-truth overestimate support
ope: time-limit
policy: collapse kl-spike saturated
ppo: ratio
rank: diverged duplicate lost
rollout: boundary dones formula returns
sampler: bad-input bad-output bias changes-input chosen-uniforms impossible-action layout log-prob
sampler: out-of-range tail
script: error
shape: broadcast mismatch
stream: correlated duplicate frozen graph-replay serial shifted wide-launch
target: stale
timing: busy peers slow unsolved
train: restarted unsolved
value: growth inf nan
watch: compiled cuda-graph fault framework native ranks replay unfinished unreadable unseen untraced
"""
RELEASED = {
    f"{area}.{name}"
    for area, names in re.findall(r"(\w+): (.*)", _RELEASED)
    for name in names.split()
}
TABLE = (ROOT / "docs/findings.md").read_text()
ROWS = re.findall(r"(?m)^\| `(.*?)` \|.*\]\((.*)#(.*)\) \|$", TABLE)


def codes_in(path):
    """Text that starts with a known area, and whatever a Finding is given as its code."""
    areas = {code.partition(".")[0] for code in RELEASED}
    for node in ast.walk(ast.parse(path.read_text())):
        is_finding = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Finding"
        text = getattr(node.args[0] if is_finding and node.args else node, "value", None)
        if isinstance(text, str) and (is_finding or CODE.fullmatch(text)):
            known = text.partition(".")[0] in areas and not text.endswith(FILE_TYPES)
            yield from [text] * (is_finding or known)


def test_the_source_has_exactly_the_released_codes():
    assert {code for path in ROOT.glob("workbench/**/*.py") for code in codes_in(path)} == RELEASED
    assert all(map(CODE.fullmatch, RELEASED))


def test_the_table_has_each_code_once_and_in_order():
    assert [code for code, _, _ in ROWS] == sorted(RELEASED)


def test_each_row_links_to_a_section_that_exists():
    for code, page, section in ROWS:
        headings = re.findall(r"(?m)^#+ (.*)", (ROOT / "docs" / page).read_text())
        assert section in [heading.lower().replace(" ", "-") for heading in headings], code
