"""Packed and padded rows give the numbers and gradients of plain transformers on one row at a time."""

import random

import pytest
import torch
import transformers
from torch.testing import assert_close

from lit_rl.internals import attention_of, using_attention
from lit_rl.models import packing
from lit_rl.models.load import Loaded
from lit_rl.models.policy import Policy
from lit_rl.sampling.slots import takes_slots
from lit_rl.training.batching import micro_batches
from lit_rl.types import Sequences, padded
from tests import tiny


def ragged_rows(seed, prompts=(1, 4, 19, 7), group=3, longest=14):
    """Groups of rows with gaps between their actions. Some replies are longer than their prompt, and some shorter."""
    generator = random.Random(seed)

    def tokens(count):
        return [generator.randrange(4, len(tiny.SYMBOLS)) for _ in range(count)]

    prompt_ids, prompt_mask = padded([ids for ids in map(tokens, prompts) for _ in range(group)], "left")
    ids, real = padded([tokens(generator.choice([1, generator.randint(2, longest)])) for _ in prompt_ids])
    mask = real & (torch.rand(real.shape, generator=torch.Generator().manual_seed(seed)) < 0.7)
    mask[:, 0] = True
    rows = Sequences(prompt_ids=prompt_ids, prompt_mask=prompt_mask, completion_ids=ids, mask=mask, group_size=group)
    return rows.to(tiny.DEVICE)


def distinct_tokens(rows):
    """How many different beginnings the model must read, counted naively."""
    parts = zip(rows.prompt_lists(), rows.completion_ids, rows.present, strict=True)
    texts = [prompt + ids[present].tolist() for prompt, ids, present in parts]
    return len({tuple(text[:end]) for text in texts for end in range(1, len(text))})


