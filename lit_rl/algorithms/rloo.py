"""RLOO (Ahmadian et al. 2024, arXiv:2402.14740): REINFORCE with the group's other samples as the baseline.

The paper folds a sampled KL into the reward. Here each position's KL is differentiated, and each token is
charged for the KL after it: the same expected gradient, with less variance.
"""

from typing import Any

from torch import Tensor

from lit_rl.algorithms.online import OnlineAlgorithm
from lit_rl.errors import require
from lit_rl.models.load import Source
from lit_rl.objectives import leave_one_out
from lit_rl.rewards.base import Rewards
from lit_rl.types import Rollout


class RLOO(OnlineAlgorithm):
    """REINFORCE leave-one-out. With one update per rollout its gradient is unbiased.

    Args:
        policy: A hub name, a folder, an earlier export or adapter, or a transformers model.
        reward: A function, a `Reward`, or a list of them.
        group_size: Samples per prompt, at least 2.
    """

    def __init__(
        self,
        policy: Source,
        reward: Rewards | None = None,
        *,
        group_size: int = 4,
        **kwargs: Any,
    ) -> None:
        require(group_size >= 2, "RLOO compares samples, so group_size must be at least 2. Or use REINFORCE.")
        super().__init__(policy, reward, group_size=group_size, **kwargs)

    def advantages(self, rollout: Rollout) -> Tensor:
        return leave_one_out(rollout.rewards, rollout.scored, rollout.group_size)
