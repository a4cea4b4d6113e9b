"""How much of its KL to a teacher a student closes with Distill, and with SFT on as many of the teacher's samples."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np

from lit_rl import SFT, Distill, Sampling
from lit_rl.datamodules import TextDataModule

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a helpful assistant."
ROLLOUT, UPDATE = 32, 8  # samples in a rollout, and in an optimiser step
SETTINGS: dict[str, Any] = {"tokenizer": TEACHER, "sampling": Sampling(max_new_tokens=24), "dtype": "bf16"}
TRAINING: dict[str, Any] = SETTINGS | {"lora": {"r": 16, "lora_alpha": 32}, "lr": 1e-3, "scheduler": "linear"}


class Unfinished(TextDataModule):
    appends_stop = False  # A sample that was cut off must not teach the student to stop there.


def questions(file: str) -> list[str]:
    """The distinct short opening questions of Anthropic's hh-rlhf transcripts."""
    transcripts = (json.loads(line)["chosen"] for line in Path(file).read_text(encoding="utf-8").splitlines())
    firsts = (text.partition("\n\nAssistant:")[0].removeprefix("\n\nHuman:").strip() for text in transcripts)
    return list(dict.fromkeys(text for text in firsts if 0 < len(text) <= 60))


class Progress(L.Callback):
    def on_train_batch_end(self, trainer: L.Trainer, module: Any, *_: Any) -> None:
        if "train/kl" in module.latest_metrics:
            metrics = {name.removeprefix("train/"): value for name, value in module.latest_metrics.items()}
            print(f"Rollout {trainer.global_step}: {metrics['kl'] / metrics['length']:.3f} nats a token", flush=True)


def trainer() -> L.Trainer:
    L.seed_everything(0, verbose=False)
    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet["enable_model_summary"] = False
    return L.Trainer(max_epochs=1, precision="bf16-mixed", gradient_clip_val=1.0, callbacks=Progress(), **quiet)


def chats(**prompts: Any) -> TextDataModule:
    return TextDataModule(**prompts, system_prompt=SYSTEM, batch_size=ROLLOUT if "train" in prompts else 64)


def distilled(prompts: list[str]) -> Any:
    module = Distill(STUDENT, TEACHER, updates_per_epoch=ROLLOUT // UPDATE, **TRAINING)
    trainer().fit(module, chats(train=prompts))
    return module.policy.model


def imitating(prompts: list[str]) -> Any:
    teacher = SFT(TEACHER, **SETTINGS)
    rows = [
        {
            "prompt": teacher.tokenizer.apply_chat_template(s["prompt"], tokenize=False, add_generation_prompt=True),
            "completion": s["response"] + teacher.tokenizer.eos_token * s["finished"],
        }
        for batch in trainer().predict(teacher, chats(predict=prompts)) or ()
        for s in batch
    ]
    module = SFT(STUDENT, **TRAINING)
    trainer().fit(module, Unfinished(rows, batch_size=UPDATE))
    return module.policy.model


def kl(student: Any, prompts: list[str]) -> str:
    """KL(student ‖ teacher) on the student's samples, with a 95% bootstrap interval over the prompts."""
    module = Distill(student, TEACHER, **SETTINGS)
    trainer().validate(module, chats(validation=prompts), verbose=False)
    rows = np.array([(sample["kl"], sample["length"]) for sample in module.samples])
    draws = np.random.default_rng(0).choice(rows, (1000, len(rows))).sum(1)
    (nats, tokens), (low, high) = rows.mean(0), np.percentile(draws[:, 0] / draws[:, 1], [2.5, 97.5])
    return f"{nats / tokens:.3f} a token ({low:.3f} to {high:.3f}), {nats:.1f} a response of {tokens:.1f} tokens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="A JSON Lines file of hh-rlhf's helpful pairs.")
    parser.add_argument("test", help="Another, whose questions are used unless they are also in the first.")
    parser.add_argument("--samples", type=int, default=160)
    parser.add_argument("--test-prompts", type=int, default=64)
    args = parser.parse_args()
    seen = questions(args.train)
    unseen = [text for text in questions(args.test) if text not in seen][: args.test_prompts]
    runs = {
        "Distill": lambda: distilled(seen[: args.samples]),
        "Start": lambda: STUDENT,
        "SFT": lambda: imitating(seen[: args.samples]),
    }
    for name, run in runs.items():
        start = time.process_time()
        student = run()
        print(f"{name}, after {time.process_time() - start:.0f} s of CPU, on {len(unseen)} unseen prompts")
        print("  KL(student ‖ teacher):", kl(student, unseen), flush=True)


if __name__ == "__main__":
    main()
