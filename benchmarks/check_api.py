"""Whether plain transformers, on the merged export of api_qlora, gives the answers that `lit-rl predict` wrote."""

import argparse
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from lit_rl.datamodules import APIPromptsDataModule
from lit_rl.runs.folder import read_rows


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answers", type=Path, help="the output of `lit-rl predict` on labelled rows")
    parser.add_argument("--merged", default="runs/api_qlora/merged")
    options = parser.parse_args()
    model = AutoModelForSeq2SeqLM.from_pretrained(options.merged)
    tokenizer, task = AutoTokenizer.from_pretrained(options.merged), APIPromptsDataModule()
    letters = [tokenizer.encode(label[0], add_special_tokens=False)[0] for label in task.labels]
    start = torch.tensor([[model.config.decoder_start_token_id]])
    agreed, right, gaps = [], [], []
    for row in read_rows(options.answers):
        inputs = tokenizer(task.example(row).prompt, return_tensors="pt")
        shares = model(**inputs, decoder_input_ids=start).logits[0, 0, letters].softmax(0)
        label = list(task.labels)[shares.argmax()]
        agreed.append(label == row["prediction"])
        right.append(label == row["pseudo_label"])
        gaps.append(float((shares - torch.tensor(list(row["probabilities"].values()))).abs().max()))
    print(f"{sum(agreed)} of {len(agreed)} answers agree. Probabilities differ by at most {max(gaps):.1e}.")
    print(f"Accuracy: {fmean(right):.3f}")


if __name__ == "__main__":
    main()
