"""Models as people have them: with added tokens, scaled weights, recurrent layers or a vision part."""

import json
import re
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import lit_rl
from lit_rl import Sampling, UsageError
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.models.language_model import LanguageModel
from tests import tiny

TOKENS = {"vocab_size": len(tiny.SYMBOLS), "pad_token_id": tiny.PAD, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
TEXT = tiny.LLAMA | TOKENS | {"head_dim": 8}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
DELTA = {f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 4}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
CONFIGS = {
    "mamba": TOKENS | tiny.FAMILIES["mamba"],
    "falcon_h1": TEXT | MAMBA,
    "lfm2": TEXT | {"layer_types": ["conv", "full_attention"]},
    "llama4_text": TEXT | {"num_local_experts": 2, "intermediate_size_mlp": 32, "attention_chunk_size": 4},
    "glm4_moe": TEXT | EXPERTS | {"n_routed_experts": 4, "partial_rotary_factor": 1.0},
    "phi3": TEXT | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 12},
    "gemma3": {
        "text_config": TEXT,
        "vision_config": TOWER | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    "mistral3": {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": TOWER | {"head_dim": 8}},
    "qwen3_vl": {
        "text_config": TEXT | {"rope_parameters": MROPE},
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    },
    "qwen3_5": {
        "text_config": TEXT | DELTA | {"rope_parameters": MROPE, "layer_types": ["linear_attention", "full_attention"]},
        "vision_config": QWEN_TOWER,
    },
}
PROMPT, REPLY = [5, 6, 7], [8, 9, 10]


def save(family):
    """A tiny model, which is also in the folder `base`."""
    settings = json.loads(json.dumps(CONFIGS[family]))
    auto = transformers.AutoModelForImageTextToText if "text_config" in settings else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(family, **settings)).eval()
    model.save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    return model


def assert_same(module, model, reply=REPLY, tolerance=1e-4):
    ours = module.log_probs([module.tokenizer.decode(PROMPT)], [module.tokenizer.decode(reply)])
    assert_close(ours[0].cpu(), tiny.plain_log_probs(model.eval(), PROMPT, reply).sum(), atol=tolerance, rtol=0)


def as_its_card_says(folder):
    code, names = re.search("```python\n(.*?)```", Path(folder, "README.md").read_text(), re.S)[1], {}
    exec(code.replace("path/to/this/folder", folder), names)
    return names["model"]


@pytest.mark.parametrize("lora", [None, {"r": 4, "modules_to_save": ["lm_head"]}])
def test_plain_generate_stops_at_a_new_eos(saved, lora):
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = "?"
    module = tiny.module("SFT", source=saved("llama"), tokenizer=tokenizer, lora=lora, lr=3e-2)
    tiny.fit(module, [{"prompt": "a", "completion": "b"}], steps=10, batch_size=1)
    module.export("out")
    output = as_its_card_says("out").generate(input_ids=torch.tensor([tokenizer.encode("a")]), max_new_tokens=8)
    assert tokenizer.decode(output[0]) == "ab?"


@pytest.mark.parametrize(
    ("how", "tied"),
    [
        ({}, True),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"trainable_token_indices": [len(tiny.SYMBOLS)]}, True),
    ],
)
def test_an_adapter_with_added_tokens_loads_and_keeps_them(how, tied):
    tiny.model("llama", tie_word_embeddings=tied).save_pretrained("base")
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained("base"), tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **how))
    model.save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    module, reply = tiny.module("SFT", source="adapter"), [len(tokenizer) - 1, 8]
    assert_same(module, model, reply)
    for folder, merge in (("again", False), ("merged", True)):
        module.export(folder, merge=merge)
        assert_same(module, as_its_card_says(folder), reply)


@pytest.mark.parametrize(("start", "named"), [("pissa_niter_2", True), ("pissa", True), ("olora", False)])
def test_an_adapter_that_changed_its_base_comes_back_the_same(saved, start, named):
    lora = {"r": 2, "init_lora_weights": start}
    module = tiny.module("SFT", source=saved("qwen3") if named else tiny.model("qwen3"), lora=lora, lr=1e-2)
    tiny.fit(module, callbacks=[SafeCheckpoint()])
    for folder, merge in (("adapter", False), ("merged", True)):
        module.export(folder, merge=merge)
        assert_same(module, as_its_card_says(folder))
    assert_same(lit_rl.load("."), as_its_card_says("merged"))


