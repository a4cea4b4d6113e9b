"""Decides where an episode's calls run: on the event loop, one at a time, on threads, or in processes."""

import asyncio
import inspect
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any

from lit_rl import user_code
from lit_rl.errors import RewardError, UsageError
from lit_rl.rollouts import main_thread
from lit_rl.rollouts.episode_rules import Rules
from lit_rl.rollouts.processes import Died, Process, Processes
from lit_rl.rollouts.stage import TOOL, Draws, Stage, Stock
from lit_rl.rollouts.watchdog import Watchdog
from lit_rl.user_code import Overdue, Timed, Worker, is_async

FILES_PER_CALL = 16  # A call that starts a program has six or more open for a moment.
PROCESSES_PER_CORE = 4
WATCH, SPINNING = 1.0, 0.01  # A call that was left behind is watched for so many seconds, for this share of a core.
KILLABLE = 'With plain_calls="processes", a plain call that takes longer than tool_timeout is killed.'
AGENT_MEND = "Have the agent run what may never end in a process that it can kill, or raise tool_timeout."


class Lost(Exception):
    """A call gave no result and raised nothing: it timed out, or its process died."""


class Crew:
    """What the calls of one rollout share. It is made on the thread that collects.

    Attributes:
        chores: What that thread is asked to do.
        overlaps: Whether calls may run side by side, so that timing decides which turns are sampled together.
        queued: How many calls wait for the main thread.
    """

    def __init__(self, rules: Rules, last_resort: Callable[[UsageError], None]) -> None:
        self.rules, self.last_resort = rules, last_resort
        self.chores: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.overlaps = rules.plain_calls != "serial" or any(map(is_async, rules.tools.functions.values()))
        self.uses_main_thread, self.queued = rules.plain_calls == "serial" and main_thread.is_usable(), 0
        self.before_main_call: Callable[[], None] = lambda: None
        self.most_processes = rules.max_concurrent or min(calls_at_once(), PROCESSES_PER_CORE * (os.cpu_count() or 1))
        self.one_at_a_time, self.room = asyncio.Lock(), asyncio.Semaphore(rules.max_concurrent or calls_at_once())
        self.room_in_processes = asyncio.Semaphore(self.most_processes)
        self.processes, self.mend = Processes(rules), AGENT_MEND if rules.agent else KILLABLE
        self.workers: list[Worker] = []
        self.stragglers: list[tuple[str, Thread]] = []  # threads that were left behind with a call
        self._watchdog: Watchdog | None = None
        self._closed = False
        user_code.share_device()

    def lanes(self, episodes: int) -> int:
        """How many episodes are under way at once."""
        usual = self.most_processes if self.rules.plain_calls == "processes" and self.rules.factories else episodes
        return min(episodes, self.rules.max_concurrent or usual)

    def caller(self, seed: Sequence[int]) -> "Caller":
        self.workers.append(Worker())
        return Caller(self, self.workers[-1], Draws(seed))

    def watch_for_freezing(self) -> None:
        """To be called before the user's code runs on any thread of this process but the main one."""
        if self.rules.timeout and hasattr(os, "fork") and not (self._watchdog or self._closed):
            seconds = self.rules.timeout + user_code.GRACE
            self._watchdog = Watchdog(
                seconds,
                f"A tool, an environment or an agent has held Python's lock for {seconds:g} seconds, as 9**9**9 does. "
                f"Nothing can be saved meanwhile, so the run is killed. Resume from its last checkpoint. {self.mend}",
            )

    async def on_main_thread(self, name: str, function: Callable[[], Any]) -> Any:
        seconds, due = self.rules.timeout, math.inf
        outcome: Future[Any] = Future()

        def chore() -> None:
            nonlocal due
            self.before_main_call()
            due = time.monotonic() + (seconds or math.inf) + user_code.GRACE
            try:
                main_thread.settle(outcome, function, seconds)
            finally:
                due = math.inf

        self.chores.put(chore)
        result = asyncio.wrap_future(outcome)
        try:
            while not (await asyncio.wait([result], timeout=user_code.GRACE / 4))[0]:
                if time.monotonic() > due:
                    due = math.inf
                    self.last_resort(
                        RewardError(f"The call of {name} has timed out, and cannot be stopped. {KILLABLE}")
                    )
        finally:
            result.cancel()
        return result.result()

    def check_stragglers(self) -> None:
        """A thread cannot be stopped. One that only waits is harmless, but one that computes would slow every step."""
        before, end = [_cpu_seconds(thread) for _, thread in self.stragglers], time.monotonic() + WATCH
        for (name, thread), used in zip(self.stragglers, before, strict=True):
            thread.join(max(end - time.monotonic(), 0))
            if _cpu_seconds(thread) - used > SPINNING * WATCH:
                raise RewardError(f"The call of {name} has timed out, and still computes on its thread. {self.mend}")

    def close(self) -> None:
        self._closed = True
        if self._watchdog:
            self._watchdog.close()
        self.processes.close()
        left_behind, end = [thread for _, thread in self.stragglers], time.monotonic() + WATCH
        for worker in self.workers:
            worker.stop()
        for worker in self.workers:
            if worker.thread and worker.thread not in left_behind:
                worker.thread.join(max(end - time.monotonic(), 0))


