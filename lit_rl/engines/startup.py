"""What an engine cannot do, and a server that is not the policy, refused before anything is trained."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from lit_rl.engines.remote_sampler import EngineSampler, check_sampling, completions_of, require_room
from lit_rl.engines.retrying import Caller
from lit_rl.errors import EngineError, require
from lit_rl.models.adapters import is_adapted
from lit_rl.models.load import resolve_dtype
from lit_rl.models.policy import Policy
from lit_rl.rollouts.engine import Engine
from lit_rl.sampling import Sampling
from lit_rl.text.codec import Codec
from lit_rl.types import Completions, Rows, padded

TEXT = "The 12 cats of Zürich don't sleep.\n  def f(x): return x"
TRIALS, TRIAL_TOKENS, COOL = 4, 8, 0.5


def check_features(engine: Engine, policy: Policy, codec: Codec, **samplings: Sampling) -> None:
    """`samplings` are named as the arguments that gave them."""
    require(not policy.has_encoder, "An engine samples from decoder-only models. Remove `engine`.")
    require(
        policy.whole is None,
        "This model also sees, and a server would not know the names of its language model's weights. "
        "Use a model of text alone, or remove `engine`.",
    )
    require(
        "lora" in engine.features or not is_adapted(policy.model),
        f"{engine} cannot load an adapter. Remove `lora`, or use another engine.",
    )
    if is_adapted(policy.model):
        adapter = policy.model.active_peft_config.to_dict()
        unservable = ", ".join(f"{name}={adapter[name]!r}" for name in engine.unservable(adapter))
        require(
            not unservable,
            f"{engine} cannot serve an adapter with {unservable}. Take that out of `lora`, or remove `engine`.",
        )
    for argument, sampling in samplings.items():
        check_sampling(engine, sampling, codec, argument)


def check_context(engine: Engine, tokens: int, stopping: threading.Event) -> None:
    """Refuse a server that has no room for `tokens`: the longest prompt with its response, or the longest episode."""
    for server, context in Caller(engine, stopping).ask_each(lambda server: (server, server.context())):
        require_room(server, context, tokens)


def published_dtype(engine: Engine, stopping: threading.Event) -> torch.dtype:
    """The type in which to write whole weights: the one that was asked for, or else the servers', or else fp32."""
    if engine.dtype:
        return resolve_dtype(engine.dtype)
    served = set(Caller(engine, stopping).ask_each(lambda server: server.served_dtype()))
    return resolve_dtype(served.pop() if len(served) == 1 else None)


def _check_tokenizers(sampler: EngineSampler) -> None:
    tokenizer = sampler.codec.tokenizer
    text = TEXT + "".join(list(tokenizer.get_added_vocab())[-8:])
    ours = tokenizer.encode(text, add_special_tokens=False)
    answers = sampler.ask_each(lambda server: server.tokenize(text))
    for server, theirs in zip(sampler.servers, answers, strict=True):
        require(
            theirs is None or theirs == ours,
            f"{server} has another tokenizer than the policy. {server.mends['tokenizer']}",
        )


@torch.no_grad()
def check_servers(publish: Callable[[], EngineSampler], policy: Policy, once: Callable[..., Any]) -> EngineSampler:
    """Refuse a server that does not follow the policy. Returns the sampler of the policy's weights, which are loaded.

    At the start of a run, a server that ignores what it is sent is as near to the policy as one that works. So is one
    that misreads an adapter, since a new adapter changes nothing. They are therefore tried on moved weights first.

    Args:
        publish: Writes the policy's weights as they are now.
        once: Runs a function on one rank, and gives its result to all.
    """
    with _moved(policy):
        moved = publish()
        once(partial(_check_tokenizers, moved))  # First, as another model's server may not survive our weights.
        if math.isfinite(moved.engine.tolerance):
            once(moved.load)
        samples = once(lambda: [_trial(moved, server, 1.0) for server in _judged(moved)])
        near = once(lambda: [_gap(policy, rows) for rows in samples])
    sampler = publish()

    once(sampler.load)
    for server, rows, gap in zip(_judged(sampler), samples, near, strict=True):
        once(partial(_compare, sampler, server, policy, rows, gap))
    return sampler


