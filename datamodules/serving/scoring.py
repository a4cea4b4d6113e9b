"""Scores a data set with a reward: once, and in batches. A ready-made model's scores are cached."""

import json
import math
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import xxhash
from tqdm.auto import tqdm

import lit_rl
from lit_rl.datamodules.serving.json_values import Opaque, pack
from lit_rl.datamodules.serving.store import cached
from lit_rl.errors import require
from lit_rl.models.scorer import Scorer
from lit_rl.rewards import Reward
from lit_rl.rewards.combined import WeightedSum
from lit_rl.types import Example

ROWS_PER_CALL = 256
# Any other code, even a subclass of these, may depend on a module, a file or a server that no key can see.
MODELS = ("Classifier", "LabelConsistency", "Entailment", "EmbeddingSimilarity", "Coverage")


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
            inputs = zip(*((e.prompt, e.completion, e.columns) for e in batched), strict=True)
            totals, _ = reward(*inputs, origins, finished=[True] * len(batch))  # type: ignore[call-arg]
            scores += [math.nan if total is None else total for total in totals]
        return np.array(scores)

    try:
        key = xxhash.xxh3_128_hexdigest(repr((digest, identity(list(reward.parts.values())))).encode())
    except Opaque:  # A cached score could be stale.
        return compute()
    return np.load(cached(f"scores-{key}", lambda to: np.save(to / "scores.npy", compute())) / "scores.npy")


def identity(parts: list[Reward]) -> Any:
    """What the weighted sum of `parts` depends on. Raises `Opaque` unless all of them are ready-made models."""
    models = [part.unwrapped for part in parts]
    if not set(map(type, models)) <= {getattr(lit_rl.rewards, name) for name in MODELS}:
        raise Opaque("a reward with code of its own")
    settings = [(type(model).__name__, {k: _describe(v) for k, v in vars(model).items()}) for model in models]
    return _own_code(), torch.__version__, transformers.__version__, settings, [part.weight for part in parts]


def _own_code() -> str:
    package = Path(lit_rl.__file__).parent
    files = sorted(path for folder in ("rewards", "models", "text") for path in (package / folder).glob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in files))


def _describe(value: Any) -> Any:
    if isinstance(value, Scorer):
        sight = [value.processing.described()] if value.processing else []
        return _model_digest(value.core), repr(value.reading), _describe(value.tokenizer), *sight
    if isinstance(value, transformers.PreTrainedTokenizerBase):
        return tokenizer_digest(value), value.model_max_length
    return _model_digest(value) if isinstance(value, torch.nn.Module) else pack(value)


def _model_digest(model: Any) -> str:
    """Of the config and the weights as they are now, whatever files they came from."""
    if not all(type(part).__module__.startswith(("torch.", "transformers.", "lit_rl.")) for part in model.modules()):
        raise Opaque("a model with code or adapters of its own")
    digest = xxhash.xxh3_128(model.config.to_json_string(use_diff=False).encode())
    for name, tensor in model.state_dict().items():
        digest.update(f"{name} {tensor.dtype}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def tokenizer_digest(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    of_last_call = {"padding": None, "truncation": None}
    content = json.loads(backend.to_str()) | of_last_call if backend else sorted(tokenizer.get_vocab().items())
    described = type(tokenizer).__name__, content, tokenizer.chat_template, tokenizer.special_tokens_map
    return xxhash.xxh3_128_hexdigest(repr(described).encode())
