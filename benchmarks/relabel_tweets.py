"""Replace the replies' likes with labels from a known rule, so that the tweet recipes have something to find.

A reply gets one like if a sentiment classifier's log-odds that it is positive, plus Gaussian noise, are above 0.
The rows that this writes are model-labelled, and say nothing about what people like.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from transformers import pipeline

RULE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def hidden_scores(replies: list[str]) -> np.ndarray:
    """The rule's own score of each reply, before the noise."""
    classify = pipeline("text-classification", RULE, top_k=None, function_to_apply="none")
    lengths = {reply: len(classify.tokenizer.tokenize(reply)) for reply in replies}
    ordered = sorted(lengths, key=lengths.__getitem__)  # so that batches need little padding
    scores = {}
    for reply, classes in zip(ordered, classify(ordered, batch_size=32, truncation=True), strict=True):
        logits = {found["label"]: found["score"] for found in classes}
        scores[reply] = logits["POSITIVE"] - logits["NEGATIVE"]
    return np.array([scores[reply] for reply in replies])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="JSON Lines with a `reply` column")
    parser.add_argument("--output", type=Path, default=Path("relabelled"), help="a folder")
    parser.add_argument("--noise", type=float, default=2.0, help="its standard deviation, in log-odds")
    parser.add_argument("--rows", type=int, help="keep only this many rows from the start of each file")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    for file in options.files:
        rows = [json.loads(line) for line in file.read_bytes().splitlines()[: options.rows]]
        scores = hidden_scores([row["reply"] for row in rows])
        liked = scores + generator.normal(0, options.noise, len(rows)) > 0
        with (options.output / file.name).open("x", encoding="utf-8") as output:
            for row, label, score in zip(rows, liked, scores, strict=True):
                print(json.dumps(row | {"reply_likes": int(label), "hidden_score": score}), file=output)
        changed = (liked != (scores > 0)).mean()
        print(f"{file.name}: {len(rows)} rows, {liked.mean():.1%} liked, {changed:.1%} changed by the noise")


if __name__ == "__main__":
    main()
