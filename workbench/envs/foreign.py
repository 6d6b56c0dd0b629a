"""Calling somebody else's Gymnasium environment, with a clear error where it breaks the API."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from workbench.core.errors import InputError, WorkbenchError
from workbench.samplers.loading import describe_with_line, users_line


def on_host(value: Any) -> np.ndarray:
    return np.asarray(value.detach().cpu() if torch.is_tensor(value) else value)


class CheckedEnv(gymnasium.Env[Any, Any]):
    """Says what is wrong with one copy's results, which Gymnasium's batching would obscure."""

    def __init__(self, env: Any) -> None:
        self.env = env  # It need not be a gymnasium.Env, which a Wrapper would demand.
        self.metadata = {}  # The vector environment writes its mode here.
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()

    def reset(self, **given: Any) -> Any:
        obs, info = _parts("reset", self.env.reset(**given), "obs", "info")
        return self._shaped("reset", obs), info

    def step(self, action: Any) -> Any:
        names = ("obs", "reward", "terminated", "truncated", "info")
        obs, *numbers, info = _parts("step", self.env.step(action), *names)
        for k, number in enumerate(numbers):
            if not isinstance(number, float | int):
                if (array := on_host(number)).size != 1 or array.dtype.kind not in "biuf":
                    raise InputError(
                        f"step() returned {number!r} as `{names[k + 1]}`, not a number."
                    )
                numbers[k] = array.item()
        return self._shaped("step", obs), *numbers, info

    def _shaped(self, call: str, obs: Any) -> Any:
        space = self.observation_space
        if not isinstance(space, spaces.Box):
            return obs
        array = on_host(obs)
        if array.dtype == object or array.squeeze().shape != tuple(
            n for n in space.shape if n != 1
        ):
            found = type(obs).__name__ if array.dtype == object else f"shape {array.shape}"
            raise InputError(
                f"{call}() returned an observation of {found}, but observation_space has the "
                f"shape {space.shape}."
            )
        return array.reshape(space.shape)


def _parts(call: str, result: Any, *names: str) -> Any:
    is_sequence = isinstance(result, tuple | list)
    if not (is_sequence and len(result) == len(names) and isinstance(result[-1], Mapping)):
        found = ", ".join(type(part).__name__ for part in (result if is_sequence else [result])[:6])
        raise InputError(f"{call}() must return ({', '.join(names)}), but returned ({found}).")
    return result


@contextmanager
def users_code(doing: str) -> Iterator[None]:
    try:
        yield
    except WorkbenchError:
        raise
    except (Exception, SystemExit) as error:
        said = f"{doing} of the environment raised {describe_with_line(error).rstrip('.')}."
        advice = " It must follow Gymnasium's API; `workbench check-env` looks closer."
        raise InputError(said if users_line(error).file else said + advice) from error
