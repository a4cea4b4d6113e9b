"""The figures of files that `lit-rl predict` wrote with the paraphrase model, beside those of a plain copy."""

import argparse
import re
from pathlib import Path
from statistics import fmean

from lit_rl import SFT, rewards
from lit_rl.runs.folder import read_rows

JUDGE = "cross-encoder/nli-deberta-v3-xsmall"  # Neither training nor the choice among candidates uses it.


def treebank(text: str) -> str:
    """The inputs' own case and spacing."""
    text = re.sub(r"(n't|'s|'re|'ve|'ll|'m|'d)\b", r" \1", text.lower())
    return " ".join(re.sub(r"([,;:!?()]|\.+(?=\s|$))", r" \1 ", text).split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="JSON Lines, for the same sentences")
    language, entailment = SFT("distilbert/distilgpt2"), rewards.Entailment(JUDGE)
    judges = {
        "same label": rewards.LabelConsistency(column=None),
        "row's label": rewards.LabelConsistency(),
        "similarity": rewards.EmbeddingSimilarity(),
        "copies": rewards.CopyPenalty(),
        "entailed both ways": lambda **given: [chance > 0.5 for chance in entailment(**given)],
    }
    outputs = {file.name: list(read_rows(file)) for file in parser.parse_args().files}
    copies = [row | {"response": row["sentence"]} for row in next(iter(outputs.values()))]
    for name, rows in ({"copy": copies} | outputs).items():
        names = {"prompts": "sentence", "completions": "response", "label": "label"}
        given = {ours: [row[theirs] for row in rows] for ours, theirs in names.items()}
        figures = {title: abs(fmean(judge(**given))) for title, judge in judges.items()}
        texts = [treebank(text) for text in given["completions"] if text.strip()]
        totals = language.log_probs([""] * len(texts), texts).tolist()
        figures["NLL"] = fmean(-x / len(language.tokenizer.encode(t)) for x, t in zip(totals, texts, strict=True))
        shown = ", ".join(f"{title} {value:.3f}" for title, value in figures.items())
        print(f"{name}, {len(rows)} sentences: {shown}", flush=True)


if __name__ == "__main__":
    main()
