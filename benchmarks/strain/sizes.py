"""Every command at ten times its usual size, and every limit from both sides. Linux only.

    python -m benchmarks.strain.sizes [PATTERN]

Names start with `past`, `largest`, `file` or `tenfold`. Each process has a cap on its memory.
"""

import json
import re
import resource
import shutil
import signal
import zipfile
from functools import partial

import numpy as np
import param

from benchmarks.strain.common import (
    SMALL,
    require_refusal,
    require_works,
    run_cases,
    train_arguments,
)
from tests.forked import run
from workbench.auditing.settings import AuditSettings
from workbench.inspecting.settings import EnvSettings, InspectSettings
from workbench.learn.presets import PRESETS
from workbench.samplers.catalogue import example_source
from workbench.timing.settings import TimingSettings

MEMORY_BYTES = 2_000_000_000
REFUSAL_SECONDS = 5
WORK_SECONDS = 6
_BRIEF = SMALL["cartpole"] | {"total_steps": 256, "eval_steps": 20}
_STARTS = SMALL | {
    "tag-grid": _BRIEF,
    "tag-continuous": _BRIEF | {"runners": 4, "taggers": 2},
    "own": _BRIEF | {"env": "CartPole-v1"},
    "pendulum-sac": SMALL["wall-sac"] | {"total_steps": 32, "num_envs": 1, "eval_episodes": 1},
}
# Names, durations and counts of repetitions, none of which takes memory.
_NO_SIZE = re.compile(
    r".* (seed|layout|\w+_action|ppo_seeds|threads|total_steps|eval_steps|epochs|minibatches|draws"
    r"|rounds|\w+_(every|period|span|length)|updates_per_step|max_episode_steps|max_megabytes)"
)


def capped(arguments, folder, cpu_seconds=600, memory=MEMORY_BYTES):
    limits = {resource.RLIMIT_DATA: memory, resource.RLIMIT_CPU: cpu_seconds}
    return run(*arguments, cwd=folder, limits=limits, seconds=10 * cpu_seconds + 60)


def numeric_settings():
    """A name, a field, and a function from its value to a command. Each bound comes once."""
    seen = set()
    for preset, start in _STARTS.items():
        for name, field in PRESETS[preset].fields().items():
            if isinstance(field, param.Number):
                key = PRESETS[preset].learner, name, field.bounds
                if key not in seen or name in ("num_envs", "taggers"):
                    seen.add(key)
                    yield f"{preset} {name}", field, partial(_training, preset, start, name)
    for words, kind in (
        (["audit", "workbench", "--draws=100000"], AuditSettings),
        (["check-env", "cartpole", "--steps=50"], EnvSettings),
        (["inspect", __file__], InspectSettings),
        (["bench", "--set=ppo_seeds=0", "--set=rounds=3"], TimingSettings),
    ):
        for name, field in kind.fields().items():
            if isinstance(field, param.Number) and (name, words[0]) != ("seed", "inspect"):
                flag = f"--set={name}" if words[0] == "bench" else f"--{name.replace('_', '-')}"
                yield f"{words[0]} {name}", field, partial(_flagged, words, flag)


def _training(preset, start, name, value):
    changes = {"total_steps": 64 if "sac" in preset else 1, name: value}
    if preset == "rbc-small" and name == "episode_steps":
        changes["rollout_steps"] = value  # They must be equal.
    return train_arguments(preset, **start | changes)


def _flagged(words, flag, value):
    return [*words, f"{flag}={value}"]


def just_past(field):
    low, high = field.bounds
    if isinstance(field, param.Integer):
        return [(low - 1, f"{low:,} to"), (high + 1, f"to {high:,}")]
    below, above = np.nextafter(low, -np.inf), np.nextafter(high, np.inf)
    return [(below, f"{low:g} to"), (above, f"to {high:g}")]


def past_the_bounds(field, command, folder):
    for value, bound in just_past(field):
        assert bound in require_refusal(capped(command(value), folder, REFUSAL_SECONDS), "")
        assert not list(folder.iterdir())


def largest_accepted(most, command, folder):
    """Down from the bound, a third at a time. A refusal must name its reason."""
    value, why = most, ""
    while (done := capped(command(value), folder, WORK_SECONDS)).returncode == 2:
        why = require_refusal(done, "")
        assert "Memory ran out" not in why, f"at {value:,}: {why}"
        assert value > 1, why
        value = value * 2 // 3
    # The system sends this signal at the cap on time. A worker that meets it counts as crashed.
    require_works(done, [0, 1, -signal.SIGKILL])
    assert "Memory" not in done.stdout, done.stdout  # as a finding against a built-in
    return f"{value:,} {'still works at the cap' if done.returncode < 0 else 'works'}. {why}"


