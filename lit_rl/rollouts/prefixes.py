"""Asks the reward what each response would have earned if it had ended sooner."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.rewards.combined import WeightedSum
from lit_rl.rewards.extras import Circumstances
from lit_rl.rewards.verdicts import Verdicts, filled, total
from lit_rl.rollouts.episodes import continues_text, start_of
from lit_rl.sampling import Sampling
from lit_rl.sampling.constraints import Stops
from lit_rl.text.codec import Codec
from lit_rl.text.replies import read_reply
from lit_rl.types import Rollout


def score_prefixes(rollout: Rollout, reward: WeightedSum, codec: Codec, sampling: Sampling, stride: int) -> Tensor:
    """`[N, T]`: the scores after `stride` tokens, after twice as many, and so on, each on its prefix's last token.

    Everywhere else it is NaN, and so it is for a prefix that no reward scored. A whole response is not scored again.
    """
    require(not reward.ranking, "prefix_stride compares scores between calls, which a reward that ranks cannot give.")
    size = rollout.group_size
    scores = torch.full(rollout.mask.shape, torch.nan)
    lengths, tokens = rollout.mask.sum(1).tolist(), rollout.completion_ids.tolist()
    places = [(row, end) for row, length in enumerate(lengths) for end in range(stride, length, stride)]
    if any(part.per_group for part in reward.parts.values()):  # A group is then its prefixes of one length.
        places.sort(key=lambda place: (place[0] // size, place[1]))
    if places:
        samples, ids = [rollout.samples[row] for row, _ in places], [tokens[row][:end] for row, end in places]
        prompts, columns, origins = ([sample[key] for sample in samples] for key in ("prompt", "columns", "origin"))
        stops = Stops(sampling, codec)
        texts = [stops.text(x, False, continues_text(prompt), 0) for x, prompt in zip(ids, prompts, strict=True)]
        contexts = rollout.prompt_lists()
        parsed = [
            [read_reply(codec.tokenizer, text, x, contexts[row], start_of(prompt), finished=False)]
            for text, x, (row, _), prompt in zip(texts, ids, places, prompts, strict=True)
        ]
        inputs: dict[str, Any] = {"completion_ids": ids, "finished": [True] * len(ids), "parsed_replies": parsed}
        groups = [Circumstances((row // size, end)) for row, end in places]
        _, parts = reward(prompts, texts, columns, origins, (), groups, **inputs)
        peers = defaultdict[tuple[int, int], dict[int, Verdicts]](dict)
        for (row, end), verdicts in zip(places, reward.verdicts(parts, len(ids)), strict=True):
            peers[row - row % size, end][row] = verdicts
        # A missing verdict counts as the mean of its group's prefixes of that length, or else of its whole responses.
        for (first, end), rows in peers.items():
            wholes = (rollout.verdicts or [])[first : first + size]
            for row, verdicts in zip(rows, filled(filled(list(rows.values())), wholes), strict=True):
                scores[row, end - 1] = torch.nan if (score := total(verdicts)) is None else score
    return scores.to(rollout.mask.device)
