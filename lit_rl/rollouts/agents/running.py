"""Runs the user's agent for one episode, and notes what it returned or what went wrong."""

import asyncio
import copy
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from inspect import isawaitable
from typing import Any

from lit_rl.errors import RewardError, UsageError
from lit_rl.rewards.calling import checked_score
from lit_rl.rollouts.agents.endpoint import Endpoint, without_keys
from lit_rl.rollouts.agents.episodes import AgentEpisode
from lit_rl.rollouts.calls import Crew
from lit_rl.rollouts.handing import for_agent
from lit_rl.user_code import Overdue, Timed, Worker, is_async, keywords_of, spelt_for, within

LOOKS = 4  # how often within one time-out we look at whether the agent has called
LONGEST_TRACEBACK = 6000  # characters


async def run_agent(
    agent: Callable[..., Any], endpoint: Endpoint, episode: AgentEpisode, seed: int, crew: Crew
) -> None:
    call, worker, seconds = _bound(agent, endpoint, episode, seed), Worker(), crew.rules.timeout
    crew.workers.append(worker)
    crew.watch_for_freezing()
    try:
        result = call() if is_async(agent) else await _patiently(_on_thread(worker, call), episode, seconds)
        result = await _patiently(result, episode, seconds) if isawaitable(result) else result
    except Overdue:
        episode.error = (
            f"The agent hung on {episode.origin}: for {seconds:g} seconds, which is tool_timeout, it neither called "
            "the endpoint nor returned."
        )
        if worker.thread:
            crew.stragglers.append(("the agent", worker.thread))
    except Exception as error:
        trace = without_keys("".join(traceback.format_exception(error)))[-LONGEST_TRACEBACK:]
        episode.error = f"The agent raised on {episode.origin}:\n{trace.rstrip()}"
    else:
        if not episode.calls:
            episode.error = (
                f"The agent got no reply from the endpoint on {episode.origin}. Give its client "
                "base_url=endpoint.url and api_key=endpoint.key."
            )
        else:
            episode.final_reward = _reward(result, episode)
    finally:
        worker.stop()


def _bound(agent: Callable[..., Any], endpoint: Endpoint, episode: AgentEpisode, seed: int) -> Callable[[], Any]:
    """The agent with its endpoint, and with those of the row's columns that it takes."""
    named, takes_all = keywords_of(partial(agent, endpoint))
    first = keywords_of(agent)[0].keys() - named.keys()
    offered = {"prompt": episode.prompt} | episode.columns
    if "seed" in named and offered.get("seed") is None:
        offered["seed"] = seed
    arguments = {name: value for name, value in spelt_for(named, takes_all, offered).items() if name not in first}
    for name in (name for name, required in named.items() if required and name not in arguments):
        raise UsageError(
            f"The agent needs `{name}`, but {episode.origin} has only {', '.join(offered)}. Add that column. A task "
            "passes columns on with Example(columns=...), and `generate` takes rows as dicts."
        )
    return partial(agent, endpoint, **for_agent(copy.deepcopy(arguments)))


async def _on_thread(worker: Worker, call: Callable[[], Any]) -> Any:
    return await asyncio.wrap_future(worker.submit(call))


async def _patiently(work: Awaitable[Any], episode: AgentEpisode, seconds: float | None) -> Any:
    """Its result, or `Overdue` after so many seconds in which it has had no request under way."""
    timed, quiet = Timed(work, seconds), 0
    task = asyncio.ensure_future(timed)
    try:
        while not task.done():
            arrived, waited = episode.arrived, episode.under_way
            try:
                await within(
                    seconds and seconds / LOOKS, asyncio.ensure_future(asyncio.wait([task])), lambda: timed.held
                )
            except Overdue:
                quiet = 0 if waited or episode.arrived > arrived else quiet + 1
                if quiet == LOOKS and not task.done():
                    raise
    finally:
        if task.cancel():
            await asyncio.wait([task], timeout=1)  # to let it tidy up
    if task.cancelled():
        raise RuntimeError("it raised CancelledError")
    return task.result()


def _reward(result: Any, episode: AgentEpisode) -> float | None:
    try:
        return checked_score(result, "The agent", episode.origin, episode.turns[-1].text)
    except RewardError as error:
        raise RewardError(without_keys(str(error))) from None
