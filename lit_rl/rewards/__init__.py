"""Rewards: any function with the right keywords, `Reward` to name and weigh one, and ready-made ones."""

from lit_rl.rewards.base import Reward
from lit_rl.rewards.classifier import Classifier
from lit_rl.rewards.rules import UnfinishedPenalty

__all__ = ["Classifier", "Reward", "UnfinishedPenalty"]