def _compare(sampler: EngineSampler, server: Engine, policy: Policy, moved: Completions, moved_gap: float) -> None:
    """`moved` is what the server sampled from the moved weights, and `moved_gap` how far that was from them."""
    gap, cool = _gap(policy, _trial(sampler, server, 1.0)), _trial(sampler, server, COOL)
    require(
        gap <= sampler.engine.tolerance,
        f"{server} does not serve the policy: its log-probs are {gap:.2f} nats per token away. "
        f"{server.mends['model']} If one side is quantised, raise the engine's `tolerance` instead.",
    )
    # Rounding shows in both gaps alike. A fault shows in one, as a share of how far the weights were moved.
    least, most = sorted([gap, moved_gap])
    require(
        most <= 3 * least + _gap(policy, moved) / 5 + 1e-3,
        f"{server} names new weights, but does not sample from them: once they change, its log-probs are {most:.3f} "
        "nats per token from the policy's. Check that it reloads weights, and that it scales an adapter as peft does.",
    )
    require(
        _gap(policy, cool, COOL) <= _gap(policy, cool) + 1e-3,
        f"The log-probs of {server} ignore the temperature. {server.mends['log_probs']}",
    )


@torch.no_grad()
def check_again(sampler: EngineSampler, policy: Policy) -> None:
    """In mid-run, once the servers have been told to load the policy's present weights."""
    for server in _judged(sampler):
        if (gap := _gap(policy, _trial(sampler, server, 1.0))) > sampler.engine.tolerance:
            raise EngineError(
                f"{server} no longer follows the policy: its log-probs are {gap:.2f} nats per token away. Restart it, "
                "and check that it reloads weights. If it rounds them coarsely, raise the engine's `tolerance`."
            )


def _judged(sampler: EngineSampler) -> Sequence[Engine]:
    return sampler.servers if math.isfinite(sampler.engine.tolerance) else ()


@contextmanager
def _moved(policy: Policy) -> Iterator[None]:
    """For a while, add noise to the adapter, or else to the norms and biases. Both are small enough to copy."""
    trained = [p for p in policy.parameters() if p.requires_grad]
    small = trained if is_adapted(policy.model) else [p for p in trained if p.ndim == 1]
    own = [p.to_local() if isinstance(p, DTensor) else p for p in small]
    before, generator = [x.clone() for x in own], torch.Generator().manual_seed(0)
    try:
        for x in own:
            size = float(x.square().mean().sqrt()) or 0.5  # An adapter's second matrices start at 0.
            x += 0.1 * size * torch.randn(x.shape, generator=generator).to(x)
        yield
    finally:
        for x, value in zip(own, before, strict=True):
            x.copy_(value)


def _trial(sampler: EngineSampler, server: Engine, temperature: float) -> Completions:
    prompts = [sampler.codec.tokenizer.encode(TEXT)[:TRIAL_TOKENS] or [0]] * TRIALS
    sampling, seeds = Sampling(temperature=temperature), [(i,) for i in range(TRIALS)]
    ids, mask = padded(prompts, "left")
    replies = sampler.replies([server] * TRIALS, prompts, [TRIAL_TOKENS] * TRIALS, sampling, seeds)
    return completions_of(Rows(prompt_ids=ids, prompt_mask=mask), replies)


def _gap(policy: Policy, rows: Completions, temperature: float = 1.0) -> float:
    """How far a server's log-probs are from the policy's, in nats per token."""
    rows = rows.to(policy.device)
    own = policy.token_stats(rows, policy(rows), temperature).log_probs
    return float((own - rows.old_log_probs)[rows.mask].abs().mean())
