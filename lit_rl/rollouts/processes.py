"""Worker processes for plain calls, which can be killed.

They are forked, so the user's functions need not be pickled and the user's script is not run again. Like the workers
of a DataLoader, they cannot use a GPU that this process has touched. Only arguments and results are pickled, and
only on a socket between this process and its own child.
"""

import asyncio
import gc
import inspect
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import Any

import torch

from lit_rl.rollouts.episode_rules import Rules
from lit_rl.rollouts.stage import Draws, Stage
from lit_rl.user_code import GRACE, carried, within

HEADER = 8  # bytes, which give a message's length


class Died(Exception):
    """A process ended in the middle of a call."""


class Process:
    def __init__(self, rules: Rules, siblings: Sequence["Process"]) -> None:
        self.seconds, self.alive = rules.timeout, True
        self.socket, theirs = socket.socketpair()
        with theirs:
            ours = [self.socket, *(sibling.socket for sibling in siblings)]
            self._child = multiprocessing.get_context("fork").Process(target=_serve, args=(rules, theirs, ours))
            self._child.start()
        self.socket.setblocking(False)

    async def call(self, name: str, args: Sequence[Any], keywords: dict[str, Any], draws: Draws) -> tuple[Any, Draws]:
        """The call's result or its exception, and the episode's generators as it left them."""
        request = _packed((name, args, keywords, draws))
        try:
            return await within(self.seconds, asyncio.ensure_future(self._exchange(request)))
        except BaseException:
            self.kill()
            raise

    async def _exchange(self, request: bytes) -> Any:
        loop, received = asyncio.get_running_loop(), bytearray()
        with suppress(ConnectionError):
            await loop.sock_sendall(self.socket, request)
            while more := await loop.sock_recv(self.socket, 2**18):
                received += more
                if len(received) == HEADER + int.from_bytes(received[:HEADER]):
                    return pickle.loads(received[HEADER:])
        raise Died("the process ended in the middle of the call")

    def kill(self) -> None:
        """Along with the programs that it has started."""
        if self.alive:
            self.alive = False
            with suppress(ProcessLookupError, PermissionError):  # It may not have made its group yet.
                os.killpg(self._child.pid or 0, signal.SIGKILL)
            self._child.kill()
            self._child.join()
            self._child.close()
            self.socket.close()


class Processes:
    """Those of one rollout. One is forked when none is idle."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._all: list[Process] = []
        self._idle: list[Process] = []

    def take(self) -> Process:
        if self._idle:
            return self._idle.pop()
        self._all.append(Process(self.rules, self._all))
        return self._all[-1]

    def give_back(self, process: Process) -> None:
        if process.alive:
            self._idle.append(process)

    def close(self) -> None:
        for process in self._all:
            process.kill()


def _packed(message: Any) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(HEADER) + data


def _serve(rules: Rules, line: socket.socket, parents: list[socket.socket]) -> None:
    """The child's life. It ends when the parent's end of the `line` closes."""
    gc.freeze()  # Freeing one of the parent's CUDA tensors here would crash.
    os.setsid()
    torch.set_num_threads(1)  # The parent's pool of threads is not there.
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    for end in parents:
        end.close()
    stage, requests, loop = Stage(rules), line.makefile("rb"), asyncio.Runner()
    while header := requests.read(HEADER):
        name, args, keywords, draws = pickle.loads(requests.read(int.from_bytes(header)))
        # This ends a call that spins after its parent was killed.
        signal.setitimer(signal.ITIMER_REAL, rules.timeout + GRACE if rules.timeout else 0)
        try:
            with draws:
                result = stage.job(name, args, keywords)()
                result = loop.run(_awaited(result)) if inspect.isawaitable(result) else result
            answer = _packed((result, draws))
        except BaseException as error:
            answer = _packed((_portable(error), draws))
        signal.setitimer(signal.ITIMER_REAL, 0)
        for output in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                output.flush()
        line.sendall(answer)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _portable(error: BaseException) -> Exception:
    """An exception that survives pickling, with its traceback as a note."""
    try:
        copy = pickle.loads(pickle.dumps(carried(error)))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("In its process:\n" + "".join(traceback.format_tb(error.__traceback__)))
    return copy
