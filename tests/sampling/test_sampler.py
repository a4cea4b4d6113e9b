import math
from collections import Counter

import pytest
import torch

from lit_rl import RLOO, Sampling, UsageError
from lit_rl.sampling.constraints import draw
from lit_rl.sampling.sampler import Sampler
from tests import tiny


def constant(probabilities, eos=None, **sampling):
    ids = {"bos_token_id": 0, "pad_token_id": None}
    tokenizer = tiny.letters(len(probabilities))
    return RLOO(
        tiny.constant_model(probabilities, eos, **ids), tiny.vowels, tokenizer=tokenizer, sampling=Sampling(**sampling)
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.4, 0.3, 0.2, 0.1]),
        ({"top_k": 2}, [4 / 7, 3 / 7, 0, 0]),
        ({"top_p": 0.75}, [4 / 9, 3 / 9, 2 / 9, 0]),
        ({"top_k": 2, "exploration": 0.5}, [15 / 28, 13 / 28, 0, 0]),
        ({"temperature": 0}, [1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(settings, expected):
    scores = torch.tensor([0.4, 0.3, 0.2, 0.1]).log().expand(1000, 4)
    tokens = draw(scores, Sampling(**settings), (torch.arange(1000) + 0.5) / 1000)
    assert (tokens.bincount(minlength=4) / 1000).tolist() == pytest.approx(expected, abs=2e-3)


def test_temperature_is_the_same_in_every_pass():
    module = constant([0.4, 0.3, 0.2, 0.1], temperature=0.5, max_new_tokens=50)
    rollout = module.rollout(["a"] * 10)
    first = rollout.completion_ids == 0
    again = module.policy.token_stats(rollout, module.policy(rollout), 0.5).log_probs
    for log_probs in (rollout.old_log_probs, again):
        assert (log_probs[first] + 0.629).abs().max() < 1e-3
    assert float(first.float().mean()) == pytest.approx(math.exp(-0.629), abs=0.04)


def test_truncated_sampling_keeps_the_full_kl():
    module = constant([0.45, 0.45, 0.05, 0.05], top_k=2, max_new_tokens=1)
    module.keep_reference()
    module.policy.core.lm_head.weight.data[:, 0] = torch.tensor([0.3, 0.3, 0.2, 0.2]).log()
    assert module.rollout(["a"]).kl.flatten().tolist() == pytest.approx([0.311] * 4, abs=1e-3)


def test_the_stored_generation_config_is_ignored():
    model = tiny.model("gpt2")
    model.generation_config.update(top_k=1, num_beams=4, do_sample=True, max_new_tokens=1)
    stored, clean = (tiny.module("RLOO", source=source).rollout(["the"]) for source in (model, None))
    assert torch.equal(stored.completion_ids, clean.completion_ids)
    assert len(stored.completion_ids.unique(dim=0)) == 4


def scripted(module, rows, **sampling):
    """Sample with a guide that forces each row's tokens."""
    results = []
    for row in rows:
        tokens = iter(row)
        prompts = module.as_prompts(["x"])

        def guide(logits, *_, tokens=tokens):
            return torch.full_like(logits, -1e9).index_fill(1, torch.tensor(next(tokens)), 0)

        module.sample = lambda *turn, guide=guide: type(module).sample(module, *turn[:3], guide)
        results.append(module.source.play(prompts, Sampling(len(row), **sampling), 1, [0], scored=False))
    return results[0].join(*results[1:]), [result.samples[0] for result in results]


def test_a_stop_token_that_is_also_the_pad_is_trained():
    completions, samples = scripted(tiny.module("RLOO"), [[4, tiny.EOS, 4, 4], [4, 5, 6, tiny.EOS]])
    assert completions.actions == 6
    assert [sample["response"] for sample in samples] == ["a", "abc"]


def test_the_first_of_several_stop_ids_ends_a_response():
    completions, _ = scripted(tiny.module("RLOO"), [[4, 9, 5, 7], [4, 4, 4, 4]], stop=[7, 9])
    assert completions.mask.int().tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert completions.finished.tolist() == [True, False]


def test_a_stop_string_may_span_tokens():
    completions, samples = scripted(tiny.module("RLOO"), [[4, 5, 6, 7]], stop="bc")
    assert (completions.actions, samples[0]["response"], samples[0]["finished"]) == (3, "a", True)


def test_barts_forced_bos_is_not_an_action():
    module = tiny.module("RLOO", "bart")
    completions, _ = scripted(module, [[4, 5, tiny.EOS]])
    assert module.policy.decoder_prefix == [tiny.EOS, tiny.BOS]
    assert tiny.unpadded(completions)[0][1] == [4, 5, tiny.EOS]


def test_lengths():
    eager = constant([0.01, 0.99], eos=1, min_new_tokens=3)
    assert set(eager.rollout(["a"]).mask.sum(1).tolist()) == {4}
    assert eager.generate(["a"], max_new_tokens=2) == ["aa"]
    assert eager.generate(["a" * 10, "aa"], max_length_ratio=1.3, min_new_tokens=20) == ["a" * 13, "aa"]


@pytest.mark.parametrize("beams", [1, 3])
def test_no_bigram_repeats(beams):
    settings = {"no_repeat_ngram_size": 2, "max_new_tokens": 12, "min_new_tokens": 12, "num_beams": beams}
    (text,) = constant([0.9] + [0.01] * 10).generate(["a"], **settings)
    assert len(text) == 12
    assert max(Counter(text[i : i + 2] for i in range(11)).values()) == 1


@pytest.mark.parametrize("family", tiny.CORE)
@pytest.mark.parametrize("beams", [1, 3])
def test_greedy_and_beam_search_equal_transformers(family, beams):
    plain, tokenizer = tiny.model(family), tiny.tokenizer_for(family)
    plain.generation_config.forced_eos_token_id = None
    ours = tiny.module("SFT", family).generate(tiny.PROMPTS[:3], temperature=0, num_beams=beams, max_new_tokens=5)
    for prompt, response in zip(tiny.PROMPTS, ours, strict=False):
        ids = torch.tensor([tokenizer.encode(prompt)])
        start = {"decoder_input_ids": torch.tensor([[tiny.EOS, tiny.BOS]])} if family == "bart" else {}
        output = plain.generate(ids, max_new_tokens=5, num_beams=beams, **start)[0]
        new = output if plain.config.is_encoder_decoder else output[ids.shape[1] :]
        assert response == tokenizer.decode(new, skip_special_tokens=True)


def test_finished_rows_leave_the_batch():
    module, sizes = constant([0.5, 0.5], eos=1, max_new_tokens=20), []
    module.kl_coef = 0
    module.rollout(["a"])  # The trials at start-up do not count.
    module.policy.core.transformer.wte.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    rollout = module.rollout(["a"] * 16)
    assert sum(sizes) < 1.2 * rollout.actions < 0.5 * rollout.mask.numel()


def test_the_accelerators_sparse_checks_give_the_same_samples(monkeypatch):
    expected = tiny.module("RLOO", sampling=Sampling(40)).rollout(tiny.PROMPTS)
    monkeypatch.setattr("lit_rl.sampling.slot_decoding.CPU_CHECK_INTERVAL", 16)
    rollout = tiny.module("RLOO", sampling=Sampling(40)).rollout(tiny.PROMPTS)
    assert tiny.unpadded(rollout) == tiny.unpadded(expected)
    assert torch.equal(rollout.finished, expected.finished)


@pytest.mark.parametrize(
    "settings", [{"max_new_tokens": 0}, {"top_p": 0}, {"temperature": -1}, {"stop": [""]}, {"exploration": 2}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        Sampling(**settings)


def test_rows_may_bring_their_own_limits():
    module = constant([0.5, 0.5])
    prompts = module.as_prompts(["a", "b", "ab"])
    prompts.extras["limits"] = torch.tensor([3, 1, 2])
    sampler = Sampler(module.policy, module.codec, slots=2)
    with sampler.session(states=False):
        completions = sampler.sample(prompts, Sampling(), [[0], [1], [2]])
    assert completions.mask.sum(1).tolist() == [3, 1, 2]
    assert completions.hidden is None
