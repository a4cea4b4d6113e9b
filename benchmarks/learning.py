"""Reward against KL on the quickstart's task, for each online algorithm and for sampled KL, over three seeds."""

import argparse
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import yaml
from matplotlib.figure import Figure

import lit_rl
from lit_rl.callbacks import MetricsLogger
from lit_rl.datamodules import TextDataModule
from lit_rl.recipes import recipes
from lit_rl.rewards import Classifier
from lit_rl.runs.folder import read_metrics

# Each takes 32 samples and one update a step, with the same lr and kl_coef.
SETTINGS: dict[str, dict[str, Any]] = {
    "RLOO": {"group_size": 4},
    "RLOO, sampled KL": {"group_size": 4, "kl_estimator": "k1"},
    "GRPO": {"group_size": 4},
    "REINFORCE": {"group_size": 1},
    "PPO": {"group_size": 1, "update_epochs": 1, "gae_lambda": 1.0, "head_lr": 5e-4},
}
SEEDS, WINDOW = (1, 2, 3), 5


def train(name: str, seed: int, steps: int, folder: Path) -> None:
    recipe = yaml.safe_load(recipes()["quickstart"].read_bytes())
    model, settings = recipe["model"]["init_args"], SETTINGS[name]
    L.seed_everything(seed)
    shared = {"policy": model["policy"], "sampling": model["sampling"], "lr": 4e-5, "kl_coef": 0.03}
    module = getattr(lit_rl, name.split(",")[0])(reward=Classifier(**model["reward"]["init_args"]), **shared | settings)
    # Repeated, so that every batch is full.
    data = TextDataModule(recipe["data"]["init_args"]["train"] * 32, batch_size=32 // settings["group_size"], seed=seed)
    options = {"logger": False, "enable_checkpointing": False, "devices": 1, "gradient_clip_val": 1.0}
    L.Trainer(max_steps=steps, default_root_dir=folder, callbacks=[MetricsLogger()], **options).fit(module, data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--folder", type=Path, default=Path("runs/learning"), help="finished runs there are reused")
    options = parser.parse_args()
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for number, name in enumerate(SETTINGS):
        curves = []
        for seed in SEEDS:
            folder = options.folder / f"{name}-{seed}"
            if len(read_metrics(folder / "metrics.csv")) != options.steps:
                train(name, seed, options.steps, folder)
            rows = np.array([[row["train/kl"], row["train/reward"]] for row in read_metrics(folder / "metrics.csv")])
            curves.append(np.lib.stride_tricks.sliding_window_view(rows, WINDOW, axis=0).mean(2))
            axes.plot(*curves[-1][-1], "o", color=f"C{number}", markersize=4)
        axes.plot(*np.mean(curves, 0).T, color=f"C{number}", label=name)
        ends = np.array(curves)[:, -1].T[::-1]
        print(f"| {name} |", *(f"{x.mean():.2f} ({x.min():.2f}–{x.max():.2f}) |" for x in ends), flush=True)
    axes.set(xlabel="KL (nats per response)", ylabel="P(positive)")
    axes.legend(frameon=False)
    figure.savefig(options.folder / "learning.png", dpi=110)


if __name__ == "__main__":
    main()
