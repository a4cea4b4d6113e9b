"""The fixed cache: whichever slot, batch or turn a row has, it gets the numbers of plain transformers."""

import copy
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from lit_rl import Sampling
from lit_rl.sampling.constraints import Stops
from lit_rl.sampling.responses import Responses
from lit_rl.sampling.sampler import Sampler
from lit_rl.sampling.slot_decoding import SlotDecoding
from lit_rl.sampling.slots import takes_slots
from lit_rl.types import Rows, padded
from tests import tiny

CLOSE = {"atol": 3e-5, "rtol": 1e-4}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def rows_of(histories, **extras):
    ids, mask = padded(histories, "left")
    return Rows(prompt_ids=ids, prompt_mask=mask, extras={k: torch.tensor(v) for k, v in extras.items()})


def built(family, **settings):
    tokens = {"vocab_size": len(tiny.SYMBOLS), "pad_token_id": tiny.PAD, "bos_token_id": tiny.BOS, "eos_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **tiny.LLAMA | tokens | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def assert_plain(model, completions):
    expected = torch.cat([tiny.plain_log_probs(model, *row) for row in tiny.unpadded(completions)])
    assert_close(completions.old_log_probs[completions.mask], expected, **CLOSE)


def fed(module):
    """A list that gains the shape of the ids in each pass, from now on."""
    shapes = []
    assert takes_slots(module.policy)
    module.policy.core.get_input_embeddings().register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))
    return shapes


@pytest.mark.parametrize(("family", "interval"), [("gpt2", 1), ("mistral", 4), ("bloom", 1)])
def test_a_row_has_the_same_tokens_in_any_slot(family, interval, monkeypatch):
    monkeypatch.setattr("lit_rl.sampling.slot_decoding.CPU_CHECK_INTERVAL", interval)
    module = tiny.module("SFT", family)
    histories, limits = [[4, 5, 6]] * 4 + [[7]] * 2 + [[8, 9, 4, 5, 6]], [12, 1, 3, 9, 2, 7, 12]
    sampling = Sampling(12, min_new_tokens=2, no_repeat_ngram_size=2, top_k=4, stop=["ab", "e"])
    seeds, sample = [[i] for i in range(7)], Sampler(module.policy, module.codec, slots=3).sample
    together = sample(rows_of(histories, limits=limits), sampling, seeds)
    alone = [sample(rows_of([histories[i]], limits=[limits[i]]), sampling, [seeds[i]]) for i in range(7)]
    assert tiny.unpadded(together) == [tiny.unpadded(row)[0] for row in alone]
    assert together.finished.tolist() == [bool(row.finished) for row in alone]
    assert_close(together.hidden[together.mask], torch.cat([row.hidden[0] for row in alone]), **CLOSE)
    assert_plain(tiny.model(family), together)


def test_a_finished_rows_slot_goes_to_a_waiting_one():
    module = tiny.module("SFT")
    shapes, prompts = fed(module), rows_of([[4, 5]] * 6, limits=[11, 3, 3, 3, 3, 3])
    Sampler(module.policy, module.codec, slots=2).sample(prompts, Sampling(min_new_tokens=11), [[0]] * 6)
    steps = [rows for rows, length in shapes if length == 1]
    assert max(steps) == 2
    assert len(steps) <= 13  # Batches of two would take 10 + 2 + 2.


@pytest.mark.parametrize(("family", "slots"), [("gpt2", None), ("gemma2", None), ("llama", 3), ("mamba", None)])
def test_later_turns_equal_a_fresh_start(family, slots):
    module, plain = tiny.module("SFT", family), tiny.model(family)
    sampler, histories = Sampler(module.policy, module.codec, slots), {0: [4, 5], 1: [4, 5], 2: [6], 3: [7, 8, 9]}
    with sampler.session(turns=True):
        for turn, episodes in enumerate([[0, 1, 2, 3], [0, 1, 2, 3], [3, 1], [3]]):
            prompts = rows_of([histories[e] for e in episodes], episode=episodes, limits=[5 - e for e in episodes])
            completions = sampler.sample(prompts, Sampling(), [[turn, e] for e in episodes])
            assert_plain(plain, completions)
            for episode, (_, reply) in zip(episodes, tiny.unpadded(completions), strict=True):
                histories[episode] += reply + [10 + turn] * (episode * 11)


def test_a_later_turn_feeds_only_what_is_new():
    module, plain = tiny.module("SFT"), tiny.model("gpt2")
    shapes, sampler, sampling = fed(module), Sampler(module.policy, module.codec), Sampling(3, min_new_tokens=3)
    with sampler.session(turns=True):
        first = sampler.sample(rows_of([[4] * 9, [5] * 7], episode=[0, 1]), sampling, [[0], [1]])
        histories = [prompt + reply + [6, 7] for prompt, reply in tiny.unpadded(first)]
        sampler.sample(rows_of(histories, episode=[0, 1]), sampling, [[2], [3]])
        assert shapes == [(2, 9), (2, 1), (2, 1), (2, 3), (2, 1), (2, 1)]
        # A number that comes again with another history is another episode.
        assert_plain(plain, sampler.sample(rows_of([[4, 4, 8, 8], [5]], episode=[0, 1]), sampling, [[4], [5]]))


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_row_that_has_filled_the_context_waits_for_the_others(family, monkeypatch):
    monkeypatch.setattr("lit_rl.sampling.slot_decoding.CPU_CHECK_INTERVAL", 8)
    module = tiny.module("SFT", source=tiny.model(family, n_positions=12))
    prompts = rows_of([[4] * 10] + [[5]] * 8, limits=[2] + [11] * 8)
    completions = Sampler(module.policy, module.codec).sample(prompts, Sampling(min_new_tokens=11), [[0]] * 9)
    assert completions.mask.sum(1).tolist() == [2] + [11] * 8


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"head_dim": 8, "attn_logit_softcapping": 0.1, "attn_implementation": "eager"}),
        ("gpt_oss", EXPERTS | {"head_dim": 8, "sliding_window": 5}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    ],
)
def test_caps_sinks_and_windows_are_kept(family, settings):
    module = tiny.module("SFT", source=built(family, **settings))
    assert takes_slots(module.policy)
    sample = Sampler(module.policy, module.codec).sample
    assert_plain(built(family, **settings), sample(rows_of([[4] * 8, [5]]), Sampling(9, 9), [[0], [1]]))


