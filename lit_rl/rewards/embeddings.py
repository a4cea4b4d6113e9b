"""Rewards that compare a response's meaning with another text's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_rl.errors import require_at_least
from lit_rl.models.kernels import use_fast_kernels
from lit_rl.models.load import Source, load_encoder, load_tokenizer
from lit_rl.models.scorer import window
from lit_rl.rewards.comparing import Comparison


class EmbeddingSimilarity(Comparison):
    """The cosine of two sentence embeddings, each the mean of an encoder's token states.

    Args:
        model: A hub name, a folder or a transformers encoder.
        tokenizer: By default the model's.
        batch_size: Texts per forward pass.
    """

    name = "similarity"

    def __init__(
        self,
        model: Source = "sentence-transformers/all-MiniLM-L6-v2",
        *,
        tokenizer: Any = None,
        batch_size: int = 64,
        **kwargs: Any,
    ) -> None:
        require_at_least(1, batch_size=batch_size)
        super().__init__(**kwargs)
        self.encoder, self.tokenizer = load_encoder(model), load_tokenizer(tokenizer, model)
        self.batch_size = batch_size
        use_fast_kernels(self.encoder)

    @torch.no_grad()
    def compare(self, responses: list[str], originals: list[str]) -> list[float]:
        texts = sorted({*responses, *originals}, key=lambda text: (len(text), text))
        states: dict[str, Tensor] = {}
        for start in range(0, len(texts), self.batch_size):
            batch = texts[start : start + self.batch_size]
            states.update(zip(batch, self._states(batch), strict=True))
        return torch.stack(
            [self.match(states[a], states[b]) for a, b in zip(responses, originals, strict=True)]
        ).tolist()

    def match(self, response: Tensor, original: Tensor) -> Tensor:
        """One number from the two texts' token states, each `[tokens, d]`."""
        return F.cosine_similarity(response.mean(0), original.mean(0), dim=0)

    def _states(self, texts: list[str]) -> list[Tensor]:
        options = {"padding": True, "padding_side": "right", "truncation": True, "return_tensors": "pt"}
        inputs = self.tokenizer(texts, max_length=window(self.encoder, self.tokenizer), **options)
        with torch.autocast(self.encoder.device.type, enabled=False):  # A score must not depend on the Trainer.
            states = self.encoder(**inputs.to(self.encoder.device))[0].float().cpu()
        return [
            row[: max(length, 1)] for row, length in zip(states, inputs.attention_mask.sum(1).tolist(), strict=True)
        ]


class Coverage(EmbeddingSimilarity):
    """How much of the original the response keeps: each of its tokens' best cosine in the response, averaged.

    This is BERTScore's recall (arXiv:1904.09675). Unlike one cosine, it falls when a clause is dropped.
    """

    name = "coverage"

    def match(self, response: Tensor, original: Tensor) -> Tensor:
        return (F.normalize(original) @ F.normalize(response).T).amax(1).mean()
