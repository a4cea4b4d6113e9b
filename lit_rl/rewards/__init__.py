"""Rewards: any function with the right keywords, `Reward` to name and weigh one, and ready-made ones."""

from lit_rl.rewards.base import Reward
from lit_rl.rewards.classifier import Classifier, LabelConsistency
from lit_rl.rewards.comparing import CopyPenalty, EditDistance, NgramOverlap
from lit_rl.rewards.embeddings import Coverage, EmbeddingSimilarity
from lit_rl.rewards.entailment import Entailment
from lit_rl.rewards.rules import Constant, FinalAnswer, Length, Pattern, UnfinishedPenalty

__all__ = [
    "Classifier",
    "Constant",
    "CopyPenalty",
    "Coverage",
    "EditDistance",
    "EmbeddingSimilarity",
    "Entailment",
    "FinalAnswer",
    "LabelConsistency",
    "Length",
    "NgramOverlap",
    "Pattern",
    "Reward",
    "UnfinishedPenalty",
]