def test_a_model_that_cannot_use_slots_is_told_why_once():
    module = tiny.module("SFT", "bloom")
    with pytest.warns(UserWarning, match="Bloom.* without the sampler's fixed cache") as caught:
        module.generate(["a"])
        module.generate(["b"])
    assert sum("fixed cache" in str(warning.message) for warning in caught) == 1


def decode_step(family):
    """A function for one whole step, from the states of two rows to their next states."""
    module, prompts = tiny.module("SFT", family), rows_of([[4, 5, 6], [7]])
    sampling = Sampling(9, min_new_tokens=9, top_k=5, top_p=0.9, no_repeat_ngram_size=2)
    responses = Responses(prompts, sampling, Stops(sampling, module.codec), [[0], [1]], None, states=False)
    decoding, head = SlotDecoding(module.policy, 2, graphs=False), module.policy.head
    decoding.start(prompts, 9)
    decoding.slots.reserve(12)

    def step(hidden):
        tokens, live = responses.extend(decoding.rows, hidden, head(hidden))
        hidden = decoding.slots.step(tokens)
        decoding.slots.lengths.add_(live)
        return hidden

    return step, decoding


@torch.no_grad()
def test_a_step_compiles_whole_and_once():
    graphs = []
    (plain, first), (step, second) = decode_step("mistral"), decode_step("mistral")
    compiled = torch.compile(step, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    expected, hidden = first.hidden.clone(), second.hidden.clone()
    with first.slots.attending(), second.slots.attending():
        for _ in range(4):
            expected, hidden = plain(expected).clone(), compiled(hidden).clone()
    assert_close(hidden, expected)
    assert len(graphs) == 1


class Waits(TorchDispatchMode):
    """Counts the operations that would make the host wait for an accelerator."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        by_mask = "index" in str(operation) and any(x is not None and x.dtype == torch.bool for x in listed(args[1]))
        needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        self.count += by_mask or bool(needs_values and operation is not torch.ops.aten.index.Tensor)
        return operation(*args, **kwargs or {})


def listed(argument):
    return argument if isinstance(argument, list) else []


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_host_waits_only_at_the_checks(family, monkeypatch):
    monkeypatch.setattr("lit_rl.sampling.slot_decoding.CPU_CHECK_INTERVAL", 100)
    module, counts = tiny.module("SFT", family), []
    assert takes_slots(module.policy)
    for length in (2, 12):
        with Waits() as waits:
            sampling = Sampling(length, length, top_p=0.9)
            Sampler(module.policy, module.codec).sample(rows_of([[4, 5], [6]]), sampling, [[0], [1]])
        counts.append(waits.count)
    assert 0 < counts[0] == counts[1]


def test_the_fixed_shapes_of_graphs_change_no_token(monkeypatch):
    """With a stand-in for a graph that, like a real one, knows only the tensors and shapes that it was made with."""

    def capture(graphs, inputs):
        frozen = copy.copy(graphs.slots)
        frozen.stores, hidden = list(frozen.stores), frozen.step(inputs)
        return SimpleNamespace(replay=lambda: hidden.copy_(frozen.step(inputs))), hidden

    monkeypatch.setattr("lit_rl.sampling.graphs.Graphs._capture", capture)
    monkeypatch.setattr("lit_rl.sampling.graphs._side_stream", nullcontext)
    monkeypatch.setattr("lit_rl.sampling.graphs._no_waiting", nullcontext)
    monkeypatch.setattr("lit_rl.sampling.sampler.replays", lambda _: True)
    monkeypatch.setattr("lit_rl.sampling.slot_decoding.CPU_CHECK_INTERVAL", 3)
    module, histories = tiny.module("SFT"), [[4], [5, 6], [7], [8] * 5]
    sampler = Sampler(module.policy, module.codec, cuda_graphs=True)
    with sampler.session(turns=True):
        for limits in ([2, 19, 12, 19], [9, 2, 5, 1]):
            prompts = rows_of(histories, episode=[0, 1, 2, 3], limits=limits)
            completions = sampler.sample(prompts, Sampling(min_new_tokens=19), [[i] for i in range(4)])
            assert_plain(tiny.model("gpt2"), completions)
            histories = [prompt + reply for prompt, reply in tiny.unpadded(completions)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_cuda_graphs_change_no_token(precision):
    module, results = tiny.module("SFT", "mistral").cuda(), []
    prompts = rows_of([[4, 5, 6]] * 5 + [[7]] * 2, limits=[300, 3, 20, 9, 270, 1, 40]).to("cuda")
    for graphs in (False, True):
        with torch.autocast("cuda", torch.bfloat16, enabled=precision == torch.bfloat16):
            sampler = Sampler(module.policy, module.codec, slots=2, cuda_graphs=graphs)
            results.append(sampler.sample(prompts, Sampling(min_new_tokens=300), [[i] for i in range(7)]))
    assert not module.policy.lost
    assert tiny.unpadded(results[0]) == tiny.unpadded(results[1])
