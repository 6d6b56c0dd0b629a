"""Full and read-only disks, damaged caches, missing compilers, and odd paths. Linux only.

    python -m benchmarks.strain.machine [PATTERN]

The disks are small tmpfs mounts in a private namespace (`unshare`), so no real one is filled.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import workbench
from benchmarks.strain.common import (
    SMALL,
    require_refusal,
    require_works,
    run_cases,
    train_arguments,
)
from benchmarks.strain.kills import partials, require_same_run
from tests.forked import Command, Done, run
from workbench.samplers.catalogue import example_source

FULL = "No space left on device|is full|free space"
ODD = "l'été à 東京 [1] $x"
PAGE = 4096
SCRIPT = Path(__file__).parents[2] / "examples/faults/nan_forward.py"
DRAW = "import torch, workbench; print(workbench.Sampler(0, 'cpu').sample(torch.ones(9, 4) / 4))"
AUDIT = ("audit", "kernel.cu:sample", "--device=cpu", "--draws=20000", "--shape=8,16,4")
TINY = train_arguments("cartpole", total_steps=128)
_INSIDE = "STRAIN_NAMESPACE"


class Disk:
    def __init__(self, path):
        self.path, self._ballast = path, path / "ballast"

    def leave(self, free=None):
        """So many bytes free, or all."""
        self._ballast.unlink(missing_ok=True)
        if free is not None:
            self._ballast.write_bytes(bytes(max(0, shutil.disk_usage(self.path).free - free)))

    def make_read_only(self):
        subprocess.run(["mount", "-o", "remount,ro,bind", self.path], check=True)


@contextmanager
def disk_in(folder, options="size=4m"):
    (path := folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", path], check=True)
    try:
        yield Disk(path)
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def fresh(*arguments, cwd, env=None, before=(), **streams):
    """In a new interpreter, for what is decided as one starts."""
    variables = {k: str(v) for k, v in (os.environ | (env or {})).items() if v is not None}
    module = [] if arguments[0] == "-c" else ["-m", "workbench"]
    done = subprocess.run(
        [*before, sys.executable, *module, *arguments],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
        cwd=cwd,
        env=variables,
        encoding="utf-8",
        errors="surrogateescape",
        timeout=600,
    )
    return Done(done.returncode, done.stdout or "", done.stderr, 0, 0)


def full_while_training(preset, folder):
    """With ever more room, until the run fits. Whatever was refused then resumes."""
    require_works(run(*train_arguments(preset), "--runs=whole", cwd=folder))
    (whole,), refused, free = (folder / "whole").iterdir(), 0, 0
    with disk_in(folder) as disk:
        while True:
            disk.leave(free)
            done = run(*train_arguments(preset), "--runs", disk.path / "runs", cwd=folder)
            if done.returncode == 0:
                return f"refused at {refused} sizes, and fits in {free // 1024} kB"
            require_refusal(done, FULL)
            disk.leave()
            for stopped in disk.path.glob("runs/*"):
                assert "--resume" in done.stderr
                assert not partials([stopped])
                require_works(run("train", "--resume", stopped, cwd=folder))
                require_same_run(stopped, whole)
            shutil.rmtree(disk.path / "runs", ignore_errors=True)
            refused, free = refused + 1, free + PAGE * (1 + free // (2 * PAGE))


def full_while_watching(folder):
    """The fault is still named, unless the run cannot even start."""
    with disk_in(folder) as disk:
        for pages in (0, 2, 3, 5, 8):
            disk.leave(pages * PAGE)
            done = run("watch", "--runs", disk.path / str(pages), SCRIPT, cwd=folder)
            if done.returncode == 2:
                require_refusal(done, FULL)
            else:
                assert "value.nan" in require_works(done, [1]).stderr, done.stderr


def full_for_output(folder):
    require_works(run(*TINY, "--runs=runs", cwd=folder))
    (made,) = (folder / "runs").iterdir()
    with disk_in(folder) as disk:
        (kept := disk.path / "kept").write_text("earlier")
        disk.leave(0)
        for arguments in (
            *(["report", made, flag, kept] for flag in ("--json", "--out", "--csv")),
            ["report", made, "--tensorboard", disk.path / "events"],
            ["compare", made, made, "--html", kept],
            ["inspect", made, "--html", kept],
            ["inspect", made, "--json", "/dev/full"],
        ):
            require_refusal(run(*arguments, cwd=folder), FULL)
            assert kept.read_text() == "earlier"
            assert not partials([disk.path])
    with Path("/dev/full").open("w") as full:
        require_refusal(fresh("inspect", made, cwd=folder, stdout=full), FULL)


def full_for_saving(folder):
    code = """
