"""Plays a rollout's episodes by running the user's agent, whose requests become turns of the sampler."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from lit_rl.rewards.calling import Scores
from lit_rl.rewards.verdicts import Verdicts
from lit_rl.rollouts.agents.endpoint import Server
from lit_rl.rollouts.agents.episodes import AgentEpisode
from lit_rl.rollouts.agents.exchanges import Call, answered, prepare
from lit_rl.rollouts.agents.requests import ChatRequest, Refusal
from lit_rl.rollouts.agents.running import run_agent
from lit_rl.rollouts.assembling import assemble, entropy_of
from lit_rl.rollouts.calls import Crew, calls_at_once
from lit_rl.rollouts.collector import Seed
from lit_rl.rollouts.desk import Desk
from lit_rl.rollouts.episode_rules import AGENT
from lit_rl.rollouts.episodes import Episode
from lit_rl.rollouts.player import Player
from lit_rl.rollouts.refusals import check_chat
from lit_rl.sampling import Sampling
from lit_rl.sampling.turn_stream import Ask, BatchStream
from lit_rl.types import Opening, Prompts, Rollout, padded


@dataclass
class AgentPlayer(Player):
    """The agents run on the users' event loop or on threads, and their requests are answered on the server's loop."""

    _stops_early: bool = False  # whether the sampler is sure to take an agent's stop strings

    def play(self, episodes: list[Episode], rows: Prompts, sampling: Sampling, seeds: Sequence[Seed]) -> Rollout:
        own = [AgentEpisode(e.prompt, e.prompt_ids, e.columns, e.origin, e.group) for e in episodes]
        crew, lanes = Crew(self.rules, self.last_resort), min(len(own), self.rules.max_concurrent or calls_at_once())
        stream, crew.overlaps = self.stream(lanes, sampling), True
        self._stops_early = stream is not None and stream.repeats
        desk = Desk(BatchStream(self.sample, rows) if stream is None else stream, crew, self.timed)

        async def lane(server: Server, numbers: Iterator[int]) -> None:
            for number in numbers:
                await self._run(server, desk, number, own[number], sampling, seeds[number])
                desk.forget(number)

        async def nothing() -> None:
            pass

        with Server() as server, desk.closing_with(nothing):
            desk.run([partial(lane, server, iter(range(len(own))))] * lanes)
            crew.check_stragglers()
        if failure := next((episode.error for episode in own if episode.error), None):
            # With the same words each time, so that it is shown once.
            warnings.warn(
                f"Episodes whose agent fails go unscored, and count in `failed`. {_kind(failure)}", stacklevel=1
            )
        played: list[Episode] = list(own)
        verdicts, parts = self._verdicts(played, environments=False)
        log_probs = torch.tensor([x for episode in own for x in episode.log_probs], device=rows.index.device)
        rollout = assemble(played, verdicts, parts, rows.group_size, log_probs, None)
        sequence = padded([episode.sequence_of for episode in own])[0].to(log_probs.device)
        extras = entropy_of([episode.sampled for episode in own], log_probs.device)
        return replace(rollout, extras=extras, sequence=sequence, openings=[episode.openings for episode in own])

    async def _run(
        self, server: Server, desk: Desk, number: int, episode: AgentEpisode, sampling: Sampling, seed: Seed
    ) -> None:
        assert self.rules.agent
        with server.admitting(partial(self._answer, desk, number, episode, sampling, seed)) as endpoint:
            shared_seed = int(np.random.default_rng(seed[:-1]).integers(2**31))  # the same for a whole group
            await run_agent(self.rules.agent, endpoint, episode, shared_seed, desk.crew)

        async def end() -> None:
            episode.over = True
            if not episode.calls:  # Every row needs an action. This one follows the row's prompt, and is not scored.
                sampled = await desk.turn(Ask(number, episode.prompt_ids, 1, sampling, seed))
                opening = Opening(episode.prompt, episode.columns, len(episode.prompt_ids))
                episode.lay_out(opening, episode.prompt_ids, sampled.ids, sampled.log_probs.tolist())
                episode.sampled.append(sampled)

        await server.run(end())

    async def _answer(
        self, desk: Desk, number: int, episode: AgentEpisode, sampling: Sampling, seed: Seed, request: ChatRequest
    ) -> Call:
        """A request whose client goes away is cancelled here, and so leaves nothing to train on."""
        if len(episode.calls) + episode.under_way >= self.rules.max_turns:
            raise Refusal(
                f"This episode has had its {self.rules.max_turns} replies. Raise max_turns, or end the agent sooner.",
                "episode_limit_exceeded",
            )
        if request.tools and not self._chat_is_checked:
            check_chat(self.codec, request.tools, steps=False)
            self._chat_is_checked = True
        asked = prepare(self.codec, request, episode.calls, episode.columns)
        limit, count = self._limit(episode, asked.prompt_ids, request, sampling), episode.arrived
        stopping = replace(sampling, stop=[*sampling.stops, *request.stop]) if request.stop else sampling
        turn_seed = (*seed, count) if count else seed
        ask = Ask(number, asked.prompt_ids, limit, stopping if self._stops_early else sampling, turn_seed)
        episode.arrived, episode.under_way = count + 1, episode.under_way + 1
        try:
            sampled = await desk.turn(ask)
        finally:
            episode.under_way -= 1
        if episode.over:
            raise Refusal("This key's episode is over.", "invalid_api_key", status=401)
        call = answered(self.codec, sampling, asked, count, sampled.ids, sampled.log_probs.tolist(), sampled.finished)
        episode.add(call)
        episode.sampled.append(sampled)
        return call

    def _limit(self, episode: AgentEpisode, prompt_ids: list[int], request: ChatRequest, sampling: Sampling) -> int:
        """The most tokens in the reply."""
        length, context, budget = len(prompt_ids), self.context, self.rules.max_tokens
        if context is not None and length >= context:
            raise Refusal(
                f"This model's maximum context length is {context} tokens. However, your messages resulted in "
                f"{length} tokens, which leaves none for a reply. Please reduce the length of the messages.",
                "context_length_exceeded",
                "messages",
            )
        room = None if budget is None else budget - len(episode.ids) - episode.cost(prompt_ids)
        if room is not None and room <= 0:
            raise Refusal(
                f"These messages would take the episode past its {budget} tokens. Raise max_episode_tokens, or end "
                "the agent sooner.",
                "episode_limit_exceeded",
            )
        limits = int(sampling.limits(torch.tensor(length))), request.max_tokens, context and context - length, room
        return min(limit for limit in limits if limit is not None)

    def _verdicts(self, episodes: list[Episode], environments: bool) -> tuple[list[Verdicts], dict[str, Scores]]:
        """What the agent returned is a part with a weight of 1."""
        verdicts, parts = super()._verdicts(episodes, environments)
        returned = [episode.final_reward for episode in episodes]
        for row, reward in zip(verdicts, returned, strict=True):
            row["<agent>"] = reward  # No reward's name has these brackets.
        name = f"{AGENT}_" if AGENT in parts else AGENT
        return verdicts, parts | ({} if all(reward is None for reward in returned) else {name: returned})


def _kind(failure: str) -> str:
    """What kind of failure it is, without anything that differs between episodes."""
    return f"{failure.partition(' on ')[0]}. Each sample's `failure` says more."
