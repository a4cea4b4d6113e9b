"""An engine's sampling for episodes. Each turn's request goes out by itself, as soon as the turn is asked for."""

import warnings
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

import torch

from lit_rl.engines.retrying import Call, Caller
from lit_rl.errors import UsageError
from lit_rl.rollouts.engine import Reply
from lit_rl.sampling.turn_stream import Ask, Sampled, Stream


class RequestStream(Stream):
    """After a failure nothing new goes out, until the requests that failed have been repeated together."""

    repeats = False

    def __init__(self, caller: Caller, call_for: Callable[[Ask], Call[Reply]]) -> None:
        super().__init__()
        self.caller, self.call_for = caller, call_for
        self._most = max(caller.engine.concurrency, len(caller.servers))
        self._pool = ThreadPoolExecutor(self._most, "lit_rl engine")
        self._sent: dict[Future[Reply], tuple[Ask, Call[Reply]]] = {}
        self._failed: list[tuple[Ask, Call[Reply]]] = []

    @property
    def pending(self) -> int:
        return len(self.waiting) + len(self._sent) + len(self._failed)

    @property
    def has_work(self) -> bool:
        can_go = not self._sent if self._failed else bool(self.waiting) and len(self._sent) < self._most
        return can_go or self.caller.stopping.is_set() or any(future.done() for future in self._sent)

    def advance(self) -> list[tuple[Ask, Sampled]]:
        if self.caller.stopping.is_set():
            raise CancelledError
        replies = self._receive()
        if self._failed and not self._sent:
            failed, self._failed = self._failed, []
            replies += zip((ask for ask, _ in failed), self.caller.persist([call for _, call in failed]), strict=True)
        while self.waiting and not self._failed and len(self._sent) < self._most:
            ask = self.waiting.pop(0)
            server, request = call = self.call_for(ask)
            if self.caller.doubts(server):
                self._failed.append((ask, call))
                continue
            future = self._pool.submit(request)
            self._sent[future] = ask, call
            future.add_done_callback(lambda _: self.wake())
        return [(ask, _sampled(reply)) for ask, reply in replies]

    def _receive(self) -> list[tuple[Ask, Reply]]:
        replies = []
        for future in [future for future in self._sent if future.done()]:
            ask, call = self._sent.pop(future)
            if (error := future.exception()) is None:
                replies.append((ask, future.result()))
                continue
            if not self._failed and not isinstance(error, UsageError):
                warnings.warn(f"{call[0]} failed, and is asked again. {type(error).__name__}: {error}", stacklevel=1)
            self.caller.doubt(call[0])
            self._failed.append((ask, call))
        return replies

    def close(self) -> None:
        self.caller.call_off(self._sent)
        self._pool.shutdown()


def _sampled(reply: Reply) -> Sampled:
    return Sampled(list(reply.ids), bool(reply.finished), torch.tensor([float(x) for x in reply.log_probs]))
