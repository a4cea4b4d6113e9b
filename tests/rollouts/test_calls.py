"""Tools and environments under stress: each gets its own output, draws and time, and none can hang a run."""

import asyncio
import contextlib
import errno
import hashlib
import io
import os
import random
import signal
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
import torch

from lit_rl import Observation, RewardError, Sampling, UsageError, user_code
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.rewards import Reward
from lit_rl.rollouts import calls
from lit_rl.training import stuck
from tests import tiny
from tests.rewards.test_protocol import score
from tests.rollouts.games import marked, play

CALL = '<tool_call>{"name": "tool"}</tool_call>'
SMALL = {"group_size": 2, "max_turns": 1, "sampling": Sampling(1), "kl_coef": 0}


def as_tool(function):
    def tool():
        """Runs."""
        return function()

    async def waiting():
        """Runs."""
        return await function()

    waiting.__name__ = "tool"
    return waiting if user_code.is_async(function) else tool


def results(function, count=1, **settings):
    """What each episode reads after calling this function."""
    rollout = play([CALL, "done"], count=count, tools=[as_tool(function)], **settings)
    return [sample["turns"][0]["observation"][0]["content"] for sample in rollout.samples]


def off_the_main_thread(function, *args, **settings):
    """As with lag."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args, **settings).result()


@pytest.fixture
def over():
    """Ends the calls that a test has left behind."""
    yield (event := threading.Event())
    event.set()


@pytest.mark.parametrize("on_main", [True, False])
def test_a_tool_that_captures_stdout_gets_its_own_output(on_main):
    numbers = iter(range(8))

    def run():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(f"import time; time.sleep(0.002); print({next(numbers)}, end='')")
        return output.getvalue()

    assert (results(run, 8) if on_main else off_the_main_thread(results, run, 8)) == list("01234567")


@pytest.mark.parametrize("kind", ["serial", "processes", "async"])
def test_each_episode_has_its_own_draws(kind):
    class Dice:
        def reset(self, prompt):
            random.seed(int(prompt))
            np.random.seed(int(prompt))

        def step(self, reply):
            return Observation(f"{random.random()} {np.random.random()}")

    class Waiting(Dice):
        async def step(self, reply):
            await asyncio.sleep(0)
            return super().step(reply)

    before, settings = random.getstate(), {"plain_calls": kind.replace("async", "serial")}
    rollout = play(["a", "b"], ["1", "2"], environment=Waiting if kind == "async" else Dice, **settings)
    for seed, sample in enumerate(rollout.samples, 1):
        python, numpy = random.Random(seed), np.random.RandomState(seed)
        assert [t["observation"] for t in sample["turns"]] == [f"{python.random()} {numpy.random()}" for _ in "ab"]
    assert random.getstate() == before


def test_draws_without_a_seed_differ_between_episodes_and_repeat_between_runs():
    first, again = results(random.random, 3), results(random.random, 3)
    assert first == again and len(set(first)) == 3


def test_only_a_calls_own_time_counts(monkeypatch):
    now, clock = [0.0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + now[0])

    def blocking(seconds):
        async def call():
            now[0] += seconds
            for _ in range(30):
                await asyncio.sleep(0)
            await asyncio.sleep(0.01)
            return "fine"

        return call

    assert results(blocking(0.5), 160, tool_timeout=20, max_concurrent=160) == ["fine"] * 160

    async def slow():
        now[0] += 21
        await asyncio.Event().wait()

    assert results(slow, tool_timeout=20) == [str({"error": "TimeoutError: no result within 20 seconds"})]
    monkeypatch.undo()
    user_code._SHARED.clear()  # Its timers went by the false clock.


def test_calls_that_await_a_thread_do_not_queue_for_one():
    together = threading.Barrier(40)  # asyncio's own pool has at most 32

    async def call():
        return await asyncio.to_thread(together.wait, 20)

    assert sorted(map(int, results(call, 40, max_concurrent=40))) == list(range(40))


@pytest.mark.parametrize("kind", ["threads", "lag", "async", "serial"])
def test_calls_off_the_main_thread_have_a_watchdog(kind):
    def watched():
        return sum('plain_calls="processes"' in " ".join(child.cmdline()) for child in psutil.Process().children())

    async def waiting():
        return watched()

    call = partial(results, waiting if kind == "async" else watched, 2, tool_timeout=60)
    got = off_the_main_thread(call) if kind == "lag" else call(plain_calls=kind.replace("async", "serial"))
    assert got == ["0" if kind == "serial" else "1"] * 2 and not watched()


@pytest.mark.parametrize("kind", ["serial", "threads", "processes", "lag"])
def test_a_step_that_hangs_ends_its_episode_alone_even_with_sqlite(kind, over, monkeypatch):
    monkeypatch.setattr(calls, "WATCH", 0.05)

    class Database:
        def reset(self, prompt):
            self.connection, self.hangs = sqlite3.connect(":memory:"), prompt == "hang"

        def step(self, reply):
            if self.hangs:
                over.wait()
            return Observation("?", *self.connection.execute("select 1").fetchone())

    settings = {"environment": Database, "tool_timeout": 0.4, "plain_calls": kind.replace("lag", "serial")}
    given = ["a", "b"], ["one", "hang", "two"], lambda completions: [10] * len(completions)
    rollout = off_the_main_thread(play, *given, **settings) if kind == "lag" else play(*given, **settings)
    assert [sample["reward"] for sample in rollout.samples] == [12, None, 12]
    assert rollout.scored.tolist() == [True, False, True]
    assert "failed in `step`. TimeoutError: no result within 0.4 seconds" in rollout.samples[1]["failure"]


def test_failed_episodes_are_counted_and_end_a_run_in_which_most_fail():
    class Hanging:
        def step(self, reply):
            time.sleep(60)

    module, history = tiny.module("GRPO", environment=Hanging, tool_timeout=0.01, **SMALL), tiny.History()
    with pytest.raises(UsageError, match="(?s)Most episodes have failed for 3 steps.*TimeoutError.*Step 3 is saved"):
        tiny.fit(module, steps=9, batch_size=1, callbacks=[history, SafeCheckpoint()])
    assert history["failed"][:2] == [1, 1]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("lag", [0, 1])
def test_sigterm_stops_a_step_that_hangs_and_saves(lag, over, monkeypatch):
    monkeypatch.setattr(calls, "WATCH", 0.2)
    made, closed, stepped = [], [], threading.Event()

    class Hanging:
        def reset(self):
            made.append(self)

        def step(self, reply):
            if made.index(self) == 2:
                stepped.wait(30)
                os.kill(os.getpid(), signal.SIGTERM)
                over.wait()
            return Observation(reward=made.index(self))

        def close(self):
            closed.append(self)

    class Stepped(tiny.History):
        def on_train_batch_end(self, *_):
            stepped.set()

    module = tiny.module("GRPO", environment=Hanging, tool_timeout=None, max_lag=lag, **SMALL)
    with pytest.raises(SystemExit, match="143"):
        tiny.fit(module, steps=9, batch_size=1, callbacks=[Stepped(), SafeCheckpoint()])
    assert torch.load("checkpoints/last.ckpt")["global_step"] == 1
    assert made[3] in closed


@pytest.mark.parametrize("kind", ["serial", "processes"])
@pytest.mark.parametrize("code", ["9**9**9", "while True: pass"])
def test_a_call_that_computes_for_ever_is_stopped(kind, code):
    children = psutil.Process().children()
    (result,) = results(lambda: exec(code), tool_timeout=0.1, plain_calls=kind)
    assert "no result within 0.1 seconds" in result
    assert psutil.Process().children() == children


def test_a_process_that_dies_is_an_error_of_that_call_and_its_programs_end_with_it(tmp_path):
    def die():
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "60"]).pid))
        os._exit(1)

    assert "process ended" in results(die, plain_calls="processes")[0]
    with contextlib.suppress(psutil.NoSuchProcess):
        program = psutil.Process(int((tmp_path / "pid").read_text()))
        assert any(program.status() == psutil.STATUS_ZOMBIE or time.sleep(0.05) for _ in range(100))
    assert results(lambda: 1 / 0, plain_calls="processes") == [str({"error": "ZeroDivisionError: division by zero"})]
    with pytest.raises(UsageError, match="takes `environments`.*get_reward"):
        play(["a"], reward=lambda environments: [0], environment=object, plain_calls="processes")


def test_a_thread_that_spins_ends_the_run_and_names_the_setting(over, monkeypatch):
    monkeypatch.setattr(calls, "WATCH", 0.2)

    class Spinning:
        def step(self, reply):
            while module.global_step and not over.is_set():
                hashlib.sha256(bytes(2**16))  # It leaves Python's lock to the rest of the test.
            return Observation()

    module = tiny.module("GRPO", environment=Spinning, tool_timeout=0.3, plain_calls="threads", **SMALL)
    with pytest.raises(RewardError, match='(?s)still computes.*plain_calls="processes".*Step 1 is saved'):
        tiny.fit(module, steps=3, batch_size=1, callbacks=[SafeCheckpoint()])


def test_a_query_that_no_signal_interrupts_ends_the_run_saved(monkeypatch, capfd):
    connection, codes = sqlite3.connect(":memory:"), []
    monkeypatch.setattr(user_code, "GRACE", 0.1)
    monkeypatch.setattr(stuck.os, "_exit", lambda code: (codes.append(code), connection.interrupt()))

    class Endless:
        def step(self, reply):
            if module.global_step and not codes:
                connection.execute("with recursive n(x) as (select 1 union all select x from n) select count(*) from n")
            if codes:
                raise SystemExit
            return Observation()

    module = tiny.module("GRPO", environment=Endless, tool_timeout=0.2, **SMALL)
    with pytest.raises(RewardError):
        tiny.fit(module, steps=3, batch_size=1, callbacks=[SafeCheckpoint()])
    assert codes == [1] and torch.load("checkpoints/last.ckpt")["global_step"] == 1
    assert 'plain_calls="processes"' in capfd.readouterr().err


def test_an_async_call_that_blocks_the_loop_for_ever_ends_the_run(over, monkeypatch):
    monkeypatch.setattr(user_code, "GRACE", 0.1)

    async def blocking():
        over.wait()

    with pytest.raises(RewardError, match='blocks the event loop.*plain_calls="processes"'):
        results(blocking, tool_timeout=0.1)
    assert results(lambda: "fine") == ["fine"]


def test_a_long_result_is_cut_with_a_note_and_counted():
    rollout = play([CALL, "done"], tools=[as_tool(lambda: "x" * 10**6)], context=2048)
    (sample,) = rollout.samples
    assert (sample["cut_observations"], sample["finished"]) == (1, True)
    assert "x\n[Cut: these are the first " in marked(rollout) and " of 1000000 characters.]" in marked(rollout)
    tight = play([CALL, "done"], tools=[as_tool(lambda: "x" * 10**6)], max_episode_tokens=340)
    assert "first 170 of 1000000 characters.]" in marked(tight) and tight.finished.all()
    note = "\n[Cut: these are the first 5 of 6 characters.]"
    assert [results(lambda n=n: "x" * n, max_observation_tokens=5)[0] for n in (5, 6)] == ["xxxxx", "xxxxx" + note]


def test_calls_stay_within_the_limit_on_open_files_and_running_out_is_not_trained_on(monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 64)
    running, most = set(), []

    async def program():
        running.add(task := asyncio.current_task())
        most.append(len(running))
        await asyncio.sleep(0.01)
        running.remove(task)

    results(program, 12)
    assert max(most) == 4

    def full():
        raise OSError(errno.EMFILE, "Too many open files")

    with pytest.raises(RewardError, match="Lower max_concurrent"):
        results(full)


def test_max_concurrent_bounds_the_environments_that_are_open():
    events = []

    class Sandbox:
        def reset(self):
            events.append(1)

        async def step(self, reply):
            return Observation("?", 1)

        def close(self):
            events.append(-1)

    assert play(["a", "b"], count=10, environment=Sandbox, max_concurrent=3).rewards.tolist() == [2] * 10
    assert (np.cumsum(events).max(), sum(events)) == (3, 0)


@pytest.mark.parametrize("kind", ["serial", "threads", "processes"])
def test_512_episodes_leave_nothing_behind(kind, monkeypatch):
    monkeypatch.setattr(calls, "WATCH", 20)
    monkeypatch.setattr(os, "cpu_count", lambda: 1)

    class Game:
        def step(self, reply):
            return Observation(reward=1)

    play(["a"], environment=Game)  # The event loop stays.
    process = psutil.Process()
    threads, files, children = set(threading.enumerate()), process.num_fds(), process.children()
    assert play(["a"], count=512, environment=Game, plain_calls=kind).rewards.sum() == 512
    assert set(threading.enumerate()) <= threads and process.num_fds() <= files and process.children() == children


def test_calls_on_other_threads_see_the_callers_gpu(monkeypatch):
    current = threading.local()
    current.index = 3
    monkeypatch.setattr(user_code._shared(), "gpu", None)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "index", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(current, "index", index))

    async def tool():
        return torch.cuda.current_device()

    async def judge(completions):
        return [await tool()] * len(completions)

    def plain(completions):
        return [torch.cuda.current_device()] * len(completions)

    assert score([judge, Reward(plain, retries=1)])[0] == [6] * 3
    current.index = 2
    assert results(tool) == results(torch.cuda.current_device, plain_calls="threads") == ["2"]
