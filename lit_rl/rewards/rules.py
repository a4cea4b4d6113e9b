"""Rewards that check a response by a rule."""

import re
from fractions import Fraction
from typing import Any

from lit_rl.errors import UsageError, require, require_at_least
from lit_rl.rewards.base import Reward, column_of, text_of

# 1,234.5 and $18 and -3/4 and .5. A minus sign counts only where it cannot be a hyphen or a subtraction.
_NUMBER = re.compile(
    r"(?:(?<![\w)])(-)[$€£]?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)(?:/([1-9]\d*))?"
)
_MARKER = re.compile(r"####|\\boxed\{|<answer>|\banswer(?: is|\**:)", re.IGNORECASE)


class UnfinishedPenalty(Reward):
    """−1 for a response that reached the length limit without stopping, and 0 otherwise.

    Args:
        name: The name in the metrics.
        weight: The size of the penalty.
    """

    def __init__(self, name: str = "unfinished", weight: float = 1.0) -> None:
        super().__init__(name=name, weight=weight)

    def __call__(self, finished: list[bool], **_: Any) -> list[float]:
        return [0.0 if done else -1.0 for done in finished]


class FinalAnswer(Reward):
    """1 if the response's final number equals the row's answer, and 0 otherwise.

    The final number is the first after the last `####`, `\\boxed{`, `<answer>` or "answer is", or else the last
    in the text. Numbers are compared by value, so $1,250.00 is 1250 and 1/2 is 0.5.

    Args:
        column: The column with the answer, which may be a number or a worked solution.
        name: The name in the metrics.
        weight: Its factor in the sum.
    """

    def __init__(self, column: str = "answer", name: str = "correct", weight: float = 1.0) -> None:
        super().__init__(name=name, weight=weight)
        self.needs = (column,)

    def __call__(self, completions: list[Any], **columns: Any) -> list[float]:
        scores = []
        for completion, answer in zip(completions, column_of(columns, self.needs[0]), strict=True):
            right = Fraction(str(answer)) if type(answer) in (int, float) else final_number(str(answer))
            require(right is not None, f"The `{self.needs[0]}` {answer!r:.200} holds no number.")
            scores.append(float(final_number(text_of(completion)) == right))
        return scores


def final_number(text: str) -> Fraction | None:
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text).replace("−", "-").replace("{,}", ",")
    parts = _MARKER.split(text)
    found = (_NUMBER.findall(parts[-1])[:1] if len(parts) > 1 else []) or _NUMBER.findall(text)[-1:]
    if not found or len("".join(found[0])) > 1000:  # A policy may ramble in digits, past what Python converts.
        return None
    sign, digits, denominator = found[0]
    return Fraction(sign + digits.replace(",", "")) / int(denominator or 1)


class Pattern(Reward):
    """1 if a regular expression is found in the response, and 0 otherwise. `.` also matches a line break.

    Args:
        pattern: Anchor it with `^` and `$` to describe the whole response.
        name: The name in the metrics.
        weight: Its factor in the sum.
    """

    def __init__(self, pattern: str, name: str = "pattern", weight: float = 1.0) -> None:
        super().__init__(name=name, weight=weight)
        try:
            self.pattern = re.compile(pattern, re.DOTALL)
        except re.error as error:
            raise UsageError(f"The pattern {pattern!r} is not a regular expression: {error}.") from error

    def __call__(self, completions: list[Any], **_: Any) -> list[float]:
        return [float(bool(self.pattern.search(text_of(completion)))) for completion in completions]


class Length(Reward):
    """−|tokens − target| / target: 0 at the target length, and −1 at none or at twice as much.

    Args:
        target: In the policy's tokens.
        allow_shorter: Penalise only what is longer.
        name: The name in the metrics.
        weight: Its factor in the sum.
    """

    def __init__(self, target: int, allow_shorter: bool = False, name: str = "length", weight: float = 1.0) -> None:
        super().__init__(name=name, weight=weight)
        require_at_least(1, target=target)
        self.target, self.allow_shorter = target, allow_shorter

    def __call__(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        excess = [len(ids) / self.target - 1 for ids in completion_ids]
        return [-max(x, 0.0 if self.allow_shorter else -x) for x in excess]


class Constant(Reward):
    """The same number for every response, to shift a sum onto a published scale.

    Args:
        value: The number.
        name: The name in the metrics.
        weight: Its factor in the sum.
    """

    def __init__(self, value: float, name: str = "constant", weight: float = 1.0) -> None:
        super().__init__(name=name, weight=weight)
        self.value = value

    def __call__(self, completions: list[Any], **_: Any) -> list[float]:
        return [self.value] * len(completions)
