"""RLOO (Ahmadian et al. 2024, arXiv:2402.14740): REINFORCE with the group's other samples as the baseline.

The paper folds a sampled KL into the reward. Here each position's KL is differentiated, and each token is
charged for the KL after it: the same expected gradient, with less variance.

With `prefix_stride`, the reward also scores the beginnings of each response, and a token is credited mostly with what
happened soon after it. That is biased, but it tells the tokens that earned the reward from those that did not.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lit_rl.algorithms.online import OnlineAlgorithm
from lit_rl.errors import require, require_at_least
from lit_rl.models.load import Source
from lit_rl.objectives import leave_one_out, prefix_advantages
from lit_rl.rewards.base import Rewards
from lit_rl.rollouts.prefixes import score_prefixes
from lit_rl.rollouts.prompts import Row
from lit_rl.training.checks import warn_if_idle
from lit_rl.types import Prompts, Rollout


class RLOO(OnlineAlgorithm):
    """REINFORCE leave-one-out. With one update per rollout its gradient is unbiased.

    Args:
        policy: A hub name, a folder, an earlier export or adapter, or a transformers model.
        reward: A function, a `Reward`, or a list of them.
        group_size: Samples per prompt, at least 2.
        prefix_stride: Also score each response after every so many tokens, and credit each token with how the score
            moves after it. It suits a reward that can judge an unfinished text, such as a classifier.
        prefix_decay: The weight of each later score beside the one before it. At 1 only the final reward counts.
    """

    def __init__(
        self,
        policy: Source,
        reward: Rewards | None = None,
        *,
        group_size: int = 4,
        prefix_stride: int | None = None,
        prefix_decay: float = 0.4,
        **kwargs: Any,
    ) -> None:
        require(group_size >= 2, "RLOO compares samples, so group_size must be at least 2. Or use REINFORCE.")
        require_at_least(1, prefix_stride=prefix_stride)
        require(0 <= prefix_decay <= 1, f"prefix_decay must be from 0 to 1, but is {prefix_decay}.")
        super().__init__(policy, reward, group_size=group_size, **kwargs)
        self.prefix_stride, self.prefix_decay = prefix_stride, prefix_decay
        require(
            prefix_stride is None or not (self.source.rules.interactive or self.max_lag),
            "prefix_stride cannot be combined with an `environment`, `tools`, `agent` or max_lag. Remove one of them.",
        )
        if prefix_stride is None:
            warn_if_idle("prefix_stride is not set", prefix_decay=prefix_decay != 0.4)

    def rollout(self, prompts: Prompts | Sequence[Row]) -> Rollout:
        rollout = super().rollout(prompts)
        if self.prefix_stride:
            with self.clock("reward"):
                scores = score_prefixes(
                    rollout, self.source.reward(self.global_step), self.codec, self.sampling, self.prefix_stride
                )
            # Rollouts of other widths are padded with zeros, so the mark of a score is kept apart from it.
            rollout.extras |= {"prefix_scores": scores.nan_to_num(), "has_prefix_score": ~scores.isnan()}
        return rollout

    def advantages(self, rollout: Rollout) -> Tensor:
        if not self.prefix_stride:
            return leave_one_out(rollout.rewards, rollout.scored, rollout.group_size)
        scores = rollout.extras["prefix_scores"].masked_fill(~rollout.extras["has_prefix_score"], torch.nan)
        mask = rollout.mask & rollout.scored[:, None]
        return prefix_advantages(
            rollout.rewards, scores, mask, rollout.group_size, self.prefix_stride, self.prefix_decay
        )