import numpy as np, workbench
env = workbench.make_env("catch", 4, device="cpu")
dataset = workbench.record_dataset(env, lambda obs: np.zeros(len(obs), int), episodes=4)
agent = workbench.SAC(3, 1, -1, 1, device="cpu")
for save in (dataset.save, agent.save, agent.export):
    try:
        save("kept.npz")
    except workbench.WorkbenchError as error:
        print(error)
"""
    with disk_in(folder) as disk:
        (disk.path / "kept.npz").write_text("earlier")
        disk.leave(0)
        assert require_works(run("-c", code, cwd=disk.path)).stdout.count("No space left") == 3
        assert (disk.path / "kept.npz").read_text() == "earlier"
        assert not partials([disk.path])


def both_kinds_of_kernel(folder, **env):
    (folder / "kernel.cu").write_text(example_source())
    return [run(*arguments, cwd=folder, env=env) for arguments in (TINY, AUDIT)]


def full_cache(folder):
    with disk_in(folder) as disk:
        disk.leave(PAGE)
        for done in both_kinds_of_kernel(folder, WORKBENCH_CACHE=disk.path):
            require_works(done)
        assert not partials([disk.path / "kernels"])


def full_temporary_folder(folder):
    with disk_in(folder) as disk:
        for pages in (1, 4, 40):
            disk.leave(pages * PAGE)
            env = {"WORKBENCH_CACHE": disk.path / "cache", "TMPDIR": disk.path}
            for done in both_kinds_of_kernel(folder, **env):
                if done.returncode:
                    require_refusal(done, FULL)
        (folder / "large").write_bytes(bytes(100 * PAGE))
        with (folder / "large").open() as large:
            require_refusal(fresh("inspect", "-", cwd=folder, env=env, stdin=large), FULL)


def read_only_disk(folder):
    """What is in the cache is used, what is not is built, and runs can be read."""
    with disk_in(folder, "size=100m") as disk:
        env = {"WORKBENCH_CACHE": disk.path, "WORKBENCH_RUNS": disk.path / "runs"}
        for done in both_kinds_of_kernel(folder, **env):
            require_works(done)
        disk.make_read_only()
        (made,) = (disk.path / "runs").iterdir()
        for arguments in (AUDIT, ["-c", DRAW], ["report", made], ["inspect", made]):
            require_works(run(*arguments, cwd=folder, env=env))
        for arguments in (TINY, ["train", "--resume", made], ["watch", SCRIPT]):
            require_refusal(run(*arguments, cwd=folder, env=env), "Read-only file system")


def cache_forbids_programs(folder):
    with disk_in(folder, "size=100m,noexec") as disk:
        for done in both_kinds_of_kernel(folder, WORKBENCH_CACHE=disk.path):
            require_refusal(done, "WORKBENCH_CACHE")


def stranger(folder):
    """A user without a name, a home or privileges, as in many containers."""
    before = ("unshare", "--user", "--map-user=54321", "--map-group=54321")
    env = dict.fromkeys(("HOME", "USER", "LOGNAME", "XDG_CACHE_HOME", "WORKBENCH_CACHE"))
    require_works(fresh(*TINY, "--runs=runs", cwd=folder, env=env, before=before))
    assert [path.name for path in folder.iterdir()] == ["runs"]
    (shut := folder / "shut").mkdir(0)
    require_works(fresh("-c", DRAW, cwd=folder, env={"WORKBENCH_CACHE": shut}, before=before))
    for arguments in ([*TINY, "--runs=shut/runs"], ["report", "shut/run"], ["inspect", "shut/x"]):
        require_refusal(fresh(*arguments, cwd=folder, before=before), "Permission denied")


def damaged_cache(folder):
    cache = folder / "cache"
    for damage in (
        lambda content: content,
        lambda content: content[: len(content) // 2],
        lambda content: content[:-1] + bytes([~content[-1] & 255]) if content else b"",
    ):
        for path in cache.glob("kernels/*"):
            path.write_bytes(damage(path.read_bytes()))
        for done in both_kinds_of_kernel(folder, WORKBENCH_CACHE=cache):
            require_works(done)


def building_at_once(folder):
    (folder / "kernel.cu").write_text(example_source())
    start = partial(Command, cwd=folder, env={"WORKBENCH_CACHE": folder / "cache"})
    commands = [start(*arguments) for arguments in [["-c", DRAW]] * 3 + [AUDIT] * 2]
    printed = [require_works(command.wait()).stdout for command in commands]
    assert len(set(printed[:3])) == 1
    assert not partials([folder / "cache/kernels"])


def broken_compiler(command, folder):
    (folder / "garbage").write_text("#!/bin/sh\necho nonsense > kernel.so\n")
    (folder / "no-program").write_text("\0")
    for name in ("garbage", "no-program"):
        (folder / name).chmod(0o755)
    for done in both_kinds_of_kernel(folder, WORKBENCH_CACHE=folder / "cache", CXX=command):
        require_refusal(done, "CXX")
    assert not list(folder.glob("cache/kernels/*"))


def no_compiler(folder):
    code = "import sys; sys.modules['ziglang'] = None; import workbench.__main__"
    env = {"PATH": "", "CXX": None, "WORKBENCH_CACHE": folder}
    require_refusal(fresh("-c", code, *TINY, cwd=folder, env=env), "pip install ziglang")
    (folder / "kernel.cu").write_text(example_source())
    require_refusal(run(*AUDIT, cwd=folder, env=env), r"g\+\+")


def odd_paths(name, locale, folder):
    """The package, the cache, the runs, the compiler and the user's files all lie under `name`."""
    home = folder / name
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(workbench.__file__).parent, home / "workbench", ignore=ignore)
    shutil.copytree(SCRIPT.parents[2] / "assets", home / "assets")
    (work := home / "my work").mkdir()
    (work / "g++").symlink_to(shutil.which("g++"))
    shutil.copy(SCRIPT, work / f"{name}.py")
    (work / f"{name}.cu").write_text(example_source())
    env = {"PYTHONPATH": home, "TMPDIR": work, "WORKBENCH_CACHE": name, "CXX": work / "g++"}
    start = partial(fresh, cwd=work, env=env | locale)
    require_works(start(*TINY, "--runs", name, "--json", f"{name}.json"))
    made = json.loads((work / f"{name}.json").read_text())["data"]["run"]
    require_works(start("train", "--resume", made, "--set=total_steps=256"))
    require_works(start("report", f"{name}.json", "--out", f"{name}.html"))
    require_works(start("inspect", made))
    require_works(start("audit", f"{name}.cu:sample", *AUDIT[2:]))
    watched = require_works(start("watch", "--html=watched.html", f"{name}.py"), [1]).stderr
    assert "value.nan" in watched
    assert "watch.fault" not in watched, watched


_ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
CASES = {
    **{f"full disk, training {preset}": partial(full_while_training, preset) for preset in SMALL},
    "full disk, watching": full_while_watching,
    "full disk, reports and standard output": full_for_output,
    "full disk, datasets and agents": full_for_saving,
    "full cache": full_cache,
    "full cache and temporary folder": full_temporary_folder,
    "read-only cache and runs": read_only_disk,
    "a cache that forbids programs": cache_forbids_programs,
    "no home, no name, no permission": stranger,
    "damaged cache": damaged_cache,
    "five processes building at once": building_at_once,
    "no compiler": no_compiler,
    **{
        f"CXX={command}": partial(broken_compiler, command)
        for command in ("missing", "false", "true", "./garbage", "./no-program", "'g++", "g++ -bad")
    },
    "odd paths, LANG=C": partial(odd_paths, ODD, {"LANG": "C", "LC_ALL": None}),
    "odd paths, ASCII only": partial(odd_paths, ODD, _ASCII),
}

if __name__ == "__main__":
    if _INSIDE not in os.environ:
        os.environ[_INSIDE] = "1"
        os.execvp("unshare", ["unshare", "--map-root-user", "--mount", *sys.orig_argv])
    run_cases(CASES, __doc__)
