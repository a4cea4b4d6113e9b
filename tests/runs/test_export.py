import json
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import lit_rl
from lit_rl import UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.runs.export import head_state
from tests import tiny


def plain(folder):
    adapter = Path(folder, "adapter_config.json").exists()
    task = "Seq2SeqLM" if "t5" in folder or "bart" in folder else "CausalLM"
    auto = getattr(peft, f"AutoPeftModelFor{task}") if adapter else getattr(transformers, f"AutoModelFor{task}")
    return auto.from_pretrained(folder).eval()


def assert_reproduces(module, folder, tolerance=1e-4):
    model, encode = plain(folder), transformers.AutoTokenizer.from_pretrained(folder).encode
    pairs = zip(tiny.PROMPTS, tiny.REPLIES, strict=True)
    theirs = [tiny.plain_log_probs(model, encode(p), encode(r, add_special_tokens=False)).sum() for p, r in pairs]
    assert_close(torch.stack(theirs), module.log_probs(tiny.PROMPTS, tiny.REPLIES).cpu(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", tiny.CORE)
@pytest.mark.parametrize("algorithm", tiny.POLICIES)
def test_plain_transformers_reproduces_the_trained_model(algorithm, family):
    module = tiny.module(algorithm, family, lr=1e-2)
    before = module.log_probs(tiny.PROMPTS, tiny.REPLIES)
    tiny.fit(module)
    assert not torch.allclose(module.log_probs(tiny.PROMPTS, tiny.REPLIES), before, atol=1e-2)
    module.export(family)
    assert_reproduces(module, family)
    loaded = lit_rl.load(family)
    assert type(loaded) is type(module)
    assert_close(head_state(loaded), head_state(module))


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("family", tiny.CORE)
def test_adapters(saved, family, named, merge):
    module = tiny.module("SFT", family, saved(family) if named else None, lora={"r": 2}, lr=1e-2)
    tiny.fit(module, steps=2)
    module.export(family, merge=merge)
    assert Path(family, "adapter_config.json").exists() != merge
    assert_reproduces(module, family)
    assert_close(lit_rl.load(family).log_probs(["a"], ["bc"]), module.log_probs(["a"], ["bc"]))


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_four_bits_merge_into_the_weights_that_were_trained_on(saved, family):
    module = tiny.module("SFT", source=saved(family), lora={"r": 2}, quantize="nf4", lr=1e-2)
    assert any(type(layer).__name__ == "Linear4bit" for layer in module.modules())
    tiny.fit(module, steps=2)
    module.export(family, merge=True)
    assert_reproduces(module, family, 1e-3)
    module.export("adapter")
    assert_close(lit_rl.load("adapter").log_probs(["a"], ["bc"]), module.log_probs(["a"], ["bc"]))


@pytest.mark.parametrize("algorithm", tiny.ALGORITHMS)
def test_every_algorithm_trains_and_resumes_in_four_bits(saved, algorithm):
    def run(steps, **settings):
        torch.manual_seed(0)
        module = tiny.module(algorithm, source=saved("llama"), lora={"r": 2}, quantize="nf4", lr=1e-2)
        tiny.fit(module, steps=steps, callbacks=[lit_rl.callbacks.SafeCheckpoint()], **settings)
        return module

    whole = run(2, default_root_dir="whole")
    assert not torch.equal(tiny.weights(run(1)), tiny.weights(whole))
    assert_close(tiny.weights(run(2, ckpt_path="last")), tiny.weights(whole))
    assert_close(tiny.weights(lit_rl.load("whole")), tiny.weights(whole))


@pytest.mark.parametrize("family", ["bert", "classifier", "bart"])
def test_a_four_bit_reward_model_trains_and_exports_its_whole_head(saved, family):
    module = tiny.module("RewardModel", source=saved(family), lora={"r": 2}, quantize="nf4", lr=1e-2)
    assert any(type(layer).__name__ == "Linear4bit" for layer in module.modules())
    before = module.score(tiny.PROMPTS, tiny.REPLIES)
    tiny.fit(module, steps=2)
    after = module.score(tiny.PROMPTS, tiny.REPLIES)
    assert not torch.allclose(before, after)
    for folder, merge in (("adapter", False), ("merged", True)):
        module.export(folder, merge=merge)
        assert_close(lit_rl.load(folder).score(tiny.PROMPTS, tiny.REPLIES), after, atol=1e-4, rtol=1e-3)


def test_a_missing_extra_is_named(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(UsageError, match="`quantize` extra"):
        tiny.module("SFT", source=saved("llama"), lora={"r": 2}, quantize="nf4")


def test_the_reference_of_a_continued_adapter_is_that_adapter(saved):
    sft = tiny.module("SFT", source=saved("gpt2"), lora={"r": 2}, lr=3e-2)
    tiny.fit(sft, steps=3)
    sft.export("sft")
    for steps, resume in ((2, None), (4, "last")):
        module = tiny.module("RLOO", source="sft", lr=3e-2)
        history = tiny.fit(module, steps=steps, callbacks=[lit_rl.callbacks.SafeCheckpoint()], ckpt_path=resume)
        assert (history["kl"][0] > 1e-3) == bool(resume)
        logits = [tiny.plain_logits(policy.model, [5, 6], [7, 8]) for policy in (module.reference, sft.policy)]
        assert_close(*logits)


def test_an_export_keeps_how_prompts_were_framed():
    module = tiny.module("SFT")
    tiny.fit(module, TextDataModule(tiny.SCORED, prompt_template="q:{prompt}{eos}"))
    module.export("out")
    assert lit_rl.load("out").codec.prompt_ids("a") == module.tokenizer.encode("q:a</s>")


def test_an_export_replaces_an_earlier_one_and_nothing_else():
    module = tiny.module("SFT", lora={"r": 2})
    module.export("out")
    Path("out/notes.txt").write_text("mine")
    module.export("out", merge=True)
    assert Path("out/notes.txt").exists() and not Path("out/adapter_config.json").exists()
    assert json.loads(Path("out/lit_rl.json").read_text())["format_version"] == 1
    Path("README.md").write_text("mine")
    with pytest.raises(UsageError, match="already holds README.md"):
        module.export(".")
    assert Path("README.md").read_text() == "mine"
