"""Differences between two models, with intervals.

The unit is the prompt. Its samples are first reduced to one number for each model, since they are not independent.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lit_rl.errors import UsageError

try:
    from scipy import stats
except ImportError as error:
    raise UsageError("Comparisons need scipy. Install lit_rl's `compare` extra: pip install '.[compare]'.") from error

CONFIDENCE = 0.95
Scores = Sequence[float | None]  # of one prompt's samples; None where one was not scored


@dataclass(frozen=True)
class Difference:
    """B less A, over `count` prompts or texts. Its standard `error` is infinite where there is only one."""

    a: float
    b: float
    error: float
    count: int
    of_logs: bool = False  # whether `error` is that of log(b / a)

    @property
    def difference(self) -> float:
        return self.b - self.a

    def interval(self, confidence: float = CONFIDENCE) -> tuple[float, float]:
        """Student's paired t-interval."""
        reach = float(stats.t.ppf((1 + confidence) / 2, max(self.count - 1, 1))) * self.error
        if self.of_logs and math.isfinite(reach):
            return self.b * math.exp(-reach) - self.a, self.b * math.exp(min(reach, 80)) - self.a
        return self.difference - reach, self.difference + reach


def paired(a: Sequence[float], b: Sequence[float], step: float = 0.0) -> Difference:
    """From one number for each prompt and model.

    Where few prompts differ on a pass-or-fail score, their spread understates the error, down to 0. So the sum of
    squares gets one more `step`, which is how far one sample's verdict can move its prompt's number.
    """
    count = len(a)
    error = math.inf
    if count > 1:
        error = math.sqrt((np.var(np.subtract(b, a)) + step**2 / count) / (count - 1))
    return Difference(float(np.mean(a)), float(np.mean(b)), error, count)


def best_of(scores: Sequence[float], k: int) -> float:
    """The mean, over all ways to choose k of the scores, of their best. For scores of 0 and 1 that is pass@k."""
    ways = math.comb(len(scores), k)
    return math.fsum(score * (math.comb(worse, k - 1) / ways) for worse, score in enumerate(sorted(scores)))


def of_samples(a: Sequence[Scores], b: Sequence[Scores], k: int = 1, alike: bool = False) -> Difference | None:
    """The best of k samples, which for k = 1 is their mean. A prompt counts if both models have k scores for it.

    Args:
        alike: Whether the two models gave the very same responses, so that equal scores are no accident.
    """
    scored = [[[x for x in side if x is not None] for side in prompt] for prompt in zip(a, b, strict=True)]
    scored = [prompt for prompt in scored if min(map(len, prompt)) >= k]
    if not scored:
        return None
    levels = {x for prompt in scored for side in prompt for x in side}
    span = 1.0 if levels <= {0, 1} else max(levels) - min(levels) if len(levels) == 2 else 0.0
    first, second = ([best_of(prompt[side], k) for prompt in scored] for side in (0, 1))
    found = paired(first, second, span * k / max(len(prompt[0]) for prompt in scored))
    return replace(found, error=0.0) if alike and first == second else found


def perplexities(a: Sequence[float], b: Sequence[float], sizes: Sequence[int]) -> Difference:
    """From each text's negative log-likelihood under each model, and its size.

    A perplexity is a ratio of sums, so a long text weighs more. Its error comes from the delta method.
    """
    first, second, change = (math.fsum(losses) / sum(sizes) for losses in (a, b, np.subtract(b, a)))
    residuals = (np.subtract(b, a) - change * np.asarray(sizes)) / np.mean(sizes)
    error = float(stats.sem(residuals)) if len(sizes) > 1 else math.inf if change else 0.0
    return Difference(math.exp(min(first, 80)), math.exp(min(second, 80)), error, len(sizes), of_logs=True)
