"""An export says what it is, and loads where nothing else of its run is."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from torch.testing import assert_close

import lit_rl
from lit_rl import UsageError
from lit_rl.datamodules import TextDataModule
from tests import tiny

LORA = {"r": 2, "init_lora_weights": False}


@pytest.fixture
def on_hub(tmp_path, monkeypatch):
    """`on_hub(folder, name)` makes it look as if that model had been downloaded."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def put(folder, name):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / ("0" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("0" * 40)
        return name

    return put


def card(folder):
    return ModelCard.load(Path(folder, "README.md"))


def run_card(folder):
    names = {}
    exec(re.search("(?s)```python\n(.*?)```", card(folder).text)[1].replace("path/to/this/folder", folder), names)
    return names


def moved(folder):
    """Only a copy of it is left."""
    shutil.copytree(folder, "elsewhere")
    shutil.rmtree("runs")
    return "elsewhere"


def test_the_base_model_is_the_nearest_on_the_hub_and_never_a_path(saved, on_hub, tmp_path):
    name = on_hub(saved("gpt2"), "org/tiny")
    stages = [  # the export, its source, its adapter, and what it is to the Hub's model
        ("direct", name, LORA, "adapter"),
        ("continued", "direct", None, "adapter"),
        ("whole", name, None, "finetune"),
        ("second", "whole", None, "finetune"),
        ("third", "second", LORA, "finetune"),
        ("fourth", "third", None, "finetune"),
        ("local", saved("gpt2"), LORA, None),
        ("object", None, None, None),
    ]
    for folder, source, lora, relation in stages:
        tiny.module("SFT", source=source, lora=lora).export(folder)
        data = card(folder).data
        assert (data.base_model, data.get("base_model_relation")) == (relation and name, relation), folder
        assert data.pipeline_tag == "text-generation" and str(tmp_path.parent) not in card(folder).content
        assert Path(folder, "base").exists() == (folder in ("third", "fourth"))


def test_the_results_are_those_of_the_exported_weights():
    module, odd = tiny.module("SFT", lr=1e-2), "a | <b>\n---"
    data = TextDataModule(tiny.SCORED, {odd: tiny.SCORED, "b": tiny.SCORED[:2]})
    tiny.fit(module, data, steps=2)
    module.export("out")
    lit_rl.load("out").export("again")
    measured = tiny.trainer().validate(lit_rl.load("out"), data, verbose=False)[0]
    for folder in ("out", "again"):
        results = {result.metric_type: result.metric_value for result in card(folder).data.eval_results}
        assert results["loss"] == pytest.approx(measured["val/loss"], rel=1e-4)
        assert results[f"{odd}/loss"] == pytest.approx(measured[f"val/{odd}/loss"], rel=1e-4)
        assert "after step 2." in card(folder).text and odd not in card(folder).text
    tiny.fit(module, steps=2)  # to the same step number, without validating
    module.export("out")
    assert card("out").data.eval_results is None


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_an_adapter_on_a_local_export_loads_without_it(saved, family):
    first = tiny.module("PPO", source=saved(family), lr=1e-2)
    tiny.fit(first)
    first.export("runs/first")
    Path("runs/first/notes.txt").write_text("private")
    module, data = tiny.module("DPO", source="runs/first", lora={"r": 2}, lr=1e-2), TextDataModule(*[tiny.PAIRS] * 2)
    tiny.fit(module, data, steps=2)
    module.export("runs/second")
    assert not {"notes.txt", "heads.safetensors", "lit_rl.json"} & {f.name for f in Path("runs/second/base").iterdir()}
    assert Path("runs/second/base/model.safetensors").samefile("runs/first/model.safetensors")
    expected, margin = module.log_probs(["a"], ["bc"]).cpu(), module.latest_metrics["val/margin"]
    tiny.module("SFT", source=saved(family)).export("runs/first")  # The first run is repeated, with another result.
    with pytest.raises(UsageError, match="has other weights now"):
        module.export("runs/second")

    folder = moved("runs/second")
    loaded = lit_rl.load(folder)
    assert_close(loaded.log_probs(["a"], ["bc"]), expected)
    assert tiny.trainer().validate(loaded, data, verbose=False)[0]["val/margin"] == pytest.approx(margin, rel=1e-3)
    names = run_card(folder)
    prompt, reply = names["tokenizer"].encode("a"), names["tokenizer"].encode("bc", add_special_tokens=False)
    assert_close(tiny.plain_log_probs(names["model"], prompt, reply).sum(), expected[0], atol=1e-4, rtol=0)
    for again, merge in ((folder, False), ("merged", True)):
        loaded.export(again, merge=merge)
        assert_close(lit_rl.load(again).log_probs(["a"], ["bc"]), expected, atol=1e-4, rtol=0)


def test_a_reward_adapter_on_a_language_models_export_loads_without_it(saved):
    tiny.module("SFT", source=saved("llama")).export("runs/first")
    module = tiny.module("RewardModel", source="runs/first", lora=LORA)
    module.export("runs/second")
    names = run_card(moved("runs/second"))
    expected = module.score(names["prompts"], names["replies"])
    assert_close(names["scores"].detach(), expected, atol=1e-4, rtol=0)
    assert_close(lit_rl.load("elsewhere").score(names["prompts"], names["replies"]), expected)
    assert card("elsewhere").data.pipeline_tag == "text-classification"


def test_an_uploaded_adapter_brings_its_base(saved, on_hub):
    tiny.module("SFT", source=saved("gpt2")).export("runs/first")
    module = tiny.module("SFT", source="runs/first", lora=LORA)
    module.export("runs/second")
    name = on_hub("runs/second", "org/adapter")
    shutil.rmtree("runs")
    downloaded = tiny.module("SFT", source=name)
    assert torch.equal(downloaded.log_probs(["a"], ["bc"]), module.log_probs(["a"], ["bc"]))
