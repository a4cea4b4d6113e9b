"""Writes a run of each algorithm in the current format: `python -m tests.formats.write`, once per format."""

import json
import os
import sys
from pathlib import Path

import torch

import lit_rl
from lit_rl.cli import main
from lit_rl.runs.export import head_state
from lit_rl.runs.manifest import FORMAT_VERSION
from tests import tiny

RUNS = {
    "PPO": {"reward": "tests.tiny.vowels", "kl_target": 1.0},
    "GRPO": {"reward": "tests.tiny.vowels", "lora": {"r": 1}},
    "REINFORCE": {"reward": "tests.tiny.vowels", "baseline": "running"},
    "ILQL": {"target_interval": 1, "q_head": "factored"},
    "DPO": {},
    "RewardModel": {},
}


def policy() -> torch.nn.Module:
    return tiny.model("gpt2", n_embd=4, n_layer=1, n_head=1, n_positions=32)


def tokenizer() -> object:
    return tiny.tokenizer()


def behaviour(module):
    """What must not change when a file is opened by a later release."""
    if module.view == "texts":
        numbers, texts = module.score(tiny.PROMPTS, tiny.REPLIES), []
    else:
        numbers, texts = module.log_probs(tiny.PROMPTS, tiny.REPLIES), module.generate(tiny.PROMPTS, temperature=0)
    heads = [float(tensor.double().abs().sum()) for _, tensor in sorted(head_state(module).items())]
    state = {name: value for name, value in module.saved_state().items() if name != "reading"}
    return {"numbers": numbers.tolist() + heads, "texts": texts, "state": state}


if __name__ == "__main__":
    os.chdir(Path(__file__).parent / str(FORMAT_VERSION))
    del sys.argv[1:]
    for name, settings in RUNS.items():
        cls = getattr(lit_rl, name)
        settings |= {cls.network_argument: {"class_path": "tests.formats.write.policy"}, "lr": 0.01}
        settings |= {"tokenizer": {"class_path": "tests.formats.write.tokenizer"}}
        settings |= {} if cls.view == "texts" else {"sampling": {"max_new_tokens": 4}}
        model = json.dumps({"class_path": name, "init_args": settings})
        data = f"--data.train={json.dumps(tiny.rows_for(cls))}", "--data.batch_size=2"
        main(["fit", f"--model={model}", *data, "--trainer.max_steps=2", f"--trainer.default_root_dir={name}"])
        Path(name, "expected.json").write_text(json.dumps(behaviour(lit_rl.load(name))) + "\n")
        for file in (".lock", "metrics.csv", "samples.jsonl"):
            Path(name, file).unlink(missing_ok=True)
        if (adapter := Path(name, "export/adapter_config.json")).exists():  # It holds this machine's path.
            adapter.write_text(adapter.read_text().replace(f"{Path.cwd()}/", ""))
