"""Stands in for the built-in sampler: it divides rows among an engine's servers, and checks each reply."""

import math
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from lit_rl.engines.request_stream import RequestStream
from lit_rl.engines.retrying import Call, Caller
from lit_rl.errors import require
from lit_rl.rollouts.engine import Engine, Reply, Request, Weights
from lit_rl.sampling import Sampling
from lit_rl.sampling.constraints import Stops, token_limits
from lit_rl.sampling.responses import Guide
from lit_rl.sampling.turn_stream import Ask, Stream
from lit_rl.text.codec import Codec
from lit_rl.types import FIRST_PICTURE_ID, Completions, Rows, padded

# Each setting that an engine may lack, with the value that turns it off.
OPTIONAL = {"min_new_tokens": 0, "top_k": 0, "top_p": 1, "exploration": 0, "num_beams": 1, "no_repeat_ngram_size": 0}
NO_PICTURES = (
    "{} is sent only token ids, so it would sample without seeing the images {}. Remove `engine`. To sample while "
    "the model trains, set max_lag, which needs no engine."
)


class EngineSampler(Caller):
    """Samples from one version of the weights, and returns nothing that came from another.

    Args:
        stopping: Once it is set, whatever is under way ends with a `CancelledError`.
    """

    def __init__(self, engine: Engine, codec: Codec, weights: Weights, stopping: threading.Event) -> None:
        super().__init__(engine, stopping)
        self.codec, self.weights = codec, weights

    def restore(self, server: Engine) -> None:
        server.load(self.weights)

    @cached_property
    def _contexts(self) -> dict[int, int | None]:
        """By each server's id."""
        return dict(self.ask_each(lambda server: (id(server), server.context())))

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
        stops, rows = Stops(sampling, self.codec), zip(servers, prompts, limits, seeds, strict=True)
        return self.persist([self._call(*row, sampling, stops) for row in rows])

    def stream(self, size: int, sampling: Sampling) -> Stream:
        def call_for(ask: Ask) -> Call[Reply]:
            check_sampling(self.engine, ask.sampling, self.codec, "sampling")
            server = self.servers[ask.episode % len(self.servers)]
            return self._call(server, ask.ids, ask.limit, ask.seed, ask.sampling, Stops(ask.sampling, self.codec))

        return RequestStream(self, call_for)

    def _call(
        self, server: Engine, prompt: list[int], limit: int, seed: Sequence[int], sampling: Sampling, stops: Stops
    ) -> Call[Reply]:
        require(max(prompt) < FIRST_PICTURE_ID, NO_PICTURES.format(server, "of this prompt or episode"))
        lengths = {"max_new_tokens": limit, "min_new_tokens": min(sampling.min_new_tokens, limit)}
        settings = sampling.changed(**lengths, max_length_ratio=None, stop=[*stops.ids, *stops.strings])
        request = Request(prompt, settings, int(np.random.default_rng(seed).integers(2**31)), self.weights)
        return server, partial(self._generate, server, request, self._contexts[id(server)])

    def _generate(self, server: Engine, request: Request, context: int | None) -> Reply:
        require_room(server, context, len(request.prompt) + request.sampling.max_new_tokens)
        reply = server.generate(request)
        if fault := fault_of(reply, request, self.codec.vocabulary):
            raise ValueError(f"a reply {fault}.")
        require(max(reply.log_probs) < 1e-3, f"It gives log-probs above 0, like logits. {server.mends['log_probs']}")
        return reply


def require_room(server: Engine, context: int | None, tokens: int) -> None:
    """A server may shorten a response that does not fit, and say nothing."""
    require(
        context is None or tokens <= context,
        f"A prompt and its response may need {tokens} tokens, but the context of {server} is {context}. "
        f"{server.mends.get('context', Engine.mends['context'])} "
        "Or lower max_new_tokens, max_episode_tokens or max_prompt_length.",
    )


def check_sampling(engine: Engine, sampling: Sampling, codec: Codec, argument: str) -> None:
    used = [name for name, off in OPTIONAL.items() if (getattr(sampling, name) or 0) != off]
    if strings := Stops(sampling, codec).strings:
        used.append("stop_strings")
    lacking = ", ".join(name for name in used if name not in engine.features)
    require(not lacking, f"{engine} cannot sample with {lacking}. Take that out of `{argument}`, or remove `engine`.")
    require(
        engine.max_stop_strings is None or len(strings) <= engine.max_stop_strings,
        f"{engine} takes at most {engine.max_stop_strings} stop strings, but `{argument}` comes to {len(strings)}: "
        f"{list(strings)}. Give fewer, or remove `engine`.",
    )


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
