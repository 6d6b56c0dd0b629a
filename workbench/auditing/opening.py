"""From settings to the sampler that they name."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from workbench.auditing.continuous import ContinuousSubject
from workbench.auditing.kernel_subject import CategoricalKernel, ContinuousKernel
from workbench.auditing.subjects import CategoricalSubject, Subject
from workbench.core.errors import InputError, SettingError
from workbench.cuda.devices import Choice, choose_device
from workbench.samplers.gallery import built_in
from workbench.samplers.loading import load_function
from workbench.samplers.settings import INPUT_OPTIONS, KERNEL_OPTIONS, DrawSettings

_GALLERY_LAUNCH = {"block": "48", "timeout": 1}


def choose_device_for(settings: DrawSettings) -> Choice:
    if settings.is_plain_cuda and not settings.names_server_files:
        return choose_device("cpu")  # The gallery's faults would break a GPU that others share.
    return choose_device("cpu" if settings.numpy and settings.device == "auto" else settings.device)


def open_subject(
    settings: DrawSettings, choice: Choice, function: Callable[..., Any] | None = None
) -> Subject:
    """`function` is used if given; else the user's own is loaded, or a built-in one made."""
    if function is None and settings.is_plain_cuda:
        return _open_kernel(settings, choice)
    late_errors = choice.target.synchronize
    if function is None and settings.own:
        if settings.names_a_recording:
            raise SettingError("own", "A file of draws cannot be watched, but it can be audited.")
        seed_global_generators(settings.seed)
        try:
            function = load_function(settings.own)
        except InputError as error:
            raise SettingError("own", str(error)) from error
    elif function is None:
        settings = _without(settings, *INPUT_OPTIONS)
        function, late_errors = built_in(settings, choice.target)
    kind = CategoricalSubject if settings.sampler_kind == "categorical" else ContinuousSubject
    return kind(function, settings, choice.target, late_errors)


def _open_kernel(settings: DrawSettings, choice: Choice) -> Subject:
    if not settings.names_server_files:
        settings = _without(settings, *INPUT_OPTIONS, *KERNEL_OPTIONS).changed(_GALLERY_LAUNCH)
    kind = CategoricalKernel if settings.sampler_kind == "categorical" else ContinuousKernel
    return kind(_without(settings, "numpy"), choice.target)


def _without(settings: DrawSettings, *names: str) -> DrawSettings:
    return settings.changed({name: settings.fields()[name].default for name in names})


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
