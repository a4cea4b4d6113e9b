"""Writes small runs with whichever release is imported: `python PATH/store.py FOLDER`, from that release's checkout.

They add to the files in tests/formats the settings that those lack, and are never written again.
"""

import json
import os
import sys
from pathlib import Path

import lit_rl
from lit_rl.cli import main
from tests import tiny
from tests.formats.write import behaviour

MODEL = {"class_path": "tests.formats.write.policy"}
ADAMW = {"class_path": "torch.optim.AdamW", "init_args": {"weight_decay": 0.1}}
LABELLED = [{"prompt": p, "completion": " is", "label": "a" in p} for p in tiny.PROMPTS]
SHORT = [row for row in tiny.SCORED if len(row["prompt"] + row["completion"]) < 15]
# Each run's settings of the model, and of the data.
RUNS = {
    "SFT": ({"lora": {"r": 1}, "optimizer": ADAMW}, {"train": SHORT, "system_prompt": "hi"}),
    "RLOO": ({"reward": "tests.tiny.vowels"}, {"train": tiny.PROMPTS, "prompt_template": "q:{prompt}"}),
}
if hasattr(lit_rl, "Distill"):
    GAME = {"environment": "tests.rollouts.games.Ragged", "max_turns": 2, "max_lag": 1, "scheduler": "cosine"}
    RUNS["PPO"] = GAME, {"train": {"short": ["a", "so"], "long": ["the cat"]}}
    RUNS["KTO"] = {"chat_template_kwargs": {"enable_thinking": False}}, {"train": LABELLED}
    RUNS["Distill"] = {"teacher": MODEL, "teacher_prompt": "hi "}, {"train": tiny.PROMPTS}

if __name__ == "__main__":
    os.makedirs(folder := sys.argv.pop(), exist_ok=True)
    os.chdir(folder)
    for name, (settings, data) in RUNS.items():
        settings |= {"policy": MODEL, "tokenizer": {"class_path": "tests.formats.write.tokenizer"}, "lr": 0.01}
        model = json.dumps({"class_path": name, "init_args": settings | {"sampling": {"max_new_tokens": 4}}})
        rows = json.dumps({"init_args": data | {"batch_size": 2}})
        main(
            ["fit", f"--model={model}", f"--data={rows}", "--trainer.max_steps=2", f"--trainer.default_root_dir={name}"]
        )
        Path(name, "expected.json").write_text(json.dumps(behaviour(lit_rl.load(name))) + "\n")
        for file in (".lock", "metrics.csv", "samples.jsonl"):
            Path(name, file).unlink(missing_ok=True)
        if (adapter := Path(name, "export/adapter_config.json")).exists():  # It holds an absolute path.
            adapter.write_text(adapter.read_text().replace(f"{Path.cwd()}/", ""))
