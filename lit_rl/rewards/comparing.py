"""Rewards that compare a response's wording with another text, once both have the same case and spacing."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal

from lit_rl.errors import require_at_least, require_choice
from lit_rl.rewards.base import Reward, answers_of, column_of, text_of


def normalised(text: str) -> str:
    """Lower case, with punctuation set apart, so that "It isn't." equals a treebank's "it is n't ."."""
    text = re.sub("``|''|[“”]", '"', re.sub("[‘’]", "'", text.lower()))
    return " ".join(re.findall(r"\w+|\S", re.sub(r"\s+n't", "n't", text)))


def edit_distance(a: Sequence[str], b: Sequence[str]) -> float:
    from rapidfuzz.distance import Levenshtein  # Here, so that training does not need it.

    return Levenshtein.normalized_distance(a, b)


def is_copy(response: str, original: str) -> bool:
    """Within 0.2 in normalised word edit distance, or only dropping, adding or reordering words."""
    a, b = (re.findall(r"\w+", normalised(text)) for text in (response, original))
    return edit_distance(a, b) <= 0.2 or set(a) <= set(b) or set(b) <= set(a)


class Comparison(Reward):
    """The base of rewards that compare each response, less any thought, with its prompt or with a column.

    Args:
        against: "prompts", or the name of a column such as "completion".
        name: The name in the metrics.
        weight: Its factor in the sum.
    """

    def __init__(self, against: str = "prompts", name: str | None = None, weight: float = 1.0) -> None:
        super().__init__(name=name, weight=weight)
        self.needs = (against,)

    def __call__(self, completions: list[Any], **columns: Any) -> list[float | None]:
        responses, originals = answers_of(completions, columns), column_of(columns, self.needs[0])
        rows = [row for row, original in enumerate(originals) if original is not None]
        sides = ([normalised(text_of(side[row])) for row in rows] for side in (responses, originals))
        scores = dict(zip(rows, self.compare(*sides), strict=True)) if rows else {}
        return [scores.get(row) for row in range(len(completions))]

    def compare(self, responses: list[str], originals: list[str]) -> list[float]:
        raise NotImplementedError


class EditDistance(Comparison):
    """Levenshtein distance over the longer text's length: 0 for a copy, and at most 1.

    Args:
        unit: What is edited.
    """

    name = "edit_distance"

    def __init__(self, unit: Literal["character", "word"] = "character", **kwargs: Any) -> None:
        require_choice("unit", unit, ("character", "word"))
        super().__init__(**kwargs)
        self.unit = unit

    def compare(self, responses: list[str], originals: list[str]) -> list[float]:
        split: Any = str.split if self.unit == "word" else str
        return [edit_distance(split(a), split(b)) for a, b in zip(responses, originals, strict=True)]


class NgramOverlap(Comparison):
    """The mean Jaccard overlap of word n-grams: 1 for a copy, and 0 where no word is shared.

    Args:
        longest: The largest n. Sizes that neither text is long enough for are left out.
    """

    name = "ngram_overlap"

    def __init__(self, longest: int = 3, **kwargs: Any) -> None:
        require_at_least(1, longest=longest)
        super().__init__(**kwargs)
        self.longest = longest

    def compare(self, responses: list[str], originals: list[str]) -> list[float]:
        return [self._overlap(a.split(), b.split()) for a, b in zip(responses, originals, strict=True)]

    def _overlap(self, *texts: list[str]) -> float:
        overlaps = []
        for n in range(1, min(self.longest, max(map(len, texts))) + 1):
            a, b = ({tuple(words[i : i + n]) for i in range(len(words) - n + 1)} for words in texts)
            overlaps.append(len(a & b) / len(a | b))
        return fmean(overlaps or [1.0])


class CopyPenalty(Comparison):
    """−1 for a copy, and 0 otherwise.

    A copy is within 0.2 of the original in normalised word edit distance, or only drops, adds or reorders words.
    """

    name = "copy"

    def compare(self, responses: list[str], originals: list[str]) -> list[float]:
        return [-float(is_copy(a, b)) for a, b in zip(responses, originals, strict=True)]


class NoCopy(Comparison):
    """0 for what `CopyPenalty` calls a copy, and 1 otherwise. It is the same rule as a factor of a `Product`."""

    name = "no_copy"

    def compare(self, responses: list[str], originals: list[str]) -> list[float]:
        return [float(not is_copy(a, b)) for a, b in zip(responses, originals, strict=True)]


class NoRepeats(Comparison):
    """0 if the response repeats a word, or a pair of words, more often than the original does, and 1 otherwise.

    It is meant for single sentences, since any longer text has good reason to repeat words.

    Args:
        min_letters: A shorter word, such as "the", may come again, though not twice in a row.
    """

    name = "no_repeats"

    def __init__(self, min_letters: int = 4, **kwargs: Any) -> None:
        require_at_least(1, min_letters=min_letters)
        super().__init__(**kwargs)
        self.min_letters = min_letters

    def compare(self, responses: list[str], originals: list[str]) -> list[float]:
        return [float(self._repeats(a) <= self._repeats(b)) for a, b in zip(responses, originals, strict=True)]

    def _repeats(self, text: str) -> Counter[str | tuple[str, str]]:
        words = re.findall(r"\w+", text)
        said: list[str | tuple[str, str]] = [*pairwise(words), *(w for w in words if len(w) >= self.min_letters)]
        return Counter(said) - Counter(set(said)) + Counter(a for a, b in pairwise(words) if a == b)