class Caller:
    """Makes one episode's calls. Its plain ones all run on the same thread, or in the same process."""

    def __init__(self, crew: Crew, worker: Worker, draws: Draws) -> None:
        self.crew, self.rules, self.worker, self.draws = crew, crew.rules, worker, draws
        self.stage, self._must_close = Stage(crew.rules), False
        self._process: Process | None = None  # that which holds its environment

    async def call(self, name: str, /, *args: Any, **keywords: Any) -> Any:
        """The result of a call that `Stage` knows by this name. Raises its error, or `Lost`."""
        self._must_close |= name == "make"
        try:
            own_tool = self.rules.tools.functions.get(name.removeprefix(TOOL)) if name.startswith(TOOL) else None
            if self.rules.plain_calls == "processes" and not (own_tool and is_async(own_tool)):
                return await self._in_process(name, args, keywords)
            job = self.stage.job(name, args, keywords)
            result = None if is_async(job) else await self._plain(name, job)
            if not is_async(job) and not inspect.isawaitable(result):
                return result
            self.crew.overlaps = True
            self.crew.watch_for_freezing()
            async with self.crew.room:
                return await Timed(result or job(), self.rules.timeout, self.draws).result()
        except Overdue as error:
            raise Lost(f"TimeoutError: {error}") from None
        except Died as error:
            raise Lost(f"ChildProcessError: {error}") from None

    async def take_stock(self) -> Stock:
        stock = await self.call("stock") if self._process else self.stage.stock()
        self.crew.overlaps |= stock.waits
        self._must_close = "close" in stock.methods
        return stock

    @property
    def must_close(self) -> bool:
        """Whether there is an environment that is still to be closed, and can be."""
        return self._must_close and (self._process.alive if self._process else self.stage.environment is not None)

    def release(self) -> None:
        """Let go of its thread or process."""
        self.worker.stop()
        if self._process:
            self.crew.processes.give_back(self._process)

    async def _in_process(self, name: str, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        pool = self.crew.processes
        async with self.crew.room_in_processes:
            process = self._process or pool.take()
            self._process = process if self.rules.factories else None
            try:
                result, self.draws = await process.call(name, args, keywords, self.draws)
            finally:
                if not self._process:
                    pool.give_back(process)
        if isinstance(result, Exception):
            raise result
        return result

    async def _plain(self, name: str, job: Callable[[], Any]) -> Any:
        crew = self.crew

        def with_own_draws() -> Any:
            with self.draws:
                return job()

        if crew.uses_main_thread:
            crew.queued += 1
            try:
                async with crew.one_at_a_time:  # The order in which calls get it is the same in every run.
                    return await crew.on_main_thread(name, with_own_draws)
            finally:
                crew.queued -= 1
        crew.watch_for_freezing()
        # Many environments seed the global generator in `reset` and then draw from it, which threads would mix up.
        alone = self.rules.plain_calls == "serial" or name in ("make", "reset")
        turn: AbstractAsyncContextManager[Any] = crew.one_at_a_time if alone else crew.room
        async with turn:
            try:
                with self.draws if alone else nullcontext():
                    return await self.worker.on_thread(job, self.rules.timeout)
            except (Overdue, asyncio.CancelledError) as error:
                if isinstance(error, Overdue) and self.worker.thread:
                    crew.stragglers.append((name, self.worker.thread))
                self._leave_behind()
                raise

    def _leave_behind(self) -> None:
        """The environment is closed on its own thread, if the call ever ends."""
        if self._must_close and not is_async(self.stage.job("close", (), {})):
            self.worker.submit(lambda: self.stage.job("close", (), {})())  # It may still be in the making.
            self._must_close = False
        self.worker.stop()


def calls_at_once() -> int:
    files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 1024
    return max(files // FILES_PER_CALL, 1) if files > 0 else 1024


def _cpu_seconds(thread: Thread) -> float:
    """0 once it has ended. A system that cannot tell gives the time of the whole process, which is idle meanwhile."""
    if not thread.is_alive():
        return 0.0
    with suppress(AttributeError, OSError):
        return time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0))
    return time.process_time()
