"""Metrics that come from whole sets of sampled responses."""

import math
from collections import defaultdict
from itertools import pairwise
from statistics import fmean, pstdev

import torch
from torch import Tensor

from lit_rl.objectives import centre
from lit_rl.rewards.combined import WeightedSum
from lit_rl.rewards.rules import FinalAnswer
from lit_rl.types import Rollout, Sample

OF_EPISODES = ("tool_calls", "tool_errors", "failed", "cut_observations", "sequences", "divided")
AVERAGED = ("reward", "kl", "length", "finished", "nll", *OF_EPISODES)

SOURCE = "train_source"  # the column that names a row's source in mixed training data
PASS_MARK = 1 - 1e-6  # A score that is itself a sum may fall short of 1 by rounding.


def response_metrics(samples: list[Sample]) -> dict[str, float]:
    """The means over all the responses and, where the training data is mixed, over each source's."""
    metrics, sources = _means(samples), defaultdict(list)
    for sample in samples:
        if name := sample.get("columns", {}).get(SOURCE):
            sources[name].append(sample)
    for name, own in sources.items():
        metrics |= {f"{name}/{key}": x for key, x in (_means(own) | {"share": len(own) / len(samples)}).items()}
    return metrics


def pass_at_k(samples: list[Sample], headline: str | None) -> dict[str, float]:
    """For each reward, the chance that it gives 1 or more to one of k responses to a prompt, for k = 1, 2, 4 and so on.

    With c passes among n verdicts it is 1 − C(n − c, k) / C(n, k) (Chen et al. 2021, arXiv:2107.03374). A prompt
    with fewer than k verdicts is left out. The figures of the `headline` reward also stand without its name.
    """
    passes: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        for name, score in sample.get("rewards", {}).items():
            if score is not None:
                passes[name][sample["origin"]].append(score >= PASS_MARK)
    metrics: dict[str, float] = {}
    for name, prompts in passes.items():
        counts = [(len(verdicts), sum(verdicts)) for verdicts in prompts.values()]
        for k in (2**power for power in range(max(counts)[0].bit_length())):
            chance = fmean(1 - math.comb(n - c, k) / math.comb(n, k) for n, c in counts if n >= k)
            metrics |= {f"pass@{k}/{name}": chance} | ({f"pass@{k}": chance} if name == headline else {})
    return metrics


def deciding_reward(reward: WeightedSum, pass_by: str | None, samples: list[Sample]) -> str | None:
    """Which reward says that a response is right. A sum cannot, as it may also pay for format or charge for length."""
    names = dict.fromkeys(name for sample in samples for name in sample.get("rewards", ()))
    answers = [name for name, part in reward.parts.items() if isinstance(part.unwrapped, FinalAnswer)]
    return pass_by or next((found[0] for found in (answers, list(names)) if len(found) == 1), None)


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
