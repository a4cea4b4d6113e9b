"""Each distinct beginning is computed once in a pass, or twice over many, with the gradients of transformers."""

import random
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from torch.testing import assert_close

import lit_rl
from lit_rl.errors import UsageError
from lit_rl.models import hybrids, packing
from lit_rl.models.load import Loaded
from lit_rl.models.policy import Policy
from lit_rl.models.splitting import one_sequence_per_row
from lit_rl.models.tree import Tree
from lit_rl.training.batching import micro_batches
from lit_rl.types import FIRST_PICTURE_ID, Sequences, padded
from tests import tiny
from tests.models.test_packing import distinct_tokens, one_by_one

DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRIDS = {
    "qwen3_5_text": DELTA | {"head_dim": 8, "layer_types": ["linear_attention"] * 2 + ["full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "conv_bias": True},
}
FAMILIES = ["gpt2", "llama", "mistral", "gemma2", *HYBRIDS]


def model(family):
    if family not in HYBRIDS:
        return tiny.model(family).to(tiny.DEVICE)
    sizes = tiny.LLAMA | HYBRIDS[family] | {"num_hidden_layers": 3, "vocab_size": len(tiny.SYMBOLS)}
    torch.manual_seed(0)
    result = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    with torch.no_grad():
        for name, weight in result.named_parameters():
            if name.endswith("A_log"):
                weight.fill_(-4)  # A slow decay, so that a wrong state shows many tokens later.
            elif weight.ndim == 3 or name.endswith("conv.bias"):
                weight.normal_(std=0.5)
    return result.eval().to(tiny.DEVICE)


def rows_of(prompts, replies, **more):
    (prompt_ids, prompt_mask), (ids, mask) = padded(prompts, "left"), padded(replies)
    rows = Sequences(prompt_ids=prompt_ids, prompt_mask=prompt_mask, completion_ids=ids, mask=mask, **more)
    return rows.to(tiny.DEVICE)


def words(count, seed, kinds=40):
    return random.Random(seed).choices(range(4, 4 + kinds), k=count)


def under_one_system_prompt(system=21, questions=(9, 1, 0, 14), group=3):
    """The replies have few kinds of token, so some begin alike, some are equal, and one may be the start of another."""
    prompts = [words(system, 0) + words(size, seed + 1) for seed, size in enumerate(questions) for _ in range(group)]
    return rows_of(prompts, [words(1 + seed % 6, seed, kinds=2) for seed in range(len(prompts))])


def forked(episodes=2):
    """Each episode answers, and then twice goes back to a point in its history and goes on differently."""
    prompt, replies, masks, numbers = words(20, 0), [], [], []
    for seed in range(episodes):
        first = words(8, 10 + seed)
        parts = [([], first), (prompt + first[:5] + [5], words(4, seed)), ([*prompt[:15], 6, 7], words(3, seed))]
        replies.append([token for context, actions in parts for token in context + actions])
        masks.append([x for context, actions in parts for x in [0] * len(context) + [1] * len(actions)])
        numbers.append([i for i, (context, actions) in enumerate(parts) for _ in context + actions])
    rows = rows_of([prompt] * episodes, replies, sequence=padded(numbers)[0])
    return replace(rows, mask=padded(masks)[0].bool().to(tiny.DEVICE))


def counting(policy):
    """The tokens of each later pass. The trials are made first, and Gemma's head runs a stand-in token of its own."""
    passes = []

    def note(_, inputs):
        passes.extend([inputs[0].numel()] if inputs[0].any() else [])

    assert policy.holds_trunks(forked())
    policy.core.get_input_embeddings().register_forward_pre_hook(note)
    return passes


def check_against_transformers(policy, plain, pieces):
    """One backward pass for each piece, as in training."""
    for piece in pieces:
        apart, places = (piece, slice(None)) if piece.sequence is None else one_sequence_per_row(piece)
        ours, theirs = policy.token_stats(piece, policy(piece)).log_probs[piece.mask], one_by_one(plain, apart)[places]
        assert_close(ours, theirs, atol=5e-5, rtol=1e-4)
        weights = torch.randn_like(ours)
        (ours @ weights).backward()
        (theirs @ weights).backward()
    assert_close(*([p.grad for p in network.parameters()] for network in (policy, plain)), atol=1e-3, rtol=1e-3)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(packing, "SHORTEST_BLOCK", 4)
    monkeypatch.setattr(hybrids, "SHORTEST_STRETCH", 4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("make", [under_one_system_prompt, forked])
def test_one_pass_computes_each_distinct_token_once(family, make):
    policy, rows = Policy(Loaded(model(family)), activation_checkpointing=make is forked), make()
    passes = counting(policy)
    check_against_transformers(policy, model(family), [rows])
    assert passes == [distinct_tokens(rows if rows.sequence is None else one_sequence_per_row(rows)[0])]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_beginning_above_the_limit_is_computed_twice_and_without_gradient_once(family, recompute):
    policy = Policy(Loaded(model(family)), activation_checkpointing=recompute)
    rows, passes = under_one_system_prompt(60, (3, 2, 0), group=4), counting(policy)
    pieces = micro_batches(rows, None, 12, False, True, policy.holds_trunks)
    with torch.no_grad():
        states = [policy(piece) for piece in pieces]
    assert len(pieces) > 3 and [size >= 59 for size in passes] == [True] + [False] * (len(pieces) - 1)
    assert_close(states[1], policy(replace(pieces[1], visit=None)), atol=5e-5, rtol=1e-4)
    passes.clear()
    check_against_transformers(policy, model(family), pieces)
    assert min(passes[0], passes[-1]) >= 60 and max(passes[1:-1]) <= 12
    assert not any(pieces[0].visit.trunk.held.values())  # Nothing stays in memory.


def test_forked_episodes_hold_what_all_their_sequences_begin_with():
    policy, rows = Policy(Loaded(model("qwen3_5_text"))), forked(4)
    pieces = micro_batches(rows, 1, None, False, True, policy.holds_trunks)
    assert [len(piece.visit.trunk.ids) for piece in pieces] == [15] * 4
    check_against_transformers(policy, model("qwen3_5_text"), pieces)


@pytest.mark.parametrize(
    ("prompt", "reply", "groups", "limit", "most"),
    [
        (300, 8, 1, 256, 364),  # The replies go along with a prompt that is over the limit anyway.
        (300, 100, 1, 256, 2 * 300 + 800),
        (200, 16, 6, 512, 6 * (200 + 128)),  # A group that fits in a pass is not cut to fill the one before.
        (300, 50, 3, 256, 3 * (2 * 300 + 400)),
    ],
)
def test_the_tokens_of_a_divided_batch(prompt, reply, groups, limit, most):
    policy = Policy(Loaded(model("llama")))
    prompts = [[4 + seed, *words(prompt - 1, seed)] for seed in range(groups) for _ in range(8)]
    rows, passes = rows_of(prompts, [words(reply, seed) for seed in range(len(prompts))]), counting(policy)
    for piece in micro_batches(rows, None, limit, False, True, policy.holds_trunks):
        policy(piece).sum().backward()
    assert sum(passes) <= most and max(passes) <= (limit if prompt + reply <= limit else prompt + reply + limit / 4)


@pytest.mark.parametrize("seed", range(6))
def test_any_division_holds_each_row_once_and_keeps_groups_and_limits(seed):
    draw = random.Random(seed)
    rows = under_one_system_prompt(draw.choice([1, 30, 80]), [draw.randrange(40) for _ in range(9)], group=2)
    rows = replace(rows, group_size=2, extras={"place": torch.arange(len(rows), device=tiny.DEVICE)})
    for size, limit, whole in [(None, 100, False), (4, 60, True), (2, None, False), (None, 1, True)]:
        pieces = micro_batches(rows, size, limit, whole, True, lambda rows: True)
        places = torch.cat([piece.extras["place"] for piece in pieces])
        assert sorted(places.tolist()) == list(range(len(rows)))
        assert all(len(piece) <= (size or len(rows)) for piece in pieces)
        assert not whole or (places[1::2] == places[::2] + 1).all()


@pytest.mark.parametrize(("algorithm", "lora"), [("GRPO", None), ("PPO", {"r": 2}), ("DPO", None), ("KTO", None)])
def test_a_fit_with_a_held_prompt_ends_where_one_pass_does(algorithm, lora):
    rows = [{"prompt": "it is a long story and so " * 2 + row["prompt"]} for row in tiny.PAIRS[:4]]
    if algorithm == "DPO":
        rows = [pair | row for pair, row in zip(tiny.PAIRS, rows, strict=False)]
    elif algorithm == "KTO":
        rows = [row | {"completion": tiny.REPLIES[i], "label": i % 2 == 0} for i, row in enumerate(rows)]
    results, held = [], []
    for limit in (None, 24):
        torch.manual_seed(0)
        module = tiny.module(algorithm, "llama", optimizer=tiny.sgd(), micro_batch_tokens=limit, lora=lora)
        module.policy.register_forward_pre_hook(lambda _, x: held.append(x[0].visit is not None))
        tiny.fit(module, rows, steps=2)
        results.append(tiny.weights(module))
    assert any(held)
    assert_close(*results, atol=2e-5, rtol=1e-4)


def test_a_gradient_that_a_subclass_would_lose_is_refused():
    class Shortened(lit_rl.SFT):
        def micro_batches(self, rows):
            return super().micro_batches(rows)[:-1]

    rows = [{"prompt": "it is a long story", "completion": reply} for reply in tiny.REPLIES[:4]]
    with pytest.raises(UsageError, match="completed by the last"):
        tiny.fit(tiny.module(Shortened, micro_batch_size=1), rows)


def test_a_gradient_that_one_late_backward_pass_would_lose_is_refused():
    policy = Policy(Loaded(model("llama")))
    pieces = micro_batches(under_one_system_prompt(), 1, None, False, True, policy.holds_trunks)
    total = sum(policy(piece).sum() for piece in pieces)
    with pytest.raises(UsageError, match="completed by the last"):
        total.backward()


def test_a_last_pass_without_its_backward_pass_is_refused():
    policy = Policy(Loaded(model("llama")))
    *pieces, last = micro_batches(under_one_system_prompt(), 1, None, False, True, policy.holds_trunks)
    for piece in pieces:
        policy(piece).sum().backward()
    loss = policy(last).sum()
    assert not any(last.visit.trunk.held.values())  # The values are freed before the peak.
    with pytest.raises(UsageError, match="completed by the last"):
        last.visit.trunk.check_settled()
    loss.backward()
    last.visit.trunk.check_settled()


def test_a_loss_may_look_at_its_own_gradient():
    policy, plain, rows = Policy(Loaded(model("llama"))), model("llama"), under_one_system_prompt()
    for piece in micro_batches(rows, 1, None, False, True, policy.holds_trunks):
        loss = policy.token_stats(piece, policy(piece)).log_probs.sum()
        torch.autograd.grad(loss, list(policy.parameters()), retain_graph=True)
        loss.backward()
    one_by_one(plain, rows).sum().backward()
    assert_close(*([p.grad for p in network.parameters()] for network in (policy, plain)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("emptied", range(4))
def test_a_forked_episode_may_have_lost_all_its_actions(emptied):
    policy, plain, rows = Policy(Loaded(model("llama"))), model("llama"), forked(4)
    rows.mask[emptied] = False
    for piece in micro_batches(rows, 1, None, False, True, policy.holds_trunks):
        policy.token_stats(piece, policy(piece)).log_probs.sum().backward()
    one_by_one(plain, one_sequence_per_row(rows)[0]).sum().backward()
    assert_close(*([p.grad for p in network.parameters()] for network in (policy, plain)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_that_was_tried_in_another_process_still_keeps_its_rows_apart(family, monkeypatch):
    policy = Policy(Loaded(model(family)))
    assert policy.packs
    file = sys.modules[type(policy.core).__module__]
    for name in policy.mixers:  # as a new process would import them
        while hasattr(getattr(file, name), hybrids.KEYWORD):
            monkeypatch.setattr(file, name, getattr(file, name).__wrapped__)
    check_against_transformers(policy, model(family), [under_one_system_prompt()])


def test_many_short_branches_keep_no_more_memory_than_one_row_of_as_many_tokens():
    policy = Policy(Loaded(model("qwen3_5_text")))

    def kept(rows):
        sizes = {}

        def note(x):
            sizes[x.untyped_storage()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            policy(rows)
        return sum(sizes.values())

    branches = rows_of([words(32, 0)] * 32, [[4 + i, *words(3, i)] for i in range(32)])
    assert policy.packs and distinct_tokens(branches) == 128
    assert kept(branches) <= kept(rows_of([words(32, 0)], [words(97, 1)]))


def test_a_model_that_attends_twice_in_a_layer_computes_a_long_prompt_in_each_pass():
    config = transformers.AutoConfig.for_model("diffllama", **tiny.BERT, vocab_size=len(tiny.SYMBOLS))
    policy = Policy(Loaded(transformers.AutoModelForCausalLM.from_config(config))).to(tiny.DEVICE)
    with pytest.warns(UserWarning, match="holding a long prompt"):
        pieces = micro_batches(under_one_system_prompt(), 1, None, False, policy.packs, policy.holds_trunks)
    assert policy.packs and not any(piece.visit for piece in pieces)


def test_sequences_do_not_fork_among_the_tokens_of_pictures():
    a, b, c = range(FIRST_PICTURE_ID, FIRST_PICTURE_ID + 3)
    tree = Tree(torch.tensor([[5, a, a, b, 6], [5, a, a, c, 6], [5, a, a, c, 7], [5, a, a, -1, -1]]))
    assert tree.ids.tolist() == [5, a, a, a, a, b, 6, a, a, c, 6, 7]
