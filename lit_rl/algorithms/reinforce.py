"""REINFORCE (Williams 1992), with a mean reward as its baseline."""

from typing import Any, Literal

from torch import Tensor

from lit_rl.algorithms.online import OnlineAlgorithm
from lit_rl.errors import require, require_choice
from lit_rl.models.load import Source
from lit_rl.objectives import centre
from lit_rl.rewards.base import Rewards
from lit_rl.types import Rollout


class REINFORCE(OnlineAlgorithm):
    """The plain policy gradient.

    Args:
        policy: A hub name, a folder, an earlier export or adapter, or a transformers model.
        reward: A function, a `Reward`, or a list of them.
        baseline: "batch" is the batch's mean reward. "running" is a running mean of earlier batches, which
            makes the gradient unbiased. A batch of one sample always uses the running mean.
        baseline_decay: How much of the running mean each batch keeps.
    """

    def __init__(
        self,
        policy: Source,
        reward: Rewards | None = None,
        *,
        baseline: Literal["batch", "running"] = "batch",
        baseline_decay: float = 0.9,
        **kwargs: Any,
    ) -> None:
        require_choice("baseline", baseline, ("batch", "running"))
        require(0 <= baseline_decay < 1, f"baseline_decay must be from 0 to below 1, but is {baseline_decay}.")
        super().__init__(policy, reward, **kwargs)
        self.baseline, self.baseline_decay = baseline, baseline_decay
        self.running_mean, self.running_weight = 0.0, 0.0

    def advantages(self, rollout: Rollout) -> Tensor:
        scores, earlier = rollout.rewards[rollout.scored], self.running_mean
        if len(scores):
            self.running_weight = self.baseline_decay * self.running_weight + 1
            self.running_mean += (float(scores.mean()) - self.running_mean) / self.running_weight
        if self.baseline == "batch" and len(scores) > 1:
            return centre(rollout.rewards, rollout.scored)
        return rollout.rewards - earlier

    def saved_state(self) -> dict[str, Any]:
        return super().saved_state() | {"running_mean": [self.running_mean, self.running_weight]}

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        self.running_mean, self.running_weight = state.get("running_mean", (0.0, 0.0))
