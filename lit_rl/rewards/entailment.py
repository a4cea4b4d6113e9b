"""A reward for saying the same thing in other words."""

from typing import Any

from lit_rl.errors import require_at_least
from lit_rl.models.load import Source
from lit_rl.rewards.classifier import class_index, load_scorer
from lit_rl.rewards.comparing import Comparison


class Entailment(Comparison):
    """The probability that each of the two texts follows from the other, in whichever direction it is lower.

    A response that drops a clause no longer implies the original, and one that adds a claim is not implied by it.
    A cosine notices neither. A plain copy scores highest, so use this beside `CopyPenalty`.

    Args:
        model: A classifier for natural language inference: a hub name, a folder or a transformers model.
        label: Its class for entailment, by name in any case, or by index.
        tokenizer: By default the model's.
        batch_size: Pairs of texts per forward pass.
    """

    name = "entailment"

    def __init__(
        self,
        model: Source = "cross-encoder/nli-MiniLM2-L6-H768",
        label: str | int = "entailment",
        *,
        tokenizer: Any = None,
        batch_size: int = 32,
        **kwargs: Any,
    ) -> None:
        require_at_least(1, batch_size=batch_size)
        super().__init__(**kwargs)
        self.scorer, self.batch_size = load_scorer(model, tokenizer, "pair", None, False), batch_size
        self.label = class_index(self.scorer, label)

    def compare(self, responses: list[str], originals: list[str]) -> list[float]:
        pairs = list(zip(responses, originals, strict=True))
        # An empty response says nothing, and any other pair is read once in each direction.
        asked = list(dict.fromkeys(order for a, b in pairs if a and b for order in ((a, b), (b, a))))
        chances = {}
        if asked:
            premises, hypotheses = map(list, zip(*asked, strict=True))
            found = self.scorer.logits(premises, hypotheses, self.batch_size).softmax(1)[:, self.label]
            chances = dict(zip(asked, found.tolist(), strict=True))
        return [min(chances.get((a, b), 0.0), chances.get((b, a), 0.0)) for a, b in pairs]
