"""From prompts to a scored `Rollout`: sample a turn of every episode, let their worlds answer, and repeat."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from lit_rl.errors import UsageError, require
from lit_rl.rewards.calling import Scores
from lit_rl.rewards.combined import WeightedSum
from lit_rl.rewards.verdicts import Verdicts, sum_given
from lit_rl.rollouts.assembling import assemble
from lit_rl.rollouts.environments import Outcome, Rules, World
from lit_rl.rollouts.episodes import Episode, Turn, extended, is_blank
from lit_rl.rollouts.refusals import check_chat
from lit_rl.sampling import Sampling
from lit_rl.sampling.constraints import Stops
from lit_rl.text.codec import Codec
from lit_rl.text.replies import read_reply
from lit_rl.types import Completions, Prompts, Rollout, padded
from lit_rl.user_code import side_by_side

Seed = Sequence[int]
ENVIRONMENT = "environment"  # the name of the reward's part that environments give


@dataclass
class Collector:
    """Plays and scores episodes. With the default `rules` each is a single response.

    Args:
        sample: Samples one turn for each row, as `Sampler.sample` does.
        context: The most tokens in a prompt and its episode together.
        timed: Wraps each phase, given its name.
    """

    codec: Codec
    sample: Callable[[Prompts, Sampling, Sequence[Seed]], Completions]
    reward: WeightedSum
    rules: Rules = field(default_factory=Rules)
    context: int | None = None
    timed: Callable[[str], AbstractContextManager[Any]] = nullcontext

    @torch.no_grad()
    def collect(self, prompts: Prompts, sampling: Sampling, count: int, seed: Seed) -> Rollout:
        """`count` episodes for each prompt. Their KL is left at 0, as there is no reference here."""
        if self.reward:
            self.rules.check_whole()
        rows = prompts.select(torch.arange(len(prompts), device=prompts.index.device).repeat_interleave(count))
        rows = replace(rows, group_size=count)
        # An episode's random numbers depend on its row in the global batch, and on its place in the group.
        seeds = [(*seed, row, i % count) for i, row in enumerate(rows.index.tolist())]
        episodes = [
            Episode(*row) for row in zip(rows.prompts, rows.prompt_lists(), rows.columns, rows.origins, strict=True)
        ]
        workers = self.rules.workers(len(episodes))
        if self.rules.interactive:
            for episode, worker in zip(episodes, workers, strict=True):
                episode.world = World(self.rules, episode.origin, worker)
        try:
            self._open(episodes, seeds)
            turns = self._play(episodes, rows, sampling, seeds)
            verdicts, parts = self._score(episodes)
        finally:
            side_by_side([world.close() for world in _worlds(episodes)])
            for worker in workers:
                worker.stop()
        return assemble(episodes, turns, verdicts, parts, count)

    def _open(self, episodes: list[Episode], seeds: Sequence[Seed]) -> None:
        """Reset the environments, and add to the prompts what they return and the tools that they offer."""
        if not self.rules.interactive:
            return
        one_at_a_time, worlds, openings = asyncio.Lock(), _worlds(episodes), []
        for episode, world, seed in zip(episodes, worlds, seeds, strict=True):
            # A group's episodes share their environments' seed, so that they can be compared.
            group_seed = int(np.random.default_rng(seed[:-1]).integers(2**31))
            openings.append(world.open(episode.prompt, episode.columns, group_seed, one_at_a_time))
        with self.timed("environment"):
            additions = side_by_side(openings)
        for episode, world, added in zip(episodes, worlds, additions, strict=True):
            prompt = extended(episode.prompt, added, needs_chat=bool(world.tools))
            if is_blank(prompt) and (unread := world.unread_text(episode.columns)):
                raise UsageError(
                    f"{episode.origin} has no `prompt`, and its environment's `reset` returned none. If the prompt is "
                    f"in another column, say which, as in columns={{'prompt': {unread[0]!r}}}."
                )
            if prompt != episode.prompt or world.tools.schemas != self.rules.tools.schemas:
                episode.marked_prompt = extended(episode.prompt, self._literal(added), needs_chat=bool(world.tools))
                episode.prompt = prompt
                episode.prompt_ids = self.codec.prompt_ids(episode.marked_prompt, episode.template_columns)
            left = episode.budget if self.context is None else self.context - len(episode.prompt_ids)
            episode.budget = min(left, self.rules.max_tokens or left)
            require(
                episode.budget > 0,
                f"With what its environment adds, {episode.origin} has {len(episode.prompt_ids)} tokens, which fill "
                f"the model's context of {self.context}. Shorten the prompt, or what `reset` returns.",
            )
        if in_chats := _worlds([episode for episode in episodes if episode.is_chat]):
            check_chat(self.codec, in_chats[0].tools.schemas, in_chats[0].steps)

    def _literal(self, added: Any) -> Any:
        """What `reset` returned, marked so that no text in it becomes a control token."""
        if isinstance(added, list):
            return [self._literal(part) for part in added]
        if isinstance(added, dict):
            return {key: self._literal(value) for key, value in added.items()}
        return self.codec.literal(added) if isinstance(added, str) else added

    def _play(
        self, episodes: list[Episode], rows: Prompts, sampling: Sampling, seeds: Sequence[Seed]
    ) -> list[Completions]:
        """Each turn's samples, for the episodes that were still going."""
        stops, device = Stops(sampling, self.codec), rows.index.device
        going, turns = list(range(len(episodes))), []
        for number in range(self.rules.max_turns):
            playing = [episodes[i] for i in going]
            ids, mask = padded([episode.prompt_ids + episode.ids for episode in playing], "left")
            asked = replace(rows.select(torch.tensor(going, device=device)), prompt_ids=ids, prompt_mask=mask)
            if self.rules.interactive:
                lengths, room = torch.tensor([(len(e.prompt_ids), e.room) for e in playing]).T
                asked.extras |= {"episode": torch.tensor(going), "limits": sampling.limits(lengths).minimum(room)}
                asked.group_size = rows.group_size if number == 0 else 1
            with self.timed("sample"):
                turn_seeds = [(*seeds[i], number) if number else seeds[i] for i in going]
                turns.append(self.sample(asked.to(device), sampling, turn_seeds).to(device))
            self._answer(playing, turns[-1], stops, sampling)
            going = [i for i in going if number + 1 < self.rules.max_turns and self._observe(episodes[i])]
            if not going:
                break
        return turns

    def _answer(self, episodes: list[Episode], sampled: Completions, stops: Stops, sampling: Sampling) -> None:
        """Append each episode's reply, and get its world's answer."""
        reactions = []
        replies = zip(sampled.completion_ids.tolist(), sampled.mask.tolist(), sampled.finished.tolist(), strict=True)
        for episode, (row, mask, stopped) in zip(episodes, replies, strict=True):
            ids, world = [token for token, is_action in zip(row, mask, strict=True) if is_action], episode.world
            text = stops.text(ids, stopped, episode.continues_text, sampling.min_new_tokens)
            schemas, context = world.tools.schemas if world else (), episode.prompt_ids + episode.ids
            reply = read_reply(self.codec.tokenizer, text, ids, context, episode.start, schemas, stopped)
            episode.append(ids, len(episode.turns))
            episode.turns.append(Turn(reply, len(episode.ids) - 1, Outcome(over=True, finished=stopped)))
            if world:
                reactions.append(world.react(reply, stopped, episode.is_chat))
        if reactions:
            with self.timed("environment"):
                for episode, outcome in zip(episodes, side_by_side(reactions), strict=True):
                    episode.turns[-1].outcome = outcome

    def _observe(self, episode: Episode) -> bool:
        """Append the latest observation, unless the episode is over or would have no room for another reply."""
        outcome = episode.turns[-1].outcome
        if outcome.over:
            return False
        ids = self.codec.observation_ids(outcome.observation, episode.ids[-1], episode.template_columns)
        if len(ids) >= episode.room:
            return False
        episode.append(ids)
        return True

    def _score(self, episodes: list[Episode]) -> tuple[list[Verdicts], dict[str, Scores]]:
        """Each episode's verdicts, and each part's scores. What the environment gave is a part with a weight of 1."""
        inputs: dict[str, list[Any]] = {
            "completion_ids": [episode.ids for episode in episodes],
            "finished": [episode.finished for episode in episodes],
            "parsed_replies": [[turn.reply for turn in episode.turns] for episode in episodes],
        }
        if self.rules.factories:
            inputs["environments"] = [world.environment for world in _worlds(episodes)]
        with self.timed("reward"):
            rows = ((e.prompt, e.completion, e.template_columns, e.origin, e.figures) for e in episodes)
            final = side_by_side([e.world.final_reward(e.turns[-1].text) for e in episodes if e.world])
            _, parts = self.reward(*zip(*rows, strict=True), **inputs)
        verdicts = self.reward.verdicts(parts, len(episodes))
        if not self.rules.factories:
            return verdicts, parts
        stepped = [_earned_in_steps(episode) for episode in episodes]
        for row, in_steps, at_end in zip(verdicts, stepped, final, strict=True):
            row |= {"<step>": in_steps, "<get_reward>": at_end}  # No reward's name has these brackets.
        earned = list(map(sum_given, final, stepped))
        name = f"{ENVIRONMENT}_" if ENVIRONMENT in parts else ENVIRONMENT  # A reward may have that name already.
        return verdicts, parts | ({} if all(reward is None for reward in earned) else {name: earned})


def _worlds(episodes: list[Episode]) -> list[World]:
    return [episode.world for episode in episodes if episode.world]


def _earned_in_steps(episode: Episode) -> float | None:
    """An episode that only called tools has earned 0. Were that a missing verdict, stalling would earn the mean."""
    rewards = [turn.outcome.reward for turn in episode.turns if not turn.reply.calls]
    return sum_given(*rewards or [0.0]) if episode.world and episode.world.steps else None
