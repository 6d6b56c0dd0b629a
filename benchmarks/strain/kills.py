"""Kills the trainer, a worker, the server and a watched script with SIGKILL, at random moments.

    python -m benchmarks.strain.kills [--kills 100] [--seed 0] [--only trainer]

The seed decides the victims and the delays; where a delay ends also depends on the machine.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from urllib.parse import urlencode

import torch

import workbench
from benchmarks.strain.common import SMALL, require_works, train_arguments
from tests.forked import Command, family_of, run
from tests.support import lives, wait_until
from tests.views.client import HOST, Client
from tests.views.harness import Server
from workbench.core.scratch import GRACE_SECONDS, ScratchFolder
from workbench.engine.pool import Engine
from workbench.learn.presets import settings_from
from workbench.runs.follower import RunFollower

SHARES = {"trainer": 10, "worker": 4, "server": 3, "watch": 3}
SCRIPT = """
import itertools, torch, workbench
net = torch.nn.Linear(4, 1)
optimiser = torch.optim.SGD(net.parameters(), lr=0.01)
for step in itertools.count():
    loss = net(torch.randn(8, 4)).pow(2).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    workbench.log({"counted": step}, step)
"""


class Ordeal:
    """Each of `trainer`, `worker`, `server` and `watch` kills once, and checks what is left."""

    def __init__(self, folder, seed):
        self.folder, self.runs, self.temporary = folder, folder / "runs", folder / "tmp"
        self.temporary.mkdir()
        self.env = {"WORKBENCH_RUNS": str(self.runs), "TMPDIR": str(self.temporary)}
        self.random, self.counts = random.Random(seed), Counter()
        self._references, self._checked, self._engine = {}, set(), None

    def trainer(self, preset):
        """One in five has no kernels yet, and may be killed while it builds them."""
        env, seconds = dict(self.env), self._reference(preset)[1]
        if cold := self.random.random() < 0.2:
            env["WORKBENCH_CACHE"] = tempfile.mkdtemp(dir=self.folder)
        while True:
            command = Command(*train_arguments(preset), cwd=self.folder, env=env)
            self._await_moment(3 if cold else seconds, lambda: command.alive)  # noqa: B023
            family = family_of(command.pid)
            command.send_signal(signal.SIGKILL)
            if (done := command.wait()).returncode == -signal.SIGKILL:
                break
            require_works(done)  # It finished first, so this does not count.
            self._checked.update(self._new_runs())
        self._after_kill(family)
        if not self._new_runs():
            self.counts["before there was a run folder"] += 1
            require_works(run(*train_arguments(preset), cwd=self.folder, env=env))
        self._check_training(preset, env)

    def worker(self, preset):
        """The page's job must go on by itself."""
        seconds = self._reference(preset)[1]
        self._engine = self._engine or Engine(workers=1)
        while True:
            job = self._engine.submit(settings_from({"preset": preset} | SMALL[preset]))
            job.run()
            wait_until(self._new_runs)
            self._await_moment(seconds, lambda: job.status.state != "finished")  # noqa: B023
            if job.status.state != "finished":
                break
            job.close()
            self._checked.update(self._new_runs())
        (pid,) = self._engine.worker_pids
        family = family_of(pid)
        os.kill(pid, signal.SIGKILL)
        self._after_kill(family)
        wait_until(lambda: job.status.state in ("finished", "failed"))
        assert job.status.state == "finished", job.status.problem
        job.close()
        self._check_training(preset, self.env)

    def server(self, preset):
        seconds = self._reference(preset)[1]
        server = Server("workbench", self.temporary, "--runs", str(self.runs))

        async def start_and_kill():
            query = urlencode({"view": "training", "preset": preset} | SMALL[preset])
            client = await Client.open(f"{server.url}?{query}", headers=HOST)
            await client.until(lambda: f"0 of {SMALL[preset]['total_steps']:,}" in client.status)
            client.press("Run")
            await asyncio.to_thread(wait_until, self._new_runs)
            await asyncio.to_thread(self._await_moment, seconds, lambda: True)
            family = family_of(server.process.pid)
            server.process.kill()
            client.close()
            return family

        try:
            self._after_kill(asyncio.run(start_and_kill()))
        finally:
            server.stop()
        self._check_training(preset, self.env)

    def watch(self, preset=None):
        """The supervisor, or the script under it."""
        (self.folder / "script.py").write_text(SCRIPT)
        command = Command("watch", "script.py", cwd=self.folder, env=self.env)
        (folder,) = wait_until(self._new_runs)
        if self.random.random() < 0.75:
            wait_until((folder / "metrics.jsonl").read_bytes)
        self._await_moment(2, lambda: True)
        family = family_of(command.pid)
        scripts = [process for process in family if process.cmdline()[1:] == ["script.py"]]
        victim = self.random.choice([family[0], *scripts[:1]])
        victim.kill()
        require_works(command.wait(), [-signal.SIGKILL if victim is family[0] else 1])
        self._after_kill(family)
        self._require_opens(folder)
        counted = [line["counted"] for line in metrics_of(folder) if "counted" in line]
        assert counted == list(range(len(counted)))
        self._checked.add(folder)

    def require_no_litter(self):
        """Once the grace is over, the next command removes what the killed ones left."""
        past = time.time() - GRACE_SECONDS
        for path in (*self.temporary.glob("workbench-*"), *self.runs.glob(".*")):
            os.utime(path, (past, past))
        code = f"from {ScratchFolder.__module__} import ScratchFolder as S; S('next').cleanup()"
        for arguments in (["-c", code], train_arguments("cartpole", total_steps=1)):
            require_works(run(*arguments, cwd=self.folder, env=self.env))
        litter = [*self.temporary.glob("workbench-*"), *self.temporary.glob("cc*")]
        assert not (litter := [*litter, *self.runs.glob(".*")]), f"left behind: {litter}"

    def close(self):
        if self._engine:
            self._engine.close()

    def forget_new_runs(self):
        self._checked.update(self._new_runs())

    def _new_runs(self):
        return [folder for folder in self.runs.glob("[!.]*") if folder not in self._checked]

    def _reference(self, preset):
        """A run that was left alone, and the seconds that it takes once its kernels are built."""
        if preset not in self._references:
            for attempt in ("first", "second"):
                root, start = self.folder / f"{preset}-{attempt}", time.monotonic()
                require_works(run(*train_arguments(preset), "--runs", root, cwd=self.folder))
            self._references[preset] = next(root.iterdir()), time.monotonic() - start
        return self._references[preset]

    def _await_moment(self, seconds, alive):
        """Every second time, it then waits up to a second to catch a file being written."""
        time.sleep(self.random.uniform(0, seconds))
        deadline = time.monotonic() + self.random.randrange(2)
        folders = self._new_runs()
        while time.monotonic() < deadline and alive() and not partials(folders):
            folders = folders or self._new_runs()

    def _after_kill(self, family):
        wait_until(lambda: not any(map(lives, family)), seconds=60)
        self.counts["inside a write"] += bool(partials(self._new_runs()))

    def _require_opens(self, folder):
        follower = RunFollower(folder)
        while follower.poll():
            pass
        assert not follower.damaged_lines
        assert follower.status.get("state") != "running"
        for document in folder.glob("*.json"):
            json.loads(document.read_text())
        arguments = "report", folder, "--out", "page.html", "--json", "-"
        report = json.loads(require_works(run(*arguments, cwd=self.folder), [0, 1, 3]).stdout)
        assert report["data"].get("state") != "running"
        require_works(run("inspect", folder, cwd=self.folder), [0, 1])
        self.counts["run folders opened"] += 1

    def _check_training(self, preset, env):
        reference = self._reference(preset)[0]
        for folder in self._new_runs():
            self._checked.add(folder)
            self._require_opens(folder)
            if RunFollower(folder).status.get("state") != "finished":
                saved = (folder / "checkpoint.pt").exists()
                step = torch.load(folder / "checkpoint.pt")["agent"]["step"] if saved else 0
                require_works(run("train", "--resume", folder, cwd=self.folder, env=env))
                assert RunFollower(folder).manifest["resumes"][-1]["step"] == step
                self.counts["resumed by the command"] += 1
            require_same_run(folder, reference)


