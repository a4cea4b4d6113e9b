"""Metrics that come from whole sets of sampled responses."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from statistics import fmean, pstdev

import torch
from torch import Tensor

from lit_rl.objectives import centre
from lit_rl.types import Rollout, Sample

AVERAGED = ("reward", "kl", "length", "finished", "nll", "tool_calls", "tool_errors")

SOURCE = "train_source"  # the column that names a row's source in mixed training data
PASS_MARK = 1 - 1e-6  # Parts whose weights add up to 1 may fall short of it by rounding.


def response_metrics(samples: list[Sample]) -> dict[str, float]:
    """The means over all the responses and, where the training data is mixed, over each source's."""
    metrics, sources = _means(samples), defaultdict(list)
    for sample in samples:
        if name := sample.get("columns", {}).get(SOURCE):
            sources[name].append(sample)
    for name, own in sources.items():
        metrics |= {f"{name}/{key}": x for key, x in (_means(own) | {"share": len(own) / len(samples)}).items()}
    return metrics


def pass_at_k(samples: Iterable[Sample]) -> dict[str, float]:
    """The chance that one of k responses to a prompt has a reward of 1 or more, for k = 1, 2, 4 and so on.

    With c passes among n responses it is 1 − C(n − c, k) / C(n, k) (Chen et al. 2021, arXiv:2107.03374). A prompt
    that no reward scored is left out.
    """
    rewards = defaultdict(list)
    for sample in samples:
        if "length" in sample:
            rewards[sample["origin"]].append(sample["reward"])
    scored = [group for group in rewards.values() if any(reward is not None for reward in group)]
    counts = [(len(group), sum((reward or 0) >= PASS_MARK for reward in group)) for group in scored]
    sizes = [2**power for power in range(min(map(len, scored), default=0).bit_length())]
    return {f"pass@{k}": fmean(1 - math.comb(n - c, k) / math.comb(n, k) for n, c in counts) for k in sizes}


def _means(samples: list[Sample]) -> dict[str, float]:
    """Means over the sampled responses. A reward's mean leaves out the responses that it did not score."""
    values, pairs = defaultdict(list), []
    for sample in samples:
        if "length" in sample:
            numbers = {name: sample.get(name) for name in AVERAGED}
            for name, value in sample["rewards"].items():
                numbers |= {f"reward/{name}": value, f"unscored/{name}": value is None}
            for name, value in sample.get("figures", {}).items():
                numbers[f"reward/{name}"] = value if isinstance(value, int | float) and math.isfinite(value) else None
            replies = [turn["reply"] for turn in sample["turns"]] if "turns" in sample else [sample["response"]]
            numbers["turns"] = len(replies) if "turns" in sample else None
            numbers["empty"] = not "".join(replies).strip()
            pairs += [pair for reply in replies for pair in pairwise(reply.split())]
            for name, value in numbers.items():
                if value is not None:
                    values[name].append(value)
    spread = {"reward_std": pstdev(values["reward"])} if "reward" in values else {}
    variety = {"distinct_2": len(set(pairs)) / len(pairs)} if pairs else {}
    return {name: fmean(column) for name, column in values.items()} | spread | variety


def samples_of(rollout: Rollout, with_kl: bool) -> list[Sample]:
    """Its samples, with the rewards that are trained on, since a subclass may have changed those."""
    rewards = zip(rollout.rewards.tolist(), rollout.scored.tolist(), strict=True)
    changes: list[Sample] = [{"reward": reward if scored else None} for reward, scored in rewards]
    if with_kl:
        changes = [
            change | {"kl": kl} for change, kl in zip(changes, (rollout.kl * rollout.mask).sum(1).tolist(), strict=True)
        ]
    return [sample | change for sample, change in zip(rollout.samples, changes, strict=True)]


def flat_groups(rewards: Tensor, scored: Tensor, group_size: int) -> Tensor:
    """For each group, whether its rewards are all equal, so that comparing them teaches nothing."""
    return (centre(rewards.view(-1, group_size), scored.view(-1, group_size)) == 0).all(1)


def training_metrics(samples: list[Sample], trained: Rollout | None, group_size: int) -> dict[str, float]:
    """Means over all that was sampled. Where only part of it is `trained` on, also what that part is like."""
    metrics = response_metrics(samples)
    grouped = group_size > 1 and len(samples) % group_size == 0
    if samples and grouped:
        rewards = [sample["reward"] for sample in samples]
        scored = torch.tensor([reward is not None for reward in rewards])
        metrics["flat_groups"] = _share(flat_groups(torch.tensor([x or 0.0 for x in rewards]), scored, group_size))
    if trained is None or len(trained) < len(samples):
        metrics["trained"] = len(trained or ()) / max(len(samples), 1)
        if trained is not None and grouped and len(trained) % group_size == 0:
            metrics["trained_flat_groups"] = _share(flat_groups(trained.rewards, trained.scored, group_size))
    return metrics


def _share(flags: Tensor) -> float:
    return int(flags.sum()) / len(flags)
