"""Whether paraphrases help a classifier that has 200 sentences to learn from, more than the same sentences twice."""

import argparse
import re
from pathlib import Path
from statistics import fmean

import lightning as L

from lit_rl import RewardModel
from lit_rl.datamodules import TextDataModule
from lit_rl.runs.folder import read_rows

BACKBONE, SENTENCES, SEEDS = "sentence-transformers/all-MiniLM-L6-v2", 200, range(5)


def treebank(text: str) -> str:
    """The inputs' own case and spacing."""
    text = re.sub(r"(n't|'s|'re|'ve|'ll|'m|'d)\b", r" \1", text.lower())
    return " ".join(re.sub(r"([,;:!?()]|\.+(?=\s|$))", r" \1 ", text).split())


def scored(rows: list[dict], column: str) -> list[dict]:
    return [{"text": treebank(row[column]), "reward": row["label"]} for row in rows]


def accuracy(train: list[dict], validation: list[dict], seed: int) -> float:
    L.seed_everything(seed, verbose=False)
    model = RewardModel(BACKBONE, reads="completion", lr=2e-4, scheduler="linear", warmup_steps=0.1)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    L.Trainer(max_epochs=2, gradient_clip_val=1.0, **quiet).fit(model, TextDataModule(train, batch_size=16, seed=seed))
    chances = model.score([""] * len(validation), [row["text"] for row in validation]).tolist()
    return fmean((chance > 0.5) == row["reward"] for chance, row in zip(chances, validation, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paraphrases", type=Path, help="what `lit-rl predict` kept for training sentences")
    parser.add_argument("validation", type=Path)
    options = parser.parse_args()
    rows = list(read_rows(options.paraphrases))[:SENTENCES]
    validation = scored(list(read_rows(options.validation)), "sentence")
    for name, added in {"repeats": "sentence", "paraphrases": "response"}.items():
        found = [accuracy(scored(rows, "sentence") + scored(rows, added), validation, seed) for seed in SEEDS]
        print(f"{len(rows)} sentences with {name}: {fmean(found):.3f}, from", *(f"{x:.3f}" for x in found), flush=True)


if __name__ == "__main__":
    main()
