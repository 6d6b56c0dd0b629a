"""`workbench watch -- COMMAND` reaches the Python that a command starts, and disturbs nothing."""

import ast
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest

from tests.support import wait_until
from workbench.core.errors import InputError
from workbench.watching.commands import python_options, require_command
from workbench.watching.processes.inheritance import HOOK

PYTHON = sys.executable


@pytest.fixture
def write(tmp_path):
    def write(name, source):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        (tmp_path / name).chmod(0o755 if name.endswith(".sh") else 0o644)
        return f"./{name}" if name.endswith(".sh") else name

    return write


@pytest.fixture
def run(tmp_path):
    def run(*command, **variables):
        options = {"text": True, "capture_output": True, "timeout": 300}
        return subprocess.run(command, cwd=tmp_path, env=os.environ | variables, **options)

    return run


@pytest.fixture
def watch(tmp_path, run):
    def watch(*arguments, **variables):
        path = tmp_path / "report.json"
        path.unlink(missing_ok=True)
        done = run(PYTHON, "-m", "workbench", "watch", "--json", path, *arguments, **variables)
        done.report = json.loads(path.read_text()) if path.exists() else None
        findings = done.report["findings"] if done.report else []
        done.found = [(found["code"], found["where"]["line"]) for found in findings]
        return done

    return watch


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The interpreter of an environment in which nothing is installed."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return str(folder / "bin" / "python")


LOOK = """
    import importlib.util, os, sys
    print(sys.path, sys.argv, sys.flags, sorted(os.environ.items()))
    print(importlib.util.find_spec("click"), sys.modules["sitecustomize"].__file__)
    import workbench
    print(workbench.own)
"""


@pytest.mark.parametrize("ending", ["exec", ""])
def test_a_wrapped_script_sees_what_it_would_unwatched(write, run, watch, bare, ending):
    write("site/sitecustomize.py", "print('customised')")
    write("src/workbench.py", "own = 'not ours'")
    wrapper = f"""
        #!/bin/sh
        unset _
        export PYTHONPATH=/before:$PYTHONPATH:$PWD/site
        {bare} -c 'import a_probe_that_fails' 2> /dev/null
        {ending} {bare} "$@"
    """
    command = write("lab.sh", wrapper), write("src/look.py", LOOK), "--json", "x"
    plain = run(*command, PYTHONPATH="/given")
    done = watch("--", "env", "PYTHONPATH=/given", *command)
    assert (plain.returncode, done.returncode, done.found) == (0, 3, []), done.stderr
    assert done.stdout == plain.stdout


@pytest.mark.parametrize("other_release", [False, True])
def test_log_and_watch_work_where_ours_is_not_installed(write, watch, bare, runs, other_release):
    if other_release:
        write("src/workbench/__init__.py", "from workbench.watching.api import log, watch")
        write("src/workbench/watching/api.py", "log = watch = None")
    source = "import workbench\nwith workbench.watch(): workbench.log({'a': 2}, 7)\n{}['key']"
    command = f"{bare} {write('src/train.py', source)} --token hunter2hunter2; exit $?"
    done = watch("--", "env", "PYTHONPATH=", "sh", "-c", command)
    assert done.report["data"]["series"]["a"]["last_step"] == 7
    assert (done.report["target"], done.found) == ("src/train.py", [("script.error", 3)])
    (folder,) = runs.iterdir()
    versions = json.loads((folder / "manifest.json").read_text())["versions"]
    assert list(versions) == ["workbench", "python"]
    assert not [path for path in folder.iterdir() if b"hunter2" in path.read_bytes()]


def test_a_python_that_does_not_train_loads_nothing_of_the_watcher(run, watch, bare):
    look = f"{bare} -c 'import sys; print(*sys.modules)'; true"
    loaded = set(watch("--", "sh", "-c", look).stdout.split())
    more = {name.partition(".")[0] for name in loaded - set(run("sh", "-c", look).stdout.split())}
    assert more <= {"_workbench_processes", "__future__", "_posixsubprocess", "atexit"}


