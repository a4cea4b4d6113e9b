"""Rewards that call services: one event loop, parts side by side, and further tries."""

import asyncio
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

from lit_rl import RewardError, Sampling
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.rewards import Reward, calling
from tests import tiny
from tests.rewards.test_protocol import score


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(calling, "FIRST_PAUSE", 1e-4)


def test_a_semaphore_can_be_shared_by_every_call_even_in_a_notebook():
    gate = asyncio.Semaphore(1)

    async def one(text):
        async with gate:
            await asyncio.sleep(0)
            return len(text)

    async def judge(completions):
        return await asyncio.gather(*map(one, completions))

    async def notebook():
        return score(judge)[0]

    assert score(judge)[0] == score(judge)[0] == asyncio.run(notebook()) == [1, 1, 1]


def test_the_parts_run_side_by_side():
    """Each waits for all of the others, which it could not do if they ran in turn."""
    everyone = threading.Barrier(4, timeout=20)

    def plain(completions):
        everyone.wait()
        return [1] * len(completions)

    async def judge(completions):
        return await asyncio.to_thread(plain, completions)

    assert score([plain, judge, judge, Reward(plain, retries=1)])[0] == [4, 4, 4]


def test_a_plain_reward_stays_on_the_callers_thread_unless_it_has_a_timeout():
    class Judge(Reward):
        def __call__(self, completions):
            return [threading.current_thread() is caller] * len(completions)

    caller = threading.current_thread()
    assert score(Judge())[0] == [1, 1, 1]
    Judge.timeout = 60
    assert score(Judge())[0] == [0, 0, 0]


@pytest.mark.parametrize("kind", ["raises", "hangs", "hangs async"])
def test_retries(kind):
    calls, over = [], threading.Event()

    def plain(completions):
        calls.append(completions.pop())
        if len(calls) < 3:
            over.wait() if kind == "hangs" else 1 / 0
        return [1, 2, 3]

    async def waiting(completions):
        calls.append(completions.pop())
        await asyncio.sleep(99 * (len(calls) < 3))
        return [1, 2, 3]

    judge, timeout = waiting if "async" in kind else plain, 0.25 if "hangs" in kind else None
    assert score(Reward(Reward(judge, retries=2, timeout=timeout), weight=2))[0] == [2, 4, 6]
    assert calls == ["z"] * 3
    calls.clear()
    with pytest.raises(RewardError, match="(?s)(ZeroDivision|within 0.25 seconds).*tried 2 times"):
        score(Reward(judge, retries=1, timeout=timeout))
    over.set()


def test_fifty_steps_outlast_a_judge_that_fails_a_fifth_of_its_requests():
    chance, statuses = random.Random(0), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            statuses.append(status := 503 if chance.random() < 0.2 else 200)
            self.wfile.write(f"HTTP/1.0 {status}\r\n\r\n{self.path[1:]}".encode())

    async def judge(completions):
        reader, writer = await asyncio.open_connection(*server.server_address)
        writer.write(f"GET /{len(completions[0])} HTTP/1.0\r\n\r\n".encode())
        _, status, length = (await reader.read()).split()
        writer.close()
        if status != b"200":
            raise ConnectionError(status)
        return [int(length)]

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        module = tiny.module("RLOO", reward=Reward(judge, retries=12, per_call=1), sampling=Sampling(2), kl_coef=0)
        history = tiny.fit(module, steps=50, batch_size=1)
        server.shutdown()
    assert history["unscored/judge"] == [0] * 50
    assert all(sample["reward"] == len(sample["response"]) for step in history.samples for sample in step)
    assert statuses.count(200) == 200
    assert statuses.count(503) > 25


def test_a_part_that_stops_scoring_is_logged_and_warned_about():
    answers = iter([[1, 1, 1, None], [None] * 4])
    module = tiny.module("RLOO", reward=[tiny.vowels, Reward(lambda completions: next(answers), "judge")])
    history = tiny.fit(module, steps=2, batch_size=1)
    assert (history["unscored/judge"], history["unscored/vowels"]) == ([0.25, 1], [0, 0])


@pytest.mark.parametrize("saver", [SafeCheckpoint, lambda: ModelCheckpoint("checkpoints", save_top_k=0)])
def test_the_last_finished_step_is_saved_before_a_reward_ends_the_run(saver):
    def failing(completions):
        return tiny.vowels(completions) if module.global_step < 3 else 1 / 0

    module, resumed, whole = (tiny.module("REINFORCE", reward=r, lr=1e-2) for r in (failing, *[tiny.vowels] * 2))
    with pytest.raises(RewardError, match="(?s)ZeroDivisionError.*Step 3 is saved in .*last.ckpt"):
        tiny.fit(module, steps=5, callbacks=[saver()])
    assert torch.load("checkpoints/last.ckpt")["global_step"] == 3
    tiny.fit(resumed, steps=5, ckpt_path="checkpoints/last.ckpt")
    tiny.fit(whole, steps=5)
    assert_close(tiny.weights(resumed), tiny.weights(whole), atol=1e-6, rtol=0)
