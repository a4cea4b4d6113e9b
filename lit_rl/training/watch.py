"""What is logged of a training rollout, and what is warned about."""

import warnings

import torch

from lit_rl.training.metrics import flat_groups, response_metrics
from lit_rl.types import Rollout, Sample


def training_metrics(samples: list[Sample], trained: Rollout | None, group_size: int) -> dict[str, float]:
    """Means over all that was sampled. Where only part of it is `trained` on, also what that part is like."""
    metrics = response_metrics(samples)
    grouped = group_size > 1 and len(samples) % group_size == 0
    if samples and grouped:
        rewards = [sample["reward"] for sample in samples]
        scored = torch.tensor([reward is not None for reward in rewards])
        metrics["flat_groups"] = _mean(flat_groups(torch.tensor([x or 0.0 for x in rewards]), scored, group_size))
    if trained is None or len(trained) < len(samples):
        metrics["trained"] = len(trained or ()) / max(len(samples), 1)
        if trained is not None and grouped and len(trained) % group_size == 0:
            metrics["trained_flat_groups"] = _mean(flat_groups(trained.rewards, trained.scored, group_size))
    return metrics


def _mean(flags: torch.Tensor) -> float:
    return int(flags.sum()) / len(flags)


class Watch:
    """Warns about rollouts that training goes on with, but can learn little from."""

    def __init__(self) -> None:
        self._scoring: set[str] = set()  # the `unscored` metrics of parts that have scored most of some rollout

    def check(self, metrics: dict[str, float]) -> None:
        if metrics.get("trained") == 0:
            warnings.warn("`rollout` has filtered out a whole batch, so that step trains on nothing.", stacklevel=1)
        elif metrics.get("trained_flat_groups") == 1:
            warnings.warn(
                "Every group in a batch had equal rewards, even after dynamic sampling's further tries. Training goes "
                "on, but learns nothing from the reward. Raise group_size, or use problems that are sometimes solved.",
                stacklevel=1,
            )
        if metrics.get("empty") == 1:
            warnings.warn(
                "Every response in a batch was empty. Training goes on, but has little to learn from. "
                "Set sampling.min_new_tokens, or check that prompts do not look finished to the model.",
                stacklevel=1,
            )
        # In mixed data a reward may be meant for one source, which a batch can lack, so each is watched by itself.
        by_source = [key for key in metrics if "/unscored/" in key]
        for key in by_source or [key for key in metrics if key.startswith("unscored/")]:
            name = key.partition("unscored/")[2]
            if metrics[key] < 0.5:
                self._scoring.add(key)
            elif metrics[key] == 1 and key in self._scoring:
                self._scoring.remove(key)
                warnings.warn(
                    f"The reward {name} has stopped scoring: it gave None for every response in a batch. Training "
                    f"goes on without it. Check any service that it calls, and watch train/{key}.",
                    stacklevel=1,
                )
