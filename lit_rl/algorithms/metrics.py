"""Metrics that are computed from whole sets of samples."""

from collections import defaultdict
from itertools import pairwise
from statistics import fmean, pstdev

import torch
from torchmetrics.functional import classification

from lit_rl.types import Sample


def response_metrics(samples: list[Sample]) -> dict[str, float]:
    """Means over the sampled responses. A reward's mean leaves out the responses that it did not score."""
    values = defaultdict(list)
    for sample in samples:
        if "length" in sample:
            numbers = {name: sample.get(name) for name in ("reward", "kl", "length", "finished", "nll")}
            numbers |= {f"reward/{name}": value for name, value in sample["rewards"].items()}
            numbers["empty"] = not sample["response"].strip()
            for name, value in numbers.items():
                if value is not None:
                    values[name].append(value)
    spread = {"reward_std": pstdev(values["reward"])} if "reward" in values else {}
    pairs = [pair for sample in samples if "length" in sample for pair in pairwise(sample["response"].split())]
    variety = {"distinct_2": len(set(pairs)) / len(pairs)} if pairs else {}
    return {name: fmean(column) for name, column in values.items()} | spread | variety


def label_metrics(samples: list[Sample], labels: list[str]) -> dict[str, float]:
    """Accuracy, macro precision, recall and F1, the majority baseline and the confusion matrix."""
    judged = [sample for sample in samples if "prediction" in sample]
    if not judged:
        return {}
    predicted, true = (torch.tensor([labels.index(s[key]) for s in judged]) for key in ("prediction", "label"))
    confusion = classification.multiclass_confusion_matrix(predicted, true, len(labels))
    metrics = {
        "accuracy": confusion.trace() / len(true),
        "precision": classification.multiclass_precision(predicted, true, len(labels), average="macro"),
        "recall": classification.multiclass_recall(predicted, true, len(labels), average="macro"),
        "f1": classification.multiclass_f1_score(predicted, true, len(labels), average="macro"),
        "majority": confusion.sum(1).max() / len(true),
    }
    metrics |= {f"confusion/{a}/{b}": confusion[i, j] for i, a in enumerate(labels) for j, b in enumerate(labels)}
    return {name: float(value) for name, value in metrics.items()}
