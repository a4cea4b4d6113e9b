"""DPO (Rafailov et al. 2023, arXiv:2305.18290). The prompt is computed once for both replies."""

from typing import Any, Literal

import torch
from torch import Tensor

from lit_rl.algorithms.generative import GenerativeAlgorithm
from lit_rl.errors import require, require_choice, require_positive
from lit_rl.models.load import Source
from lit_rl.models.reference import load_reference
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
        reference: Another model to stay close to, with the policy's vocabulary. By default the policy's start.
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
        reference: Source | None = None,
        **kwargs: Any,
    ) -> None:
        check_settings(beta, objective)
        require(0 <= label_smoothing < 0.5, f"label_smoothing must be from 0 to below 0.5, not {label_smoothing}.")
        require(objective == "dpo" or not label_smoothing, "IPO has no label_smoothing. Remove one of the two.")
        super().__init__(policy, reward, **kwargs)
        self.reference = load_reference(reference, self.policy, self.tokenizer, None, self.hparams["trust_remote_code"])
        self.beta, self.objective, self.label_smoothing = beta, objective, label_smoothing

    def loss(self, batch: MicroBatch) -> Tensor:
        assert self.reference is not None
        with torch.no_grad():
            ref_log_probs = self.reference.token_stats(batch.rows, self.reference(batch.rows)).log_probs
        return dpo_loss(batch, ref_log_probs, self.beta, self.objective, self.label_smoothing)


def dpo_loss(batch: MicroBatch, ref_log_probs: Tensor, beta: float, objective: str, smoothing: float = 0.0) -> Tensor:
    """A micro-batch's share of the loss, with its metrics logged. `ref_log_probs` is `[n, T]`."""
    gains = torch.where(batch.mask, batch.log_probs - ref_log_probs, 0).sum(1)
    if objective == "ipo":
        gains = gains / batch.mask.sum(1)
    chosen, rejected = gains.view(-1, 2).T
    margin = chosen - rejected
    batch.log("accuracy", batch.pair_mean((margin.round(decimals=3).sign() + 1) / 2))  # Rounding noise is a tie.
    batch.log("margin", batch.pair_mean(beta * margin))
    batch.log("chosen_reward", batch.pair_mean(beta * chosen))
    batch.log("rejected_reward", batch.pair_mean(beta * rejected))
    if objective == "ipo":
        return batch.pair_mean(ipo_loss(margin, beta))
    return batch.pair_mean(bradley_terry_loss(beta * margin, smoothing))


def check_settings(beta: float, objective: str) -> None:
    require_positive(beta=beta)
    require_choice("objective", objective, ("dpo", "ipo"))
