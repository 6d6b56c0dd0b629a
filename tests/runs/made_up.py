"""A small finished run, without training one."""

import math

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
