"""Label tasks, in which a policy answers by finding one of a few replies the likeliest."""

import torch
from torch import Tensor
from torchmetrics.functional import classification

from lit_rl.rollouts.episodes import identity
from lit_rl.types import Prompts, Sample


def choose_labels(prompts: Prompts, labels: list[str], log_probs: Tensor) -> list[Sample]:
    """Each prompt's likeliest label, and each label's share of the probability, from the replies' `log_probs`."""
    samples = []
    for i, shares in enumerate(log_probs.view(len(prompts), -1).softmax(1).tolist()):
        best = labels[shares.index(max(shares))]
        sample: Sample = {"prompt": prompts.prompts[i], "response": best, "prediction": best}
        sample["probabilities"] = dict(zip(labels, shares, strict=True))
        samples.append(sample | identity(prompts.origins[i], prompts.columns[i]))
    return samples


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
