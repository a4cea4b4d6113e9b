import random
from typing import Any

from lit_rl.algorithms.base import Algorithm
from lit_rl.datamodules.reading.layouts import number, text
from lit_rl.datamodules.text import TextDataModule
from lit_rl.errors import require
from lit_rl.types import Example

HUB_NAME = "stanfordnlp/sst2"


class SSTDataModule(TextDataModule):
    """Sentences to rewrite (`sentence`, `label`), from the Stanford Sentiment Treebank.

    A label is 0 or 1, or a real number between them, which is rounded. Rewards always get the whole
    sentence as the prompt, even where the model reads a masked one.

    Args:
        train: By default the hub's training split.
        validation: By default the hub's validation split, if `train` is the hub's too.
        mask_fraction: The share of each sentence's words to replace by one mask token, as a seeded span.
        mask_token: By default the tokenizer's, or T5's first sentinel.
        min_words: Shorter rows are left out, except by `predict`. The hub's training split holds phrases too.
    """

    task_columns = ("sentence",)

    def __init__(
        self,
        train: Any = HUB_NAME,
        validation: Any = None,
        *,
        mask_fraction: float = 0.0,
        mask_token: str | None = None,
        min_words: int = 1,
        **kwargs: Any,
    ) -> None:
        require(0 <= mask_fraction < 1, f"mask_fraction must be from 0 to below 1, but is {mask_fraction}.")
        if validation is None and isinstance(train, str) and train == HUB_NAME:
            validation = f"{HUB_NAME}:validation"
        super().__init__(train, validation, **kwargs)
        self.mask_fraction, self.mask_token, self.min_words = mask_fraction, mask_token, min_words

    def prepare_for(self, module: Algorithm, stage: str) -> None:
        if self.mask_fraction and self.mask_token is None:
            sentinel = "<extra_id_0>" if "<extra_id_0>" in module.tokenizer.get_vocab() else None
            self.mask_token = module.tokenizer.mask_token or sentinel
            require(self.mask_token, "The tokenizer has no mask token. Set mask_token, or mask_fraction to 0.")
        super().prepare_for(module, stage)

    def example(self, row: Any) -> Example | None:
        sentence = text(row["sentence"], "sentence").strip()
        label = -1.0 if row.get("label") in (None, "") else number(row["label"], "label")
        if self.view is not None:
            require(label != -1, "The row has no label, like all of GLUE's test split. Use labelled rows.")
            if len(sentence.split()) < self.min_words:
                return None
        require(label == -1 or 0 <= label <= 1, f"The label is {row.get('label')!r}. It must be from 0 to 1.")
        columns = {name: value for name, value in row.items() if name != "label"}
        columns |= {} if label == -1 else {"label": int(label >= 0.5)}
        return Example([sentence], columns=columns, model_prompt=self._masked(sentence))

    def _masked(self, sentence: str) -> str | None:
        words = sentence.split()
        if not self.mask_fraction or len(words) < 2:
            return None
        length = min(max(round(len(words) * self.mask_fraction), 1), len(words) - 1)
        start = random.Random(f"{self.seed}:{sentence}").randint(0, len(words) - length)
        return " ".join([*words[:start], str(self.mask_token), *words[start + length :]])
