"""Starts processes that find each other on the loopback address.

Importing the libraries takes longer than most of what the tests do with them, so by default each process is forked
from a server that has imported them once.
"""

import multiprocessing
import os
import runpy
import signal
import socket
import sys
from contextlib import contextmanager, suppress
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
PATHS = [str(ROOT), str(ROOT / "examples")]
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.distributed.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def _become(command, folder, environment, output, fresh):
    """What `python -m MODULE ARGUMENTS` would do, in a process group of its own."""
    os.setsid()
    if hasattr(os, "SCHED_BATCH"):  # On busy cores, gloo's thread would interrupt the holder of its lock, and spin.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with open(output, "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if fresh:
        os.execv(sys.executable, [sys.executable, "-m", *command])
    sys.path[:0], sys.argv = PATHS, list(command)
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)


@contextmanager
def started(commands, folder, variables=None, fresh=False):
    """Each command is a module and its arguments. Whatever is left at the end is killed.

    A `fresh` process is a new interpreter, which shares nothing with the others, not even its hash seed.
    """
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "CUDA_VISIBLE_DEVICES": ""}
    shared["PYTHONPATH"] = os.pathsep.join(PATHS)
    with mock.patch.dict(os.environ, shared):  # Without this path the server would silently preload nothing.
        forkserver.ensure_running()
    processes = []
    try:
        for i, command in enumerate(commands):
            environment, output = os.environ | shared | (variables[i] if variables else {}), folder / f"output{i}.txt"
            output.write_text("")
            process = FORKS.Process(target=_become, args=(command, folder, environment, output, fresh))
            process.start()
            processes.append(process)
        yield processes
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()


def outputs_in(folder, count):
    return [(folder / f"output{i}.txt").read_text() for i in range(count)]


def run(commands, folder, variables=None, timeout=1200, fresh=False):
    with started(commands, folder, variables, fresh) as processes:
        for process in processes:
            process.join(timeout)
        codes = [process.exitcode for process in processes]
    outputs = outputs_in(folder, len(commands))
    assert set(codes) == {0}, "\n".join(output[-3000:] for output in outputs)
    return outputs


def ranks(count):
    return [{"LOCAL_RANK": str(rank), "WORLD_SIZE": str(count)} for rank in range(count)]
