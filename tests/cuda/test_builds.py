"""The build cache and the choice of compiler, each in a new process."""

import os
import subprocess
import sys

import pytest

DRAW = """
import torch, workbench
probs = torch.rand(1000, 5, generator=torch.Generator().manual_seed(0))
sampler = workbench.Sampler(0, "cpu")
print(hash(tuple(sampler.sample(logits=probs, mask=probs > 0.001).tolist())))
"""


def start(cache, code=DRAW, **env):
    env = {**os.environ, "WORKBENCH_CACHE": str(cache), **env}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], env=env, **pipes)


def draw(cache, **options):
    return start(cache, **options).communicate()[0]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return str(int(draw(tmp_path_factory.mktemp("cache")))) + "\n"


def test_two_processes_build_at_once_and_a_damaged_build_is_replaced(tmp_path, expected):
    cache = tmp_path / "caché with spaces"
    assert [p.communicate()[0] for p in [start(cache), start(cache)]] == [expected] * 2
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
