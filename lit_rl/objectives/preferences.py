"""Losses on the margin by which a chosen reply beats a rejected one. One value per pair."""

import torch.nn.functional as F
from torch import Tensor


def bradley_terry_loss(margin: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """−(1 − ε) log σ(m) − ε log σ(−m), where ε is the chance that a pair is labelled the wrong way round."""
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def ipo_loss(margin: Tensor, beta: float) -> Tensor:
    """(m − 1 / 2β)², from IPO (arXiv:2310.12036)."""
    return (margin - 1 / (2 * beta)).square()
