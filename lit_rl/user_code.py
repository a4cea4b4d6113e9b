"""Runs users' functions on the event loop or on a thread, and limits their time.

Coroutines all run on one event loop, which lasts as long as the process, because an HTTP client or a semaphore
belongs to the loop that first used it. The loop has a thread of its own, since a notebook's thread already runs one.
"""

import asyncio
import inspect
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable, Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

__all__: list[str] = []
T = TypeVar("T")
GRACE = 30.0  # the seconds past its time-out after which a call that blocks a shared thread is given up for good
_UNDER_WAY: dict[Future[Any], int] = {}  # work on the event loop, and the thread that started it


class _ThreadForEach(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`. In a pool, a call would time out in the queue, behind slow or hung ones."""

    def submit(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> Future[T]:
        worker = Worker()
        outcome = worker.submit(partial(function, *args, **keywords))
        worker.stop()
        return outcome


class _Shared:
    """The event loop, and what the calls on it need to know of each other."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(_ThreadForEach())
        self.gpu: int | None = None
        self.busy = 0.0  # the seconds for which users' coroutines have held the loop
        self.due = math.inf  # when the one that holds it now must have let go
        threading.Thread(target=self.loop.run_forever, name="lit_rl event loop", daemon=True).start()


_SHARED: dict[int, _Shared] = {}  # One for each process, as a forked one does not inherit the thread.


def _shared() -> _Shared:
    """Threads that are the first to ask at the same moment all get the same one, which `cache` does not promise."""
    return _SHARED.get(os.getpid()) or _SHARED.setdefault(os.getpid(), _Shared())


def share_device() -> None:
    """Have users' code see this thread's GPU. The current one belongs to a thread, and a new thread has GPU 0."""
    if torch.cuda.is_initialized():
        _shared().gpu = torch.cuda.current_device()


def adopt_device() -> None:
    if (gpu := _shared().gpu) is not None:
        torch.cuda.set_device(gpu)


def start(work: Awaitable[T]) -> Future[T]:
    """Begin `work` on the event loop, and return at once."""

    async def awaited() -> T:
        adopt_device()
        return await work

    future = asyncio.run_coroutine_threadsafe(awaited(), _shared().loop)
    _UNDER_WAY[future] = threading.get_ident()
    future.add_done_callback(_UNDER_WAY.pop)
    return future


def cancel_started_by(thread: int) -> None:
    """Free a thread that waits for what it began on the event loop."""
    for future, starter in _UNDER_WAY.copy().items():
        if starter == thread:
            future.cancel()


def give_up_blocked_loop() -> bool:
    """Whether a coroutine has held the event loop far beyond its time-out. If so, later work gets a new loop."""
    if blocked := time.monotonic() > _shared().due:
        _SHARED.pop(os.getpid(), None)
    return blocked


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Overdue(Exception):
    """A call took too long. A TimeoutError could be the call's own."""

    def __init__(self, seconds: float | None) -> None:
        super().__init__(f"no result within {seconds:g} seconds")


async def within(seconds: float | None, outcome: asyncio.Future[T], own: Callable[[], float] = lambda: 0.0) -> T:
    """The outcome, or `Overdue`. Time in which something else blocked the event loop does not count.

    `own` gives the seconds for which the call itself has held the loop.
    """
    shared, left, tick = _shared(), seconds or math.inf, seconds and seconds / 20
    try:
        while not outcome.done():
            if left <= 0:
                raise Overdue(seconds)
            begun, busy, held = time.monotonic(), shared.busy, own()
            await asyncio.wait([outcome], timeout=tick)
            held = own() - held
            # A tick that comes late was held up, even if not by a coroutine that we time.
            left -= held + min(time.monotonic() - begun - (shared.busy - busy), tick or 0)
    finally:
        if outcome.cancel():
            await asyncio.wait([outcome], timeout=1)  # to let it tidy up
    if outcome.cancelled():
        raise RuntimeError("it raised CancelledError")
    return outcome.result()


class Timed:
    """Awaits a user's coroutine under a time-out. `around` surrounds each stretch of it between two pauses."""

    def __init__(
        self, work: Awaitable[Any], seconds: float | None, around: AbstractContextManager[Any] | None = None
    ) -> None:
        self.work, self.seconds, self.around, self.held = work, seconds, around or nullcontext(), 0.0

    async def result(self) -> Any:
        return await within(self.seconds, asyncio.ensure_future(self), lambda: self.held)

    def __await__(self) -> Generator[Any, Any, Any]:
        shared, steps = _shared(), self.work.__await__()
        resume: Callable[[Any], Any] = steps.send
        value: Any = None
        while True:
            begun = time.monotonic()
            shared.due = begun + (self.seconds or math.inf) + GRACE
            try:
                with self.around:
                    pause = resume(value)
            except StopIteration as end:
                return end.value
            except (SystemExit, KeyboardInterrupt) as error:  # Left as they are, these would end the event loop.
                raise RuntimeError(repr(error)) from error
            finally:
                spent, shared.due = time.monotonic() - begun, math.inf
                self.held, shared.busy = self.held + spent, shared.busy + spent
            try:
                value, resume = (yield pause), steps.send
            except BaseException as error:
                value, resume = error, steps.throw


class Worker:
    """Calls async functions on the event loop, and plain ones on one thread of its own.

    Keeping to one thread suits objects such as a database connection, which refuse to be used from another.
    """

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self._jobs: SimpleQueue[Any] | None = None

    async def call(self, function: Callable[..., Any], seconds: float | None = None) -> Any:
        """`function()`, or a TimeoutError. A plain function cannot be stopped, so it is left behind on its thread."""
        try:
            result = function() if is_async(function) else await self.on_thread(function, seconds)
            return await Timed(result, seconds).result() if inspect.isawaitable(result) else result
        except Overdue as error:
            self.stop()
            raise TimeoutError(error) from None

    async def on_thread(self, function: Callable[[], T], seconds: float | None) -> T:
        return await within(seconds, asyncio.wrap_future(self.submit(function)))

    def submit(self, function: Callable[[], T]) -> Future[T]:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            # A pool's threads would keep the process from ending for as long as a call hangs.
            self.thread = threading.Thread(target=_serve, args=(self._jobs,), name="lit_rl worker", daemon=True)
            self.thread.start()
        outcome: Future[T] = Future()
        self._jobs.put((function, outcome))
        return outcome

    def stop(self) -> None:
        """Let the thread end. A later call starts another."""
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None


def _serve(jobs: SimpleQueue[Any]) -> None:
    adopt_device()
    for function, outcome in iter(jobs.get, None):
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(carried(error))


def carried(error: BaseException) -> Exception:
    """A call's error, in a form that a future can carry and that does not end the event loop."""
    return error if isinstance(error, Exception) and not isinstance(error, StopIteration) else RuntimeError(repr(error))


def keywords_of(function: Callable[..., Any]) -> tuple[dict[str, bool], bool]:
    """Whether each named parameter is required, and whether there is a **kwargs."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p.default is p.empty for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


def accepted(function: Callable[..., Any], offered: Mapping[str, T]) -> dict[str, T]:
    """Those of the `offered` keywords that `function` takes, spelt in the case that it uses."""
    return spelt_for(*keywords_of(function), offered)


def spelt_for(named: Mapping[str, bool], takes_all: bool, offered: Mapping[str, T]) -> dict[str, T]:
    spelling = {name.lower(): name for name in named}
    return {spelling.get(k.lower(), k): value for k, value in offered.items() if takes_all or k.lower() in spelling}
