"""The value targets and losses of ILQL (arXiv:2206.11871)."""

import torch
from torch import Tensor


def td_targets(values: Tensor, scores: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """r + γ V′ for each action, without gradient. `values` `[M]`, `scores` `[n]`, `mask` `[n, T]` → `[M]`.

    The next state is the one before the next action, which skips the other party's turn. The score lands
    on the last action, where V′ is 0.
    """
    last = mask.sum(1).cumsum(0) - 1
    return (gamma * values.detach().roll(-1)).index_put((last,), scores.to(values.dtype))


def expectile_loss(difference: Tensor, tau: float) -> Tensor:
    """|τ − 1(u < 0)| u². Above τ = 0.5, V leans towards the better actions in the data."""
    return torch.where(difference < 0, 1 - tau, tau) * difference.square()
