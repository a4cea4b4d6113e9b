"""Losses on the margin by which a reply beats a rejected one, or a baseline. One value per margin."""

import torch
import torch.nn.functional as F
from torch import Tensor


def best_and_worst(advantages: Tensor, group_size: int) -> Tensor:
    """`[N]` → `[pairs, 2]`: the places of each group's highest and lowest. Of equals, the first is taken.

    A group gives a pair only if one is above 0 and the other below, so an unscored sample is never in one.
    """
    groups = advantages.view(-1, group_size)
    starts = torch.arange(0, len(advantages), group_size, device=advantages.device)
    places = starts[:, None] + torch.stack([groups.argmax(1), groups.argmin(1)], 1)
    return places[(groups.amax(1) > 0) & (groups.amin(1) < 0)]


def bradley_terry_loss(margin: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """−(1 − ε) log σ(m) − ε log σ(−m), where ε is the chance that a pair is labelled the wrong way round."""
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def ipo_loss(margin: Tensor, beta: float) -> Tensor:
    """(m − 1 / 2β)², from IPO (arXiv:2310.12036)."""
    return (margin - 1 / (2 * beta)).square()


def kto_loss(margin: Tensor, beta: float) -> Tensor:
    """1 − σ(βm), from KTO (arXiv:2402.01306). m is r − z for a good reply, and z − r for a bad one."""
    return torch.sigmoid(-beta * margin)
