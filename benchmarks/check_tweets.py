"""The tweet recipes' figures, with what reply length alone would explain."""

import argparse
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from relabel_tweets import hidden_scores

from lit_rl.rewards import Classifier
from lit_rl.runs.folder import read_rows


def auroc(rows: np.ndarray) -> float:
    """`rows` holds a label and a score each."""
    liked, others = rows[rows[:, 0] == 1, 1], rows[rows[:, 0] == 0, 1]
    return float(np.sign(liked[:, None] - others).mean() + 1) / 2


def interval(statistic: Callable[[np.ndarray], float], tweets: list[str], rows: np.ndarray) -> str:
    """A statistic with its 95% bootstrap interval. A tweet's replies are resampled together."""
    places = defaultdict(list)
    for place, tweet in enumerate(tweets):
        places[tweet].append(place)
    groups, generator = list(places.values()), np.random.default_rng(0)
    draws = (np.concatenate([groups[i] for i in generator.choice(len(groups), len(groups))]) for _ in range(1000))
    low, high = np.percentile([statistic(rows[draw]) for draw in draws], [2.5, 97.5])
    return f"{statistic(rows):.3f} ({low:.3f} to {high:.3f}, {len(groups)} tweets)"


def gain(rows: np.ndarray) -> float:
    """In standard deviations of the SFT replies' scores. `rows` holds tuned or not, a score and a length."""
    before, after = rows[rows[:, 0] == 0, 1], rows[rows[:, 0] == 1, 1]
    return (after.mean() - before.mean()) / before.std()


def matched_gain(rows: np.ndarray) -> float:
    """The same, with each tuned reply set against the SFT replies within two tokens of its length."""
    before, after = rows[rows[:, 0] == 0], rows[rows[:, 0] == 1]
    near = abs(after[:, 2:] - before[:, 2]) <= 2
    matched = near.any(1)
    return (after[matched, 1] - near[matched] @ before[:, 1] / near[matched].sum(1)).mean() / before[:, 1].std()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("validation", type=Path)
    parser.add_argument("--scorer", default="runs/tweets_scorer/export")
    parser.add_argument("--judge", default="runs/tweets_judge/export")
    parser.add_argument("--ppo", type=Path, default=Path("runs/tweets_ppo"))
    parser.add_argument("--rule", action="store_true", help="for relabelled rows: judge by the hidden rule")
    options = parser.parse_args()
    rows = list(read_rows(options.validation))
    tweets, replies = ([row[name] for row in rows] for name in ("main_tweet", "reply"))
    liked = [row["reply_likes"] >= 1 for row in rows]
    second = "rule" if options.rule else "judge"
    judge = (lambda _, texts: hidden_scores(texts)) if options.rule else Classifier(options.judge)
    judged = [row["hidden_score"] for row in rows] if options.rule else judge(tweets, replies)
    rankings = {"the scorer": Classifier(options.scorer)(tweets, replies), f"the {second}": judged}
    for name, scores in (rankings | {"length": list(map(len, replies))}).items():
        print(f"AUROC of {name}:", interval(auroc, tweets, np.array([liked, scores]).T))

    samples = [sample for sample in read_rows(options.ppo / "samples.jsonl") if sample["split"] == "val"]
    samples = [sample for sample in samples if sample["step"] in (0, samples[-1]["step"])]
    prompts, responses = ([sample[name] for sample in samples] for name in ("prompt", "response"))
    verdicts = {
        "The scorer": [sample["rewards"]["likes"] for sample in samples],
        f"The {second}": judge(prompts, responses),
    }
    for name, scores in verdicts.items():
        table = np.array([[s["step"] > 0, score, s["length"]] for s, score in zip(samples, scores, strict=True)])
        print(f"{name}'s gain, in standard deviations:", interval(gain, prompts, table))
        print(f"{name}'s gain at matched length:", interval(matched_gain, prompts, table))


if __name__ == "__main__":
    main()