@pytest.mark.parametrize(
    ("ending", "line"),
    [("{}['key']", 2), ("exit(3)", 2), ("raise SystemExit(3)", None), ("C._exit(3)", None)],
)
def test_code_that_is_given_with_c_fails_once(watch, ending, line):
    done = watch("--", PYTHON, "-c", f"import ctypes; C = ctypes.CDLL(None)\n{ending}")
    assert (done.returncode, done.found) == (1, [("script.error", line)])


def test_an_exit_that_is_caught_is_no_failure(write, watch):
    script = write("train.py", "import sys\ntry: sys.exit(2)\nexcept SystemExit: pass")
    assert watch("--", script).found == []


@pytest.mark.parametrize(
    ("command", "says"),
    [
        (["--", "no-such-program"], "no-such-program was not found"),
        (["--", "./plain.sh"], "is not executable"),
        (["--", "sh", "-c", "exit 5"], "no Python that could be watched and ended with status 5"),
        (["--", "sh", "-c", f"PYTHONPATH=/x {PYTHON} -c pass"], "replaces that variable"),
        (["--", PYTHON, "-uI", "-c", "pass"], "With -I, Python skips"),
        (["--", "./old.sh"], "is Python 3.8.1, so it was not watched"),
        (["sh", "plain.sh"], "Put -- first"),
    ],
)
def test_a_command_that_cannot_be_watched_gets_one_message(tmp_path, write, watch, command, says):
    (tmp_path / "plain.sh").write_text("#!/bin/sh")
    old = "import sys; sys.version_info = 3, 8, 1; import sitecustomize"
    write("old.sh", f"#!/bin/sh\n{PYTHON} -S -c '{old}' 2> /dev/null")
    done = watch(*command)
    assert (done.returncode, says in done.stderr) == (2, True), done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert not (tmp_path / "runs").exists()


def test_the_hook_has_no_syntax_that_an_old_python_lacks():
    ast.parse(Path(HOOK, "sitecustomize.py").read_text(), feature_version=(3, 4))


@pytest.mark.parametrize(
    ("arguments", "read"),
    [
        ("-u -X importtime -Wignore train.py -I", ("u", "", "train.py")),
        ("-Em pkg.train -S", ("E", "-m", "pkg.train")),
        ("-cpass", ("", "-c", "pass")),
    ],
)
def test_pythons_own_options_are_told_from_the_scripts(arguments, read):
    assert python_options(arguments.split()) == read


def test_a_run_is_named_after_what_the_command_trains():
    def subject(command):
        return require_command(["--", *shlex.split(command)]).subject

    assert subject(f"{PYTHON} -m torch.distributed.run --nnodes 1 -m my.train") == "my.train"
    assert subject("env CONFIG=a.py sh -c 'cd src && python train.py'") == "train.py"
    assert subject("sh run.sh") == "sh"
    with pytest.raises(InputError, match="put `env` before it"):
        subject("SEED=1 python train.py")


@pytest.mark.parametrize(("number", "said"), [(signal.SIGINT, "saved\n"), (signal.SIGTERM, "")])
def test_a_signal_passes_through_a_shell_once(tmp_path, write, number, said):
    source = """
        import pathlib, time, workbench
        try:
            workbench.log({"a": 1})
            pathlib.Path("ready").touch()
            time.sleep(100)
        finally:
            time.sleep(0.6)
            print("saved")
    """
    command = ["--", "sh", "-c", f"{PYTHON} {write('train.py', source)}; echo next"]
    process = subprocess.Popen(
        [PYTHON, "-m", "workbench", "watch", "--json", "report.json", *command],
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        stdout=subprocess.PIPE,
        text=True,
    )
    wait_until((tmp_path / "ready").exists)
    process.send_signal(number)
    assert (process.communicate(timeout=60)[0], process.returncode) == (said, 128 + number)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["findings"], report["data"]["state"]) == ([], "interrupted")