def both_sides(write, limit, named, folder):
    """`write` makes an input of the given size, and returns the command."""
    require_refusal(capped(write(folder, limit + 1), folder, REFUSAL_SECONDS), named)
    done = capped(write(folder, limit), folder, 30)
    if done.returncode == 2:
        return f"at the limit: {require_refusal(done, '')}"
    require_works(done, [0, 1, -signal.SIGKILL])
    return "still works at the cap" if done.returncode < 0 else f"works in {done.seconds:.1f} s"


def _text(name, make, *command):
    def write(folder, size):
        (folder / name).write_text(make(size))
        return command or ["inspect", name]

    return write


def _sparse(name, head, command="inspect"):
    """The holes take no room on the disk."""

    def write(folder, size):
        with (folder / name).open("wb") as file:
            file.write(head)
            file.truncate(size)
        return [command, name]

    return write


def _arrays(make, *command):
    def write(folder, size):
        np.savez_compressed(folder / "arrays.npz", **make(size))
        return command or ["inspect", "arrays.npz"]

    return write


def _many_files(folder, count):
    shutil.rmtree(folder / "logs", ignore_errors=True)
    (folder / "logs").mkdir()
    for number in range(count - 1):
        (folder / f"logs/{number}.png").touch()
    (folder / "logs/progress.csv").write_text("step,loss\n1,2\n2,1\n")
    return ["inspect", "logs"]


