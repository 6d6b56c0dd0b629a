"""What is installed, which device will be used and why, and whether its kernels are right."""

import platform
from collections.abc import Callable
from importlib import metadata

import torch

from workbench import __version__
from workbench.core.errors import DeviceError
from workbench.core.findings import Finding, Report, Severity
from workbench.cuda import gpu
from workbench.cuda.cache import cache_folder
from workbench.cuda.devices import cpu_target, gpu_target
from workbench.cuda.host_compiler import find_compiler
from workbench.cuda.nvrtc import nvrtc_version
from workbench.cuda.target import Target
from workbench.doctor.self_check import check_against, check_alone


def examine(device: str = "auto") -> Report:
    installed, missing = _survey()
    gpu_device = None
    if device != "cpu" and not missing.keys() - {"device.no-compiler"}:
        try:
            gpu_device = gpu_target(None)
        except DeviceError as error:
            missing["device.gpu-failed"] = str(error)
    cpu_device = None if "device.no-compiler" in missing else cpu_target()
    chosen = gpu_device or (cpu_device if device != "cuda" else None)

    report = Report("doctor", "this machine", chosen.kind if chosen else "none")
    for code, message in missing.items():
        needed = device == "cuda" if code != "device.no-compiler" else device != "cuda"
        severity: Severity = "error" if needed and not chosen else "note"
        if severity == "note" and device != "cpu" and installed["NVIDIA driver"]:
            severity = "warning"
        report.findings.append(Finding(code, severity, message))
    outcomes = _self_check(report, cpu_device, gpu_device)
    report.findings.sort(key=lambda finding: finding.severity != "error")
    report.data = {
        "installed": installed,
        "hardware": chosen.label if chosen else None,
        "self_check": {name: "ok" if passed else "FAILED" for name, passed in outcomes.items()},
    }
    return report


def _survey() -> tuple[dict[str, str | None], dict[str, str]]:
    """Each part's version, and for each missing one its finding code and how to mend it."""
    installed: dict[str, str | None] = {
        "workbench": __version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "Kernel cache": str(cache_folder()),
    }
    parts: list[tuple[str, str, Callable[[], str]]] = [
        ("C++ compiler", "device.no-compiler", lambda: " ".join(find_compiler().command)),
        ("NVIDIA driver", "device.no-driver", lambda: f"for CUDA {gpu.driver_version()}"),
        ("GPU in torch", "device.no-gpu", lambda: f"{gpu.torch_gpus()[0]} found"),
        ("PyCUDA", "device.no-pycuda", lambda: _pycuda(installed["NVIDIA driver"] is not None)),
        ("NVRTC", "device.no-nvrtc", nvrtc_version),
    ]
    missing = {}
    for name, code, look in parts:
        try:
            installed[name] = look()
        except DeviceError as error:
            installed[name], missing[code] = None, str(error)
    return installed, missing


def _pycuda(has_driver: bool) -> str:
    try:
        version = metadata.version("pycuda")
    except metadata.PackageNotFoundError:
        version = ""
    if has_driver or not version:  # Without a driver it cannot load, however well it is built.
        gpu.import_pycuda()
    return version or "unknown version"


def _self_check(report: Report, cpu: Target | None, card: Target | None) -> dict[str, bool]:
    outcomes: dict[str, bool] = {}
    try:
        for target in filter(None, (cpu, card)):
            outcomes |= check_alone(target)
        if cpu and card:
            outcomes |= check_against(card, cpu)
    except DeviceError as error:
        report.findings.append(Finding("device.build-failed", "error", str(error)))
    report.checked = ["device.wrong-result"] if outcomes else []
    if not (cpu and card):
        report.not_checked["device.gpu-differs"] = "this needs a working GPU and a C++ compiler."
    for name in (name for name, passed in outcomes.items() if not passed):
        fix = f"Delete {cache_folder()} and try again. If it stays, report it with this output."
        report.findings.append(Finding("device.wrong-result", "error", f"Failed: {name}.", fix))
    return outcomes
