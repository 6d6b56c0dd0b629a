"""Reads an environment's spaces without making it print anything."""

from typing import Any


def action_space_of(env: Any) -> Any:
    """Gives the action space of one environment, also of a vector's. None if it has none."""
    return _attribute(env, "single_action_space") or _attribute(env, "action_space")


def _attribute(env: Any, name: str) -> Any:
    """Gymnasium 0.29's wrappers warn when they pass a question on, so this does it for them."""
    while getattr(type(env), "__getattr__", _attribute).__module__.startswith("gymnasium."):
        try:
            return object.__getattribute__(env, name)
        except AttributeError:
            env = vars(env).get("env")
    return getattr(env, name, None)
