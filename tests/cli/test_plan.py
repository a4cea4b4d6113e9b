"""`lit-rl plan`, on folders that hold a config and no weights."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from lit_rl import rewards
from lit_rl.training.room import planned_peak
from tests import rows, tiny

SEVEN = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
WEIGHTS = 2 * 152064 * 3584 + 3584 + 4 * 233_057_792  # Qwen2.5-7B's tables, last norm, and four of its layers
MANUAL = Path(__file__).parents[2] / "docs/recipes/gsm8k.md"
GPU = ["--trainer.accelerator=gpu", "--model=GRPO", "--model.policy=large"]


@pytest.fixture
def plan(cli):
    transformers.Qwen2Config(vocab_size=152064, num_hidden_layers=4, **SEVEN).save_pretrained("large")

    def planned(*flags):
        printed = cli("plan", "--output=plan.json", *flags)
        return json.loads(Path("plan.json").read_text()) | {"printed": printed}

    return planned


def test_all_weights_take_twenty_bytes_each_and_sharding_divides_them(plan):
    eight = [*GPU, "--trainer.devices=8", "--device_memory=80", "--model.micro_batch_tokens=128"]
    ddp, sharded = plan(*eight), plan(*eight, "--trainer.strategy=fsdp2")
    assert 24 * WEIGHTS < ddp["device_bytes"] < 27 * WEIGHTS  # with DDP's buckets
    assert ddp["disk_bytes"] == pytest.approx(2 * 12 * WEIGHTS)
    assert ddp["host_bytes"] > 8 * 16 * WEIGHTS > 4 * sharded["host_bytes"]
    assert 20 / 8 * WEIGHTS < sharded["device_bytes"] < ddp["device_bytes"] * 0.7
    assert "no tokenizer" in ddp["printed"] and not Path("runs").exists()


def test_long_responses_are_divided_to_fit(plan):
    long = [
        *GPU,
        "--model.lora.r=16",
        "--model.dtype=bf16",
        "--model.sampling.max_new_tokens=8000",
        "--data.batch_size=32",
    ]
    small, large = plan(*long, "--device_memory=16"), plan(*long, "--device_memory=160")
    assert small["fits"] and small["device_bytes"] < 16e9 < large["device_bytes"]
    assert small["limits"]["tokens"] < large["limits"]["tokens"]
    assert small["limits"]["slots"] < 256 and not small["limits"]["states"] and large["limits"]["slots"] is None


def test_the_settings_that_it_proposes_do_fit(plan):
    small = [*GPU, "--device_memory=24", "--data.batch_size=16"]
    refused = plan(*small)
    assert not refused["fits"] and "does not fit" in refused["printed"] and refused["would_fit"]
    for flags in refused["would_fit"]:
        assert flags in refused["printed"] and plan(*small, *flags.split())["fits"]
    shared = dict(zip(*[iter(refused["would_fit"][-1].split())] * 2, strict=True))
    assert int(shared["--trainer.devices"]) * int(shared["--data.batch_size"]) == 16


def test_it_says_when_this_machines_disk_or_memory_is_too_small(plan, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1e9))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2e9, available=2e9))
    printed = plan(*GPU, "--device_memory=80")["printed"]
    assert "more than is free on this disk" in printed and "than this one's 2.0 GB" in printed


@pytest.mark.parametrize("algorithm", ["PPO", "DPO", "ILQL", "RewardModel", "Distill", "OnlineDPO"])
def test_a_plan_without_weights_is_that_of_the_run(plan, algorithm):
    for name in ("llama", "classifier"):
        tiny.model(name).save_pretrained(name)
        tiny.tokenizer_for(name).save_pretrained(name)
    settings = {"teacher": "llama"} if algorithm == "Distill" else {"reference": "llama"} if algorithm == "DPO" else {}
    flags = [f"--model={algorithm}", f"--model.{'backbone' if algorithm == 'RewardModel' else 'policy'}=llama"]
    flags += [f"--model.{name}={value}" for name, value in settings.items()]
    if algorithm in ("PPO", "Distill", "OnlineDPO"):
        settings["reward"] = rewards.Classifier("classifier", 1)
        flags += ["--model.reward=Classifier", "--model.reward.model=classifier", "--model.reward.label=1"]
        flags += ["--model.sampling.max_new_tokens=6"]
    module = tiny.module(algorithm, source="llama", lora={"r": 2}, **settings)
    tiny.fit(module, accelerator="cpu")
    for file in Path().glob("*/*.safetensors"):
        file.unlink()
    data = [f"--data.train={rows.save('rows.json', tiny.rows_for(module))}", "--data.batch_size=4"]
    planned = plan(*flags, *data, "--model.lora.r=2", "--trainer.accelerator=cpu")
    assert planned["device_bytes"] == planned_peak(module) and not planned["notes"]


HALF = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
QWENS = {
    "0.5B": HALF | {"num_hidden_layers": 24, "vocab_size": 151936, "tie_word_embeddings": True},
    "7B": SEVEN | {"num_hidden_layers": 28, "vocab_size": 152064},
}


@pytest.mark.parametrize(
    ("recipe", "size", "devices", "gb"),
    [("gsm8k_24gb", "0.5B", 1, 24), ("gsm8k_80gb", "7B", 1, 80), ("gsm8k_8x80gb", "7B", 8, 80)],
)
def test_each_recipe_for_a_card_has_the_plan_that_the_manual_shows(plan, recipe, size, devices, gb):
    transformers.Qwen2Config(**QWENS[size]).save_pretrained(f"Qwen/Qwen2.5-{size}-Instruct")
    found = plan(
        "--config", recipe, "--trainer.accelerator=gpu", f"--trainer.devices={devices}", f"--device_memory={gb}"
    )
    sizes = [found["phases"]["sample"], found["phases"]["update"], found["host_bytes"], found["disk_bytes"]]
    row = " | ".join([f"`{recipe}`", f"{found['limits']['tokens']:,}", *(f"{x / 1e9:.1f}" for x in sizes)])
    assert found["fits"] and row in MANUAL.read_text(), row
