"""Validating an export measures against the start of its run."""

import json
import shutil
from pathlib import Path

import pytest

import lit_rl
from lit_rl.datamodules import TextDataModule
from tests import tiny
from tests.algorithms.test_kto import ROWS

METRIC = {"REINFORCE": "val/kl", "DPO": "val/margin", "KTO": "val/margin"}
LORA = {"r": 2, "init_lora_weights": False}  # A start that is not the base alone


def validate(module):
    data = TextDataModule(None, ROWS if module.view == "labelled" else tiny.rows_for(module))
    return next(iter(tiny.trainer().validate(module, data, verbose=False)), {})


def trained(algorithm, source, **settings):
    module = tiny.module(algorithm, source=source, lr=1e-2, **settings)
    tiny.fit(module, ROWS if algorithm == "KTO" else None)
    return module


@pytest.mark.parametrize(
    ("algorithm", "named", "lora"),
    [("REINFORCE", True, None), ("KTO", False, None), ("DPO", True, LORA), ("DPO", False, LORA)],
)
def test_an_export_gives_the_runs_figures(saved, algorithm, named, lora):
    module = trained(algorithm, saved("gpt2") if named else None, lora=lora)
    expected = validate(module)[METRIC[algorithm]]
    assert abs(expected) > 1e-3
    module.export("export")
    lit_rl.load("export").export("again", merge=True)
    assert Path("export/start").exists() == bool(lora or not named)
    for folder in ("export", "again"):
        loaded = lit_rl.load(folder)
        assert loaded.generate(["a"]) and loaded.reference is None
        assert validate(loaded)[METRIC[algorithm]] == pytest.approx(expected, rel=1e-3)


def test_a_new_stage_measures_from_its_own_start(saved):
    trained("REINFORCE", saved("gpt2")).export("export")
    assert validate(tiny.module("REINFORCE", source="export"))["val/kl"] == pytest.approx(0, abs=1e-5)
    loaded = lit_rl.load("export", reward=tiny.vowels)
    assert validate(loaded)["val/kl"] > 1e-3
    assert tiny.fit(loaded)["kl"] == pytest.approx([0], abs=1e-5)
    for folder in ("second", "export"):  # The latter replaces this stage's start.
        loaded.export(folder)
        assert validate(lit_rl.load(folder))["val/kl"] == pytest.approx(validate(loaded)["val/kl"], rel=1e-3)


@pytest.mark.parametrize(("algorithm", "fate"), [("REINFORCE", "gone"), ("DPO", "changed"), ("KTO", "unrecorded")])
def test_without_its_start_an_export_generates_and_the_metric_is_absent(saved, algorithm, fate):
    shutil.copytree(saved("gpt2"), "base")
    trained(algorithm, "base").export("export")
    if fate == "gone":
        shutil.rmtree("base")
    elif fate == "changed":
        tiny.model("gpt2", seed=1).save_pretrained("base")
    else:
        manifest = json.loads(Path("export/lit_rl.json").read_text())
        del manifest["start"]
        Path("export/lit_rl.json").write_text(json.dumps(manifest))
    assert (loaded := lit_rl.load("export")).generate(["a"])
    with pytest.warns(match="are left out"):
        assert METRIC[algorithm] not in validate(loaded)
