"""Runs users' rewards, environments and tools side by side, whether they are plain or async.

Coroutines all run on one event loop, which lasts as long as the process, because an HTTP client or a semaphore
belongs to the loop that first used it. The loop has a thread of its own, since a notebook's thread already runs one.
"""

import asyncio
import inspect
import os
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, TypeVar

__all__: list[str] = []
T = TypeVar("T")
_UNDER_WAY: dict[Future[Any], int] = {}  # work on the event loop, and the thread that started it


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for each process, as a forked one does not inherit the thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="lit_rl event loop", daemon=True).start()
    return loop


def start(work: Awaitable[T]) -> Future[T]:
    """Begin `work` on the event loop, and return at once."""

    async def awaited() -> T:
        return await work

    future = asyncio.run_coroutine_threadsafe(awaited(), _event_loop(os.getpid()))
    _UNDER_WAY[future] = threading.get_ident()
    future.add_done_callback(_UNDER_WAY.pop)
    return future


def cancel_started_by(thread: int) -> None:
    """Free a thread that waits for what it began on the event loop."""
    for future, starter in _UNDER_WAY.copy().items():
        if starter == thread:
            future.cancel()


def side_by_side(jobs: Sequence[Awaitable[T]]) -> list[T]:
    """The jobs' results. If one raises, the others still run to their end before its error is passed on."""

    async def together() -> list[Any]:
        return await asyncio.gather(*jobs, return_exceptions=True)

    results = start(together()).result() if jobs else []
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Pace:
    """Times a batch's plain calls. Starting a thread for each episode takes longer than a simple game takes to play."""

    QUICK = 1e-3  # seconds for the average call

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def were_quick(self) -> bool:
        """Whether the calls since this was last asked were so quick that the next batch can share one thread."""
        seconds, self.seconds = self.seconds, []
        return sum(seconds) < self.QUICK * len(seconds)

    def timed(self, function: Callable[[], T]) -> T:
        begun = time.perf_counter()
        try:
            return function()
        finally:
            self.seconds.append(time.perf_counter() - begun)


class Worker:
    """Calls async functions on the event loop, and plain ones on one thread of its own.

    Keeping to one thread suits objects such as a database connection, which refuse to be used from another.
    """

    def __init__(self, pace: Pace | None = None) -> None:
        self.pace = pace or Pace()
        self._jobs: SimpleQueue[Any] | None = None

    async def call(self, function: Callable[..., Any], seconds: float | None = None) -> Any:
        """`function()`, or a TimeoutError. A plain function cannot be stopped, so it is left behind on its thread."""
        try:
            async with asyncio.timeout(seconds) as limit:
                result = function() if is_async(function) else await self._on_thread(partial(self.pace.timed, function))
                return await result if inspect.isawaitable(result) else result
        except (SystemExit, KeyboardInterrupt) as error:  # Left as they are, these would end the event loop.
            raise RuntimeError(repr(error)) from error
        except TimeoutError:
            if not limit.expired():
                raise
            self.stop()
            raise TimeoutError(f"no result within {seconds:g} seconds") from None

    def stop(self) -> None:
        """Let the thread end. A later call starts another."""
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None

    def _on_thread(self, function: Callable[[], Any]) -> Awaitable[Any]:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            # A pool's threads would keep the process from ending for as long as a call hangs.
            threading.Thread(target=_serve, args=(self._jobs,), name="lit_rl worker", daemon=True).start()
        outcome: Future[Any] = Future()
        self._jobs.put((function, outcome))
        return asyncio.wrap_future(outcome)


def _serve(jobs: SimpleQueue[Any]) -> None:
    for function, outcome in iter(jobs.get, None):
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function())
            except StopIteration as error:  # A future cannot carry it, and would never finish.
                outcome.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                outcome.set_exception(error)


def keywords_of(function: Callable[..., Any]) -> tuple[dict[str, bool], bool]:
    """Whether each named parameter is required, and whether there is a **kwargs."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p.default is p.empty for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


def accepted(function: Callable[..., Any], offered: Mapping[str, T]) -> dict[str, T]:
    """Those of the `offered` keywords that `function` takes, spelt in the case that it uses."""
    named, takes_all = keywords_of(function)
    spelling = {name.lower(): name for name in named}
    return {spelling.get(k.lower(), k): value for k, value in offered.items() if takes_all or k.lower() in spelling}
