"""What models that the recipe was not trained against make of the paraphrases that `lit-rl predict` kept."""

import argparse
from pathlib import Path

from scipy.stats import binomtest

from lit_rl import rewards
from lit_rl.runs.folder import read_rows

JUDGE = "cross-encoder/nli-deberta-v3-xsmall"  # Neither training nor the choice among candidates uses it.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="JSON Lines, written with --min_reward and --best")
    files = parser.parse_args().files
    entailment, label, same = (
        rewards.Entailment(JUDGE),
        rewards.LabelConsistency(),
        rewards.LabelConsistency(column=None),
    )
    for file in files:
        rows = list(read_rows(file))
        sentences, paraphrases, labels = ([row[name] for row in rows] for name in ("sentence", "response", "label"))
        verdicts = {
            "entailed both ways": [chance >= 0.5 for chance in entailment(paraphrases, prompts=sentences)],
            "classified as the original is": same(sentences, paraphrases),
            "classified as the row's label": label(sentences, paraphrases, label=labels),
            "originals classified as the row's label": label(sentences, sentences, label=labels),
        }
        print(f"{file.name}, {len(rows)} paraphrases, with 95% intervals")
        for title, found in verdicts.items():
            test = binomtest(sum(map(bool, found)), len(rows))
            low, high = test.proportion_ci(method="wilson")
            print(f"  {title}: {test.k}, or {test.statistic:.0%} ({low:.0%} to {high:.0%})", flush=True)


if __name__ == "__main__":
    main()
