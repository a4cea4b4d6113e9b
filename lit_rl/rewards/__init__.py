"""Rewards: any function with the right keywords, `Reward` to name and weigh one, and ready-made ones."""

from typing import TYPE_CHECKING

from lit_rl.lazy import on_first_use

if TYPE_CHECKING:
    from lit_rl.rewards.base import Reward as Reward
    from lit_rl.rewards.classifier import Classifier as Classifier
    from lit_rl.rewards.classifier import Entailment as Entailment
    from lit_rl.rewards.classifier import LabelConsistency as LabelConsistency
    from lit_rl.rewards.comparing import CopyPenalty as CopyPenalty
    from lit_rl.rewards.comparing import EditDistance as EditDistance
    from lit_rl.rewards.comparing import NgramOverlap as NgramOverlap
    from lit_rl.rewards.comparing import NoCopy as NoCopy
    from lit_rl.rewards.comparing import NoRepeats as NoRepeats
    from lit_rl.rewards.embeddings import Coverage as Coverage
    from lit_rl.rewards.embeddings import EmbeddingSimilarity as EmbeddingSimilarity
    from lit_rl.rewards.judges.judge import Judge as Judge
    from lit_rl.rewards.product import Product as Product
    from lit_rl.rewards.rules import Constant as Constant
    from lit_rl.rewards.rules import FinalAnswer as FinalAnswer
    from lit_rl.rewards.rules import Length as Length
    from lit_rl.rewards.rules import Pattern as Pattern
    from lit_rl.rewards.rules import UnfinishedPenalty as UnfinishedPenalty

__all__, __getattr__, __dir__ = on_first_use(__name__)
