"""Ends every rank when one fails, and names the error on each.

A rank that waits in a collective cannot be interrupted, so word goes through the ranks' store, to a thread. That thread
says what happened, lets the failed rank save what it can, and then ends its own process.
"""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import torch.distributed as dist
from lightning import Callback, LightningModule, Trainer

from lit_rl.errors import UsageError
from lit_rl.runs.ranks import is_in_pass, store

GRACE = 10.0  # the seconds that a rank has to end by itself, once another has failed
LAST_WORDS = 2.0  # the seconds that the failed rank has to print its traceback, since launchers kill all when one ends
POLL = 0.25
_runs = count()  # All ranks make the same calls of their Trainers, so this names a run without a collective.


class Alarm(Callback):
    """The first callback, so that it hears of an error at once. `AllHaveHeard` is the last."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.name = trainer, f"lit_rl/alarm/{next(_runs)}"
        self.news: str | None = None  # the first error of any rank
        self.is_first = False
        self.left = threading.Event()  # set once this rank's main thread needs no more watching
        threading.Thread(target=self._watch, name="lit_rl alarm", daemon=True).start()

    @classmethod
    def install(cls, trainer: Any) -> None:
        """Call it again whenever callbacks have been added."""
        if trainer.world_size > 1:
            found = (c for c in trainer.callbacks if isinstance(c, cls) and not c.left.is_set())
            alarm = next(found, None) or cls(trainer)
            others = [c for c in trainer.callbacks if not isinstance(c, cls | AllHaveHeard)]
            trainer.callbacks = [alarm, *others, AllHaveHeard(alarm)]

    def on_fit_end(self, *_: Any) -> None:
        self.left.set()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.left.set()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        is_over = self.left.is_set()
        self.left.set()
        if is_over or not dist.is_initialized():
            return
        what = f"{type(exception).__name__}: {exception}"
        own = f"Rank {trainer.global_rank} failed with {what}"
        with suppress(RuntimeError):  # The store may have ended with its rank.
            self.news = self.news or store().compare_set(self.name, "", own).decode()
            store().add(f"{self.name}/left", 1)
            store().set(f"{self.name}/heard/{trainer.global_rank}", "")
        self.is_first = self.news == own
        if self.news and not self.news.endswith(what) and not hasattr(exception, "on_all_ranks"):
            if isinstance(exception, UsageError):
                exception.args = (f"{exception}\n{self.news}",)
            else:
                exception.add_note(self.news)

    def _watch(self) -> None:
        while not dist.is_initialized():
            if self.left.wait(POLL):
                return
        rank, shared = dist.get_rank(), None
        try:
            shared = store().clone()  # The main thread can block the connection that it uses.
            while not shared.check([self.name]):
                if self.left.wait(POLL):
                    return
            self.news = shared.get(self.name).decode()
        except (RuntimeError, AssertionError):
            shared = None
        if self.left.wait(GRACE):
            return
        news = self.news or "Rank 0 has ended without a word, as when it is killed or the host runs out of memory."
        print(f"\n{news}\nRank {rank} cannot go on without it, and ends.", file=sys.stderr, flush=True)
        with suppress(RuntimeError):
            if shared:
                shared.set(f"{self.name}/heard/{rank}", "")
                while not shared.check([f"{self.name}/saved"]) and not self.left.wait(POLL):
                    pass
        if not self.left.wait(LAST_WORDS):
            os._exit(1)


class AllHaveHeard(Callback):
    """Keeps a failed rank, and the store that it may hold, until the others have named its error."""

    def __init__(self, alarm: Alarm) -> None:
        self.alarm = alarm

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        name, everyone = self.alarm.name, False
        if self.alarm.news is None:
            return
        with suppress(RuntimeError):
            heard = [f"{name}/heard/{rank}" for rank in range(trainer.world_size)]
            _wait(lambda: store().check(heard), GRACE + 5)
            everyone = store().add(f"{name}/left", 0) == trainer.world_size
            if self.alarm.is_first:
                store().set(f"{name}/saved", "")
        if (not everyone or is_in_pass(trainer)) and hasattr(signal, "alarm"):
            atexit.register(_limit_exit)


def _wait(is_so: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_so() and time.monotonic() < deadline:
        time.sleep(0.02)


def _limit_exit() -> None:
    """It runs before Lightning's `destroy_process_group`, which hangs under NCCL if a rank was left in a collective."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(3 * GRACE))