TRAIN = """
    import torch
    def train(fault="", steps=10):
        critic, spare = torch.nn.Linear(4, 1), torch.nn.Linear(2, 2).requires_grad_(fault == "idle")
        optimiser = torch.optim.SGD([*critic.parameters(), *spare.parameters()], 0.01)
        for step in range(steps):
            targets = torch.randn(8 if fault == "broadcast" else (8, 1))
            optimiser.zero_grad()
            (critic(torch.randn(8, 4)) - targets).pow(2).mean().backward()
            optimiser.step()
"""
BROADCAST, IDLE = ("shape.broadcast", 8), ("grad.missing", 9)


def test_a_native_library_that_exits_leaves_the_whole_report(write, run, watch):
    write("kit.c", "#include <unistd.h>\nvoid close_app(void) { _exit(0); }")
    assert run(shutil.which("cc"), "-shared", "-fPIC", "kit.c", "-o", "kit.so").returncode == 0
    write("learner.py", TRAIN)
    source = "import ctypes, learner; learner.train('idle'); ctypes.CDLL('./kit.so').close_app()"
    command = "uv", "run", "--offline", "--no-project", "--python", PYTHON, write("a.py", source)
    done = watch("--", PYTHON, "-m", *command, UV_NO_CACHE="1")
    assert (done.returncode, done.found, done.report["data"]["steps"]) == (1, [IDLE], 10)
    assert "at any of 10 optimiser steps" in done.report["findings"][0]["message"]


def test_a_launchers_ranks_make_one_report_and_it_adds_no_finding(write, watch):
    write("learner.py", TRAIN)
    source = """
        import os, learner, torch
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(int(os.environ["RANK"]))
        learner.train("broadcast")
        torch.distributed.barrier()
        assert os.environ["RANK"] == "0"
    """
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        where = "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"
    done = watch("--", PYTHON, *launcher, *where, write("a.py", source), GLOO_SOCKET_IFNAME="lo")
    assert done.found == [BROADCAST, ("script.error", 6), ("rank.diverged", 9)], done.stderr
    assert [found["evidence"]["ranks"] for found in done.report["findings"][:2]] == [[0, 1], [1]]


def test_hydras_jobs_are_checked_one_after_another(write, watch):
    write("learner.py", TRAIN)
    source = """
        import hydra, learner
        @hydra.main(version_base=None)
        def main(config):
            learner.train(config.fault, 30)
            assert config.fault != "fails"
        main()
    """
    done = watch(write("a.py", source), "--multirun", "+fault=a,b,broadcast,fails")
    assert done.found == [BROADCAST, ("script.error", 5)], done.stderr
    assert done.report["data"]["steps"] == 120
    assert done.report["findings"][0]["message"].startswith("Process 2 (+fault=broadcast): ")


def test_rays_workers_are_followed_until_they_are_killed(tmp_path, write, watch):
    write("learner.py", TRAIN)
    source = """
        import ray, tempfile
        @ray.remote
        class Learner:
            def train(self):
                import learner
                learner.train("idle")
        with tempfile.TemporaryDirectory() as folder:
            ray.init("local", num_cpus=1, num_gpus=0, resources={"TPU": 0}, _temp_dir=folder,
                     include_dashboard=False, object_store_memory=80_000_000)
            actor = Learner.remote()
            ray.get(actor.train.remote())
            ray.kill(actor)
            ray.shutdown()
    """
    # Without this file Ray asks the clouds' metadata servers, even with its statistics off. As a
    # single machine it takes the loopback address, and does not look for its own.
    write("ray_bootstrap_config.yaml", "max_workers: 0")
    offline = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0"}
    offline |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "TMPDIR": "/tmp"}
    done = watch(write("a.py", source), **offline)
    assert done.found == [IDLE], done.stderr
    assert [each["name"] for each in done.report["data"]["processes"]] == ["a Ray worker"]
