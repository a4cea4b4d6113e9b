"""DPO (Rafailov et al. 2023, arXiv:2305.18290). The prompt is computed once for both replies."""

from typing import Any, Literal

import torch
from torch import Tensor

from lit_rl.algorithms.generative import GenerativeAlgorithm
from lit_rl.errors import require, require_choice, require_positive
from lit_rl.models.load import Source
from lit_rl.objectives import bradley_terry_loss, ipo_loss
from lit_rl.rewards.base import Rewards
from lit_rl.types import MicroBatch


class DPO(GenerativeAlgorithm):
    """Direct preference optimisation. In a micro-batch, each chosen reply is followed by its rejected one.

    Args:
        policy: A hub name, a folder, an earlier export or adapter, or a transformers model.
        reward: For validation only.
        beta: The higher, the closer the policy stays to the reference.
        objective: "ipo" regresses the length-normalised margin on 1 / 2β instead.
        label_smoothing: The chance that a pair is labelled the wrong way round.
    """

    view = "pairs"
    default_lr = 1e-6
    loss_unit = "sequences"
    needs_reference = True

    def __init__(
        self,
        policy: Source,
        reward: Rewards | None = None,
        *,
        beta: float = 0.1,
        objective: Literal["dpo", "ipo"] = "dpo",
        label_smoothing: float = 0.0,
        **kwargs: Any,
    ) -> None:
        require_positive(beta=beta)
        require_choice("objective", objective, ("dpo", "ipo"))
        require(0 <= label_smoothing < 0.5, f"label_smoothing must be from 0 to below 0.5, not {label_smoothing}.")
        require(objective == "dpo" or not label_smoothing, "IPO has no label_smoothing. Remove one of the two.")
        super().__init__(policy, reward, **kwargs)
        self.beta, self.objective, self.label_smoothing = beta, objective, label_smoothing

    def loss(self, batch: MicroBatch) -> Tensor:
        assert self.reference is not None
        with torch.no_grad():
            ref_log_probs = self.reference.token_stats(batch.rows, self.reference(batch.rows)).log_probs
        gains = (batch.log_probs - ref_log_probs).sum(1)
        if self.objective == "ipo":
            gains = gains / batch.mask.sum(1)
        chosen, rejected = gains.view(-1, 2).T
        margin = chosen - rejected
        batch.log("accuracy", batch.pair_mean((margin.round(decimals=3).sign() + 1) / 2))  # Rounding noise is a tie.
        batch.log("margin", batch.pair_mean(self.beta * margin))
        batch.log("chosen_reward", batch.pair_mean(self.beta * chosen))
        batch.log("rejected_reward", batch.pair_mean(self.beta * rejected))
        if self.objective == "ipo":
            return batch.pair_mean(ipo_loss(margin, self.beta))
        return batch.pair_mean(bradley_terry_loss(self.beta * margin, self.label_smoothing))
