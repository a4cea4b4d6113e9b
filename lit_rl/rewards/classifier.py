from dataclasses import replace
from typing import Any

from torch import Tensor

from lit_rl.errors import UsageError, require, require_at_least
from lit_rl.models.load import Source, load_model, resolve_dtype
from lit_rl.models.scorer import Reading, Reads, Scorer, agree_on_padding
from lit_rl.rewards.base import Reward, answers_of, column_of, text_of
from lit_rl.rewards.comparing import Comparison, normalised
from lit_rl.runs.manifest import inherited
from lit_rl.runs.processor import tokenizer_and_processing


def load_scorer(
    model: Source, tokenizer: Any, reads: Reads | None, dtype: str | None, trust_remote_code: bool
) -> Scorer:
    """A trained classifier, reading text as it was trained to if it is a `RewardModel`'s export."""
    precision = resolve_dtype(dtype)
    loaded = load_model(model, classifier={}, dtype=precision, trust_remote_code=trust_remote_code)
    require(
        not loaded.untrained,
        f"{model!r} has an untrained head ({', '.join(loaded.untrained[:2])}), so its scores would be noise. "
        "Use a fine-tuned classifier, or train one with RewardModel.",
    )
    require(
        not hasattr(loaded.model, "lm_head"),
        f"A {type(loaded.model).__name__} is not a sequence classifier. Train one with RewardModel.",
    )
    tokenizer, processing = tokenizer_and_processing(loaded.model, model, tokenizer, None, None, trust_remote_code)
    tokenizer, framing, state = inherited(model, tokenizer)
    if "reading" in state:  # An adapter's base does not know the pad id that it was trained with.
        tokenizer = agree_on_padding(loaded.model, tokenizer)
    reading = Reading(framing=framing).restored(state)
    scorer = Scorer(loaded, tokenizer, replace(reading, reads=reads or reading.reads), precision)
    scorer.processing = processing
    return scorer


class Classifier(Reward):
    """The probability that a sequence classifier gives to `label`, or the score of a one-output model.

    It reads text through its own tokenizer, and a chat with its reasoning, calls, results and the row's `tools`.
    Text that overflows its window loses the start of the prompt. A model that sees is also shown the images.

    Args:
        model: A hub name, a folder, a `RewardModel`'s export, or a transformers classifier.
        label: The class to reward, by name in any case, or by index. Not needed for a one-output model.
        reads: "joined" for the prompt and response as one text, "pair" for a text pair, or "completion".
            By default "joined", or however a `RewardModel` was trained.
        tokenizer: By default the model's.
        batch_size: Texts per forward pass.
        dtype: The type of the model's weights; by default fp32.
        trust_remote_code: Whether to run code that comes with the model.
        name: The name in the metrics.
        weight: Its factor in the sum.
    """

    def __init__(
        self,
        model: Source,
        label: str | int | None = None,
        *,
        reads: Reads | None = None,
        tokenizer: Any = None,
        batch_size: int = 32,
        dtype: str | None = None,
        trust_remote_code: bool = False,
        name: str = "classifier",
        weight: float = 1.0,
    ) -> None:
        super().__init__(name=name, weight=weight)
        require_at_least(1, batch_size=batch_size)
        self.scorer = load_scorer(model, tokenizer, reads, dtype, trust_remote_code)
        self.batch_size, self.reads_pictures = batch_size, self.scorer.processing is not None
        single = self.scorer.core.config.num_labels == 1
        self.label = None if single and label is None else class_index(self.scorer, label)

    def __call__(self, prompts: list[Any], completions: list[Any], **columns: Any) -> list[float]:
        logits = self.scorer.logits(prompts, completions, self.batch_size, columns)
        return self._scores(logits)[:, self.label or 0].tolist()

    def _scores(self, logits: Tensor) -> Tensor:
        if logits.shape[1] == 1:
            return logits.sigmoid() if self.scorer.reading.sigmoid else logits
        independent = self.scorer.core.config.problem_type == "multi_label_classification"
        return logits.sigmoid() if independent else logits.softmax(1)


def class_index(scorer: Scorer, label: str | int | None) -> int:
    names = scorer.core.config.id2label
    for matches in (lambda i: names[i].lower() == str(label).lower(), lambda i: str(i) == str(label)):
        if found := [i for i in names if matches(i)]:
            return found[0]
    raise UsageError(f"The classifier's classes are {', '.join(names.values())}, but label is {label!r}. Name one.")


class LabelConsistency(Reward):
    """1 if a classifier gives the response the row's label, and 0 otherwise.

    Args:
        model: A hub name, a folder or a transformers classifier.
        column: The column with each row's class, by name or index. None takes the classifier's own class for
            the prompt, which needs no labels.
        tokenizer: By default the model's.
        batch_size: Texts per forward pass.
        name: The name in the metrics.
        weight: Its factor in the sum.
    """

    def __init__(
        self,
        model: Source = "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        column: str | None = "label",
        *,
        tokenizer: Any = None,
        batch_size: int = 32,
        name: str = "label",
        weight: float = 1.0,
    ) -> None:
        super().__init__(name=name, weight=weight)
        require_at_least(1, batch_size=batch_size)
        self.scorer, self.batch_size = load_scorer(model, tokenizer, "completion", None, False), batch_size
        require(self.scorer.core.config.num_labels > 1, "LabelConsistency needs a classifier with several classes.")
        self.needs = () if column is None else (column,)

    def __call__(self, prompts: list[Any], completions: list[Any], **columns: Any) -> list[float | None]:
        found = self._classes(answers_of(completions, columns | {"prompts": prompts}))
        wanted: list[Any]
        if self.needs:
            labels = column_of(columns, self.needs[0])
            wanted = [None if label is None else class_index(self.scorer, label) for label in labels]
        else:
            wanted = self._classes(prompts)
        return [None if b is None else float(a == b) for a, b in zip(found, wanted, strict=True)]

    def _classes(self, values: list[Any]) -> list[int]:
        texts = [normalised(text_of(value)) for value in values]
        distinct = list(dict.fromkeys(texts))
        classes = self.scorer.logits([""] * len(distinct), distinct, self.batch_size).argmax(1).tolist()
        return [classes[distinct.index(text)] for text in texts]


class Entailment(Comparison):
    """The probability that each of the two texts follows from the other, in whichever direction it is lower.

    A response that drops a clause no longer implies the original, and one that adds a claim is not implied by it.
    A cosine notices neither. A plain copy scores highest, so multiply this by `NoCopy`.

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
