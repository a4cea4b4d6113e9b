"""GRPO (Shao et al. 2024, arXiv:2402.03300): each response is compared with the rest of its group.

Unlike the paper, KL is exact by default; `kl_estimator="k3"` gives the published estimate, multiplied by
the ratio. As published, a token does not answer for the KL of later positions.
"""

from functools import partial
from typing import Any, Literal

from torch import Tensor

from lit_rl.algorithms.online import OnlineAlgorithm
from lit_rl.errors import require, require_choice, require_positive
from lit_rl.models.load import Source
from lit_rl.objectives import clipped_policy_loss, group_advantages, sequence_ratio
from lit_rl.rewards.base import Rewards
from lit_rl.training.checks import ONE_UPDATE, warn_if_idle
from lit_rl.training.losses import sum_over_tokens, zero_without_advantage
from lit_rl.types import OnlineBatch, Rollout


class GRPO(OnlineAlgorithm):
    """Group relative policy optimisation, with Dr. GRPO, DAPO and GSPO as settings.

    Args:
        policy: A hub name, a folder, an earlier export or adapter, or a transformers model.
        reward: A function, a `Reward`, or a list of them.
        group_size: Samples per prompt, at least 2.
        scale_rewards: Divide advantages by the group's standard deviation. Dr. GRPO does not.
        average: "sequence" averages within each response first. "token" averages over all tokens (DAPO).
            "constant" divides each response's sum by the most tokens that it may have (Dr. GRPO).
        clip_high: A separate upper clip, 0.28 in DAPO. By default `clip`.
        ratio: "sequence" clips one length-normalised ratio per response (GSPO).
    """

    def __init__(
        self,
        policy: Source,
        reward: Rewards | None = None,
        *,
        group_size: int = 8,
        scale_rewards: bool = True,
        average: Literal["sequence", "token", "constant"] = "sequence",
        clip_high: float | None = None,
        ratio: Literal["token", "sequence"] = "token",
        **kwargs: Any,
    ) -> None:
        require(group_size >= 2, "GRPO compares samples, so group_size must be at least 2. Or use REINFORCE.")
        require_choice("scale_rewards", scale_rewards, (True, False))
        require_choice("average", average, ("sequence", "token", "constant"))
        require_choice("ratio", ratio, ("token", "sequence"))
        require_positive(clip_high=clip_high)
        super().__init__(policy, reward, group_size=group_size, **kwargs)
        self.scale_rewards, self.average, self.ratio = scale_rewards, average, ratio
        self.clip_high = clip_high or self.clip
        if self.updates_once:
            warn_if_idle(ONE_UPDATE, clip_high=clip_high is not None, ratio=ratio != "token")

    def advantages(self, rollout: Rollout) -> Tensor:
        return group_advantages(rollout.rewards, rollout.scored, rollout.group_size, self.scale_rewards)

    def token_advantages(self, advantages: Tensor, rollout: Rollout) -> Tensor:
        return advantages

    @zero_without_advantage
    def clipping(self, batch: OnlineBatch) -> tuple[Tensor, Tensor, float, float]:
        ratio = batch.ratio
        if self.ratio == "sequence":
            ratio = sequence_ratio(batch.log_probs, batch.old_log_probs, batch.mask)
        return ratio, batch.advantages, self.clip, self.clip_high

    @zero_without_advantage
    @partial(sum_over_tokens, when=lambda self: self.ratio == "token")
    def loss(self, batch: OnlineBatch) -> Tensor:
        losses = clipped_policy_loss(*self.clipping(batch)) + self.kl_coef * batch.kl
        if self.average == "token":
            return batch.token_mean(losses)
        if self.average == "constant":
            return batch.sequence_mean(losses) / self.source.rules.most_actions(self.sampling.max_new_tokens)
        return batch.sequence_mean(losses / batch.mask.sum(1, keepdim=True).clamp(min=1))
