import re
from typing import Any

from lit_rl.datamodules.reading.layouts import text
from lit_rl.datamodules.text import TextDataModule
from lit_rl.errors import require
from lit_rl.types import Example

HUB_NAME = "stanfordnlp/imdb"


class IMDBDataModule(TextDataModule):
    """Film reviews (`text`, `label`). A review's first words are the prompt, and what follows is the output.

    Online algorithms continue the prompts. Offline ones learn from the outputs, scored by `label` (1 is
    positive) or, given a `scorer`, by that reward on the cut text.

    Args:
        train: By default the hub's training split.
        validation: By default the hub's test split, if `train` is the hub's too.
        prompt_words: Words in the prompt. At 0 the model starts from its start token alone.
        max_words: Reviews are cut to this many words; 40 is about 50 tokens.
        max_validation_rows: The size of the seeded random subset to validate on.
    """

    task_columns = ("text",)

    def __init__(
        self,
        train: Any = HUB_NAME,
        validation: Any = None,
        *,
        prompt_words: int = 4,
        max_words: int = 40,
        max_validation_rows: int | None = 256,
        **kwargs: Any,
    ) -> None:
        require(0 <= prompt_words < max_words, "prompt_words must be at least 0, and below max_words.")
        if validation is None and isinstance(train, str) and train == HUB_NAME:
            validation = f"{HUB_NAME}:test"
        super().__init__(train, validation, max_validation_rows=max_validation_rows, **kwargs)
        self.prompt_words, self.max_words = prompt_words, max_words

    def example(self, row: Any) -> Example:
        words = re.sub(r"<br\s*/?>", " ", text(row["text"], "text")).split()[: self.max_words]
        prompt = " ".join(words[: self.prompt_words])
        label = row.get("label")
        score = row.get("reward", None if label in (-1, "-1") else label)
        columns = {name: value for name, value in row.items() if name != "text"}
        return Example([prompt, " ".join(words)[len(prompt) :]], score, columns=columns)
