"""Makes calls to an engine's servers side by side, and repeats those that fail."""

import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

from lit_rl.errors import EngineError, UsageError
from lit_rl.rollouts.engine import Engine

T = TypeVar("T")
Call = tuple[Engine, Callable[[], T]]  # a server, and something to ask of it
LONGEST_PAUSE = 60.0
GLANCE = 0.05  # seconds between two looks at whether the run is stopping


class Caller:
    """Asks things of an engine's servers, for as long as its retries last.

    Args:
        stopping: Once it is set, whatever is under way ends with a `CancelledError`.
    """

    def __init__(self, engine: Engine, stopping: threading.Event) -> None:
        self.engine, self.stopping, self.servers = engine, stopping, engine.replicas()
        self._doubted: set[int] = set()  # the ids of servers that have failed since they were last restored

    def restore(self, server: Engine) -> None:
        """Make a server that has failed, and may have been restarted, ready for calls."""

    def doubt(self, server: Engine) -> None:
        self._doubted.add(id(server))

    def doubts(self, server: Engine) -> bool:
        return id(server) in self._doubted

    def ask_each(self, question: Callable[[Engine], T]) -> list[T]:
        return self.persist([(server, partial(question, server)) for server in self.servers])

    def persist(self, calls: Sequence[Call[T]]) -> list[T]:
        """Each call's result. Those that fail are repeated, after their servers have been restored."""
        from tenacity import Retrying, retry_if_result, stop_after_attempt, wait_exponential

        results: dict[int, T] = {}
        Retrying(
            retry=retry_if_result(bool),
            stop=stop_after_attempt(self.engine.retries + 1),
            wait=wait_exponential(self.engine.pause, LONGEST_PAUSE),
            before_sleep=self._warn,
            retry_error_callback=self._give_up,
            sleep=self._pause,
        )(self._attempt, calls, results)
        return [results[i] for i in range(len(calls))]

    def _attempt(self, calls: Sequence[Call[T]], results: dict[int, T]) -> list[tuple[Engine, BaseException]]:
        """Make the calls that are not yet in `results`, and add them to it. Returns what failed, if any are left."""
        failures = self._reload([server for server in self.servers if self.doubts(server)])
        ready = [i for i, (server, _) in enumerate(calls) if i not in results and not self.doubts(server)]
        for i, outcome in zip(ready, self._side_by_side([calls[i][1] for i in ready]), strict=True):
            if outcome.cancelled():
                continue
            if (error := outcome.exception()) is None:
                results[i] = outcome.result()
            else:
                failures.append((calls[i][0], error))
                self.doubt(calls[i][0])
        for server, error in failures:
            if isinstance(error, UsageError):
                raise EngineError(f"{server} cannot be used. {error}") from error
        return failures if len(results) < len(calls) else []

    def _warn(self, state: Any) -> None:
        server, error = state.outcome.result()[0]
        retry = f"Retry {state.attempt_number} of {self.engine.retries} in {state.upcoming_sleep:g} s"
        warnings.warn(f"{server} failed. {retry}. {type(error).__name__}: {error}", stacklevel=1)

    def _give_up(self, state: Any) -> None:
        server, error = state.outcome.result()[0]
        raise EngineError(
            f"{server} failed, with {self.engine.retries} retries. The last cause was {type(error).__name__}: {error}\n"
            "Check that the server is running, and read its log. More `retries` wait longer for it."
        ) from error

    def _pause(self, seconds: float) -> None:
        if self.stopping.wait(seconds):
            raise CancelledError

    def _reload(self, servers: Sequence[Engine]) -> list[tuple[Engine, BaseException]]:
        """Returns the servers that failed, each with its error."""
        outcomes = self._side_by_side([partial(self.restore, server) for server in servers])
        tried = [
            (s, outcome.exception()) for s, outcome in zip(servers, outcomes, strict=True) if not outcome.cancelled()
        ]
        self._doubted -= {id(server) for server, error in tried if error is None}
        return [(server, error) for server, error in tried if error is not None]

    def _side_by_side(self, jobs: Sequence[Callable[[], T]]) -> list[Future[T]]:
        """Each job's outcome.

        A refusal ends them all. After a time-out, those that have not begun are cancelled, as each would wait as long.
        """
        with ThreadPoolExecutor(max(self.engine.concurrency, len(self.servers)), "lit_rl engine") as pool:
            futures: list[Future[T]] = []
            try:
                futures.extend(map(pool.submit, jobs))
                waiting = set(futures)
                while waiting:
                    done, waiting = wait(waiting, GLANCE)
                    if self.stopping.is_set():
                        raise CancelledError
                    if any(isinstance(future.exception(), UsageError) for future in done):
                        break
                    if any(isinstance(future.exception(), TimeoutError) for future in done):
                        waiting = {future for future in waiting if not future.cancel()}
            finally:
                self.call_off(futures)
        return futures

    def call_off(self, futures: Collection[Future[Any]]) -> None:
        """End those of these calls that are not done."""
        while running := [future for future in futures if not (future.cancel() or future.done())]:
            for server in self.servers:
                server.interrupt()
            wait(running, GLANCE)
