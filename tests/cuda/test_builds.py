"""The build cache and the choice of compiler, each in a new process."""

import os
import shutil

import pytest

from tests.forked import Command
from workbench.cuda import cache as kernel_cache

DRAW = """
import torch, workbench
probs = torch.rand(1000, 5, generator=torch.Generator().manual_seed(0))
sampler = workbench.Sampler(0, "cpu")
print(hash(tuple(sampler.sample(logits=probs, mask=probs > 0.001).tolist())))
"""


def start(cache, code=DRAW, **env):
    return Command("-c", code, cwd=os.curdir, env={"WORKBENCH_CACHE": cache, **env})


def said(command):
    done = command.wait()
    return done.stdout + done.stderr


def draw(cache, **options):
    return said(start(cache, **options))


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return str(int(draw(tmp_path_factory.mktemp("cache")))) + "\n"


def test_two_processes_build_at_once_and_a_damaged_build_is_replaced(tmp_path, expected):
    cache = tmp_path / "caché with spaces"
    assert [said(p) for p in [start(cache), start(cache)]] == [expected] * 2
    (library,) = cache.glob("kernels/*.so")
    built = library.stat().st_mtime_ns
    assert draw(cache) == expected
    assert library.stat().st_mtime_ns == built
    library.write_bytes(library.read_bytes()[:2000])
    assert draw(cache) == expected


def test_an_unusable_cache_folder_costs_only_time(tmp_path, expected):
    (tmp_path / "file").touch()
    assert draw(tmp_path / "file" / "cache") == expected


def test_without_a_system_compiler_zig_gives_the_same_draws(tmp_path, expected):
    pytest.importorskip("ziglang")
    assert draw(tmp_path, PATH="", CXX="") == expected


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="an x86 flag")
def test_the_path_without_avx2_gives_the_same_draws(tmp_path, expected):
    assert draw(tmp_path, CXX="g++ -mno-avx") == expected


def test_no_compiler_at_all_says_what_to_install(tmp_path):
    without_zig = "import sys; sys.modules['ziglang'] = None" + DRAW
    output = draw(tmp_path, code=without_zig, PATH="", CXX="")
    assert "DeviceError: No C++ compiler" in output
    assert "pip install ziglang" in output


@pytest.mark.parametrize("command", ["missing", "false", "true", "'g++", "g++ --no-such-flag"])
def test_a_broken_compiler_is_named_and_nothing_is_cached(tmp_path, command):
    assert "CXX" in draw(tmp_path, CXX=command).rpartition("DeviceError")[2]
    assert not list(tmp_path.glob("kernels/*"))


def test_the_compilers_path_may_have_spaces(tmp_path, expected):
    (tmp_path / "my g++").symlink_to(shutil.which("g++"))
    assert draw(tmp_path, CXX=tmp_path / "my g++") == expected


@pytest.mark.parametrize(("bound", "most"), [("MAX_BYTES", 3500), ("MAX_FILES", 6)])
def test_the_cache_drops_what_was_unused_for_longest(tmp_path, monkeypatch, bound, most):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(kernel_cache, bound, most)
    (tmp_path / "kernels").mkdir()
    (own := tmp_path / "kernels/mine.cu").write_bytes(bytes(9000))
    built = []

    def use(name):
        kernel_cache.cached_build(name, ".so", "", "", lambda: built.append(name) or bytes(1000))

    for name in "abacadaeaf":
        use(name)
    assert built == list("abcdef")
    kept = {path.name[0] for path in tmp_path.glob("kernels/*.so")}
    assert ({"a", "f"} <= kept, "b" in kept, own.exists()) == (True, False, True)
