"""Supervised fine-tuning: maximum likelihood on the outputs of dialogues."""

import math

from torch import Tensor

from lit_rl.algorithms.generative import GenerativeAlgorithm
from lit_rl.training.losses import sum_over_tokens
from lit_rl.types import MicroBatch, Sample


class SFT(GenerativeAlgorithm):
    """Minimises the mean negative log-likelihood of output tokens. Prompts are not trained on."""

    view = "demonstrations"
    default_lr = 2e-5

    @sum_over_tokens
    def loss(self, batch: MicroBatch) -> Tensor:
        return -batch.token_mean(batch.log_probs)

    def summarise(self, means: dict[str, float], samples: list[Sample]) -> dict[str, float]:
        perplexity = {"perplexity": math.exp(min(means["loss"], 80))} if "loss" in means else {}
        return super().summarise(means, samples) | perplexity
