"""Label tasks, in which a policy answers by finding one of a few replies the likeliest."""

from functools import partial

import torch
from torchmetrics.functional import classification

from lit_rl.models.policy import Policy
from lit_rl.rollouts.episodes import identity
from lit_rl.training.divergence import sequence_log_probs
from lit_rl.training.needs import findings_of
from lit_rl.training.step import Step
from lit_rl.types import Batch, Sample


def choose_labels(module: Step, policy: Policy, batch: Batch) -> list[Sample]:
    """Each prompt's likeliest label, and each label's share of the probability. Outside a label task there are none."""
    if not (batch.prompts and batch.choices):
        return []
    prompts, labels = batch.prompts, findings_of(module.trainer).labels
    log_probs = module.room.attempt(
        batch.choices, partial(sequence_log_probs, policy, batch.choices, module.micro_batches)
    )
    samples = []
    for i, shares in enumerate(log_probs.view(len(prompts), -1).softmax(1).tolist()):
        best = labels[shares.index(max(shares))]
        sample: Sample = {"prompt": prompts.prompts[i], "response": best, "prediction": best}
        sample["probabilities"] = dict(zip(labels, shares, strict=True))
        samples.append(sample | identity(prompts.origins[i], prompts.columns[i]))
    return samples


def label_metrics(samples: list[Sample]) -> dict[str, float]:
    """Accuracy, macro precision, recall and F1, the majority baseline and the confusion matrix."""
    judged = [sample for sample in samples if "prediction" in sample]
    if not judged:
        return {}
    labels = list(judged[0]["probabilities"])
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
