"""Rewards that check a response by a rule."""

import re
from fractions import Fraction
from typing import Any

from lit_rl.errors import UsageError, require, require_at_least
from lit_rl.rewards.answers import as_latex, final_number, is_wording
from lit_rl.rewards.base import Reward, answers_of, column_of, text_of
from lit_rl.rewards.symbolic import are_equal
from lit_rl.text.replies import ParsedReply, read_text

Parsed = list[list[ParsedReply]] | None  # None where a reward is called by hand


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
    """1 if the response's final answer equals the row's answer, and 0 otherwise. None if the row has no answer.

    The final answer is the last value that follows `####`, `\\boxed{`, `<answer>` or "answer is", or else the last
    number in the text. Of a sum such as 48 + 24 = 72 it is the result. A Markdown heading does not count, nor does a
    later remark such as "this answer is 7 times 8", nor a thought, even if it was cut off. Numbers are compared by
    value, so $1,250.00 is 1250 and 1/2 is 0.5. Where the row's answer is not a number, such as `2\\sqrt{3}`,
    math-verify compares the two, which needs the `maths` extra.

    Args:
        column: The column with the answer, which may be a number, a formula or a worked solution.
        name: The name in the metrics.
        weight: Its factor in the sum.
    """

    def __init__(self, column: str = "answer", name: str = "correct", weight: float = 1.0) -> None:
        super().__init__(name=name, weight=weight)
        self.needs = (column,)

    def __call__(self, completions: list[Any], **columns: Any) -> list[float | None]:
        return [
            None if answer is None else float(self._is_right(response, answer))
            for response, answer in zip(
                answers_of(completions, columns), column_of(columns, self.needs[0]), strict=True
            )
        ]

    def _is_right(self, response: str, answer: Any) -> bool:
        solution = read_text(str(answer)).text
        right = Fraction(solution) if type(answer) in (int, float) else final_number(solution, is_answer=True)
        if right is not None:
            return final_number(response) == right
        require(not is_wording(solution), f"The `{self.needs[0]}` {answer!r:.200} holds no number or formula.")
        return are_equal(as_latex(solution), as_latex(response))


class Pattern(Reward):
    """1 if a regular expression is found in the response, and 0 otherwise. `.` also matches a line break.

    It reads what the model wrote, with any thought, so that it can check a format.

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

    def __call__(self, completions: list[Any], parsed_replies: Parsed = None, **_: Any) -> list[float]:
        texts = [
            parsed_replies[i][-1].written if parsed_replies and not isinstance(completion, str) else text_of(completion)
            for i, completion in enumerate(completions)
        ]
        return [float(bool(self.pattern.search(text))) for text in texts]


class Length(Reward):
    """−|tokens − target| / target: 0 at the target length, and −1 at none or at twice as much.

    Args:
        target: In tokens that the policy wrote. An episode's observations do not count.
        allow_shorter: Penalise only what is longer.
        name: The name in the metrics.
        weight: Its factor in the sum.
    """

    def __init__(self, target: int, allow_shorter: bool = False, name: str = "length", weight: float = 1.0) -> None:
        super().__init__(name=name, weight=weight)
        require_at_least(1, target=target)
        self.target, self.allow_shorter = target, allow_shorter

    def __call__(self, completion_ids: list[list[int]], parsed_replies: Parsed = None, **_: Any) -> list[float]:
        written = [sum(reply.tokens for reply in replies) for replies in parsed_replies or ()]
        excess = [count / self.target - 1 for count in written or map(len, completion_ids)]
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
