"""The figures of a paraphrase run's first and last validation, beside those of a plain copy."""

import argparse
import re
from pathlib import Path
from statistics import fmean

from lit_rl import SFT, rewards
from lit_rl.runs.folder import read_rows


def treebank(text: str) -> str:
    """The inputs' own case and spacing."""
    text = re.sub(r"(n't|'s|'re|'ve|'ll|'m|'d)\b", r" \1", text.lower())
    return " ".join(re.sub(r"([,;:!?()]|\.+(?=\s|$))", r" \1 ", text).split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("validation", type=Path)
    parser.add_argument("--run", type=Path, default=Path("runs/sst_paraphrase"))
    options = parser.parse_args()
    labels = {row["sentence"].strip(): row["label"] for row in read_rows(options.validation)}
    steps: dict[int, list] = {}
    for sample in read_rows(options.run / "samples.jsonl"):
        if sample["split"] == "val":
            steps.setdefault(sample["step"], []).append(sample)
    inputs, language = [sample["prompt"] for sample in steps[0]], SFT("distilbert/distilgpt2")
    judges = {
        "same label": rewards.LabelConsistency(column=None),
        "row's label": rewards.LabelConsistency(),
        "similarity": rewards.EmbeddingSimilarity(),
        "copies": rewards.CopyPenalty(),
    }
    outputs = {f"step {step}": [sample["response"] for sample in steps[step]] for step in (0, max(steps))}
    for name, texts in ({"copy": inputs} | outputs).items():
        given = {"prompts": inputs, "completions": texts, "label": [labels[text] for text in inputs]}
        figures = {title: abs(fmean(judge(**given))) for title, judge in judges.items()}
        texts = [treebank(text) for text in texts if text.strip()]
        totals = language.log_probs([""] * len(texts), texts).tolist()
        figures["NLL"] = fmean(-x / len(language.tokenizer.encode(t)) for x, t in zip(totals, texts, strict=True))
        print(f"{name}, {len(inputs)} sentences:", ", ".join(f"{key} {value:.3f}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
