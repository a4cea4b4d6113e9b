"""Stands in for the built-in sampler: it divides rows among an engine's servers, checks each reply, and retries."""

import math
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from lit_rl.errors import EngineError, UsageError, require
from lit_rl.rollouts.engine import Engine, Reply, Request, Weights
from lit_rl.sampling import Sampling
from lit_rl.sampling.constraints import Stops, token_limits
from lit_rl.sampling.responses import Guide
from lit_rl.text.codec import Codec
from lit_rl.types import Completions, Rows, padded

T = TypeVar("T")
Call = tuple[Engine, Callable[[], T]]  # a server, and something to ask of it
LONGEST_PAUSE = 60.0
GLANCE = 0.05  # seconds between two looks at whether the run is stopping
# Each setting that an engine may lack, with the value that turns it off.
OPTIONAL = {"min_new_tokens": 0, "top_k": 0, "top_p": 1, "exploration": 0, "num_beams": 1, "no_repeat_ngram_size": 0}


class EngineSampler:
    """Samples from one version of the weights, and returns nothing that came from another.

    Args:
        stopping: Once it is set, whatever is under way ends with a `CancelledError`.
    """

    def __init__(self, engine: Engine, codec: Codec, weights: Weights, stopping: threading.Event) -> None:
        self.engine, self.codec, self.weights, self.stopping = engine, codec, weights, stopping
        self.servers = engine.replicas()
        self._doubted: set[int] = set()  # the ids of servers that have failed since they last took the weights

    def session(self, **_: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def load(self) -> None:
        """Give every server the weights. One that fails now is tried again when it is asked for samples."""
        self._doubted = set(map(id, self.servers))
        self._reload(self.servers)

    def sample(
        self, prompts: Rows, sampling: Sampling, seeds: Sequence[Sequence[int]], guide: Guide | None = None
    ) -> Completions:
        """As `Sampler.sample`, without hidden states. The log-probs are the engine's."""
        require(guide is None, f"{self.engine} cannot sample under a guide. Remove `engine`.")
        check_sampling(self.engine, sampling, self.codec, "sampling")  # A callback or a subclass may have changed it.
        # An episode stays with one server, which has its earlier turns in its cache.
        places = prompts.extras.get("episode", torch.arange(len(prompts))).tolist()
        servers = [self.servers[place % len(self.servers)] for place in places]
        limits = token_limits(prompts, sampling).tolist()
        replies = self.replies(servers, prompts.prompt_lists(), limits, sampling, seeds)
        return completions_of(prompts, replies)

    def replies(
        self,
        servers: Sequence[Engine],
        prompts: Sequence[list[int]],
        limits: Sequence[int],
        sampling: Sampling,
        seeds: Sequence[Sequence[int]],
    ) -> list[Reply]:
        """A checked reply to each prompt, from the server beside it."""
        stops, calls = Stops(sampling, self.codec), []
        for server, prompt, limit, seed in zip(servers, prompts, limits, seeds, strict=True):
            lengths = {"max_new_tokens": limit, "min_new_tokens": min(sampling.min_new_tokens, limit)}
            settings = sampling.changed(**lengths, max_length_ratio=None, stop=[*stops.ids, *stops.strings])
            request = Request(prompt, settings, int(np.random.default_rng(seed).integers(2**31)), self.weights)
            calls.append((server, partial(self._generate, server, request)))
        return self.persist(calls)

    def persist(self, calls: Sequence[Call[T]]) -> list[T]:
        """Each call's result. Those that fail are repeated, after their servers have been given the weights again."""
        from tenacity import Retrying, retry_if_result, stop_after_attempt, wait_exponential

        results: dict[int, T] = {}
        Retrying(
            retry=retry_if_result(bool),
            stop=stop_after_attempt(self.engine.retries + 1),
            wait=wait_exponential(self.engine.pause, LONGEST_PAUSE),
            before_sleep=self._warn,
            retry_error_callback=self._give_up,
            sleep=self._pause,
        )(self._attempt, calls, results)
        return [results[i] for i in range(len(calls))]

    def _attempt(self, calls: Sequence[Call[T]], results: dict[int, T]) -> list[tuple[Engine, BaseException]]:
        """Make the calls that are not yet in `results`, and add them to it. Returns what failed, if any are left."""
        failures = self._reload([server for server in self.servers if id(server) in self._doubted])
        ready = [i for i, (server, _) in enumerate(calls) if i not in results and id(server) not in self._doubted]
        for i, outcome in zip(ready, self._side_by_side([calls[i][1] for i in ready]), strict=True):
            if outcome.cancelled():
                continue
            if (error := outcome.exception()) is None:
                results[i] = outcome.result()
            else:
                failures.append((calls[i][0], error))
                self._doubted.add(id(calls[i][0]))
        for server, error in failures:
            if isinstance(error, UsageError):
                raise EngineError(f"{server} cannot be used. {error}") from error
        return failures if len(results) < len(calls) else []

    def _warn(self, state: Any) -> None:
        server, error = state.outcome.result()[0]
        retry = f"Retry {state.attempt_number} of {self.engine.retries} in {state.upcoming_sleep:g} s"
        warnings.warn(f"{server} failed. {retry}. {type(error).__name__}: {error}", stacklevel=1)

    def _give_up(self, state: Any) -> None:
        server, error = state.outcome.result()[0]
        raise EngineError(
            f"{server} failed, with {self.engine.retries} retries. The last cause was {type(error).__name__}: {error}\n"
            "Check that the server is running, and read its log. More `retries` wait longer for it."
        ) from error

    def _pause(self, seconds: float) -> None:
        if self.stopping.wait(seconds):
            raise CancelledError

    def _reload(self, servers: Sequence[Engine]) -> list[tuple[Engine, BaseException]]:
        """Returns the servers that failed, each with its error."""
        outcomes = self._side_by_side([partial(server.load, self.weights) for server in servers])
        tried = [
            (s, outcome.exception()) for s, outcome in zip(servers, outcomes, strict=True) if not outcome.cancelled()
        ]
        self._doubted -= {id(server) for server, error in tried if error is None}
        return [(server, error) for server, error in tried if error is not None]

    def _side_by_side(self, jobs: Sequence[Callable[[], T]]) -> list[Future[T]]:
        """Each job's outcome. After a time-out, those that have not begun are cancelled, as each would wait as long."""
        with ThreadPoolExecutor(max(self.engine.concurrency, len(self.servers)), "lit_rl engine") as pool:
            futures: list[Future[T]] = []
            try:
                futures.extend(map(pool.submit, jobs))
                waiting = set(futures)
                while waiting:
                    done, waiting = wait(waiting, GLANCE)
                    if self.stopping.is_set():
                        raise CancelledError
                    if any(isinstance(future.exception(), TimeoutError) for future in done):
                        waiting = {future for future in waiting if not future.cancel()}
            finally:
                while running := [future for future in futures if not (future.cancel() or future.done())]:
                    for server in self.servers:
                        server.interrupt()
                    wait(running, GLANCE)
        return futures

    def _generate(self, server: Engine, request: Request) -> Reply:
        reply = server.generate(request)
        if fault := fault_of(reply, request, self.codec.vocabulary):
            raise ValueError(f"a reply {fault}.")
        require(max(reply.log_probs) < 1e-3, f"It gives log-probs above 0, like logits. {server.mends['log_probs']}")
        return reply


def check_sampling(engine: Engine, sampling: Sampling, codec: Codec, argument: str) -> None:
    used = [name for name, off in OPTIONAL.items() if (getattr(sampling, name) or 0) != off]
    if Stops(sampling, codec).strings:
        used.append("stop_strings")
    lacking = ", ".join(name for name in used if name not in engine.features)
    require(not lacking, f"{engine} cannot sample with {lacking}. Take that out of `{argument}`, or remove `engine`.")


def fault_of(reply: Reply, request: Request, vocabulary: int) -> str | None:
    """Why a reply must not be trained on, if so."""
    ids, limit, stops = reply.ids, request.sampling.max_new_tokens, request.sampling.stops
    if reply.version != request.weights.version:
        return f"came from the weights {reply.version!r}, and not from {request.weights.version!r}"
    if len(reply.log_probs) != len(ids):
        return f"has {len(ids)} tokens but {len(reply.log_probs)} log-probs"
    if not all(value is not None and math.isfinite(value) for value in reply.log_probs):
        return "has a log-prob that is missing or not finite"
    if not 0 < len(ids) <= limit or (len(ids) < limit and not reply.finished):
        return f"ended after {len(ids)} tokens, with a limit of {limit}"
    if not all(0 <= token < vocabulary for token in ids):
        return f"has a token outside the policy's vocabulary of {vocabulary}"
    if any(token in stops for token in ids[:-1]) or (ids[-1] in stops and not reply.finished):
        return "did not finish at a stop token"
    if reply.finished and ids[-1] not in stops and not any(isinstance(stop, str) for stop in stops):
        return "finished without a stop token"
    return None


def completions_of(prompts: Rows, replies: Sequence[Reply]) -> Completions:
    ids, mask = padded([reply.ids for reply in replies])
    log_probs = torch.zeros(mask.shape)
    log_probs[mask] = torch.tensor([float(value) for reply in replies for value in reply.log_probs])
    finished = torch.tensor([bool(reply.finished) for reply in replies])
    given: dict[str, Any] = {name: getattr(prompts, name) for name in ("prompt_ids", "prompt_mask", "group_size")}
    completions = Completions(**given, completion_ids=ids, mask=mask, old_log_probs=log_probs, finished=finished)
    return completions.to(prompts.prompt_ids.device).trimmed()
