"""From prompts to a scored `Rollout` of single responses. `player` does the same for episodes of several turns."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from lit_rl.rewards.calling import Scores
from lit_rl.rewards.combined import WeightedSum
from lit_rl.rewards.extras import Circumstances
from lit_rl.rollouts.assembling import assemble
from lit_rl.rollouts.episodes import Episode
from lit_rl.sampling import Sampling
from lit_rl.sampling.constraints import Stops
from lit_rl.text.codec import Codec
from lit_rl.types import Completions, Prompts, Rollout

Seed = Sequence[int]


@dataclass
class Collector:
    """Samples and scores responses.

    Args:
        sample: Samples one response for each row, as `Sampler.sample` does.
        timed: Wraps each phase, given its name.
    """

    codec: Codec
    sample: Callable[[Prompts, Sampling, Sequence[Seed]], Completions]
    reward: WeightedSum
    timed: Callable[[str], AbstractContextManager[Any]] = nullcontext

    @torch.no_grad()
    def collect(self, prompts: Prompts, sampling: Sampling, count: int, seed: Seed) -> Rollout:
        """`count` episodes for each prompt. Their KL is left at 0, as there is no reference here."""
        rows = prompts.select(torch.arange(len(prompts), device=prompts.index.device).repeat_interleave(count))
        rows = replace(rows, group_size=count).trimmed()
        # An episode's random numbers depend on its row in the global batch, and on its place in the group.
        seeds = [(*seed, row, i % count) for i, row in enumerate(rows.index.tolist())]
        fields = rows.prompts, rows.prompt_lists(), rows.columns, rows.origins, [own[:-1] for own in seeds]
        episodes = [Episode(*row) for row in zip(*fields, strict=True)]
        return self.play(episodes, rows, sampling, seeds)

    def play(self, episodes: list[Episode], rows: Prompts, sampling: Sampling, seeds: Sequence[Seed]) -> Rollout:
        with self.timed("sample"):
            sampled = self.sample(rows, sampling, seeds).to(rows.index.device)
        stops = Stops(sampling, self.codec)
        replies = zip(sampled.completion_ids.tolist(), sampled.mask.tolist(), sampled.finished.tolist(), strict=True)
        for episode, (row, mask, stopped) in zip(episodes, replies, strict=True):
            ids = [token for token, is_action in zip(row, mask, strict=True) if is_action]
            episode.add_reply(ids, stopped, stops, sampling.min_new_tokens)
        parts = self.score(episodes)
        verdicts = self.reward.verdicts(parts, len(episodes))
        hidden = sampled.hidden  # It is too large to copy, unless it has columns to spare.
        if hidden is not None and hidden.shape[1] != max(len(episode.ids) for episode in episodes):
            hidden = hidden[sampled.mask]
        rollout = assemble(episodes, verdicts, parts, rows.group_size, sampled.old_log_probs[sampled.mask], hidden)
        return replace(rollout, extras=dict(sampled.extras))

    def score(self, episodes: list[Episode], **inputs: list[Any]) -> dict[str, Scores]:
        """The scores of each part of the reward."""
        inputs["completion_ids"] = [episode.ids for episode in episodes]
        inputs["finished"] = [episode.finished for episode in episodes]
        inputs["parsed_replies"] = [[turn.reply for turn in episode.turns] for episode in episodes]
        rows = (
            (e.prompt, e.completion, e.template_columns, e.origin, e.figures, Circumstances(e.group, e.heard))
            for e in episodes
        )
        with self.timed("reward"):
            return self.reward(*zip(*rows, strict=True), **inputs)[1]
