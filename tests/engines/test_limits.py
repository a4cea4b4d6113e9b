"""A server's context, type, queue and refusals."""

import threading
import time
from pathlib import Path

import pytest
import torch

from lit_rl import VLLM, EngineError, Sampling, UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.engines.remote_sampler import EngineSampler
from lit_rl.engines.startup import check_context, published_dtype
from lit_rl.rollouts import Weights
from tests import tiny, tiny_vision
from tests.engines.stand_in import WEIGHT_ROUTES, Refused
from tests.rollouts import seeing

NEVER = threading.Event()
pytestmark = pytest.mark.filterwarnings("ignore:vLLM at")


def asker(server, **settings):
    """A function that asks for `rows` responses of exactly `tokens` tokens, after prompts of three."""
    engine = VLLM(server.url, **{"retries": 2, "pause": 0} | settings)
    sampler = EngineSampler(engine, tiny.module("SFT").codec, Weights(Path(), "default"), NEVER)

    def ask(tokens=2, rows=1):
        sampling = Sampling(tokens, min_new_tokens=tokens)
        replies = sampler.replies(sampler.servers * rows, [[5, 6, 7]] * rows, [tokens] * rows, sampling, [(0,)] * rows)
        return [len(reply.ids) for reply in replies]

    return ask


def test_a_short_context_is_refused_at_start_up(serve):
    long, short = serve(), serve()
    short.context, engine = 100, VLLM([long.url, short.url])
    check_context(engine, 100, NEVER)
    with pytest.raises(UsageError, match=f"101 tokens.*{short.url} is 100.*--max-model-len"):
        check_context(engine, 101, NEVER)


@pytest.mark.parametrize(("validation", "needed"), [(None, 15 + 6), (["a" * 40], 40 + 9)])
def test_a_fit_is_refused_if_its_longest_prompt_leaves_too_little_room(serve, validation, needed):
    server = serve()
    server.context = needed - 1
    module = tiny.module("GRPO", engine=VLLM(server.url), eval_sampling={"max_new_tokens": 9})
    with pytest.raises(UsageError, match=f"need {needed} tokens.*--max-model-len"):
        tiny.fit(module, TextDataModule(tiny.PROMPTS, validation, batch_size=1))
    assert not server.asked("/v1/completions")


def test_images_never_go_to_a_server_that_would_not_see_them(serve):
    server = serve()
    module, rows = seeing.module(engine=VLLM(server.url)), [{"prompt": "so", "image": tiny_vision.picture()}]
    with pytest.raises(UsageError, match="without seeing the images in the data. Remove `engine`"):
        tiny.fit(module, rows, batch_size=1)
    sampler = EngineSampler(VLLM(server.url), module.codec, Weights(Path(), "default"), NEVER)
    with pytest.raises(UsageError, match="without seeing the images of this prompt or episode"):
        sampler.sample(module.as_prompts(rows), Sampling(2), [(0,)])
    assert not server.asked("/v1/completions")


def test_a_response_is_never_shortened(serve):
    server = serve()
    server.context, ask = 6, asker(server)
    assert ask(3) == [3]
    with pytest.raises(EngineError, match="cannot be used.*7 tokens.*--max-model-len"):
        ask(4)
    assert len(server.asked("/v1/completions")) == 1
    server.context = 5  # as after a restart with another flag
    with pytest.raises(EngineError, match="cannot be used.*2 of 3 tokens.*--max-model-len"):
        ask(3)


@pytest.mark.parametrize(("status", "tries"), [(400, 1), (422, 1), (404, 3), (429, 3), (503, 3)])
def test_only_what_may_pass_is_retried(serve, status, tries):
    server, seen = serve(), []

    def refuse(route, _):
        if route == "/v1/completions":
            seen.append(route)
            raise Refused(status, "no")

    server.before = refuse
    with pytest.raises(EngineError, match=f"HTTP {status}"):
        asker(server)()
    assert len(seen) == tries


@pytest.mark.parametrize("sign", ["answers", "counters"])
def test_a_request_waits_while_the_server_makes_progress(serve, sign):
    server, queue, rows = serve(), threading.Lock(), 1 if sign == "counters" else 12

    def work(route, _):
        for _ in range(12 // rows * (route == "/v1/completions")):
            with queue:
                time.sleep(0.125)
                server.tokens += sign == "counters"

    server.before = work
    assert asker(server, timeout=1, retries=0)(rows=rows) == [2] * rows


def test_weights_are_published_in_the_servers_type(serve):
    half, full = serve(tiny.model("gpt2").bfloat16()).url, serve().url
    assert published_dtype(VLLM(half), NEVER) == torch.bfloat16
    assert published_dtype(VLLM(half, dtype="float16"), NEVER) == torch.float16
    assert published_dtype(VLLM([half, full]), NEVER) == torch.float32
    assert published_dtype(VLLM(serve(closed=WEIGHT_ROUTES).url), NEVER) == torch.float32
