"""Makes a plain call on the main thread, which is the only one that a timer can interrupt.

That also ends a call such as `9**9**9`, which would keep every other thread of the process from running.
"""

import asyncio
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from traceback import walk_tb
from typing import Any

import torch

from lit_rl.user_code import Overdue, carried

AGAIN = 0.25  # seconds between interruptions of a call that catches them


class _Interruption(BaseException):
    """It passes through `except Exception`."""


def is_usable() -> bool:
    """A notebook's main thread runs an event loop, which a call that uses `asyncio.run` would trip over."""
    with suppress(RuntimeError):
        return not asyncio.get_running_loop()
    return threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer")


def settle(outcome: Future[Any], function: Callable[[], Any], seconds: float | None) -> None:
    """Give `outcome` what the function returns or raises. Only what a signal's handler raises is passed on."""
    if not outcome.set_running_or_notify_cancel():
        return
    try:
        with _outside_the_trainers_modes():
            outcome.set_result(_interrupted_after(seconds, function) if seconds else function())
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or (not isinstance(error, Exception) and _is_from_a_signal(error)):
            raise
        outcome.set_exception(carried(error))


def _interrupted_after(seconds: float, function: Callable[[], Any]) -> Any:
    """Any timer that was running is put back afterwards."""
    rang, begun = False, time.monotonic()

    def ring(number: int, frame: Any) -> None:
        nonlocal rang
        if frame.f_code is not _interrupted_after.__code__:  # Here, the call is already over.
            rang = True
            raise _Interruption

    handler = signal.signal(signal.SIGALRM, ring)
    left, interval = signal.setitimer(signal.ITIMER_REAL, seconds, AGAIN)
    try:
        result = function()
    except (Exception, _Interruption):
        if not rang:
            raise
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
        if left:
            signal.setitimer(signal.ITIMER_REAL, max(left - (time.monotonic() - begun), 1e-3), interval)
    if rang:
        raise Overdue(seconds)
    return result


def _is_from_a_signal(error: BaseException) -> bool:
    """A tool that runs a model's code may well call `exit` itself."""
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    return any(frame.f_code in handlers for frame, _ in walk_tb(error.__traceback__))


@contextmanager
def _outside_the_trainers_modes() -> Iterator[None]:
    """As on any other thread, a call has gradients and no autocast."""
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield
