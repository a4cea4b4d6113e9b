"""Scores a data set with a reward: once, in batches, and cached by the rows and the reward themselves."""

import inspect
import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import xxhash
from tqdm.auto import tqdm

from lit_rl.datamodules.store import cached
from lit_rl.errors import require
from lit_rl.models.scorer import Scorer
from lit_rl.rewards import Reward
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
            reward.check_columns({name for example in batched for name in example.columns})
            inputs = zip(*((e.prompt, e.reply, e.columns) for e in batched), strict=True)
            totals, _ = reward(*inputs, origins, finished=[True] * len(batch))  # type: ignore[call-arg]
            scores += [math.nan if total is None else total for total in totals]
        return np.array(scores)

    try:
        key = xxhash.xxh3_128_hexdigest(repr((digest, _identity(reward.parts, set()))).encode())
    except TypeError:  # What the reward depends on cannot be told, so a cached score could be stale.
        return compute()
    return np.load(cached(f"scores-{key}", lambda to: np.save(to / "scores.npy", compute())) / "scores.npy")


def _identity(value: Any, seen: set[int]) -> Any:
    """Everything that a reward's result depends on: its code, the values that it uses, and its weights."""
    if value is None or isinstance(value, bool | int | float | str | bytes | Path):
        return value
    if isinstance(value, list | tuple):
        return [_identity(item, seen) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_identity(item, seen)) for item in value)
    if isinstance(value, dict):
        return [_identity(item, seen) for item in value.items()]
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _identity(value.co_consts, seen)
    if id(value) in seen:
        return None
    seen = seen | {id(value)}
    if isinstance(value, Scorer) and value.fingerprint:
        return (value.fingerprint, repr(value.reading), str(value.frozen_dtype), tokenizer_digest(value.tokenizer))
    if isinstance(value, partial):
        return _identity((value.func, value.args, value.keywords), seen)
    if isinstance(value, Reward):
        own = [member for cls in type(value).__mro__ for member in vars(cls).values() if inspect.isfunction(member)]
        return _identity([vars(value), [member.__code__ for member in own], type(value).__call__], seen)
    if inspect.isfunction(value) and value.__module__.partition(".")[0] not in ("lit_rl", "torch"):
        used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return _identity([value.__code__, value.__defaults__, value.__kwdefaults__, used, closure], seen)
    if isinstance(value, ModuleType | type) or inspect.isfunction(value) or inspect.isbuiltin(value):
        return value.__name__
    raise TypeError(type(value))


def _names(code: CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]


def tokenizer_digest(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    content = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    described = type(tokenizer).__name__, content, tokenizer.chat_template, tokenizer.special_tokens_map
    return xxhash.xxh3_128_hexdigest(repr(described).encode())
