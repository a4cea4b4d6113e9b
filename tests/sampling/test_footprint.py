"""The sampler's memory is linear in the length and can be foretold, and smaller pieces change no result."""

import gc

import pytest
import torch
from torch.testing import assert_close

from lit_rl import Sampling
from lit_rl.sampling.attention import _causal
from lit_rl.sampling.footprint import batches, sampler_bytes
from lit_rl.sampling.sampler import Sampler
from tests import tiny
from tests.sampling.tensor_bytes import TensorBytes
from tests.sampling.test_slots import CLOSE, EXPERTS, assert_plain, built, fed, rows_of

LONG = {"max_position_embeddings": 4096}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
LINEAR = {f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
MODELS = {
    "llama": lambda: tiny.model("llama", **LONG),
    "window": lambda: tiny.model("mistral", **LONG),
    "capped": lambda: built("gemma2", head_dim=8, attn_logit_softcapping=0.1, attn_implementation="eager", **LONG),
    "sinks": lambda: built("gpt_oss", head_dim=8, sliding_window=5, **EXPERTS, **LONG),
    "longrope": lambda: built("phi3", original_max_position_embeddings=16, rope_parameters=dict(LONGROPE)),
    "hybrid": lambda: built("qwen3_5_text", head_dim=8, layer_types=["linear_attention", "full_attention"], **LINEAR),
    "bloom": lambda: tiny.model("bloom"),
    "mamba": lambda: tiny.model("mamba"),
    "bart": lambda: tiny.model("bart"),
}


def sampler_for(model, **settings):
    """A sampler whose model has had its trials."""
    module = tiny.module("SFT", source=model)
    Sampler(module.policy, module.codec, prefill_tokens=1).sample(rows_of([[4, 5]]), Sampling(1), [[0]])
    return Sampler(module.policy, module.codec, **settings)


def texts(*lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(4, 40, (length,), generator=generator).tolist() for length in lengths]


def sample(sampler, histories, new=2, **settings):
    prompts = rows_of(histories, episode=list(range(len(histories))))
    return sampler.sample(prompts, Sampling(new, new, **settings), [[i] for i in range(len(histories))])


def two_turns(sampler, prompts, observations):
    with sampler.session(turns=True):
        first = sample(sampler, prompts)
        histories = [a + b + c for (a, b), c in zip(tiny.unpadded(first), observations, strict=True)]
        return first, sample(sampler, histories)


def test_rows_are_batched_under_a_limit():
    assert [(s.start, s.stop) for s in batches([2, 3, 1, 20, 1, 4, 5], 9)] == [(0, 3), (3, 4), (4, 6), (6, 7)]


@pytest.mark.parametrize("name", ["llama", "window", "capped", "sinks", "bloom"])
def test_ten_times_the_history_takes_at_most_ten_times_the_memory(name):
    sampler, peaks = sampler_for(MODELS[name]()), []
    for length in (130, 1300):
        with TensorBytes() as memory:
            two_turns(sampler, texts(length, length // 2), texts(length // 2, length))
        peaks.append(memory.peak)
    assert peaks[1] <= 10 * peaks[0]


@pytest.mark.parametrize("name", MODELS)
def test_pieces_give_the_numbers_of_plain_transformers(name, monkeypatch):
    monkeypatch.setattr("lit_rl.sampling.attention.SCORES", 150)
    monkeypatch.setattr("lit_rl.sampling.footprint.SCORES", 150 if name in ("window", "capped", "sinks") else 2**20)
    monkeypatch.setattr("lit_rl.sampling.sampler.LOGITS", 3 * len(tiny.SYMBOLS))
    sampler, (long, *short) = sampler_for(MODELS[name](), prefill_tokens=12), texts(27, 3, 5)
    for completions in two_turns(sampler, [long, long, *short], texts(1, 14, 2, 4)):
        assert_plain(MODELS[name](), completions)
    assert "long prompts in pieces" not in sampler.policy.lost or name == "mamba"


def test_no_pass_has_more_than_the_prefill_tokens():
    module = tiny.module("SFT", "llama")
    shapes = fed(module)
    two_turns(Sampler(module.policy, module.codec, prefill_tokens=10), texts(23, 3, 5), texts(2, 4, 12))
    assert shapes == [(1, 10), (1, 10), (1, 3), (2, 5), (3, 1), (2, 5), (1, 10), (1, 3), (3, 1)]


def test_a_model_that_forgets_its_state_between_pieces_reads_prompts_whole():
    module, model = tiny.module("SFT", "mamba"), tiny.model("mamba")

    def forget(_, args, kwargs):
        if kwargs["input_ids"].shape[1] > 1 and kwargs.get("cache_params") is not None:
            for state in kwargs["cache_params"].layers[-1].recurrent_states.values():
                state.zero_()

    module.policy.core.register_forward_pre_hook(forget, with_kwargs=True)
    with pytest.warns(UserWarning, match="in pieces.*recurrent state"):
        assert_plain(model, sample(Sampler(module.policy, module.codec, prefill_tokens=4), texts(9, 5)))


def test_beam_search_reads_a_prompt_in_pieces():
    whole, pieces = (sampler_for(MODELS["window"](), prefill_tokens=tokens) for tokens in (None, 8))
    widths = []
    pieces.policy.core.get_input_embeddings().register_forward_pre_hook(lambda _, x: widths.append(x[0].shape[1]))
    expected, got = (sample(sampler, texts(11), 4, num_beams=2) for sampler in (whole, pieces))
    assert tiny.unpadded(got) == tiny.unpadded(expected)
    assert "4, 4, 3, 1" in str(widths)


def test_only_a_cpu_is_asked_to_share_key_heads(monkeypatch):
    calls = []
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention", lambda q, k, v, **named: calls.append((k.shape[1], named))
    )
    for device in ("cpu", "meta"):
        _causal(*(torch.zeros(1, heads, 3, 8, device=device) for heads in (4, 2, 2)), None)
    assert [(heads, named["enable_gqa"]) for heads, named in calls] == [(2, True), (4, False)]


@pytest.mark.parametrize(
    ("vocabulary", "rows", "group", "prompt", "slots", "tokens", "top_p"),
    [(50, 16, 4, 200, 16, 256, 1), (50, 9, 1, 200, 4, 500, 1), (20000, 16, 4, 8, 8, None, 0.9)],
    ids=["cache", "prefill", "logits"],
)
def test_the_peak_is_foretold(vocabulary, rows, group, prompt, slots, tokens, top_p):
    model = tiny.model("llama", vocab_size=vocabulary, num_hidden_layers=4, intermediate_size=128)
    sampler = sampler_for(model, slots=slots, prefill_tokens=tokens, prepared_bytes=0)
    histories = [text for text in texts(*[prompt] * (rows // group)) for _ in range(group)]
    with TensorBytes() as memory:
        sample(sampler, histories, 3, top_p=top_p, temperature=0.7)
    shape = {"layers": 4, "heads": 4, "key_heads": 2, "head_width": 8, "hidden_size": 32, "intermediate_size": 128}
    work = {"slots": slots, "prefill_tokens": tokens, "rows": rows, "group_size": group, "truncates": top_p < 1}
    sizes = {"vocabulary": vocabulary, "element_size": 4, "length": prompt + 3, "new_tokens": 3}
    assert 0.95 < sampler_bytes(**shape, **work, **sizes, states=True, accelerator=False) / memory.peak < 1.2


@pytest.fixture
def quick_collection():
    """The objects of other tests need not be searched at each retry."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_out_of_memory_it_goes_on_in_smaller_pieces(name, quick_collection):
    sampler, work = sampler_for(MODELS[name](), prefill_tokens=128), (texts(30, 20, 25, 9), texts(40, 35, 2, 30))
    with TensorBytes() as memory:
        expected = two_turns(sampler, *work)
    with TensorBytes(memory.peak * 0.6) as memory, pytest.warns(UserWarning, match="ran out of memory"):
        turns = two_turns(sampler, *work)
    assert (sampler.slots, sampler.prefill_tokens) in [(2, 64), (1, 32)]
    for ours, theirs in zip(turns, expected, strict=True):
        assert tiny.unpadded(ours) == tiny.unpadded(theirs)
        assert_close(ours.old_log_probs, theirs.old_log_probs, **CLOSE)


@pytest.mark.parametrize(("sharded", "attempts"), [(False, [4, 2, 1, 1]), (True, [4])])
def test_it_gives_up_when_one_row_does_not_fit_or_the_model_is_sharded(sharded, attempts, quick_collection):
    sampler, sizes = sampler_for(MODELS["llama"](), prefill_tokens=64), []
    sampler.policy.sharded = sharded

    def full(_, inputs):
        sizes.append(len(inputs[0]))
        raise torch.OutOfMemoryError

    sampler.policy.core.get_input_embeddings().register_forward_pre_hook(full)
    with pytest.raises(torch.OutOfMemoryError):
        sample(sampler, texts(2, 3, 4, 5))
    assert sizes == attempts
    assert (sampler.slots, sampler.prefill_tokens, sampler.prepared_bytes) == (None, 64, None)
