"""What a file offers as samplers, found without running it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import SEEDED
from workbench.auditing.subjects.listing import list_functions, list_kernels
from workbench.core.errors import InputError
from workbench.samplers.catalogue import example_source
from workbench.samplers.loading import load_function

MODULE = """\
import functools, pathlib
from listed_helper import borrowed
pathlib.Path(__file__).with_name("loaded").touch()
LIMIT = int("3")
rate = 0.1

def plain(probs, /, heat=1): ...
def main(): ...
try:
    import nothing_of_that_name
except ImportError:
    def fallback(*inputs): ...

class Base:
    def __call__(self, probs): ...
    def _inner(self, probs): ...
class Agent(Base):
    def act(self, probs, mask): ...
    def eval(self): return self
    @staticmethod
    def greedy(probs): ...

agent = Agent().eval()
short = lambda p: p
alias = plain
warm = functools.partial(plain, heat=2)
bound: object = agent.act

if __name__ == "__main__":
    def hidden(probs): ...
"""


TRITON = """\
import triton as tr
@tr.autotune([], key=[])
@tr.jit
def kernel(p, out): ...
def reference(probs): ...
def _launch(p, out): kernel[(1,)](p, out)
def act(probs): return _launch(probs, None)
"""
PYCUDA = """\
from pycuda.compiler import SourceModule
module = SourceModule("")
kernel = module.get_function("f")
def one(probs): kernel(probs)
def other(probs): kernel(probs)
"""


@pytest.mark.parametrize(
    ("text", "names", "obvious"),
    [
        (example_source("numba"), ["sample"], "sample"),
        (TRITON, ["act", "reference", "_launch"], "act"),
        (PYCUDA, ["one", "other"], ""),
    ],
    ids=["Numba", "Triton", "PyCUDA"],
)
def test_a_file_of_kernels_offers_its_host_code(tmp_path, text, names, obvious):
    (path := tmp_path / "kernels.py").write_text(text)
    listing = list_functions(path)
    assert (list(listing.labels), listing.obvious) == (names, obvious)


def test_all_that_is_listed_loads_and_listing_runs_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.syspath_prepend(tmp_path)
    (path := tmp_path / "listed.py").write_text(MODULE)
    (tmp_path / "listed_helper.py").write_text("def borrowed(probs): ...")
    labels, obvious = list_functions(path)
    assert list(labels.values()) == [
        *("plain(probs, heat)", "fallback(*inputs)", "Agent.greedy(probs)", "agent(probs)"),
        *("agent.act(probs, mask)", "agent.greedy(probs)", "short(p)", "alias(probs, heat)"),
        *("borrowed (from listed_helper)", "warm (made by partial)", "bound (assigned)"),
    ]
    assert not obvious
    assert not (tmp_path / "loaded").exists()
    assert all(callable(load_function(f"{path}:{name}")) for name in labels)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_a_lone_function_is_the_obvious_one(tmp_path, encoding):
    (path := tmp_path / "one.py").write_bytes("# é\r\ndef f(p):\r\n\tpass\r\n".encode(encoding))
    assert list_functions(path) == ({"f": "f(p)"}, "f")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\n\ndef f(p:\n", "SyntaxError in bad.py, line 3"),
        ("class A:\n    def act(self, p): ...\n", "make an instance"),
        ("x = " + "-" * 100_000 + "1", "nested too deeply"),
        ("#" * 1_000_001, "limit of 1,000,000 bytes"),
    ],
    ids=["syntax", "class", "depth", "size"],
)
def test_a_file_without_a_list_says_why(tmp_path, text, message):
    (path := tmp_path / "bad.py").write_text(text)
    with pytest.raises(InputError, match=message):
        list_functions(path)


@SEEDED
@given(lines=st.lists(st.sampled_from(MODULE.splitlines()) | st.text(max_size=9), max_size=9))
def test_any_text_is_listed_or_refused(tmp_path_factory, lines):
    (path := tmp_path_factory.getbasetemp() / "any.py").write_text("\n".join(lines))
    try:
        labels = list_functions(path).labels
    except InputError:
        return
    assert all(label.startswith(name) for name, label in labels.items())


def test_kernels_are_listed_as_the_compiler_sees_them(tmp_path):
    (tmp_path / "more.cuh").write_text("namespace rl { __global__ void other(int* a) {} }")
    more = '// __global__ void old() {}\n#if K > 1\n#include "more.cuh"\n#endif\n'
    (path := tmp_path / "my.cu").write_text(example_source() + more)
    assert list_kernels(path) == ({"setup": "setup", "sample": "sample"}, "sample")
    labels, obvious = list_kernels(path, define="K={k}")
    assert (list(labels), obvious) == (["setup", "sample", "rl::other"], "")
