"""Weights stay in their files until they are used, and are then what transformers would have loaded."""

import copy
import pickle
import shutil
import tempfile
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close

import lit_rl
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.models.deferred import Deferred
from tests import tiny


def in_bf16(folder, family="llama"):
    with mock.patch.dict(tiny.FAMILIES, mixtral=tiny.LLAMA | {"num_local_experts": 2}):
        tiny.model(family).bfloat16().save_pretrained(folder)
    tiny.tokenizer_for(family).save_pretrained(folder)
    return str(folder)


def unread(module):
    return all(isinstance(p, Deferred) for name, p in module.named_parameters() if p.ndim > 1 and "lora_" not in name)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_new_module_has_read_no_matrix_and_then_has_the_plain_ones(tmp_path, family):
    module = tiny.module("SFT", source=in_bf16(tmp_path, family))
    assert {p.dtype for p in module.parameters()} == {torch.float32}
    twin = copy.deepcopy(module.policy)
    assert unread(module) and unread(twin)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).state_dict()
    assert_close(module.policy.model.state_dict(), plain, atol=0, rtol=0)
    assert {type(p) for p in module.parameters()} == {torch.nn.Parameter}
    with torch.no_grad():
        for p in module.parameters():
            p.zero_()
    assert_close(twin.model.state_dict(), plain, atol=0, rtol=0)


def test_a_first_use_in_inference_mode_leaves_weights_that_can_train(tmp_path):
    module = tiny.module("SFT", source=in_bf16(tmp_path))
    with torch.inference_mode():
        module.generate(["a"])
    assert tiny.fit(module)["grad_norm"][0] > 0


def test_loading_and_exporting_a_checkpoint_read_nothing_into_the_module(tmp_path):
    module = tiny.module("SFT", source=in_bf16(tmp_path / "model"), lr=0.1)
    tiny.fit(module, callbacks=[SafeCheckpoint()], default_root_dir=tmp_path / "run")
    loaded = lit_rl.load(tmp_path / "run")
    loaded.export(tmp_path / "export", dtype="bf16")
    assert unread(loaded)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export").state_dict()
    assert_close(exported, {name: x.bfloat16() for name, x in module.policy.model.state_dict().items()}, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_nf4_waits_for_its_device_and_then_gives_the_bytes_that_transformers_does(tmp_path, family):
    module = tiny.module("SFT", source=in_bf16(tmp_path, family), lora={"r": 2}, quantize="nf4")
    module.export(tmp_path / "adapter")
    assert unread(module)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    options = {"quantization_config": config, "dtype": torch.float32, "device_map": {"": tiny.DEVICE}}
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).state_dict()
    ours = {name.replace(".base_layer", ""): x for name, x in module.policy.core.state_dict().items()}
    assert any("absmax" in name for name in plain)
    assert_close({name: ours[name] for name in plain}, plain, atol=0, rtol=0, check_device=False)


def test_a_loaded_module_keeps_its_weights_when_the_trainer_saves_over_their_file(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "move", shutil.copyfile)  # as from a temporary folder on another file system
    module, path = tiny.module("SFT", source=in_bf16(tmp_path / "model"), lr=0.1), tmp_path / "run" / "best.ckpt"
    tiny.fit(module)
    module.trainer.save_checkpoint(path)
    loaded, expected = lit_rl.SFT.load_from_checkpoint(path), tiny.weights(module)
    tiny.fit(module)
    module.trainer.save_checkpoint(path)
    assert unread(loaded) and torch.equal(tiny.weights(loaded), expected)
    assert not torch.equal(tiny.weights(lit_rl.SFT.load_from_checkpoint(path)), expected)


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_an_export_holds_no_scratch_file_where_a_mapped_one_keeps_its_name(tmp_path, monkeypatch, lora):
    monkeypatch.setattr(tempfile, "TemporaryFile", partial(tempfile.NamedTemporaryFile, prefix=".nfs", delete=False))
    tiny.module("SFT", source=in_bf16(tmp_path / "model"), lora=lora).export(tmp_path / "export", merge=True)
    assert list(tmp_path.rglob(".nfs*")) and not list((tmp_path / "export").rglob(".nfs*"))


@pytest.mark.parametrize("settings", [{}, {"lora": {"r": 2}, "quantize": "nf4"}])
def test_unread_weights_reach_a_spawned_process(tmp_path, settings):
    module = tiny.module("SFT", source=in_bf16(tmp_path), **settings)
    sent = pickle.loads(pickle.dumps(module))
    assert_close(sent.log_probs(tiny.PROMPTS, tiny.REPLIES), module.log_probs(tiny.PROMPTS, tiny.REPLIES))
