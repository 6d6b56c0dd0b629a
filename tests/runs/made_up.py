"""A small finished run, without training one."""

import math

from workbench.core.findings import Report
from workbench.learn.ppo.settings import TrainSettings
from workbench.runs.writer import RunWriter

HOSTILE = "=1+1</script><img src=x onerror=alert(1)>"


def make_run(root, seed, *findings, **changes):
    settings = TrainSettings(seed=seed, **changes)
    writer = RunWriter.create(root, "train", f"cartpole-seed{seed}", settings.stored(), "CPU")
    for step in range(3):
        writer.log(step, {"return": 10.0 * step + seed, HOSTILE: (0.5, -math.inf, math.nan)[step]})
    writer.write_findings(findings)
    writer.write_document("status.json", {"state": "finished"})
    writer.close()
    return writer.folder


def make_watched(root, *findings, arguments=(), state="finished", steps=9, final=1.0):
    settings = {"seed": None, "target": "train.py", "arguments": ["train.py", *arguments]}
    writer = RunWriter.create(root, "watch", "train", settings, "cpu")
    data = {"state": state, "steps": steps, "return": {"mean": final}}
    report = Report("watch", "train.py", "cpu", list(findings), data=data)
    writer.write_document("report.json", report.to_dict())
    writer.write_document("status.json", {"state": state})
    writer.close()
    return writer.folder