def test_fp8_weights_are_loaded_with_their_scales_or_refused(monkeypatch):
    model = tiny.model("llama")
    model.save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    weights = load_file("base/model.safetensors")
    for name, weight in model.named_parameters():
        if "_proj" in name:
            weights[name] = (weight.data * 512).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = torch.full([side // 16 for side in weight.shape], 1 / 512)
            weight.data = weights[name].float() / 512
    save_file(weights, "base/model.safetensors")
    with pytest.raises(UsageError, match="scales .* did not apply"):
        tiny.module("SFT", source="base")

    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    model.config.save_pretrained("base")
    # On a CPU this check would turn dequantising on, and hide a failure to ask for it.
    quantizer = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    monkeypatch.setattr(f"{quantizer}.validate_environment", lambda *_, **__: None)
    module = tiny.module("SFT", source="base")
    assert_same(module, model)
    module.export("out")
    assert_same(module, as_its_card_says("out"))
    with pytest.raises(UsageError, match="float8_e4m3fn, which means nothing without its scales"):
        tiny.module("SFT", source=tiny.model("llama").to(torch.float8_e4m3fn))


@pytest.mark.skipif(
    "gate.weight" not in transformers.Glm4MoePreTrainedModel._keep_in_fp32_modules_strict,
    reason="this transformers casts the router down itself",
)
def test_a_router_stays_in_fp32():
    plain = save("glm4_moe").model.layers[1].mlp.gate
    module = tiny.module("DPO", source="base", lora={"r": 2, "target_modules": ["q_proj"]}, dtype="bf16")
    module.keep_reference()
    x = torch.randn(5, 32)
    for network in (module.policy, module.reference):
        layer = network.core.model.layers[1]
        assert layer.self_attn.k_proj.weight.dtype == torch.bfloat16
        with network.autocast():
            routed = layer.mlp.gate(x)
        assert_close(routed, plain(x), atol=0, rtol=0)
    module.export("out", merge=True, dtype="bf16")
    assert torch.equal(load_file("out/model.safetensors")["model.layers.1.mlp.gate.weight"], plain.weight)


def test_longrope_is_right_on_each_side_of_its_switch_and_refused_across_it():
    plain, prompts = save("phi3"), ["abc", "abcdefghijklmnop"]
    module = tiny.module("GRPO", source="base", group_size=2, sampling=Sampling(6, min_new_tokens=6))
    expected = [tiny.plain_log_probs(plain, module.tokenizer.encode(p), REPLY).sum() for p in prompts]
    assert_close(module.log_probs(prompts, ["efg"] * 2), torch.stack(expected))
    assert tiny.fit(module, prompts, batch_size=2)["sampler_gap"][0] < 1e-4
    with pytest.raises(UsageError, match="has 8 tokens, and with 6 new ones it passes 12"):
        tiny.fit(module, ["abc", "abcdefgh"], batch_size=1)

    class Echo:
        def step(self, reply):
            return lit_rl.Observation(reply)

    for budget, message in ((None, "Set max_episode_tokens"), (11, "with 11 new ones it passes 12")):
        with pytest.raises(UsageError, match=message):
            tiny.fit(tiny.module("GRPO", source="base", environment=Echo, max_episode_tokens=budget), ["abc"])


@pytest.mark.parametrize(
    ("family", "adapted"),
    [
        ("mamba", "in_proj x_proj"),
        ("falcon_h1", "in_proj q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
        ("llama4_text", "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
        ("gemma3", "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"),
    ],
)
def test_the_default_adapter_covers_the_language_model(family, adapted):
    save(family)
    module = tiny.module("SFT", source="base", lora={"r": 2}, lr=1e-2)
    tiny.fit(module)
    trained = {name: p for name, p in module.named_parameters() if "lora_B" in name}
    assert {name.split(".")[-4] for name in trained} == set(adapted.split())
    assert all(p.any() for p in trained.values())  # Text would leave one on a vision tower at zero.
    module.export("out")
    assert_same(module, as_its_card_says("out"))


def as_an_earlier_release_saved_it(path="checkpoints/last.ckpt"):
    """It had no `vision`, and gave the vision part, or adapters on it, to the optimiser."""
    checkpoint = torch.load(path)
    for arguments in (checkpoint["lit_rl"]["arguments"], checkpoint["lit_rl"]["settings"]):
        del arguments["vision"]
    Path(path).unlink()
    torch.save(checkpoint, path)


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_run_from_before_the_vision_part_was_frozen_opens_and_resumes(lora):
    save("gemma3")
    whole, first = (tiny.module("DPO", source="base", lora=lora, vision="trained", lr=1e-3) for _ in "ab")
    first.load_state_dict(whole.state_dict())
    tiny.fit(whole, steps=2)
    tiny.fit(first, callbacks=[SafeCheckpoint()])
    as_an_earlier_release_saved_it()
    opened, resumed = lit_rl.load("."), tiny.module("DPO", source="base", lora=lora, lr=1e-3)
    tiny.fit(resumed, steps=2, ckpt_path="checkpoints/last.ckpt")
    for module, expected in ((opened, first), (resumed, whole)):
        ours = {name: p for name, p in module.named_parameters() if p.requires_grad}
        assert_close(ours, {name: expected.get_parameter(name) for name in ours}, atol=1e-7, rtol=0)


@pytest.mark.parametrize(("family", "lora"), [("qwen3_vl", None), ("mistral3", {"r": 2}), ("qwen3_5", {"r": 2})])
def test_a_model_that_also_sees_trains_on_text_and_is_exported_whole(family, lora):
    before = save(family)
    Path("base/preprocessor_config.json").write_text("{}")
    module = tiny.module("GRPO", source="base", group_size=2, lora=lora, lr=1e-2)
    assert_same(module, before)
    assert tiny.fit(module)["sampler_gap"][0] < 1e-4
    assert module.policy.shortcuts.cached_decoding
    module.export("out", merge=True)
    after = transformers.AutoModelForImageTextToText.from_pretrained("out")
    assert_same(module, after)
    assert_same(lit_rl.load("out"), after)
    changed = [name for name, p in after.named_parameters() if not torch.equal(p, before.get_parameter(name))]
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    assert Path("out/preprocessor_config.json").exists()
    if lora:
        module.export("adapter")
        assert_same(module, as_its_card_says("adapter"))


def test_an_adapter_of_a_whole_model_is_found_under_its_longer_names():
    save("qwen3_5")
    whole = transformers.AutoModelForImageTextToText.from_pretrained("base")
    model = peft.get_peft_model(whole, peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False))
    model.save_pretrained("adapter")
    assert_same(tiny.module("SFT", source="adapter"), model)


@pytest.mark.parametrize("family", ["mamba", "falcon_h1"])
def test_a_recurrent_model_has_its_cache_and_says_once_what_it_lacks(family):
    save(family)
    module = tiny.module("GRPO", source="base", group_size=2)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert tiny.fit(module)["sampler_gap"][0] < 1e-4
    assert module.policy.shortcuts.cached_decoding
    (message,) = [str(w.message) for w in said if "without packing" in str(w.message)]
    assert "a state other than keys and values" in message


def test_the_probe_names_an_error_and_does_not_hide_running_out_of_memory(monkeypatch):
    def failing(*_):
        raise error

    monkeypatch.setattr(LanguageModel, "packed_rows", failing)
    error = KeyError("odd")
    with pytest.warns(match="runs without packing.*KeyError: 'odd'"):
        assert not tiny.module("SFT").policy.packs
    error = torch.OutOfMemoryError()
    with pytest.raises(torch.OutOfMemoryError):
        tiny.module("SFT").log_probs(["a"], ["b"])


@pytest.mark.parametrize("older_switch", [False, True])
def test_the_probe_runs_without_tf32_and_leaves_the_setting_as_it_was(older_switch):
    policy, seen, matmul = tiny.module("SFT").policy.to(tiny.DEVICE), set(), torch.backends.cuda.matmul
    policy.core.register_forward_pre_hook(lambda *_: seen.add(matmul.allow_tf32))
    setattr(matmul, *(("allow_tf32", True) if older_switch else ("fp32_precision", "tf32")))
    try:
        assert policy.packs
        assert (seen, matmul.fp32_precision) == ({False}, "tf32")
        assert not older_switch or matmul.allow_tf32
    finally:
        matmul.allow_tf32 = False


@pytest.mark.parametrize("lora", [True, 16])
def test_lora_that_is_no_settings_is_refused(lora):
    with pytest.raises(UsageError, match="such as {'r': 16}"):
        tiny.module("SFT", lora=lora)
