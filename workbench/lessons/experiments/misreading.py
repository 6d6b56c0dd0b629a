"""Hands real states from a solver to an agent as bytes, and inspects what the agent sees."""

import tempfile
from pathlib import Path

import numpy as np

from workbench.cuda.backend import Backend
from workbench.envs.registry import make_env
from workbench.inspecting.files import Inspection
from workbench.inspecting.settings import InspectSettings
from workbench.lessons.experiments.outcome import Chart, Outcome, Trace
from workbench.lessons.experiments.settings import BytesSettings

_NUM_ENVS, _SHOWN = 16, 24


def run(settings: BytesSettings, backend: Backend) -> Outcome:
    obs = make_env("cartpole", _NUM_ENVS, settings.seed, backend.name).reset()[0]
    states = obs.cpu().numpy().astype(np.float64).ravel()
    written = (states / states.std()).astype(
        np.dtype(settings.written).newbyteorder(settings.order)
    )
    read = np.frombuffer(written.tobytes(), np.dtype(settings.read).newbyteorder("little"))
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "state.npy"), read)
        inspection = Inspection(InspectSettings.from_values({"path": str(path)}), "state")
        inspection.resources.close()
    with np.errstate(all="ignore"):
        seen = read.astype(np.float64)[: len(written)]
        right = float(np.isclose(seen, written[: len(seen)]).sum() / len(written))
    measures = {"nonfinite": float((~np.isfinite(read)).sum()), "right": right}
    places = np.arange(_SHOWN)
    traces = (
        Trace("read", places, np.abs(seen[:_SHOWN]), "dots"),
        Trace("written", places, np.abs(written[:_SHOWN]).astype(np.float64)),
    )
    explain = "Real data spans a few powers of ten; bytes of the wrong type span dozens."
    chart = Chart("Size of the first values", "position", "magnitude", explain, traces, "y")
    listing = "".join(
        f"{label:<8}{' '.join(f'{value:>11.4g}' for value in values[:6])}\n"
        for label, values in (("written", written), ("read", seen))
    )
    return Outcome(inspection.report, "", measures, (chart,), listing)
