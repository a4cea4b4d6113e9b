"""Asks the reward what each response would have earned if it had ended sooner."""

import torch
from torch import Tensor

from lit_rl.rewards.combined import WeightedSum
from lit_rl.rollouts.episodes import continues_text
from lit_rl.sampling import Sampling
from lit_rl.sampling.constraints import Stops
from lit_rl.text.codec import Codec
from lit_rl.types import Rollout


def score_prefixes(rollout: Rollout, reward: WeightedSum, codec: Codec, sampling: Sampling, stride: int) -> Tensor:
    """`[N, T]`: the scores after `stride` tokens, after twice as many, and so on, each on its prefix's last token.

    Everywhere else it is NaN, and so it is for a prefix that no reward scored. A whole response is not scored again.
    """
    scores = torch.full(rollout.mask.shape, torch.nan)
    lengths, tokens = rollout.mask.sum(1).tolist(), rollout.completion_ids.tolist()
    places = [(row, end) for row, length in enumerate(lengths) for end in range(stride, length, stride)]
    if places:
        samples, ids = [rollout.samples[row] for row, _ in places], [tokens[row][:end] for row, end in places]
        prompts, columns, origins = ([sample[key] for sample in samples] for key in ("prompt", "columns", "origin"))
        stops = Stops(sampling, codec)
        texts = [stops.text(x, False, continues_text(prompt), 0) for x, prompt in zip(ids, prompts, strict=True)]
        totals, _ = reward(prompts, texts, columns, origins, completion_ids=ids, finished=[True] * len(ids))
        for (row, end), total in zip(places, totals, strict=True):
            scores[row, end - 1] = torch.nan if total is None else total
    return scores.to(rollout.mask.device)
