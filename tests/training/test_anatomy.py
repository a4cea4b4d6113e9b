"""The count of what a pass keeps, against the tensors that autograd really saves."""

import pytest
import torch
import transformers

from lit_rl.models.outline import outline
from lit_rl.training.anatomy import Anatomy
from lit_rl.types import Sequences
from tests import tiny

WIDE = {"hidden_size": 64, "intermediate_size": 224}


def saved_bytes(policy, tokens, mixed):
    weights, found = {p.untyped_storage().data_ptr() for p in policy.parameters()}, {}
    ids = torch.randint(4, 40, (1, tokens + 1))
    rows = Sequences(prompt_ids=ids[:, :1], prompt_mask=ids[:, :1] > 0, completion_ids=ids[:, 1:], mask=ids[:, 1:] > 0)

    def keep(x):
        found[x.untyped_storage().data_ptr()] = x
        return x

    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x),
        torch.autocast("cpu", enabled=mixed, cache_enabled=False),
    ):
        policy(rows)
    return sum(x.untyped_storage().nbytes() for place, x in found.items() if place not in weights)


@pytest.mark.parametrize(
    ("family", "changes", "settings", "mixed"),
    [
        ("llama", WIDE, {}, False),
        ("llama", WIDE, {}, True),
        ("llama", WIDE, {"lora": {"r": 4}}, False),
        ("llama", WIDE, {"lora": {"r": 4}, "dtype": "bf16"}, True),
        ("llama", WIDE, {"lora": {"r": 4, "target_modules": ["q_proj", "v_proj"]}}, False),
        ("qwen3", WIDE | {"head_dim": 16}, {}, False),
        ("gpt2", {"n_embd": 64}, {}, False),
    ],
)
def test_what_a_token_keeps(family, changes, settings, mixed):
    model = tiny.model(family, num_hidden_layers=6, **changes)
    policy = tiny.module("SFT", family, source=model, **settings).policy
    short, long = (saved_bytes(policy, tokens, mixed) for tokens in (16, 48))
    anatomy, element = Anatomy(policy.core), 2 if mixed else 4
    assert sum(anatomy.saved(element, 48, accelerator=False)) == pytest.approx((long - short) / 32, rel=0.12)
    assert sum(anatomy.copies(element)) == pytest.approx(short - (long - short) / 2, rel=0.12, abs=2000)
    assert anatomy.whole.bytes == sum(p.nbytes for p in policy.parameters())


def test_a_model_that_sees_and_whose_layers_differ():
    config = transformers.AutoConfig.for_model("gemma4", text_config={"num_hidden_layers": 6}, vision_config={})
    model = outline(transformers.AutoModelForImageTextToText, config, torch.float32)
    anatomy = Anatomy(model)
    assert len(anatomy.layers) == 6
    assert anatomy.setting("head_dim", 1) == max(layer.self_attn.head_dim for layer in model.get_decoder().layers)
