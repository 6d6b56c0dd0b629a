"""Starting a new run from the networks of an earlier one."""

from collections.abc import Mapping
from typing import Any

from workbench.core.errors import SettingError
from workbench.learn.checkpoint import find_checkpoint, read_checkpoint
from workbench.learn.on_policy.role import RoleLearner
from workbench.learn.on_policy.settings import OnPolicySettings


def load_networks(
    settings: OnPolicySettings, learners: Mapping[str, RoleLearner], same_rules: bool
) -> dict[str, Any]:
    """Returns the saved state that they came from, which is empty without `start_from`."""
    if not settings.start_from:
        return {}
    checkpoint = read_checkpoint(find_checkpoint(settings.start_from))
    saved, roles = checkpoint["settings"], checkpoint["agent"].get("roles", {})
    if roles.keys() != learners.keys():
        theirs, ours = (
            f"the roles {', '.join(names)}" if any(names) else "no roles"
            for names in (roles, learners)
        )
        raise SettingError(
            "start_from",
            f"it is from a run of {saved.get('env') or saved.get('preset')}, whose agents are "
            f"others: it has {theirs}, and this environment has {ours}.",
        )
    for name, asked in settings.environment[1].items() if same_rules else ():
        if saved.get(name) != asked:
            raise _differs(name, saved.get(name), asked)
    for name, learner in learners.items():
        for part, asked in learner.networks.design.items():
            if (found := roles[name]["design"].get(part)) != asked:
                raise _differs(f"{name} {part}".strip(), found, asked)
        learner.networks.load_state_dict(roles[name]["weights"])
    return dict(checkpoint["agent"])


def _differs(what: str, saved: object, asked: object) -> SettingError:
    return SettingError(
        "start_from",
        f"it was saved with {what} = {saved}, not {asked}. "
        "`workbench train --from RUN` takes a run's settings along.",
    )
