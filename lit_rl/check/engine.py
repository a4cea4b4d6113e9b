"""Whether an `Engine` keeps the promises that training relies on."""

import math
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from lit_rl.algorithms import SFT
from lit_rl.engines.publishing import current_weights, published_names, write_weights
from lit_rl.engines.remote_sampler import EngineSampler, completions_of
from lit_rl.engines.startup import TEXT, check_features, check_log_probs, check_tokenizers
from lit_rl.errors import require
from lit_rl.models.adapters import is_adapted
from lit_rl.models.load import Source, resolve_dtype
from lit_rl.models.policy import Policy
from lit_rl.rollouts.engine import VERSION_PREFIX, Engine, Reply, Weights
from lit_rl.sampling import Sampling
from lit_rl.types import Rows, padded

ROWS, TOKENS, HOT = 8, 6, 1.5


@torch.no_grad()
def check_engine(engine: Engine, policy: Source, **settings: Any) -> list[str]:
    """Try an engine on a model. Returns what was found to hold, and raises a `UsageError` at the first fault.

    Args:
        engine: Its server must be running. It is left with the policy's weights.
        policy: A hub name, a folder or a transformers model.
        **settings: Others of an algorithm's arguments, such as `tokenizer`, or `lora` to check adapters.
    """
    module = SFT(policy, **settings)
    network, codec = module.policy, module.codec
    check_features(engine, network, codec)
    with tempfile.TemporaryDirectory(dir=engine.folder) as root:
        Path(root).chmod(0o755)  # The server may run as another user.

        def published() -> EngineSampler:
            version = f"{VERSION_PREFIX}{uuid.uuid4().hex[:12]}"
            weights = Weights(Path(root, version).resolve(), version, is_adapted(network.model))
            state = current_weights(network, published_names(network), resolve_dtype(engine.dtype))
            write_weights(network, state, weights.folder)
            return EngineSampler(engine, codec, weights, threading.Event())

        first = published()
        check_tokenizers(first)
        first.load()
        found = [f"Log-probs follow the temperature, and are {check_log_probs(first, network):.4f} from the policy's."]
        for server in first.servers:
            found += [f"{server}: {fact}" for fact in _check_settings(first, server)]
        try:
            found.append(_check_new_weights(published, network))
        finally:
            first.load()
    return found


def _ask(sampler: EngineSampler, server: Engine, **settings: Any) -> tuple[Rows, list[Reply]]:
    prompts = [sampler.codec.tokenizer.encode(TEXT)[:TOKENS] or [0]] * ROWS
    seeds = [(row,) for row in range(ROWS)]
    replies = sampler.replies([server] * ROWS, prompts, [TOKENS] * ROWS, Sampling(**settings), seeds)
    ids, mask = padded(prompts, "left")
    return Rows(prompt_ids=ids, prompt_mask=mask), replies


def _check_settings(sampler: EngineSampler, server: Engine) -> Iterator[str]:
    def sampled(**settings: Any) -> list[list[int]]:
        return [reply.ids for reply in _ask(sampler, server, **settings)[1]]

    drawn, greedy = sampled(temperature=HOT), sampled(temperature=0)
    require(len(set(map(tuple, drawn))) > 1, f"{server} gives the same response for different seeds.")
    require(len({ids[0] for ids in greedy}) == 1, f"{server} is not greedy at temperature 0.")
    yield "Seeds give different responses, and temperature 0 is greedy."

    likeliest = greedy[0][0]
    stopped = sampled(temperature=0, stop=[likeliest])
    require(stopped[0] == [likeliest], f"{server} does not end a response with its stop token.")
    yield "A response ends with its stop token, or at its limit."

    for name, value in {"top_k": 1, "top_p": 1e-6}.items():
        if name in server.features:
            require(all(ids[0] == likeliest for ids in sampled(**{name: value})), f"{server} ignores {name}.")
            yield f"{name} is obeyed."
    if "min_new_tokens" in server.features:
        held = sampled(temperature=0, stop=[likeliest], min_new_tokens=2)
        require(len(held[0]) > 2, f"{server} ignores min_new_tokens.")
        yield "min_new_tokens is obeyed."
    if "stop_strings" in server.features and (text := sampler.codec.decode(greedy[0][:2])):
        require(len(sampled(temperature=0, stop=text)[0]) <= 2, f"{server} does not end a response at a stop string.")
        yield "A stop string is obeyed."


def _check_new_weights(published: Callable[[], EngineSampler], policy: Policy) -> str:
    """After it is given changed weights, its log-probs must be far nearer to theirs than to the earlier ones."""
    trained = [p for p in policy.parameters() if p.requires_grad]
    before, generator = [p.data for p in trained], torch.Generator().manual_seed(0)
    # An adapter's second matrices start at 0, so they have no size of their own.
    after = [x + 0.1 * (float(x.std()) or 0.5) * torch.randn(x.shape, generator=generator).to(x) for x in before]

    def install(values: list[torch.Tensor]) -> None:
        for parameter, value in zip(trained, values, strict=True):
            parameter.data = value

    nearest = math.inf
    try:
        install(after)
        sampler = published()
        sampler.load()
        for server in sampler.servers:
            rows, gaps = completions_of(*_ask(sampler, server)).to(policy.device), []
            for values in (before, after):
                install(values)
                own = policy.token_stats(rows, policy(rows)).log_probs
                gaps.append(float((own - rows.old_log_probs)[rows.mask].abs().mean()))
            require(gaps[1] < gaps[0] / 2, f"{server} names the new weights, but does not sample from them.")
            nearest = min(nearest, gaps[0])
    finally:
        install(before)
    return f"New weights take effect: the samples are then {nearest:.4f} from the earlier ones."
