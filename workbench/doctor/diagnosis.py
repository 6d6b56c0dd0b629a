"""What is installed, which device will be used and why, and whether its kernels are right."""

import platform
from collections.abc import Callable
from importlib import metadata

import numpy as np
import torch

from workbench import __version__
from workbench.auditing.counting import ActionCounts
from workbench.auditing.statistics.frequencies import Frequencies
from workbench.auditing.subjects.opening import open_subject
from workbench.core.checks import Check
from workbench.core.errors import DeviceError
from workbench.core.findings import Report, Severity
from workbench.cuda import gpu
from workbench.cuda.backend import Backend
from workbench.cuda.cache import cache_folder
from workbench.cuda.devices import KNOWN_WORDS, Choice, cpu_backend, gpu_backend, random_words
from workbench.cuda.driver import choice
from workbench.cuda.driver.library import driver_version
from workbench.cuda.nvrtc import find_nvrtc
from workbench.cuda.toolchain import find_compiler
from workbench.doctor.checks import (
    BUILD_FAILED,
    GPU_DIFFERS,
    GPU_FAILED,
    NO_COMPILER,
    NO_DRIVER,
    NO_GPU,
    NO_NVRTC,
    NO_PYCUDA,
    WRONG_RESULT,
)
from workbench.envs.registry import make_env
from workbench.learn.returns import advantages
from workbench.samplers.categorical import Sampler
from workbench.samplers.settings import DrawSettings

_ROWS = 1500  # more than one block, and no multiple of a block or a tile


def examine(device: str = "auto") -> Report:
    installed, missing = _survey()
    gpu_device = None
    if device != "cpu" and not missing.keys() - {NO_COMPILER}:
        try:
            gpu_device = gpu_backend(None)
        except DeviceError as error:
            missing[GPU_FAILED] = str(error)
    cpu_device = None if NO_COMPILER in missing else cpu_backend()
    chosen = gpu_device or (cpu_device if device != "cuda" else None)

    report = Report("doctor", "this machine", chosen.kind if chosen else "none")
    for check, message in missing.items():
        needed = device == "cuda" if check is not NO_COMPILER else device != "cuda"
        severity: Severity = "error" if needed and not chosen else "note"
        if severity == "note" and device != "cpu" and installed["NVIDIA driver"]:
            severity = "warning"
        report.findings.append(check.finding(severity, message))
    outcomes = _self_check(report, cpu_device, gpu_device)
    report.findings.sort(key=lambda finding: finding.severity != "error")
    report.data = {
        "installed": installed,
        "hardware": chosen.label if chosen else None,
        "launcher": gpu_device and choice.chosen_launcher().name,
        "self_check": {name: "ok" if passed else "FAILED" for name, passed in outcomes.items()},
    }
    return report


def _survey() -> tuple[dict[str, str | None], dict[Check, str]]:
    """Returns each part's version, and for each missing part its check and how to mend it."""
    installed: dict[str, str | None] = {
        "workbench": __version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "Kernel cache": str(cache_folder()),
    }
    parts: list[tuple[str, Check, Callable[[], str]]] = [
        ("C++ compiler", NO_COMPILER, lambda: " ".join(find_compiler().command)),
        ("NVIDIA driver", NO_DRIVER, lambda: "for CUDA {}.{}".format(*driver_version())),
        ("GPU in torch", NO_GPU, lambda: f"{gpu.torch_gpus()[0]} found"),
        ("NVRTC", NO_NVRTC, lambda: f"{find_nvrtc()} ({find_nvrtc().path})"),
        ("Launcher", NO_PYCUDA, lambda: _launcher(installed["NVIDIA driver"] is not None)),
    ]
    missing = {}
    for name, check, look in parts:
        try:
            installed[name] = look()
        except DeviceError as error:
            installed[name], missing[check] = None, str(error)
    for name in choice.PACKAGES:
        installed[name] = _launcher_package(name, installed["NVIDIA driver"] is not None)
    return installed, missing


def _launcher(has_driver: bool) -> str:
    if not has_driver:
        return "none, without a driver"
    asked = f", as {choice.VARIABLE} asks" if choice.named_launcher() else ""
    return choice.chosen_launcher().name + asked


def _launcher_package(name: str, has_driver: bool) -> str:
    """Its version, and why it does not load if there is a driver to load with."""
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed (optional)"
    loaded = has_driver and choice.try_launcher(name)
    return f"{version}; {loaded}" if isinstance(loaded, str) else version


def _self_check(report: Report, cpu: Backend | None, card: Backend | None) -> dict[str, bool]:
    outcomes: dict[str, bool] = {}
    try:
        for backend in filter(None, (cpu, card)):
            outcomes |= _check_alone(backend)
        if cpu and card:
            outcomes |= _check_against(card, cpu)
    except DeviceError as error:
        report.findings.append(BUILD_FAILED.error(str(error)))
    report.checked = [WRONG_RESULT.code] if outcomes else []
    if not (cpu and card):
        report.not_checked[GPU_DIFFERS.code] = "this needs a working GPU and a C++ compiler."
    for name in (name for name, passed in outcomes.items() if not passed):
        fix = f"Delete {cache_folder()} and try again. If it stays, report it with this output."
        report.findings.append(WRONG_RESULT.error(f"Failed: {name}.", fix))
    return outcomes


def _check_alone(backend: Backend) -> dict[str, bool]:
    return {
        f"Philox's known answers on {backend.label}": random_words(backend, 4) == KNOWN_WORDS,
        f"Sampled frequencies on {backend.label}": _frequencies_fit(backend),
    }


def _check_against(backend: Backend, reference: Backend) -> dict[str, bool]:
    """Runs every kind of kernel on both devices. Results must be identical, bit for bit."""
    scenarios: dict[str, Callable[[Backend], torch.Tensor]] = {
        "Actions": _actions,
        "CartPole episodes": _episodes,
        "Advantages": _advantages,
    }
    return {
        f"{name} on {backend.label} equal the CPU's": torch.equal(
            run(backend).cpu(), run(reference)
        )
        for name, run in scenarios.items()
    }


def _frequencies_fit(backend: Backend) -> bool:
    probs = np.tile([0.125, 0.0, 0.5, 0.375], (4, 4, 1))
    counts = ActionCounts(backend, *probs.shape)
    counts.add(open_subject(DrawSettings.from_values({}), Choice(backend)).bind(probs)(2000))
    return not Frequencies(*counts.read(), probs, counts.draws).findings()


def _uniform(backend: Backend, *shape: int) -> torch.Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(backend.device)


def _actions(backend: Backend) -> torch.Tensor:
    sampler = Sampler(1, backend.name)
    narrow, wide = _uniform(backend, _ROWS, 4), _uniform(backend, _ROWS, 100)
    return torch.stack([sampler.sample(narrow), sampler.sample(logits=wide, mask=wide > 0.5)])


def _episodes(backend: Backend) -> torch.Tensor:
    env = make_env("cartpole", _ROWS, 2, backend.name)
    env.reset()
    return torch.stack([env.step((noise > 0.5).int())[0] for noise in _uniform(backend, 50, _ROWS)])


def _advantages(backend: Backend) -> torch.Tensor:
    rewards, values, following, ends = _uniform(backend, 4, 16, _ROWS)
    return advantages(backend, rewards, values, following, ends < 0.1, ends > 0.9, 0.99, 0.95)