def metrics_of(folder):
    *whole, _ = (folder / "metrics.jsonl").read_text().split("\n")
    return [json.loads(line) | {"steps_per_second": 0} for line in whole]


def require_same_run(folder, reference):
    assert metrics_of(folder) == metrics_of(reference), "the metrics differ"
    ours, theirs = (workbench.load_policy(each).state_dict() for each in (folder, reference))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs), "the weights differ"
    assert sorted(os.listdir(folder)) == sorted(os.listdir(reference)), os.listdir(folder)  # noqa: PTH208
    found, expected = ((each / "findings.jsonl").read_text() for each in (folder, reference))
    assert found == expected, f"the findings differ: {found}"
    assert RunFollower(folder).status["state"] == "finished"


def partials(folders):
    return [path for folder in folders for path in folder.glob(".*.partial")]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=SHARES)
    asked, failed = parser.parse_args(), 0
    turns = [name for name, share in SHARES.items() for _ in range(share)]
    random.Random(asked.seed).shuffle(turns)
    with tempfile.TemporaryDirectory(prefix="strain-") as folder:
        ordeal, killed = Ordeal(Path(folder), asked.seed), Counter()
        os.environ.update(ordeal.env)
        try:
            for number in range(asked.kills):
                victim = asked.only or turns[number % len(turns)]
                preset = list(SMALL)[killed[victim] % len(SMALL)]
                killed[victim] += 1
                try:
                    getattr(ordeal, victim)(preset)
                    outcome = "ok"
                except Exception:
                    failed, outcome = failed + 1, f"FAILED\n{traceback.format_exc(-2)}"
                    ordeal.forget_new_runs()
                subject = "a script" if victim == "watch" else preset
                print(f"{number + 1:3} {victim}, {subject}: {outcome}", flush=True)
        finally:
            ordeal.close()
        print(f"{failed} of {asked.kills} kills failed.", dict(killed), dict(ordeal.counts))
        ordeal.require_no_litter()
    sys.exit(int(failed > 0))


if __name__ == "__main__":
    main()