def one_by_one(model, rows):
    parts = zip(rows.prompt_ids, rows.prompt_mask, rows.completion_ids, rows.present, rows.mask, strict=True)
    return torch.cat(
        [
            tiny.plain_log_probs(model, prompt[real].tolist(), ids[present].tolist())[mask[present]]
            for prompt, real, ids, present, mask in parts
        ]
    )


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "gemma2", "bloom"])
def test_ragged_rows_with_gaps_equal_transformers(family, recompute, monkeypatch):
    monkeypatch.setattr(packing, "SHORTEST_BLOCK", 2)
    policy = Policy(Loaded(tiny.model(family)), activation_checkpointing=recompute).to(tiny.DEVICE)
    plain, rows, seen = tiny.model(family).to(tiny.DEVICE), ragged_rows(int(recompute)), []
    assert policy.shortcuts.packed_rows == (family != "bloom")
    policy.core.get_input_embeddings().register_forward_pre_hook(lambda _, x: seen.append(x[0].numel()))
    ours, theirs = policy.token_stats(rows, policy(rows)).log_probs[rows.mask], one_by_one(plain, rows)
    assert_close(ours, theirs, atol=2e-5, rtol=1e-4)
    if family == "bloom":  # It takes the plain way, in one padded pass.
        assert seen == [len(rows) * (rows.sizes.max() - 1)]
    else:
        assert seen[0] == distinct_tokens(rows) <= 1 + 4 + 19 + 7 + rows.present.sum() - len(rows)

    weights = torch.randn_like(ours)
    (ours @ weights).backward()
    (theirs @ weights).backward()
    assert_close(*([p.grad for p in model.parameters()] for model in (policy, plain)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_a_model_with_flash_attention_packs_unless_it_caps_its_scores(family):
    policy, rows = Policy(Loaded(tiny.model(family))).to(tiny.DEVICE), ragged_rows(0)
    with using_attention(policy.text_config, "flash_attention_2"):  # In fp32, any call of that kernel would raise.
        assert policy.packs == (family != "gemma2")
        assert takes_slots(policy) and attention_of(policy.text_config) == "flash_attention_2"
        if policy.packs:
            ours = policy.token_stats(rows, policy(rows)).log_probs[rows.mask]
            assert_close(ours, one_by_one(tiny.model(family).to(tiny.DEVICE), rows), atol=2e-5, rtol=1e-4)
        else:
            assert "caps scores" in policy.lost["packing"]


@pytest.mark.parametrize("window", [None, 2, 5, 16])
def test_each_token_attends_to_its_own_past_and_to_nothing_else(window, monkeypatch):
    monkeypatch.setattr(packing, "SHORTEST_BLOCK", 4)
    for seed in range(0, 20, 3):
        rows = ragged_rows(seed, (1, 30, 8, 30), group=5, longest=3 + seed)
        packed, config = packing.Packing(rows), transformers.LlamaConfig(attn_implementation="sdpa")
        with packed.applied(config):
            layout = packing.Layout(config, window)
        # With equal scores and a value of its own for each token, an output shows which tokens were seen.
        values = torch.eye(len(packed.ids), device=tiny.DEVICE)[None, None]
        attend = transformers.AttentionInterface()[packing.NAME]
        seen = attend(None, 0 * values, 0 * values, values, layout)[0][0, :, 0].cpu() > 0
        for places, length in zip(packed.tree.places.tolist(), packed.tree.lengths.tolist(), strict=True):
            for position in range(length):
                past = places[: position + 1][-(window or length) :]
                assert seen[places[position]].nonzero().flatten().tolist() == past


def test_no_gradient_leaks_between_packed_rows():
    policy, rows, embedded = Policy(Loaded(tiny.model("llama"))).to(tiny.DEVICE), ragged_rows(0, (5, 6, 7), 1), []
    assert policy.packs
    policy.core.get_input_embeddings().register_forward_hook(lambda _, x, output: embedded.append(output))
    (gradient,) = torch.autograd.grad(rows.spread(policy(rows))[1].sum(), embedded)
    assert gradient.any(2).sum() == rows.sizes[1] - 1


def kept_for_backward(policy, rows):
    """The bytes of activations that a pass holds on to."""
    kept, weights = {}, {p.data_ptr() for p in policy.parameters()}

    def note(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    assert policy.packs
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        hidden = policy(rows)
    assert hidden.requires_grad
    return sum(size for place, size in kept.items() if place not in weights)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_memory_grows_with_the_tokens_and_a_long_prompt_is_kept_once(family):
    def per_token(prompt, reply, group):
        ids = torch.ones(group, prompt + reply, dtype=torch.long, device=tiny.DEVICE)
        ids[:, prompt] = torch.arange(1, group + 1)  # Equal replies would be computed once.
        start, rest = ids.split([prompt, reply], 1)
        rows = Sequences(prompt_ids=start, prompt_mask=start > 0, completion_ids=rest, mask=rest > 0)
        return kept_for_backward(policy, rows) / (prompt + group * (reply - 1))

    policy = Policy(Loaded(tiny.model(family))).to(tiny.DEVICE)
    usual = per_token(4, 40, 2)
    assert per_token(4, 400, 2) < 1.05 * usual
    assert per_token(400, 4, 16) < 1.15 * usual


def test_cudnn_is_off_in_a_pass_and_in_its_recomputation():
    policy, allowed = Policy(Loaded(tiny.model("llama")), activation_checkpointing=True).to(tiny.DEVICE), []
    assert policy.packs
    attention = policy.core.model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    policy(ragged_rows(0)).sum().backward()
    assert allowed == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("size", "tokens", "whole_groups", "packed", "expected"),
    [
        (None, 16, False, True, [2, 1, 1]),  # 10 + 2 + 2, and then 5 + 6 twice
        (None, 26, False, True, [2, 2]),  # Three rows would fit, but that saves no pass.
        (None, 26, True, True, [2, 2]),
        (None, 31, True, True, [4]),
        (3, 31, False, True, [2, 2]),
        (None, 31, False, False, [2, 2]),  # Three padded rows have 36 tokens.
        (None, 1, False, True, [1, 1, 1, 1]),
        (1, None, True, False, [2, 2]),
    ],
)
def test_micro_batches_fill_their_limits(size, tokens, whole_groups, packed, expected):
    prompt_ids, prompt_mask = padded([[4] * 10] * 2 + [[5] * 5] * 2, "left")
    ids, mask = padded([[6] * 2, [7] * 2, [8] * 6, [9] * 6])
    rows = Sequences(prompt_ids=prompt_ids, prompt_mask=prompt_mask, completion_ids=ids, mask=mask, group_size=2)
    pieces = micro_batches(rows, size, tokens, whole_groups, packed)
    assert [len(piece) for piece in pieces] == expected
    assert [row for piece in pieces for row in tiny.unpadded(piece)] == tiny.unpadded(rows)
