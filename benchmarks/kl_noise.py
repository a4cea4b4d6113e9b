"""Measures the noise that each KL estimator adds to the quickstart's gradient, beside the reward's own noise."""

import argparse
from statistics import fmean

import lightning as L
import torch
import yaml

from lit_rl import RLOO
from lit_rl.datamodules import TextDataModule
from lit_rl.recipes import recipes
from lit_rl.rewards import Classifier, Constant

BATCHES = 8


class Variance(L.Callback):
    """The gradient's variance from batch to batch, summed over the weights."""

    def __init__(self) -> None:
        self.total, self.squares, self.seconds = torch.zeros(()), 0.0, []

    def on_before_optimizer_step(self, trainer: L.Trainer, module: RLOO, optimizer: object) -> None:
        gradient = torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])
        self.total, self.squares = self.total + gradient, self.squares + float(gradient.square().sum())

    def on_train_batch_end(self, trainer: L.Trainer, module: RLOO, *_: object) -> None:
        self.seconds.append(module.latest_metrics["time/step"])

    def __str__(self) -> str:
        variance = (self.squares - float(self.total.square().sum()) / BATCHES) / (BATCHES - 1)
        return f"variance {variance:.1f}, {fmean(self.seconds[1:]):.1f} seconds a step"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", nargs="?", default="runs/quickstart/export")
    policy, recipe = parser.parse_args().policy, yaml.safe_load(recipes()["quickstart"].read_bytes())
    model, openings = recipe["model"]["init_args"], recipe["data"]["init_args"]["train"]
    only_kl = {"reward": Constant(0.0), "reference": model["policy"], "kl_coef": 1.0}
    parts = {
        "The reward": {"reward": Classifier(**model["reward"]["init_args"]), "kl_coef": 0.0},
        "Exact KL": only_kl | {"kl_estimator": "exact"},
        "Sampled KL (k1)": only_kl | {"kl_estimator": "k1"},
    }
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    for name, settings in parts.items():
        L.seed_everything(0, verbose=False)
        module = RLOO(policy, sampling=model["sampling"], optimizer=lambda p: torch.optim.SGD(p, lr=0.0), **settings)
        noise = Variance()
        L.Trainer(max_steps=BATCHES, callbacks=[noise], **quiet).fit(module, TextDataModule(openings, batch_size=4))
        print(f"{name}: {noise}", flush=True)


if __name__ == "__main__":
    main()
