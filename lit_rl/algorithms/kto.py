"""KTO (Ethayarajh et al. 2024, arXiv:2402.01306): learns from single replies that are marked good or bad.

Its baseline z is taken over the whole batch, so that ranks and micro-batches change nothing.
"""

from typing import Any

import torch
from torch import Tensor

from lit_rl.algorithms.generative import GenerativeAlgorithm
from lit_rl.errors import require_positive
from lit_rl.models.load import Source
from lit_rl.models.reference import load_reference
from lit_rl.objectives import kto_loss
from lit_rl.rewards.base import Rewards
from lit_rl.training.evaluation import Evaluation
from lit_rl.training.needs import Findings
from lit_rl.training.step import Plan
from lit_rl.training.unpaired import check_balance, mismatched_mean
from lit_rl.types import Batch, MicroBatch, Sequences


class KTO(GenerativeAlgorithm):
    """Kahneman-Tversky optimisation, on rows with a `prompt`, a `completion` and a true or false `label`.

    Args:
        policy: A hub name, a folder, an earlier export or adapter, or a transformers model.
        reward: For validation only.
        beta: The higher, the closer the policy stays to the reference.
        desirable_weight: The weight of a good row's loss. Raise it if good rows are few.
        undesirable_weight: The same for a bad row.
        reference: Another model to stay close to, with the policy's vocabulary. By default the policy's start.
    """

    view = "labelled"
    default_lr = 1e-6
    loss_unit = "sequences"
    needs_reference = True

    def __init__(
        self,
        policy: Source,
        reward: Rewards | None = None,
        *,
        beta: float = 0.1,
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
        reference: Source | None = None,
        **kwargs: Any,
    ) -> None:
        require_positive(beta=beta, desirable_weight=desirable_weight, undesirable_weight=undesirable_weight)
        super().__init__(policy, reward, **kwargs)
        self.reference = load_reference(reference, self.policy, self.tokenizer, None, self.hparams["trust_remote_code"])
        self.beta, self.desirable_weight, self.undesirable_weight = beta, desirable_weight, undesirable_weight
        self.z = 0.0

    def adopt(self, findings: Findings, stage: str) -> None:
        super().adopt(findings, stage)
        if stage == "fit" and findings.mean_score is not None:
            check_balance(findings.mean_score, self.desirable_weight, self.undesirable_weight)

    def plan(self, batch: Batch) -> Plan:
        self.z = max(mismatched_mean(self, self.policy, batch.rows, self._log_ratios), 0.0)
        return super().plan(batch)

    def evaluate(self, batch: Batch) -> Evaluation:
        if self.reference is not None:  # An export may not know its own.
            self.z = max(mismatched_mean(self, self.policy, batch.rows, self._log_ratios), 0.0)
        return super().evaluate(batch)

    def loss(self, batch: MicroBatch) -> Tensor:
        ratios, good = self._log_ratios(batch.rows, batch.log_probs), batch.rows.extras["scores"] > 0
        margin = torch.where(good, ratios - self.z, self.z - ratios)
        batch.log("accuracy", batch.sequence_mean((margin.round(decimals=3).sign() + 1) / 2))  # Noise is a tie.
        batch.log("margin", batch.sequence_mean(self.beta * margin))
        batch.log("z", batch.sequence_mean(torch.full_like(margin, self.z)))
        weights = torch.where(good, self.desirable_weight, self.undesirable_weight)
        return batch.sequence_mean(weights * kto_loss(margin, self.beta))

    def _log_ratios(self, rows: Sequences, log_probs: Tensor | None = None) -> Tensor:
        """`[n]`: log policy / reference of each completion."""
        log_probs = self.policy.token_stats(rows, self.policy(rows)).log_probs if log_probs is None else log_probs
        assert self.reference is not None
        with torch.no_grad():
            ref_log_probs = self.reference.token_stats(rows, self.reference(rows)).log_probs
        return (log_probs - ref_log_probs).sum(1)
