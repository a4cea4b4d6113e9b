"""A task as a data module, beside a callback of your own. SFT and then RLOO train on the same rows."""

import lightning as L

from lit_rl import RLOO, SFT, Example, Sampling
from lit_rl.datamodules import TextDataModule
from lit_rl.rewards import FinalAnswer


class Larger(TextDataModule):
    task_columns = ("a", "b")

    def example(self, row):
        answer = max(int(row["a"]), int(row["b"]))
        return Example([f"The larger of {row['a']} and {row['b']} is", f" {answer}"], columns={"answer": answer})

    def split_key(self, example):
        """Keep "3 and 7" on the same side of the split as "7 and 3"."""
        return str(sorted(example.prompt.split()))


class ShowMistakes(L.Callback):
    def on_validation_end(self, trainer, module):
        wrong = [sample["prompt"] + sample["response"] for sample in module.samples if not sample["reward"]]
        print(f"{len(wrong)} of {len(module.samples)} are wrong:", wrong[:3])


L.seed_everything(0)
data = Larger([{"a": a, "b": b} for a in range(20) for b in range(20)], validation_fraction=0.1)
settings = {"gradient_clip_val": 1.0, "logger": False, "enable_checkpointing": False, "limit_val_batches": 0}

model = SFT("distilbert/distilgpt2", lr=1e-4)
L.Trainer(max_steps=10, **settings).fit(model, data)
model.export("runs/larger")

model = RLOO("runs/larger", FinalAnswer(), sampling=Sampling(max_new_tokens=2))
checker = L.Trainer(logger=False, callbacks=[ShowMistakes()])
checker.validate(model, data, verbose=False)
L.Trainer(max_steps=10, **settings).fit(model, data)
checker.validate(model, data, verbose=False)
