"""A server that fails, and where the key goes."""

import copy
import json
import logging
import threading
import time
import traceback
from pathlib import Path

import pytest

from lit_rl import RewardError, UsageError
from lit_rl.rewards import Judge
from tests import tiny
from tests.rewards.judges.server import serving, verdict
from tests.rewards.judges.test_judge import judged

KEY = "made-up-0123456789"


@pytest.mark.parametrize(("status", "tries"), [(429, 3), (500, 3), (503, 3), (408, 3), (400, 1), (401, 1), (404, 1)])
def test_a_status_is_retried_as_it_deserves(server, status, tries):
    server.answer = lambda question: (status, {}, "no")
    with pytest.raises(RewardError, match=f"status {status}"):
        judged(Judge("m", "r", url=server.url, retries=2))
    assert len(server.questions) == tries


def test_it_outlasts_a_rate_limit_a_hang_and_nonsense(server):
    times, over = [], threading.Event()

    def answer(question):
        times.append(time.monotonic())
        if len(times) == 2:
            over.wait(30)
        return {1: (429, {"Retry-After": "0.2"}, ""), 2: verdict(1), 3: "Bananas."}.get(len(times), verdict(5))

    judge = Judge("m", "r", url=server.url, request={"seed": 1, "max_completion_tokens": None})
    judged(judge)  # The client's imports must not count against the time-out.
    server.answer, judge.timeout = answer, 0.5
    assert judged(judge)[0] == [1]
    over.set()
    assert times[1] - times[0] >= 0.2
    assert "could not be read" in server.questions[-1]
    assert (server.bodies[-1]["temperature"], server.bodies[-1]["seed"]) == (1, 1)
    assert "max_completion_tokens" not in server.bodies[-1]


def test_a_server_that_has_stopped(server):
    with serving() as stopped:
        judge = Judge("m", "r", url=stopped.url, retries=1)
    with pytest.raises(RewardError, match="(?s)cannot be reached.*tried 2 times"):
        judged(judge)


def test_only_the_named_key_is_sent_and_only_to_the_url(server, monkeypatch):
    with serving() as other:
        for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
            monkeypatch.setenv(f"OPENAI_{name}", "ambient")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Secret: ambient\nAuthorization: Bearer ambient\nHost: ambient")
        for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url.removesuffix("/v1"))
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("JUDGE_KEY", KEY + "\n")
        judged(Judge("m", "r", url=server.url))
        judged(judge := Judge("m", "r", url=server.url, key_variable="JUDGE_KEY"))
        assert [headers.get("Authorization") for headers in server.headers] == [None, f"Bearer {KEY}"]
        assert "ambient" not in str(server.headers)
        server.answer = lambda question: (307, {"Location": f"{other.url}/chat/completions"}, "")
        with pytest.raises(RewardError, match="Redirects are not followed"):
            judged(copy.deepcopy(judge))
        assert not other.headers


def test_a_key_in_the_wrong_place_is_refused_and_not_repeated(server):
    host = server.url.removeprefix("http://")
    for settings in ({"key_variable": KEY}, {"url": f"http://me:{KEY}@{host}"}, {"url": f"{server.url}?key={KEY}"}):
        with pytest.raises(UsageError, match="key_variable") as caught:
            Judge("m", "r", **{"url": server.url} | settings)
        assert KEY not in str(caught.value)


def test_a_server_that_repeats_the_key_does_not_get_it_into_an_error(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    server.answer = lambda question: (401, {}, f"{KEY} is wrong")
    with pytest.raises(RewardError, match="<key> is wrong Check key_variable") as caught:
        judged(Judge("m", "r", url=server.url, key_variable="JUDGE_KEY"))
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_a_run_logs_reasons_and_stores_no_key_and_stops_when_its_judge_does(server, cli, saved, monkeypatch, caplog):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    caplog.set_level(logging.DEBUG, "openai")
    server.answer = lambda q: verdict("yes", reason=f"You sent {KEY}") if len(server.questions) <= 4 else (401, {}, KEY)
    judge = {"model": "m", "rubric": {"Kind?": 2}, "url": server.url, "key_variable": "JUDGE_KEY", "on_error": "skip"}
    Path("rows.txt").write_text("\n".join(tiny.PROMPTS))
    model = {"policy": saved("gpt2"), "group_size": 2, "sampling": {"max_new_tokens": 3}}
    model["reward"] = [{"class_path": "Judge", "init_args": judge}]
    config = {"model": {"class_path": "GRPO", "init_args": model}, "data": {"train": "rows.txt", "batch_size": 1}}
    Path("c.yaml").write_text(json.dumps(config | {"trainer": {"max_steps": 9, "default_root_dir": "run"}}))
    output = cli("fit", "--config", "c.yaml", fails=True)
    assert "judge has failed on most samples for 3 steps" in output
    assert "Step 5 is saved" in output
    files = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert all(text in files for text in (b"JUDGE_KEY", b"You sent <key>", b"train/reward/judge/criterion_1"))
    assert KEY not in files.decode("latin1") + output + caplog.text
