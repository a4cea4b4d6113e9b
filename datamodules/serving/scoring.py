"""Scores a data set with a reward: once, and in batches. A ready-made model's scores are cached."""

import math
from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np
import xxhash
from tqdm.auto import tqdm

from lit_rl.datamodules.serving.identity import identity
from lit_rl.datamodules.serving.json_values import Opaque
from lit_rl.datamodules.serving.store import cached
from lit_rl.errors import require
from lit_rl.rewards.combined import WeightedSum
from lit_rl.types import Example

ROWS_PER_CALL = 256


def score_examples(
    reward: WeightedSum, examples: Callable[[], Iterable[tuple[str, Example]]], count: int, digest: str
) -> np.ndarray:
    """Each example's score, or NaN where the reward gave None."""

    def compute() -> np.ndarray:
        scores: list[float] = []
        rows = iter(tqdm(examples(), "Scoring", count, delay=2, unit=" rows"))
        while batch := list(islice(rows, ROWS_PER_CALL)):
            for origin, example in batch:
                require(example.reply is not None, f"{origin} has no output to score. Add a `completion`.")
            origins, batched = zip(*batch, strict=True)
            reward.check_columns({name: origin for origin, example in batch[::-1] for name in example.columns})
            inputs = zip(*((e.prompt, e.turns[-1:] if e.is_chat else e.reply, e.columns) for e in batched), strict=True)
            totals, _ = reward(*inputs, origins, finished=[True] * len(batch))  # type: ignore[call-arg]
            scores += [math.nan if total is None else total for total in totals]
        return np.array(scores)

    try:
        key = xxhash.xxh3_128_hexdigest(repr((digest, identity(list(reward.parts.values())))).encode())
    except Opaque:  # A cached score could be stale.
        return compute()
    return np.load(cached(f"scores-{key}", lambda to: np.save(to / "scores.npy", compute())) / "scores.npy")
