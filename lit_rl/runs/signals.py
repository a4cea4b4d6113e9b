"""Turns a signal to any rank into an exit of every rank, at a point from which the last finished step can be saved.

Sampling and scoring are given up at once: they may be waiting for a server that is down, and the signal may also have
killed the processes of tools, which spoils the episodes. A step whose updates have begun is finished.
"""

import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from traceback import walk_stack
from typing import Any

from lightning import Trainer

from lit_rl.runs.ranks import gather, is_sharded, on_first_rank, share_of_one_rank, store

PATIENCE = 3.0  # the seconds that a validation may still take, and that interrupted code has for tidying up
NUDGE = getattr(signal, "SIGURG", None)  # It wakes the main thread, and is ignored once our handler is gone.
listeners: dict[Trainer, "Listener"] = {}  # of the fits in which a SafeCheckpoint handles signals


class Listener:
    """Takes over from Lightning's handlers, which hang if only one rank is signalled. Lightning restores them."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.number = trainer, 0
        self.patience: float | None = None  # set while work is under way that may be given up
        self._heard = self._quiet_until = 0.0
        self._name, self._closed = on_first_rank(trainer, lambda: uuid.uuid4().hex), threading.Event()
        listeners[trainer] = self
        if threading.current_thread() is threading.main_thread():
            requeue = getattr(getattr(trainer.strategy, "cluster_environment", None), "requeue_signal", None)
            for number in {signal.SIGTERM, signal.SIGINT, getattr(signal, "SIGUSR1", None), requeue, NUDGE} - {None}:
                signal.signal(number, self._handle)  # type: ignore[arg-type]
            threading.Thread(target=self._relay, name="lit_rl signals", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        del listeners[self.trainer]

    def _handle(self, number: int, frame: Any) -> None:
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt
        if number != NUDGE:
            self._hear(number)
        now = time.monotonic()
        if not self.number or self.patience is None or now < max(self._heard + self.patience, self._quiet_until):
            return
        if self._others_will_know(frame):
            self._quiet_until = now + PATIENCE
            raise SystemExit(128 + self.number)

    def _hear(self, number: int) -> None:
        if not self.number:
            self._heard, self.number = time.monotonic(), number

    def _others_will_know(self, frame: Any) -> bool:
        """Whether an exception here would reach `gather`, which passes it on, without cutting a collective short."""
        if self.trainer.world_size == 1 and not is_sharded(self.trainer):
            return True
        layers = ("torch.nn.modules", "lit_rl.runs.shards") if is_sharded(self.trainer) else ()
        for caller, _ in walk_stack(frame):
            if caller.f_code is share_of_one_rank.__code__:
                return True
            if caller.f_globals.get("__name__", "").startswith(("torch.distributed", *layers)):
                break
        return False

    def _relay(self) -> None:
        """Tell the other ranks, which may be waiting too, and have the main thread look again until it has stopped."""
        shared = store() if self.trainer.world_size > 1 else None
        with suppress(RuntimeError):  # The store may have ended with its rank.
            while not self._closed.wait(0.05 if self.number else 0.5):
                if shared and self.number:
                    shared.set(self._name, str(self.number))
                elif shared and shared.check([self._name]):
                    self._hear(int(shared.get(self._name)))
                if self.number and self.patience is not None and NUDGE:
                    signal.pthread_kill(threading.main_thread().ident or 0, NUDGE)


@contextmanager
def given_up_on_a_signal(trainer: Trainer, validation: bool = False) -> Iterator[None]:
    """For work that changes no weights. All ranks must enter it. A validation gets a moment, unless Ctrl-C hit it."""
    listener = listeners.get(trainer)
    if listener is None:
        yield
        return
    before = listener.number
    try:
        listener.patience = PATIENCE if validation else 0.0
        yield
    finally:
        listener.patience = None
    spoilt = not validation or (listener.number == signal.SIGINT and not before)
    if number := max(gather(trainer, lambda: listener.number * spoilt)):
        raise SystemExit(128 + number)
