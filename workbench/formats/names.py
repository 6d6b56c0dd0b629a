"""The names that libraries and people give to the arrays of datasets, rollouts and recorded draws.

An array's role is what it holds, such as the rewards. To teach every reader another name, add it to
`_SPELLINGS`.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

# Of two names for one role, the earlier wins. Those after the bar often mean something else.
_SPELLINGS = {
    "observations": "observation obs state | o_t s_t o s",
    "next_observations": "next_observation next_obs new_obs obs_next observation_next obs2 "
    "next_state new_state state_next | o_tp1 s_tp1 o2 s2 s_next next_s s_prime",
    "actions": "action act | a_t a",
    "next_actions": "next_action | a_tp1",
    "rewards": "reward rew token_level_reward | r_t r",
    # How episodes end
    "terminated": "terminated termination terminal is_terminal term",
    "not_terminated": "| not_terminal",
    "truncated": "truncated truncation trunc",
    "time_outs": "time_out",
    "dones": "done is_last done_float | d",
    "not_dones": "| not_done",
    "episode_starts": "episode_start is_first",
    "last_dones": "last_done next_done",
    "discounts": "discount | d_t",
    # Which row is which
    "episode_ids": "episode_id episode episode_index ep_id mdp_id trajectory_id traj_id",
    "env_ids": "env_id env_index env environment copy",
    "steps": "sequence_number step_index step time_step | t",
    "time_diffs": "time_diff",
    # The policy that acted
    "probabilities": "action_probability action_prob propensity pscore behaviour_probability "
    "behavior_probability behaviour_prob behavior_prob logged_prob probability prob | mu",
    "log_probabilities": "action_log_probability action_log_prob action_logp log_probability "
    "log_prob logp",
    "masks": "action_mask legal_action legal_action_mask legal_mask possible_action_mask mask",
    "next_masks": "next_action_mask next_legal_action next_legal_action_mask next_legal_mask "
    "possible_next_action_mask next_mask",
    "action_count": "action_count num_action n_action",
    # Credit
    "values": "value val value_pred vf_pred vpred state_value",
    "last_values": "last_value last_val bootstrap_value",
    "next_values": "next_value next_state_value",
    "final_values": "final_value terminal_value",
    "advantages": "advantage adv gae",
    "returns": "return ret value_target discounted_return",
    "token_masks": "response_mask completion_mask loss_mask action_mask token_mask eos_mask "
    "valid_mask attention_mask mask",
    "gamma": "gamma γ gae_gamma discount_factor discount_rate | reward_discount discounting "
    "discount",
    "gae_lambda": "gae_lambda lambda_gae gae_lam lam_gae gae_lmbda gaeλ gae_λ td_lambda "
    "trace_decay lambda λ lam lmbda | lambd lamda lmbd",
    # A sampler's recorded draws
    "draws": "draws sample",
    "expected_probs": "prob probability target p",
    "logits": "logit",
    "threads": "thread",
    "agent_ids": "agent agent_id",
    "draw_numbers": "time draw round",
}
# Several gammas are not the discount, and `draws` are actions where `draw` counts them.
_NOT_PLURALS = ("is", "s", "gammas", "lambdas", "draws", "targets", "agents", "envs")


class Match(NamedTuple):
    """The role that a name stands for. Of two matches for one role, the lesser is the better."""

    has_affix: bool
    """Whether the name has a prefix or suffix, as `b_returns` and `ret_buf` do."""
    rank: int
    role: str
    is_vague: bool
    """Whether the name often means something else, so that the values must bear it out."""


def spelling(name: str) -> str:
    """Returns a name without what makes no difference: case, separators and plurals.

    A single letter stays a word of its own, since `d_t` is a discount and `dt` is not.
    """
    return _joined(_words(name))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _joined(words: list[str]) -> str:
    singular = (
        word if word in _NOT_PLURALS else re.sub("ies$", "y", word).removesuffix("s")
        for word in words
    )
    return "".join(word if len(word) > 1 else f"_{word}_" for word in singular)


class Vocabulary:
    """The spellings of the roles that one kind of data has."""

    def __init__(self, *roles: str, **merged: tuple[str, ...]) -> None:
        """Each keyword is a role that also takes the spellings of the roles that it lists."""
        self._matches: dict[str, Match] = {}
        for role in (*roles, *merged):
            for source in (role, *merged.get(role, ())):
                plain, _, vague = (part.split() for part in _SPELLINGS[source].partition("|"))
                for name in (*plain, *vague):
                    match = Match(False, len(self._matches), role, name in vague)
                    self._matches.setdefault(spelling(name), match)

    def match(self, name: str) -> Match | None:
        """Looks up one part of a path."""
        words = _words(name)
        if found := self._matches.get(_joined(words)):
            return found
        bare = words[1:] if words[:1] in (["b"], ["mb"]) and len("".join(words[1:])) > 1 else words
        bare = bare[:-1] if bare[-1:] in (["buf"], ["buffer"]) else bare
        found = self._matches.get(_joined(bare)) if bare != words else None
        return found and found._replace(has_affix=True)

    def match_last(self, path: str) -> Match | None:
        """Looks up the last part of a path such as `buffer/rewards` or `args.gamma`."""
        return self.match(path.replace(".", "/").rpartition("/")[2])


def in_numeric_order(names: Iterable[str]) -> list[str]:
    """Sorts names so that `obs/2` comes before `obs/10`."""
    return sorted(
        names, key=lambda name: [w.zfill(20) if w.isdigit() else w for w in (*_words(name), name)]
    )
