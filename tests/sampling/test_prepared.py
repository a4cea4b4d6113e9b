"""Weights that are prepared for a rollout give the model's own numbers, and leave no trace."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from lit_rl import Sampling
from lit_rl.models.kernels import in_panels
from lit_rl.sampling.prepared import PreparedWeights
from lit_rl.sampling.sampler import Sampler
from tests import tiny
from tests.sampling.test_slots import EXPERTS, assert_plain, built, rows_of


@pytest.mark.parametrize("outputs", [288, 301])
@pytest.mark.parametrize("rows", [(0,), (1,), (3, 5), (300,)])
def test_a_product_in_panels(outputs, rows):
    layer, x = torch.nn.Linear(256, outputs).requires_grad_(False), torch.randn(*rows, 256)
    assert_close(in_panels(layer.weight, layer.bias, layer)(x), layer(x))


def adapted(source, **settings):
    module = tiny.module("SFT", source=source, **{"lora": {"r": 2}} | settings)
    for name, parameter in module.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1, generator=torch.Generator().manual_seed(len(name)))
    return module


def sampled(module, length=4):
    sampling = Sampling(length, length)
    return Sampler(module.policy, module.codec).sample(rows_of([[4, 5, 6], [7]]), sampling, [[0], [1]])


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("gpt2", {"r": 2, "lora_alpha": 6}),
        ("llama", {"r": 2, "use_dora": True}),
        ("mixtral", {"r": 2, "target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_lora_is_folded_in_and_taken_out_again(family, lora, monkeypatch):
    monkeypatch.setattr("lit_rl.sampling.prepared.suits_panels", lambda weight: len(weight) > 32)
    module = adapted(built(family, **EXPERTS) if family == "mixtral" else tiny.model(family), lora=lora)
    weights = {name: value.clone() for name, value in module.policy.state_dict().items()}
    forwards = [vars(layer).get("forward") for layer in module.modules()]
    assert_plain(module.policy.core, sampled(module))
    assert_close(module.policy.state_dict(), weights, rtol=0, atol=0)
    assert forwards == [vars(layer).get("forward") for layer in module.modules()]
    prepared, reference = PreparedWeights(module.policy), module.policy.frozen_copy()
    assert len(prepared.merged) == (4 if family == "mixtral" else 0)
    with prepared.installed():
        assert_close(reference.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(("settings", "room"), [({"dtype": "bfloat16"}, 2**32), ({}, 9000)])
def test_lora_stays_apart_from_narrow_weights_and_where_room_is_short(settings, room, monkeypatch):
    monkeypatch.setattr("lit_rl.sampling.prepared.ROOM", room)
    module = adapted(tiny.model("llama"), **settings)
    completions = sampled(module)
    again = module.policy.token_stats(completions, module.policy(completions)).log_probs
    assert_close(completions.old_log_probs, again, rtol=0, atol=0.03 if settings else 1e-5)


def test_under_autocast_a_weight_is_cast_once():
    class Casts(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.count += operation is torch.ops.aten._to_copy.default and args[0].data_ptr() in matrices
            return operation(*args, **kwargs or {})

    module = tiny.module("SFT", "llama")
    matrices = {layer.weight.data_ptr() for layer in module.modules() if isinstance(layer, torch.nn.Linear)}
    sampled(module)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False), Casts() as casts:
        sampled(module, 6)
    assert casts.count == len(matrices)


@pytest.mark.parametrize(("family", "swapped"), [("qwen3", True), ("gemma2", False)])
def test_a_norm_is_swapped_only_for_its_own_formula(family, swapped):
    ours, plain = tiny.module("SFT", family).policy.core.model.norm, tiny.model(family).model.norm
    assert ("forward" in vars(ours)) == swapped
    x = torch.cat([torch.randn(2, 32), torch.zeros(1, 32)]).requires_grad_()
    results = []
    for norm in (ours, plain):
        norm.weight.data = torch.linspace(-1, 2, 32)
        results.append((norm(x), *torch.autograd.grad(norm(x).sin().sum(), [x, norm.weight])))
    assert_close(*results)


def test_a_layer_that_is_kept_from_autocast_stays_exact():
    policy, x = tiny.module("SFT", "llama").policy, torch.randn(2, 32)
    first, second = (layer.mlp.up_proj for layer in policy.core.model.layers)
    first.forward = own = partial(torch.matmul, other=first.weight.T)
    with torch.autocast("cpu", torch.bfloat16):
        weights = PreparedWeights(policy)
    with weights.installed():
        assert first.forward is own
        assert torch.equal(second(x), torch.nn.functional.linear(x, second.weight))


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_weights_are_prepared_whichever_product_the_processor_has(onednn, lora, monkeypatch):
    monkeypatch.setattr("lit_rl.models.kernels.MKL_IS_SLOW", onednn)
    policy = tiny.module("SFT", "llama", lora=lora).policy
    layer = policy.core.model.layers[0].mlp.up_proj
    before = [vars(part).get("forward") for part in layer.modules()]
    with torch.autocast("cpu", torch.bfloat16):
        weights = PreparedWeights(policy)
    assert {layer, getattr(layer, "base_layer", layer)} <= weights.forwards.keys()
    with weights.installed():
        assert layer.forward is weights.forwards[layer]
    assert [vars(part).get("forward") for part in layer.modules()] == before
