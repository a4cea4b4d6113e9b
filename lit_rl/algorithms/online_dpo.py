"""Online DPO (Guo et al. 2024, arXiv:2402.04792): DPO's loss on the best and the worst of each group of fresh samples.

The paper draws two samples for each prompt. As in the other online algorithms, both models are at the sampling
temperature. The loss reads no log-prob of the sampler, so nothing is clipped or weighted, even with lag.
"""

import math
from typing import Any, Literal

from torch import Tensor

from lit_rl.algorithms.dpo import check_settings, dpo_loss
from lit_rl.algorithms.online import OnlineAlgorithm
from lit_rl.errors import require
from lit_rl.models.load import Source
from lit_rl.objectives import group_advantages
from lit_rl.rewards.base import Rewards
from lit_rl.training.checks import refuse_changes, warn_if_idle
from lit_rl.types import OnlineBatch, Rollout


class OnlineDPO(OnlineAlgorithm):
    """Learns from the order of a group's rewards, and not from their size. A flat group gives no pair.

    Args:
        policy: A hub name, a folder, an earlier export or adapter, or a transformers model.
        reward: A function, a `Reward`, or a list of them.
        group_size: Samples per prompt, at least 2.
        beta: The higher, the closer the policy stays to the reference. It takes the place of `kl_coef`.
        objective: "ipo" regresses the length-normalised margin on 1 / 2β instead.
    """

    default_lr = 1e-6
    in_pairs = True

    def __init__(
        self,
        policy: Source,
        reward: Rewards | None = None,
        *,
        group_size: int = 4,
        beta: float = 0.1,
        objective: Literal["dpo", "ipo"] = "dpo",
        **kwargs: Any,
    ) -> None:
        require(group_size >= 2, "OnlineDPO compares samples, so group_size must be at least 2.")
        check_settings(beta, objective)
        refuse_changes(kwargs, "In OnlineDPO, set `beta` instead.", kl_coef=beta, kl_target=None, kl_estimator="k1")
        # With a sampled KL, a rollout keeps the reference's log-probs.
        super().__init__(policy, reward, group_size=group_size, kl_coef=beta, kl_estimator="k1", **kwargs)
        warn_if_idle("DPO's loss has no ratio", clip=self.clip != 0.2, importance_cap=self.importance_cap != 2)
        self.beta, self.objective, self.clip, self.importance_cap = beta, objective, math.inf, math.inf

    def advantages(self, rollout: Rollout) -> Tensor:
        """A group's highest is chosen, and its lowest rejected."""
        return group_advantages(rollout.rewards, rollout.scored & rollout.mask.any(1), rollout.group_size)

    def loss(self, batch: OnlineBatch) -> Tensor:
        assert batch.rows.ref_log_probs is not None
        return dpo_loss(batch, batch.rows.ref_log_probs, self.beta, self.objective)
