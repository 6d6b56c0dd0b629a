"""The terms of the loss."""

import torch
from torch.nn import functional


def policy_term(
    log_probs: torch.Tensor, old: torch.Tensor, advantages: torch.Tensor, clip: float | None
) -> torch.Tensor:
    """PPO's clipped objective, or without `clip` the plain policy gradient."""
    if clip is None:
        return -(log_probs * advantages).mean()
    ratio = (log_probs - old).exp()
    return -torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()


def value_term(
    values: torch.Tensor, old: torch.Tensor, returns: torch.Tensor, kind: str, clip: float
) -> torch.Tensor:
    """With `clip`, each sample takes the larger of its two losses, before the mean."""
    loss = functional.huber_loss if kind == "huber" else functional.mse_loss
    if not clip:
        return loss(values, returns)
    clipped = old + (values - old).clamp(-clip, clip)
    both = (loss(guess, returns, reduction="none") for guess in (values, clipped))
    return torch.maximum(*both).mean()
