"""What other programs call our metrics, so that their curves can lie over ours."""

from collections.abc import Collection

# The likeliest first. A name matches by its ending, after any slash.
_ALIASES = {
    "return": "return ep_rew_mean episodic_return episode_return_mean episode_reward_mean "
    "mean_reward rewards/step averagereturn episode_return@env reward r results",
    "policy_loss": "policy_loss policy_gradient_loss surrogate a_loss actor_loss",
    "value_loss": "value_loss vf_loss value_function c_loss critic_loss",
    "entropy": "entropy",
    "kl": "kl approx_kl",
    "clip_fraction": "clip_fraction clipfrac",
    "explained_variance": "explained_variance vf_explained_var",
    "grad_norm": "grad_norm grad_gnorm",
    "steps_per_second": "steps_per_second fps sps total_fps",
}


def same_metric(metric: str, names: Collection[str]) -> str | None:
    """The name among `names` of the series that measures what `metric` does."""
    if metric in names:
        return metric
    if any(name.endswith("/return") for name in names) and "sampler_evidence" in names:
        return None  # A run of ours with roles: one role's curve never stands in for another's.
    for aliases in map(str.split, _ALIASES.values()):
        if any(_is(metric, alias) for alias in aliases):
            return next((name for alias in aliases for name in names if _is(name, alias)), None)
    return None


def _is(name: str, alias: str) -> bool:
    return f"/{name.lower()}".endswith(f"/{alias}")
