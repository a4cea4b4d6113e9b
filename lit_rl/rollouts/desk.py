"""Where episodes, which run on the event loop, meet the sampler, which runs on the thread that collects.

Where all calls are plain and serial, the built-in sampler waits until every episode has asked for its turn, and answers
them all together. Timing then decides nothing, and a run repeats bit for bit. Otherwise turns come and go freely.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from queue import Empty
from typing import Any

from lit_rl.errors import RewardError
from lit_rl.rollouts.calls import Crew
from lit_rl.sampling.turn_stream import Ask, Sampled, Stream
from lit_rl.user_code import give_up_blocked_loop, start

GLANCE = 0.05  # seconds between two looks at whether the event loop is blocked, or the run is stopping
TIDYING = 2.0  # the seconds that environments have for closing when a run is stopped

Work = Callable[[], Awaitable[None]]


class Desk:
    """`turn` and `forget` are for coroutines on the event loop. The rest is for the thread that collects."""

    def __init__(self, stream: Stream, crew: Crew, timed: Callable[[str], AbstractContextManager[Any]]) -> None:
        self.stream, self.crew, self.timed = stream, crew, timed
        stream.wake, crew.before_main_call = partial(crew.chores.put, lambda: None), stream.rest
        self._tasks: list[asyncio.Future[None]] = []
        self._playing = 0
        self._gathered: list[Ask] = []  # not yet handed to the stream
        self._answers: dict[Ask, asyncio.Future[Sampled]] = {}
        self._done: list[tuple[Ask, Sampled]] = []  # not yet handed back
        self._loop: asyncio.AbstractEventLoop | None = None
        self._blocked, self._last_sampled = False, -math.inf

    async def turn(self, ask: Ask) -> Sampled:
        """One turn of the policy. To await several at once for one episode, first set `crew.overlaps`."""
        loop = self._loop = asyncio.get_running_loop()
        answer = self._answers[ask] = loop.create_future()
        self._gathered.append(ask)
        loop.call_soon(self._hand_over)  # Those that ask in the same moment go together.
        return await answer

    def forget(self, episode: int) -> None:
        """It will ask for no more turns, so its cache may go to another."""
        self.crew.chores.put(partial(self.stream.forget, episode))

    @property
    def _in_step(self) -> bool:
        return self.stream.repeats and not self.crew.overlaps

    def _hand_over(self) -> None:
        if self._gathered and (not self._in_step or len(self._gathered) >= self._playing):
            asks, self._gathered = sorted(self._gathered, key=lambda ask: ask.episode), []
            self.crew.chores.put(partial(self.stream.add, asks))

    def _hand_back(self, done: list[tuple[Ask, Sampled]]) -> None:
        for ask, sampled in sorted(done, key=lambda pair: pair[0].episode):
            if not (answer := self._answers.pop(ask)).done():
                answer.set_result(sampled)

    def run(self, lanes: Sequence[Work]) -> None:
        """Sample and make main-thread calls for these coroutines, until all have ended or one has raised."""

        async def counted(lane: Work) -> None:
            await lane()
            self._playing -= 1
            if self._in_step:  # Otherwise no turn waits for this one, and turns may be asked for on another loop.
                self._hand_over()

        async def together() -> None:
            self._playing, self._tasks = len(lanes), [asyncio.ensure_future(counted(lane)) for lane in lanes]
            await asyncio.gather(*self._tasks)

        outcome = self._start(together)
        while not outcome.done():
            if self.stream.pending:
                self._last_sampled = time.monotonic()
            # Decoding cannot overlap with calls on this thread, and their episodes are best admitted together.
            if self.stream.has_work and not (self.crew.queued and self.stream.repeats) and self.crew.chores.empty():
                self._advance()
                continue
            with self.timed("sample" if self.stream.pending and not self.crew.queued else "environment"):
                self._do_a_chore()
        outcome.result()
        self.stream.close()

    def _advance(self) -> None:
        with self.timed("sample"):
            self._done += self.stream.advance()
        self._last_sampled = time.monotonic()
        if self._loop and self._done and not (self._in_step and self.stream.pending):
            done, self._done = self._done, []
            self._loop.call_soon_threadsafe(self._hand_back, done)

    def _start(self, work: Work) -> Future[None]:
        outcome = start(work())
        outcome.add_done_callback(lambda _: self.stream.wake())
        return outcome

    def _do_a_chore(self) -> None:
        try:
            chore = self.crew.chores.get(timeout=GLANCE)
        except Empty:
            # An async agent with a plain client holds the loop for its whole episode, but it keeps asking for turns.
            quiet = time.monotonic() - self._last_sampled > (self.crew.rules.timeout or 0) + GLANCE
            if quiet and give_up_blocked_loop():
                self._blocked = True
                raise RewardError(
                    "An async tool, environment or agent has timed out, and blocks the event loop, so it cannot be "
                    f"stopped. Have it await what takes long, or make it a plain function. {self.crew.mend}"
                ) from None
            if self._loop:  # Calls may have begun to overlap since the last episode asked.
                self._loop.call_soon_threadsafe(self._hand_over)
        else:
            chore()

    @contextmanager
    def closing_with(self, close: Work) -> Iterator[None]:
        """However the rollout ends, its episodes are ended, `close` is awaited, and no thread or process is left."""

        async def tidy() -> None:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await close()

        patience = TIDYING
        try:
            yield
            patience = math.inf
        except Exception as error:
            patience = TIDYING if isinstance(error, CancelledError) else math.inf
            raise
        finally:
            try:
                self.stream.close()
                if not self._blocked:
                    self._finish(self._start(tidy), time.monotonic() + patience)
            finally:
                self.crew.close()

    def _finish(self, outcome: Future[None], deadline: float) -> None:
        try:
            with self.timed("environment"):
                while not outcome.done() and time.monotonic() < deadline:
                    self._do_a_chore()
        finally:
            outcome.cancel()
