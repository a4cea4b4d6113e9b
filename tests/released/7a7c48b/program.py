"""A user's program. It runs where distilgpt2 and its classifier are found, and writes what it saw to results.json."""

import json
from pathlib import Path

import lightning as L

import lit_rl
from lit_rl import DPO, GRPO, SFT, Example, Sampling
from lit_rl.callbacks import MetricsLogger, SafeCheckpoint
from lit_rl.cli import main
from lit_rl.datamodules import TextDataModule
from lit_rl.objectives import clipped_policy_loss
from lit_rl.rewards import FinalAnswer, Reward

results = {"numbers": [], "texts": []}


class Sums(TextDataModule):
    task_columns = ("a", "b")

    def example(self, row):
        total = row["a"] + row["b"]
        return Example([f"{row['a']} plus {row['b']} is", f" {total}"], columns={"answer": total})


class Ranked(GRPO):
    def __init__(self, *args, bonus: float = 0.1, **kwargs):
        super().__init__(*args, **kwargs)
        self.bonus = bonus

    def rollout(self, prompts):
        rollout = super().rollout(prompts)
        rollout.rewards = rollout.rewards + self.bonus * rollout.finished
        return rollout

    def advantages(self, rollout):
        rewards = rollout.rewards.view(-1, rollout.group_size)
        return (rewards[:, :, None] - rewards[:, None, :]).sign().mean(2).flatten()

    def loss(self, batch):
        batch.log("own", batch.token_mean(batch.entropy))
        return batch.token_mean(clipped_policy_loss(batch.ratio, batch.advantages, 0.2, 0.2) + 0.1 * batch.kl)


class Keep(L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        results["numbers"] += [module.latest_metrics[f"train/{name}"] for name in ("loss", "grad_norm")]
        results["texts"] += [sample["response"] for sample in module.samples]


def variety(completion_ids):
    return [len(set(ids)) / 4 for ids in completion_ids]


def fit(model, data, steps, folder, **options):
    callbacks = [Keep(), SafeCheckpoint(), MetricsLogger()]
    settings = {"logger": False, "accelerator": "cpu", "devices": 1, "gradient_clip_val": 1.0}
    L.Trainer(max_steps=steps, default_root_dir=folder, callbacks=callbacks, **settings).fit(model, data, **options)


L.seed_everything(0)
data = Sums([{"a": a, "b": b} for a in range(4) for b in range(4)], batch_size=4, validation_fraction=0.2)
model = SFT("distilbert/distilgpt2", lr=1e-3)
fit(model, data, 2, "sft")
model.export("sums")

for steps in (1, 2):
    rewards = [FinalAnswer(), Reward(variety, weight=0.5)]
    model = Ranked("sums", rewards, group_size=3, sampling=Sampling(max_new_tokens=4), lr=1e-3, micro_batch_size=5)
    fit(model, data, steps, "ranked", ckpt_path="last")
results["texts"] += lit_rl.load("ranked").generate(["1 plus 2 is"], temperature=0)

model = DPO("sums", lr=1e-3)
fit(model, TextDataModule([{"prompt": "1 plus 1 is", "chosen": " 2", "rejected": " 7"}]), 2, "dpo")
results["numbers"] += model.log_probs(["1 plus 1 is"], [" 2"]).tolist()

config = str(Path(__file__).with_name("quickstart.yaml"))
flags = ["--trainer.max_steps=1", "--trainer.limit_val_batches=0", "--trainer.accelerator=cpu", "--data.batch_size=2"]
main(["fit", "--config", config, *flags])
main(["predict", "--ckpt_path=runs/quickstart", "--prompts", "the film", "--candidates=2", "--output=out.jsonl"])
results["texts"] += [json.loads(line)["response"] for line in Path("out.jsonl").read_text().splitlines()]
# This release dropped every special token from a response, which was a fault.
results["texts"] = [text.replace("<unk>", "") for text in results["texts"]]
Path("results.json").write_text(json.dumps(results) + "\n")
