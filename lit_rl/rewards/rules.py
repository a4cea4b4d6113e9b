"""Rewards that need no model."""

from typing import Any

from lit_rl.rewards.base import Reward


class UnfinishedPenalty(Reward):
    """−1 for a response that reached the length limit without stopping, and 0 otherwise.

    Args:
        name: The name in the metrics.
        weight: The size of the penalty.
    """

    def __init__(self, name: str = "unfinished", weight: float = 1.0) -> None:
        super().__init__(name=name, weight=weight)

    def __call__(self, finished: list[bool], **_: Any) -> list[float]:
        return [0.0 if done else -1.0 for done in finished]
