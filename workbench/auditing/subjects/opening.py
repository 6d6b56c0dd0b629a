"""Opens the kind of subject that the settings name."""

import functools
from collections.abc import Callable
from typing import Any

from workbench.auditing.subjects.base import MisbehavedError, Subject
from workbench.auditing.subjects.continuous import ContinuousSubject
from workbench.auditing.subjects.function import FunctionSubject
from workbench.auditing.subjects.hosted.host import Host, host_for, libraries_among
from workbench.auditing.subjects.hosted.imports import modules_used_by
from workbench.auditing.subjects.hosted.on_gpu import GpuHostSubject
from workbench.auditing.subjects.hosted.subject import HostedSubject
from workbench.auditing.subjects.kernel.subject import KernelSubject
from workbench.auditing.subjects.numba_text import load_numba_text
from workbench.core.errors import InputError, SettingError
from workbench.cuda.backend import Backend
from workbench.cuda.devices import Choice, choose_device
from workbench.cuda.seeds import seed_global_generators
from workbench.samplers.gallery import built_in
from workbench.samplers.loading import load_function
from workbench.samplers.settings import INPUT_OPTIONS, KERNEL_OPTIONS, DrawSettings

_GALLERY_LAUNCH = {"block": "48", "timeout": 1}


def choose_device_for(settings: DrawSettings) -> Choice:
    if (settings.is_plain_cuda or settings.is_numba_text) and not settings.names_server_files:
        return choose_device("cpu")  # The gallery's faults would break a GPU that others share.
    return choose_device("cpu" if settings.numpy and settings.device == "auto" else settings.device)


def open_subject(
    settings: DrawSettings,
    choice: Choice,
    function: Callable[..., Any] | None = None,
    host: Host | None = None,
) -> Subject:
    """Opens `function`, which `host` may have loaded, or else what the settings name."""
    if function is None and settings.is_plain_cuda:
        subject = _open_kernel(settings, choice.backend)
    else:
        subject = _open_function(settings, choice.backend, function, host)
    return subject if settings.sampler_kind == "categorical" else ContinuousSubject(subject)


def _open_function(
    settings: DrawSettings, backend: Backend, function: Callable[..., Any] | None, host: Host | None
) -> Subject:
    if function is None and not (settings.own or settings.source):
        settings = _without(settings, *INPUT_OPTIONS)
        if not settings.is_numba_text:
            function, late_errors = built_in(settings, backend)
            return FunctionSubject(function, settings, backend, late_errors)
        settings = _without(settings, "timeout").changed({"device": "cpu"})
    if not (host := host or host_for(settings.device, settings.kernel_timeout)):
        function = function or _load(settings)
        if libraries_among(modules_used_by(function)):
            return GpuHostSubject(function, settings, backend)
        return FunctionSubject(function, settings, backend, backend.synchronize)
    if function is None:
        function = _load_in(host, lambda: _load(settings))
    else:
        host.adopt(function)
    return HostedSubject(function, settings, backend, host)


def _load_in(host: Host, load: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Loads host code. If a kernel stops the loading, so does every call, and it is reported."""
    try:
        return host.run(load)
    except MisbehavedError as error:
        return functools.partial(_raise, error)


def _raise(error: MisbehavedError, *_: object) -> None:
    raise error


def _load(settings: DrawSettings) -> Callable[..., Any]:
    if settings.names_a_recording:
        raise SettingError("own", "A file of draws cannot be watched, but it can be audited.")
    if settings.names_server_files:
        seed_global_generators(settings.seed)
    if settings.is_numba_text:
        return load_numba_text(settings)
    try:
        return load_function(settings.own)
    except InputError as error:
        raise SettingError("own", str(error)) from error


def _open_kernel(settings: DrawSettings, backend: Backend) -> Subject:
    if not settings.names_server_files:
        settings = _without(settings, *INPUT_OPTIONS, *KERNEL_OPTIONS).changed(_GALLERY_LAUNCH)
    return KernelSubject(_without(settings, "numpy"), backend)


def _without(settings: DrawSettings, *names: str) -> DrawSettings:
    return settings.changed({name: settings.fields()[name].default for name in names})
