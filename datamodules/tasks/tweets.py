from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from lit_rl.datamodules.reading.layouts import number, text
from lit_rl.datamodules.text import TextDataModule
from lit_rl.types import Example


class TweetsDataModule(TextDataModule):
    """Tweets and their replies (`main_tweet`, `reply`, `reply_likes`), from arXiv:2306.17174.

    A reply scores 1 if it has at least `threshold` likes, and otherwise 0. A held-out tweet takes all of its
    replies with it. Online algorithms see each tweet once, however many replies it has.

    Args:
        train: A file, a hub name, a `datasets.Dataset` or a list.
        validation: The same. By default `validation_fraction` of the tweets in `train`.
        threshold: The likes that make a reply good.
        pairs: Make a pair of each good reply and the worse reply to the same tweet that is nearest in length. What a
            reward model then learns owes nothing to how popular the tweet was, and little to length.
        prompt_template: BOS, the tweet, and a separator.
        validation_fraction: The share of tweets to hold out when there is no `validation`.
    """

    task_columns = ("main_tweet",)
    optional_columns = ("reply", "reply_likes")

    def __init__(
        self,
        train: Any = None,
        validation: Any = None,
        *,
        threshold: float = 5,
        pairs: bool = False,
        prompt_template: str = "{bos}{prompt}{eos}",
        validation_fraction: float = 0.1,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"prompt_template": prompt_template, "validation_fraction": validation_fraction}
        super().__init__(train, validation, **kwargs)
        self.threshold, self.pairs = threshold, pairs

    def example(self, row: Any) -> Example:
        turns = [text(row[name], name) for name in ("main_tweet", "reply") if row.get(name) is not None]
        score = None
        if row.get("reply_likes") not in (None, "") or self.view in ("scored", "texts"):
            score = float(number(row.get("reply_likes"), "reply_likes") >= self.threshold)
        return Example(turns, score, columns=dict(row))

    def split_key(self, example: Example) -> str:
        return " ".join(str(example.prompt).lower().split())

    def examples(self, split: str, source: Any) -> Iterator[tuple[str, Example]]:
        examples = super().examples(split, source)
        if self.view == "prompts":
            return self._distinct(examples)
        return self._paired(examples) if self.pairs and self.view is not None else examples

    def _distinct(self, examples: Iterable[tuple[str, Example]]) -> Iterator[tuple[str, Example]]:
        seen = set()
        for origin, example in examples:
            if self.split_key(example) not in seen:
                seen.add(self.split_key(example))
                yield origin, example

    def _paired(self, examples: Iterable[tuple[str, Example]]) -> Iterator[tuple[str, Example]]:
        good, worse = [], defaultdict(list)
        for origin, example in examples:
            if example.score == 1:
                good.append((origin, example))
            elif example.score == 0 and example.reply:
                worse[self.split_key(example)].append(example.reply)
        for origin, example in good:
            if others := worse[self.split_key(example)]:
                length = len(example.reply or "")
                nearest = min(others, key=lambda reply: abs(len(reply) - length))
                yield origin, replace(example, score=None, rejected=nearest)