def _unpacking(folder, size):
    with (
        zipfile.ZipFile(
            folder / "draws.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as archive,
        archive.open("actions.npy", "w") as member,
    ):
        header = {"descr": "|u1", "fortran_order": False, "shape": (size - 128,)}
        np.lib.format.write_array_header_1_0(member, header)
        for start in range(128, size, 1 << 24):
            member.write(bytes(min(1 << 24, size - start)))
    return ["audit", "draws.npz"]


def _many_runs(folder, count):
    if not (folder / "one").exists():
        require_works(run(*train_arguments("cartpole"), "--runs=one", cwd=folder))
    shutil.rmtree(folder / "many", ignore_errors=True)
    for number in range(count):
        shutil.copytree(next((folder / "one").iterdir()), folder / f"many/{number}")
    return ["compare", "one", "many", "--html=page.html"]


def long_rollout(folder):
    """Past its limit the arrays are still inspected, and the report says what was left out."""
    write = _arrays(
        lambda n: dict.fromkeys(("rewards", "returns", "dones"), np.zeros((n, 1), np.float32))
    )
    past = require_works(capped(write(folder, 20_000_001), folder, REFUSAL_SECONDS)).stdout
    assert re.search(r"(?s)limit of 20,000,000.*Verdict: inconclusive", past), past
    done = require_works(capped(write(folder, 20_000_000), folder, 30), [0, 2, -signal.SIGKILL])
    assert "over the limit" not in done.stdout
    return f"at the limit: status {done.returncode}. {done.stderr.strip()}"


def _transitions(**extras):
    rows = {"observations": np.eye(4), "next_observations": np.eye(4), "actions": np.arange(4)}
    return rows | {"rewards": np.ones(4), "terminated": np.ones(4, bool)} | extras


def _nested(levels):
    """Below the record itself."""
    return '{"a":' * (levels + 1) + "1" + "}" * (levels + 1) + "\n"


def _report(size):
    report = {"format": 1, "command": "audit", "target": "", "device": "cpu", "verdict": "pass"}
    return json.dumps(
        report | {"findings": [], "checked": [], "not_checked": [], "data": {}}
    ).ljust(size)


_ROWS = b"action,p0,p1\n" + b"0,0.5,0.5\n" * 100_000
_LEARN = "train", "offline-dqn", "--set=dataset=arrays.npz", "--set=total_steps=1"
_TINY_TOML = "total_steps = 1\neval_episodes = 1\n#"
# What writes it, the limit as the docs state it, and how the refusal must name that.
FILES = {
    "settings": (_text("a.toml", _TINY_TOML.ljust, "train", "a.toml"), 100_000, "100,000"),
    "saved report": (_text("a.json", _report, "report", "a.json"), 16_000_000, "16,000,000"),
    "kernel source": (
        _text("a.cu", example_source().ljust, "audit", "a.cu:sample", "--draws=9999"),
        1_000_000,
        "1,000,000",
    ),
    "binary file": (_sparse("a.bin", b"\x00\x00\x80\x3f"), 256 * 10**9, "256,000,000,000"),
    "text file": (_sparse("a.csv", _ROWS), 256_000_000, "256,000,000"),
    "draws as CSV": (_sparse("a.csv", _ROWS, "audit"), 200_000_000, "200,000,000"),
    "draws unpacked": (_unpacking, 10**9, "1,000,000,000"),
    "nesting": (_text("a.jsonl", lambda n: 2 * _nested(n)), 64, "64"),
    "columns": (
        _text(
            "a.csv", lambda n: ",".join(f"c{i}" for i in range(n)) + "\n" + "1," * (n - 1) + "1\n"
        ),
        20_000,
        "20,000",
    ),
    "arrays": (_arrays(lambda n: {f"a{i}": np.ones(1) for i in range(n)}), 20_000, "20,000"),
    "files in a folder": (_many_files, 20_000, "20,000"),
    "values from gdb": (
        _text("a.txt", "$1 = {{0 <repeats {} times>}}\n".format),
        2 * 10**6,
        "2,000,000",
    ),
    "actions of a dataset": (
        _arrays(lambda n: _transitions(action_count=n), *_LEARN),
        65_536,
        "65,536",
    ),
    "metrics of a dataset": (
        _arrays(lambda n: _transitions(**{f"metrics/{i}": np.ones(4) for i in range(n)}), *_LEARN),
        32,
        "32",
    ),
    "runs on a side": (_many_runs, 100, "100"),
    "actions of a sampler": (
        lambda _, n: ["audit", "workbench", f"--shape=1,2,{n}", "--draws=9999"],
        65_536,
        "65,536",
    ),
}


def tenfold(arguments, folder, memory=MEMORY_BYTES):
    done = require_works(capped(arguments, folder, memory=memory))
    return f"{done.seconds:.1f} s of CPU time, {done.peak_bytes / 1e6:,.0f} MB"


def tenfold_run(folder):
    """Then each command that reads a run."""
    said = [tenfold(["train", "cartpole", "--set=total_steps=4000000", "--runs=runs"], folder)]
    (made,) = (folder / "runs").iterdir()
    for command in (["report", made, "--csv=a.csv", "--out=a.html"], ["inspect", made]):
        said.append(f"{command[0]} {tenfold(command, folder)}")
    return "; ".join(said)


def tenfold_watch(folder):
    script = (
        "import torch, workbench\n"
        "net = torch.nn.Linear(4, 1)\n"
        "optimiser = torch.optim.SGD(net.parameters(), lr=0.001)\n"
        "for step in range(50_000):\n"
        "    loss = (net(torch.randn(32, 4)) - torch.randn(32, 1)).pow(2).mean()\n"
        "    optimiser.zero_grad(); loss.backward(); optimiser.step()\n"
        "    workbench.log({'loss': loss.item()})\n"
    )
    (folder / "long.py").write_text(script)
    return tenfold(["watch", "--html=a.html", "long.py"], folder)


def _wider(preset, name):
    return ["train", preset, f"--set={name}={10 * getattr(PRESETS[preset](), name)}"]


_TENFOLD = {
    **{preset: _wider(preset, "num_envs") for preset in ("cartpole", "tag-grid", "rbc-small")},
    "wall-sac": _wider("wall-sac", "num_envs") + _wider("wall-sac", "buffer_size")[2:],
    "catch-offline": _wider("catch-offline", "episodes"),
    "audit": ["audit", "workbench", "--seconds=100"],
    "check-env": ["check-env", "cartpole", "--steps=30000", "--num-envs=640"],
}
_BENCH = ["bench", "--set=ppo_seeds=0", "--set=rounds=3", f"--set=max_elements={10 << 22}"]
_SETTINGS = list(numeric_settings())
CASES = {
    **{f"past {name}": partial(past_the_bounds, field, make) for name, field, make in _SETTINGS},
    **{
        f"largest {name}": partial(largest_accepted, field.bounds[1], make)
        for name, field, make in _SETTINGS
        if isinstance(field, param.Integer) and not _NO_SIZE.fullmatch(name)
    },
    "largest audit shape": partial(
        largest_accepted, 10**9, lambda n: ["audit", "workbench", f"--shape={n},1,4", "--draws=9"]
    ),
    **{f"file {name}": partial(both_sides, *case) for name, case in FILES.items()},
    "file steps of a rollout": long_rollout,
    **{f"tenfold {name}": partial(tenfold, arguments) for name, arguments in _TENFOLD.items()},
    "tenfold bench": partial(tenfold, _BENCH, memory=4 * MEMORY_BYTES),
    "tenfold steps": tenfold_run,
    "tenfold watch": tenfold_watch,
    "tenfold compare": lambda folder: tenfold(_many_runs(folder, 50), folder),
}

if __name__ == "__main__":
    run_cases(CASES, __doc__)
