"""Episodes of several turns. Each is one coroutine, which awaits a turn, awaits its world, and repeats."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from lit_rl.errors import UsageError, naming, require
from lit_rl.rewards.calling import Scores, function_of
from lit_rl.rewards.verdicts import Verdicts, sum_given
from lit_rl.rollouts.assembling import assemble, entropy_of
from lit_rl.rollouts.calls import Crew
from lit_rl.rollouts.collector import Collector, Seed
from lit_rl.rollouts.desk import Desk
from lit_rl.rollouts.environments import World
from lit_rl.rollouts.episode_rules import ENVIRONMENT, Rules
from lit_rl.rollouts.episodes import Episode
from lit_rl.rollouts.observations import CANNOT_SEE, shorten
from lit_rl.rollouts.opening import extended, is_blank
from lit_rl.rollouts.refusals import check_chat
from lit_rl.sampling import Sampling
from lit_rl.sampling.constraints import Stops
from lit_rl.sampling.turn_stream import Ask, BatchStream, Stream
from lit_rl.text.media import pictures_in
from lit_rl.types import Prompts, Rollout
from lit_rl.user_code import keywords_of


@dataclass
class Player(Collector):
    """Plays and scores episodes with an environment or tools.

    Args:
        context: The most tokens in a prompt and its episode together.
        stream: Opens a stream for so many episodes. Where it gives None, the waiting turns go to `sample` in batches.
        last_resort: Is called, on another thread, if a plain call holds the main thread and cannot be interrupted.
    """

    rules: Rules = field(default_factory=Rules)
    context: int | None = None
    stream: Callable[[int, Sampling], Stream | None] = lambda size, sampling: None
    last_resort: Callable[[UsageError], None] = lambda error: None
    _chat_is_checked: bool = False

    def play(self, episodes: list[Episode], rows: Prompts, sampling: Sampling, seeds: Sequence[Seed]) -> Rollout:
        crew, keeps = Crew(self.rules, self.last_resort), self._scores_environments()
        lanes, waiting = crew.lanes(len(episodes)), iter(range(len(episodes)))
        desk = Desk(self.stream(lanes, sampling) or BatchStream(self.sample, rows), crew, self.timed)

        async def lane(numbers: Iterator[int]) -> None:
            for number in numbers:
                episode = episodes[number]
                world = episode.world = World(self.rules, episode.origin, crew.caller(seeds[number]))
                await self._episode(desk, number, episode, world, sampling, seeds[number])
                desk.forget(number)
                if not keeps:
                    await asyncio.shield(world.close())

        async def close() -> None:
            await asyncio.gather(*(episode.world.close() for episode in episodes if episode.world))

        with desk.closing_with(close):
            desk.run([partial(lane, waiting)] * lanes)
            crew.check_stragglers()
            verdicts, parts = self._verdicts(episodes, keeps)
        by_episode = [[turn.sampled for turn in episode.turns if turn.sampled] for episode in episodes]
        turns = [turn for own in by_episode for turn in own]
        states = [turn.hidden for turn in turns if turn.hidden is not None]
        log_probs = torch.cat([turn.log_probs for turn in turns]).to(rows.index.device)
        hidden = torch.cat(states) if len(states) == len(turns) else None
        rollout = assemble(episodes, verdicts, parts, rows.group_size, log_probs, hidden)
        return replace(rollout, extras=entropy_of(by_episode, log_probs.device))

    async def _episode(
        self, desk: Desk, number: int, episode: Episode, world: World, sampling: Sampling, seed: Seed
    ) -> None:
        await self._open(episode, world, seed)
        stops, longest = Stops(sampling, self.codec), int(sampling.limits(torch.tensor(len(episode.prompt_ids))))
        for count in range(self.rules.max_turns):
            history, limit = episode.prompt_ids + episode.ids, min(longest, episode.room)
            sampled = await desk.turn(Ask(number, history, limit, sampling, (*seed, count) if count else seed))
            turn = episode.add_reply(sampled.ids, sampled.finished, stops, sampling.min_new_tokens)
            turn.sampled, turn.outcome = sampled, await world.react(turn.reply, sampled.finished, episode.is_chat)
            with naming(episode.origin):
                shorten(turn.outcome, self.codec, self.rules.max_observation, episode.budget)
                if turn.outcome.over or count + 1 == self.rules.max_turns or not self._observe(episode):
                    break
        episode.final_reward = await world.final_reward(turn.text, turn.outcome)

    async def _open(self, episode: Episode, world: World, seed: Seed) -> None:
        """Reset the environment, and add to the prompt what it returns and the tools that it offers."""
        # A group's episodes share their environments' seed, so that they can be compared.
        added = await world.open(episode.prompt, episode.columns, int(np.random.default_rng(seed[:-1]).integers(2**31)))
        with naming(episode.origin):
            prompt = extended(episode.prompt, added, needs_chat=bool(episode.schemas))
            require(self.codec.processing or not pictures_in(prompt), CANNOT_SEE)
        if is_blank(prompt) and (unread := world.unread_text(episode.columns)):
            raise UsageError(
                f"{episode.origin} has no `prompt`, and its environment's `reset` returned none. If the prompt is "
                f"in another column, say which, as in columns={{'prompt': {unread[0]!r}}}."
            )
        if prompt != episode.prompt or episode.schemas != self.rules.tools.schemas:
            episode.marked_prompt = extended(episode.prompt, self.codec.literal(added), bool(episode.schemas))
            episode.prompt = prompt
            with naming(episode.origin):
                episode.prompt_ids = self.codec.prompt_ids(episode.marked_prompt, episode.template_columns)
        left = episode.budget if self.context is None else self.context - len(episode.prompt_ids)
        episode.budget = min(left, self.rules.max_tokens or left)
        require(
            episode.budget > 0,
            f"With what its environment adds, {episode.origin} has {len(episode.prompt_ids)} tokens, which fill "
            f"the model's context of {self.context}. Shorten the prompt, or what `reset` returns.",
        )
        if episode.is_chat and not self._chat_is_checked:
            check_chat(self.codec, episode.schemas, world.stock.steps)
            self._chat_is_checked = True

    def _observe(self, episode: Episode) -> bool:
        """Append the latest observation, unless the episode would then have no room for another reply."""
        outcome = episode.turns[-1].outcome
        ids = self.codec.observation_ids(outcome.observation, episode.ids[-1], episode.template_columns)
        for tokens in outcome.left_out:
            self.rules.warn_once(
                "left out",
                f"{episode.origin}: an observation had no room for an image of {tokens} tokens, so the model read a "
                "note in its place. Raise max_observation_tokens and max_episode_tokens, or return smaller images.",
            )
        if fits := len(ids) < episode.room:
            episode.append(ids)
        return fits

    def _scores_environments(self) -> bool:
        """Whether a reward may look at the environments, which must then stay open until all episodes are scored."""
        takes = {name: keywords_of(function_of(part)) for name, part in self.reward.parts.items()}
        asking = [name for name, (named, _) in takes.items() if "environments" in map(str.lower, named)]
        if not self.rules.factories:
            return False
        if self.rules.plain_calls != "processes":
            return bool(asking) or any(takes_all for _, takes_all in takes.values())
        require(
            not asking,
            f"The reward {', '.join(asking)} takes `environments`, which plain_calls='processes' keeps in other "
            "processes. Score in the environment's `get_reward` instead.",
        )
        return False

    def _verdicts(self, episodes: list[Episode], environments: bool) -> tuple[list[Verdicts], dict[str, Scores]]:
        """Each episode's verdicts, and each part's scores. What the environment gave is a part with a weight of 1."""
        whole = [episode for episode in episodes if not episode.failure]
        inputs = {"environments": [e.world.caller.stage.environment for e in whole if e.world]} if environments else {}
        inputs |= {"images": [episode.pictures for episode in whole]} if self.codec.processing else {}
        given = self.score(whole, **inputs) if whole else {}
        scores = {name: iter(given.get(name, ())) for name in self.reward.parts}
        parts = {name: [None if e.failure else next(part) for e in episodes] for name, part in scores.items()}
        verdicts = self.reward.verdicts(parts, len(episodes))
        if not self.rules.factories:
            return verdicts, parts
        stepped, final = list(map(_earned_in_steps, episodes)), [episode.final_reward for episode in episodes]
        for row, in_steps, at_end in zip(verdicts, stepped, final, strict=True):
            row |= {"<step>": in_steps, "<get_reward>": at_end}  # No reward's name has these brackets.
        earned = list(map(sum_given, final, stepped))
        name = f"{ENVIRONMENT}_" if ENVIRONMENT in parts else ENVIRONMENT  # A reward may have that name already.
        return verdicts, parts | ({} if all(reward is None for reward in earned) else {name: earned})


def _earned_in_steps(episode: Episode) -> float | None:
    """An episode that only called tools has earned 0. Were that a missing verdict, stalling would earn the mean."""
    rewards = [turn.outcome.reward for turn in episode.turns if not turn.reply.calls]
    return sum_given(*rewards or [0.0]) if episode.world and episode.world.stock.steps and not episode.failure else None
