"""Which array of a dataset is which, under any library's names."""

from collections.abc import Iterable

from workbench.core.errors import InputError
from workbench.formats.contents import words_of

# Without the plural s, which `_key` drops. Of two names for one role, the earlier wins.
_ALIASES = {
    "observations": "observation ob state o_t s_t o s",
    "next_observations": "next_observation next_ob new_ob ob_next observation_next ob_2 next_state "
    "new_state state_next o_tp_1 s_tp_1 o_2 s_2 s_next next_s s_prime",
    "actions": "action act a_t a",
    "next_actions": "next_action a_tp_1",
    "rewards": "reward rew r_t r",
    "terminated": "terminated termination terminal is_terminal",
    "not_terminal": "not_terminal not_done",
    "truncated": "truncated truncation timeout time_out",
    "dones": "done is_last done_float d",
    "starts": "episode_start is_first",
    "probabilities": "action_probability action_prob propensity pscore behaviour_probability "
    "behavior_probability behaviour_prob behavior_prob logged_prob probability prob mu",
    "log_probabilities": "action_log_probability action_log_prob action_logp log_probability "
    "log_prob logprob logp",
    "masks": "action_mask legal_action legal_action_mask legal_mask possible_action_mask mask",
    "next_masks": "next_action_mask next_legal_action next_legal_action_mask next_legal_mask "
    "possible_next_action_mask next_mask",
    "discounts": "discount d_t",
    "time_diffs": "time_diff",
    "episode_ids": "episode_id episode episode_index ep_id mdp_id trajectory_id traj_id env_id",
    "steps": "sequence_number step_index step timestep time_step t",
    "action_count": "action_count num_action n_action",
}
_ROLES = {
    alias: (role, rank)
    for role, aliases in _ALIASES.items()
    for rank, alias in enumerate(aliases.split())
}
_NESTED = ("observations", "next_observations")
NEEDED = ("observations", "actions", "rewards")
ENDS = ("terminated", "not_terminal", "dones")
BOUNDARIES = (*ENDS, "truncated", "starts", "episode_ids", "discounts")
METRICS = "metrics"


def roles_in(names: Iterable[str]) -> dict[str, list[str]]:
    """Only metrics, and the parts of a nested observation, are several to a role."""
    found: dict[str, dict[tuple[int, int], list[str]]] = {}
    for name in sorted(names, key=_in_numeric_order):
        if match := _role(name.split("/")):
            found.setdefault(match[0], {}).setdefault(match[1], []).append(name)
    return {role: ranked[min(ranked)] for role, ranked in found.items()}


def is_dataset(names: Iterable[str]) -> bool:
    roles = roles_in(names)
    single = all(len(roles.get(role, ())) == 1 for role in ("actions", "rewards"))
    return single and "observations" in roles


def required_roles(names: Iterable[str]) -> dict[str, list[str]]:
    listed = list(names)
    roles, held = roles_in(listed), ", ".join(listed[:12]) or "no arrays"
    if missing := [role for role in NEEDED if role not in roles]:
        raise InputError(f"it has no {' or '.join(missing)}. It holds: {held}.")
    if not roles.keys() & set(BOUNDARIES):
        raise InputError(
            "nothing says where its episodes end. Add `terminated` (all true, if each step stands "
            f"alone), or `episode_ids`. It holds: {held}."
        )
    for role, rivals in roles.items():
        if len(rivals) > 1 and role not in (*_NESTED, METRICS):
            raise InputError(f"both {rivals[0]} and {rivals[1]} could be its {role}. Keep one.")
    return roles


def _role(parts: list[str]) -> tuple[str, tuple[int, int]] | None:
    if parts[-2:] in (["info", "prob"], ["infos", "prob"]):
        return None  # Gymnasium's own: the transition's probability, not the action's.
    for depth, key in enumerate(map(_key, parts)):
        last = depth == len(parts) - 1
        if key == "metric" and not last:
            return METRICS, (depth, 0)
        if key == "metadata":
            return None
        role, rank = _ROLES.get(key, ("", 0))
        if role and (last or role in _NESTED):
            return role, (depth, rank)
    return None


def _key(name: str) -> str:
    words = (word[:-3] + "y" if word.endswith("ies") else word for word in words_of(name))
    return "_".join(word if word in ("is", "s") else word.removesuffix("s") for word in words)


def _in_numeric_order(name: str) -> list[str]:
    return [word.zfill(20) if word.isdigit() else word for word in (*words_of(name), name)]
