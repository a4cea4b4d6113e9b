"""Every family gives the numbers of plain transformers, by whichever path it takes."""

import pytest
import torch
from torch.testing import assert_close

from tests import tiny

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sampler_and_gradient_pass_equal_transformers(family):
    module, plain = tiny.module("RLOO", family, group_size=2), tiny.model(family)
    rollout = module.train().rollout(tiny.PROMPTS)
    scores = module.policy.token_stats(rollout, module.policy(rollout), 0.7)
    expected = torch.cat([tiny.plain_log_probs(plain, *row, 0.7) for row in tiny.unpadded(rollout)])
    assert_close(rollout.old_log_probs[rollout.mask], expected, **CLOSE)
    assert_close(scores.log_probs[rollout.mask], expected, **CLOSE)
    assert rollout.kl.abs().max() < 1e-5

    weights = torch.randn(len(expected))
    (scores.log_probs[rollout.mask] @ weights).backward()
    (expected @ weights).backward()
    for ours, theirs in zip(module.policy.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_row_scores_the_same_alone_and_in_a_batch(family):
    module, plain, tokenizer = tiny.module("SFT", family), tiny.model(family), tiny.tokenizer_for(family)
    together = module.log_probs(tiny.PROMPTS, tiny.REPLIES)
    for score, prompt, reply in zip(together, tiny.PROMPTS, tiny.REPLIES, strict=True):
        ids = tokenizer.encode(prompt), tokenizer.encode(reply, add_special_tokens=False)
        assert_close(score, tiny.plain_log_probs(plain, *ids).sum(), **CLOSE)
        assert_close(score, module.log_probs([prompt], [reply])[0], **CLOSE)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_step_zero_in_training(family):
    history = tiny.fit(tiny.module("GRPO", family, group_size=2))
    assert history["sampler_gap"][0] < 1e-5
    assert history["kl"][0] < 1e-5


@pytest.mark.parametrize(
    ("family", "linear", "keys"),
    [("gpt2", 1, 1), ("llama", 1, 1), ("mistral", 1, 1), ("gemma2", 0, 1), ("t5", 1, 0), ("mamba", 1, 0)],
)
def test_fast_paths_are_taken_where_they_are_safe(family, linear, keys):
    shortcuts = tiny.module("SFT", family).policy.shortcuts
    assert (shortcuts.linear_head, shortcuts.only_keys_and_values) == (linear, keys)


def test_a_prompt_is_computed_once_for_its_group():
    module, seen = tiny.module("GRPO", group_size=4), []
    module.policy.shortcuts  # noqa: B018  The probe's own passes do not count.
    module.keep_reference()
    for network in (module.policy, module.reference):
        network.core.get_input_embeddings().register_forward_pre_hook(lambda _, x: seen.append(x[0].shape))
    tiny.fit(module, ["x" * 40])
    # The sampler, the reference and the policy each read it, and none of them a second time.
    assert sum(shape.numel() for shape in seen) < 3 * (40 + 4 * 6) + 40


@pytest.mark.parametrize("family", tiny.CORE)
def test_activation_checkpointing_changes_nothing(family):
    modules = [tiny.module("RLOO", family, optimizer=tiny.sgd(), activation_checkpointing=on) for on in (0, 1)]
    calls = []
    for module in modules:
        calls.append(0)
        norm = next(m for name, m in module.policy.named_modules() if ".0." in name and "Norm" in str(type(m)))
        norm.register_forward_hook(lambda *_: calls.append(calls.pop() + torch.is_grad_enabled()))
        tiny.fit(module, ["hello", "so"], steps=1)
    assert_close(*map(tiny.weights, modules), **CLOSE)
    assert calls[1] == 2 * calls[0]
    assert modules[1].policy.shortcuts.cached_decoding
