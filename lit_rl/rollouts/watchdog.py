"""Ends a process that a call has frozen, and says why.

One operation such as `9**9**9` never lets go of Python's lock. Off the main thread no signal interrupts it, and no
other thread can run, not even to save. Only another process can notice, so this file is also that process's script.
"""

import os
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress

BEATS = 20  # in the time for which the process may be frozen


class Watchdog:
    """Until `close`, this process is killed if none of its threads can run for `seconds`. `words` are printed first."""

    def __init__(self, seconds: float, words: str) -> None:
        self._pause, self._closed = seconds / BEATS, threading.Event()
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(self._pause), words]
        self._watcher = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
        self._heart = threading.Thread(target=self._beat, name="lit_rl heartbeat", daemon=True)
        self._heart.start()

    def _beat(self) -> None:
        assert self._watcher.stdin
        with self._watcher.stdin as line, suppress(BrokenPipeError):
            while not self._closed.wait(self._pause):
                line.write(b".")

    def close(self) -> None:
        self._watcher.kill()
        self._closed.set()
        self._heart.join()
        self._watcher.wait()


def _watch(parent: int, pause: float, words: str) -> None:
    """It counts missed beats and not seconds, so a job that is suspended and resumed goes on."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    missed = 0
    while missed <= BEATS:
        heard = select.select([0], [], [], pause)[0]
        if (heard and not os.read(0, 4096)) or os.getppid() != parent:
            return
        missed = 0 if heard or _is_stopped(parent) else missed + 1
    with suppress(OSError):
        print(words, file=sys.stderr, flush=True)
    os.kill(parent, signal.SIGKILL)


def _is_stopped(process: int) -> bool:
    """As by a debugger. Only Linux tells."""
    with suppress(OSError), open(f"/proc/{process}/stat", "rb") as status:
        return status.read().rpartition(b") ")[2][:1] in b"Tt"
    return False


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
