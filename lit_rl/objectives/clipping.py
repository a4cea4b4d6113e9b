"""Per-token policy and value losses. All tensors are `[n, T]`."""

import torch
from torch import Tensor


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """−min(ρA, clip(ρ, 1 − low, 1 + high) A), from PPO (arXiv:1707.06347).

    At ρ = 1 its gradient is the plain policy gradient.
    """
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def is_clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """Where `clipped_policy_loss` has no gradient, because the ratio has moved far enough the way that pays."""
    return ((ratio > 1 + high) & (advantages > 0)) | ((ratio < 1 - low) & (advantages < 0))


def sequence_ratio(log_probs: Tensor, old_log_probs: Tensor, mask: Tensor) -> Tensor:
    """The geometric mean of a response's ratios, on each of its tokens. From GSPO (arXiv:2507.18071)."""
    total = torch.where(mask, log_probs - old_log_probs, 0).sum(1, keepdim=True)
    return (total / mask.sum(1, keepdim=True).clamp(min=1)).exp().expand_as(log_probs)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """½ max((V − R)², (V_old + clip(V − V_old, ±clip) − R)²)."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2
