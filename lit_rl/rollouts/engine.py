"""The interface to a sampler in another process. Retries, checks and the choice of weights are not its job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from lit_rl.sampling import Sampling

VERSION_PREFIX = "lit_rl-"


@dataclass(frozen=True)
class Weights:
    """The policy at one moment, in a folder that stays until newer weights have been loaded.

    Args:
        folder: What `save_pretrained` writes, without the tokenizer.
        version: A name that no other weights have had.
        adapter: Whether the folder holds a LoRA adapter alone.
    """

    folder: Path
    version: str
    adapter: bool = False


@dataclass(frozen=True)
class Request:
    """One response to sample.

    Args:
        prompt: Token ids, to which nothing may be added.
        sampling: Its `max_new_tokens` is this response's limit. Its `stops` are all that may end the response, the
            model's EOS included.
        seed: Below 2³¹.
        weights: What to sample from. The engine has been told to load them.
    """

    prompt: list[int]
    sampling: Sampling
    seed: int
    weights: Weights


@dataclass(frozen=True)
class Reply:
    """What an engine sampled.

    Args:
        ids: The new tokens, with the one that stopped them.
        log_probs: Of each token, under the distribution that it was drawn from, and so after the temperature.
        finished: Whether a stop ended the response, rather than its limit.
        version: That of the weights which made every token, as the server reports it. None if they are not known.
    """

    ids: list[int]
    log_probs: list[float]
    finished: bool
    version: str | None


class Engine:
    """Token ids in; token ids, log-probs and finish reasons out. A subclass writes `load` and `generate`.

    When either raises, or a reply cannot be used, the weights are loaded again and the request is repeated. Raise a
    `UsageError` where that cannot help. Messages name an engine by its `str`.

    Attributes:
        features: What it can do besides a temperature, a limit and stop ids: names of `Sampling`'s other settings,
            "stop_strings" and "lora".
        max_stop_strings: The most that one request may have, if there is a limit.
        concurrency: The most calls of `generate` that one rank makes at once, each on a thread of its own.
        retries: Further tries after a failure.
        pause: Seconds before the first of them. It doubles each time, up to a minute.
        tolerance: How far its log-probs may be from the policy's at start-up, in nats per token.
        folder: Where to write the weights; by default the Trainer's `default_root_dir`.
        dtype: The type in which to write them; by default what `served_dtype` says, or else fp32.
        mends: What to tell a user whose server has the wrong model, tokenizer, kind of log-probs or context.
    """

    features: frozenset[str] = frozenset()
    max_stop_strings: int | None = None
    concurrency: int = 1
    retries: int = 8
    pause: float = 2.0
    tolerance: float = 0.15
    folder: str | None = None
    dtype: str | None = None
    mends: ClassVar[Mapping[str, str]] = {
        "model": "Start the server with the policy's model.",
        "tokenizer": "Start the server with the policy's tokenizer.",
        "log_probs": "It must return those of the distribution that it draws from.",
        "context": "Start the server with a longer context.",
    }

    def load(self, weights: Weights) -> None:
        """Take these weights, and forget all that was cached from others.

        One rank calls it for all, while none is sampling. After a failure any rank may call it with the same weights.
        """
        raise NotImplementedError

    def generate(self, request: Request) -> Reply:
        """Sample one response. Raise a `TimeoutError` rather than wait for ever."""
        raise NotImplementedError

    def tokenize(self, text: str) -> list[int] | None:
        """The server's ids for `text`, without BOS or EOS, to compare tokenizers. None if it has no tokenizer."""
        return None

    def context(self) -> int | None:
        """The most tokens that a prompt and its response may have together. None if that is not known."""
        return None

    def served_dtype(self) -> str | None:
        """The type in which the server holds its weights, such as "bfloat16". None if that is not known."""
        return None

    def unservable(self, adapter: Mapping[str, Any]) -> list[str]:
        """The names of those settings of an adapter, given as peft's config, that the server cannot follow."""
        return []

    def interrupt(self) -> None:
        """Make the calls that are under way end soon. Otherwise a run that is stopped waits for them."""

    def replicas(self) -> Sequence["Engine"]:
        """An engine for each of its servers. All are given the weights, and the rows are divided among them."""
        return [self]

    def __str__(self) -> str:
        return type(self).__name__
