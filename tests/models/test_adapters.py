"""What the default adapter covers in a mixture of experts."""

import peft
import pytest
import transformers
from torch.testing import assert_close

import lit_rl
from lit_rl.callbacks import SafeCheckpoint
from tests import tiny

SIZES = tiny.LLAMA | {"vocab_size": len(tiny.SYMBOLS), "pad_token_id": tiny.PAD, "eos_token_id": tiny.EOS}
SIZES |= {"head_dim": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
ATTENTION = {f"self_attn.{x}_proj" for x in "qkvo"}


def mlp(name):
    return {f"{name}.{x}_proj" for x in ("gate", "up", "down")}


FAMILIES = {
    "qwen3_moe": ({"num_experts": 4}, ATTENTION),
    "mixtral": ({"num_local_experts": 4}, ATTENTION),
    "qwen2_moe": ({"num_experts": 4, "shared_expert_intermediate_size": 8}, ATTENTION | mlp("shared_expert")),
    "glm4_moe": ({"n_routed_experts": 4, "num_hidden_layers": 4}, ATTENTION | mlp("mlp") | mlp("shared_experts")),
    "granitemoe": ({"num_local_experts": 4}, ATTENTION),
}


def base(family):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family][0])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    return "base"


def covered(model):
    return {".".join(name.split(".lora_")[0].split(".")[-2:]) for name in model.state_dict() if ".lora_" in name}


@pytest.mark.parametrize("family", FAMILIES)
def test_it_leaves_out_routers_and_stacked_experts_also_once_it_is_loaded(family):
    module = tiny.module("SFT", source=base(family), lora={"r": 2})
    module.export("out")
    loaded = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("base"), "out")
    assert covered(module.policy.model) == covered(loaded) == FAMILIES[family][1]


def test_a_run_whose_adapter_covers_them_resumes_under_the_default():
    def new(**lora):
        return tiny.module("DPO", source="base", lora={"r": 2, **lora}, lr=1e-2)

    base("qwen3_moe")
    tiny.fit(new(target_modules="all-linear"), callbacks=[SafeCheckpoint()])
    tiny.fit(whole := new(target_modules="all-linear"), steps=2, ckpt_path="checkpoints/last.ckpt")
    assert "mlp.gate" in covered(whole.policy.model)
    tiny.fit(resumed := new(), steps=2, ckpt_path="checkpoints/last.ckpt")
    assert_close(tiny.weights(resumed), tiny.weights(whole))
    resumed.export("out")
    assert_close(*(m.log_probs(["a"], ["bcd"]).cpu() for m in (lit_rl.load("out"), whole)))
