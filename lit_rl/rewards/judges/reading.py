"""From a judge's answer to numbers. Whatever cannot be read raises `Unreadable`, and is never a score."""

import json
import re
from collections.abc import Sequence
from typing import Any

from lit_rl.rewards.calling import TryAgain
from lit_rl.rewards.judges.rubric import Criterion, spelling

Odds = list[tuple[str, float]]  # the likeliest first tokens of an answer, each with its probability
TOP_TOKENS = 20  # the most that OpenAI's API gives
ENOUGH = 0.5  # With less probability than this on the levels, the judge was about to say something else.
CUT_OFF = "The judge's answer was cut off before it ended. Raise max_tokens."


class Unreadable(TryAgain):
    """The judge answered, but gave no verdict. Waiting would not help."""

    def __init__(self, message: str) -> None:
        super().__init__(message, pause=0.0)


def read_scores(answer: str, question: str, criteria: Sequence[Criterion]) -> tuple[list[float], str]:
    """Each criterion's value, and the reason."""
    verdicts, reason = _verdicts(answer, question, len(criteria))
    values = []
    for criterion, verdict in zip(criteria, verdicts, strict=True):
        if spelling(verdict) not in criterion.levels:
            raise Unreadable(f"The judge gave {verdict!r:.80}, which is not one of {', '.join(criterion.levels)}.")
        values.append(criterion.value_of(criterion.levels.index(spelling(verdict))))
    return values, reason


def read_places(answer: str, question: str, criteria: int, replies: int) -> tuple[list[list[int]], str]:
    """For each criterion the place of each reply, where 1 is the first, and the reason."""
    verdicts, reason = _verdicts(answer, question, criteria)
    names, allowed = [f"reply_{n}" for n in range(1, replies + 1)], {str(n) for n in range(1, replies + 1)}
    for places in verdicts:
        if not (isinstance(places, dict) and {*places} == {*names} and {*map(spelling, places.values())} <= allowed):
            raise Unreadable(f"The judge gave {places!r:.200}, which is not a place for each of {replies} replies.")
    return [[int(spelling(places[name])) for name in names] for places in verdicts], reason


def _verdicts(answer: str, question: str, count: int) -> tuple[list[Any], str]:
    """Those of the last JSON object of the right form that the judge did not merely copy from the question."""
    keys = [f"criterion_{number}" for number in range(1, count + 1)]
    decoder, asked = json.JSONDecoder(strict=False), _bare(question)
    said = answer.rpartition("</think>")[2].partition("<think>")[0]
    for brace in reversed(list(re.finditer(r'\{\s*"', said))):
        try:
            found, end = decoder.raw_decode(said, brace.start())
        except (ValueError, RecursionError):
            continue
        is_verdict = isinstance(found.get("reason"), str) and found.keys() >= set(keys)
        if is_verdict and _bare(said[brace.start() : end]) not in asked:
            return [found[key] for key in keys], found["reason"]
    raise Unreadable(
        f"The judge's answer has no JSON object of its own with reason, {', '.join(keys)}: {answer!r:.300}"
    )


def _bare(text: str) -> str:
    return re.sub(r"[\s\\]", "", text)


def read_odds(odds: Odds, levels: Sequence[str]) -> list[float]:
    """Each level's probability, given that the answer is one of them. A long level is known by its first token."""
    chances = [0.0] * len(levels)
    for token, chance in odds:
        word = token.strip(" \n▁Ġ").lower()
        meant = [i for i, level in enumerate(levels) if level == word or (len(word) > 2 and level.startswith(word))]
        if len(meant) == 1:
            chances[meant[0]] += chance
    if not sum(chances) >= ENOUGH:
        likeliest = max(odds, key=lambda pair: pair[1], default=("", 0))[0]
        raise Unreadable(
            f"The judge gives only {sum(chances):.0%} to {', '.join(levels)}, and would begin with {likeliest!r}. "
            'If it thinks before it answers, turn that off in `request`, or use verdict="written".'
        )
    return [chance / sum(chances) for chance in chances]
