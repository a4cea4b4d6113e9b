"""Whether an `Engine` keeps the promises that training relies on."""

import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lit_rl.algorithms import SFT
from lit_rl.engines.publishing import current_weights, published_names, write_weights
from lit_rl.engines.remote_sampler import EngineSampler
from lit_rl.engines.startup import TEXT, check_features, check_servers, published_dtype
from lit_rl.errors import require
from lit_rl.models.adapters import is_adapted
from lit_rl.models.load import Source
from lit_rl.rollouts.engine import VERSION_PREFIX, Engine, Reply, Weights
from lit_rl.sampling import Sampling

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
    dtype = published_dtype(engine, threading.Event())
    with tempfile.TemporaryDirectory(dir=engine.folder) as root:
        Path(root).chmod(0o755)  # The server may run as another user.

        def published() -> EngineSampler:
            version = f"{VERSION_PREFIX}{uuid.uuid4().hex[:12]}"
            weights = Weights(Path(root, version).resolve(), version, is_adapted(network.model))
            state = current_weights(network, published_names(network), dtype)
            write_weights(network, state, weights.folder)
            return EngineSampler(engine, codec, weights, threading.Event())

        sampler = check_servers(published, network, lambda action: action())
        found = ["Log-probs are the policy's, and follow the temperature.", "New weights take effect."]
        return found + [f"{server}: {fact}" for server in sampler.servers for fact in _check_settings(sampler, server)]


def _ask(sampler: EngineSampler, server: Engine, **settings: Any) -> list[Reply]:
    prompts = [sampler.codec.tokenizer.encode(TEXT)[:TOKENS] or [0]] * ROWS
    seeds = [(row,) for row in range(ROWS)]
    return sampler.replies([server] * ROWS, prompts, [TOKENS] * ROWS, Sampling(**settings), seeds)


def _check_settings(sampler: EngineSampler, server: Engine) -> Iterator[str]:
    def sampled(**settings: Any) -> list[list[int]]:
        return [reply.ids for reply in _ask(sampler, server, **settings)]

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
