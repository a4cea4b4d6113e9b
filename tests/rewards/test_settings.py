"""`per_group`, `max_concurrent` and `on_error`."""

import asyncio
import math
import threading

import pytest

from lit_rl import RewardError, Sampling, UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.rewards import Reward
from tests import tiny
from tests.rewards.test_protocol import score
from tests.rollouts import games

pytestmark = pytest.mark.filterwarnings("ignore:The reward .* failed on some")


@pytest.mark.parametrize("settings", [{}, games.EPISODES])
def test_each_call_gets_one_prompts_samples_even_where_two_rows_are_alike(settings):
    calls = []

    def reward(prompts):
        calls.append((len(prompts), len(set(prompts)), threading.current_thread() is caller))
        return list(range(len(prompts)))

    caller, rows = threading.current_thread(), ["a", "a", "b"]
    grouped = Reward(Reward(reward, per_group=True), weight=2)
    module = tiny.module("GRPO", reward=grouped, group_size=3, eval_samples=2, **settings)
    data = TextDataModule(rows, rows, batch_size=3)
    history = tiny.fit(module, data)
    assert [sample["rewards"]["reward"] for sample in history.samples[0]] == [0, 1, 2] * 3
    tiny.trainer().predict(module, data)
    assert calls == [(3, 1, True)] * 3 + [(2, 1, True)] * 6


def test_a_groups_prefixes_of_one_length_are_a_group():
    calls = []

    def reward(prompts, completion_ids):
        calls.append((len(prompts), len(set(prompts)), len(set(map(len, completion_ids)))))
        return [0] * len(prompts)

    settings = {"group_size": 2, "prefix_stride": 2, "sampling": Sampling(6, min_new_tokens=6)}
    tiny.module("RLOO", reward=Reward(reward, per_group=True), **settings).rollout(["a", "b"])
    assert calls == [(2, 1, 1)] * 6


@pytest.mark.parametrize(("limit", "expected"), [(None, 16), (3, 3)])
def test_the_most_calls_at_once(limit, expected):
    under_way, seen = set(), []

    async def reward(completions):
        under_way.add(completions[0])
        await asyncio.sleep(0.3 if len(under_way) < expected and not seen else 0.02)
        seen.append(len(under_way))
        under_way.remove(completions[0])
        return [int(completions[0])]

    totals, _ = score(Reward(reward, per_call=1, max_concurrent=limit), [str(n) for n in range(40)])
    assert (totals, max(seen)) == (list(range(40)), expected)


def raises(completions):
    return [1 / (text != "y") for text in completions]


async def raises_later(completions):
    return raises(completions)


@pytest.mark.parametrize(
    ("function", "settings", "expected"),
    [
        (raises, {}, [None] * 3),
        (raises, {"per_group": True}, [1, None, 1]),
        (raises_later, {"per_call": 1, "retries": 1}, [1, None, 1]),
        (lambda completions: [1, math.nan, 1], {}, [1, None, 1]),
        (lambda completions: [1, KeyError("y"), 1], {}, [1, None, 1]),
        (lambda completions: [1], {}, [None] * 3),
    ],
)
def test_on_error(function, settings, expected):
    with pytest.raises(RewardError, match="row 2"):
        score(Reward(function, **settings))
    skipping = Reward(function, on_error="skip", **settings)
    with pytest.warns(UserWarning, match="failed on some samples"):
        assert score(Reward(skipping, "wrapped"))[0] == expected
    with pytest.raises(RewardError):
        score(Reward(skipping, on_error="raise"))


def test_a_run_goes_on_past_a_bad_row_and_counts_it():
    def reward(prompts):
        return [1 / (prompt != "so") for prompt in prompts]

    module = tiny.module("RLOO", reward=Reward(reward, per_group=True, on_error="skip"))
    history = tiny.fit(module, tiny.PROMPTS[:4], steps=4)
    assert history["unscored/reward"] == [0.25] * 4
    [cause] = {sample["figures"]["reward/skipped_because"] for sample in module.samples if sample["prompt"] == "so"}
    assert "ZeroDivisionError" in cause


@pytest.mark.parametrize("algorithm", ["RLOO", "SFT"])
def test_in_evaluation_a_failure_is_not_a_score_of_0(algorithm):
    def charge(prompts):
        return [None if prompt == "a" else -5 / (prompt != "so") for prompt in prompts]

    rewards = [Reward(charge, per_group=True, on_error="skip"), lambda prompts: [1] * len(prompts)]
    module = tiny.module(algorithm, reward=rewards)
    data = TextDataModule(tiny.SCORED, validation=tiny.SCORED[:4])
    [metrics] = tiny.trainer().validate(module, data, verbose=False)
    # The charge is not meant for "a", which keeps the rest of its total. It fails on "so", which has none.
    assert metrics["val/reward"] == pytest.approx((1 - 4 - 4) / 3)


@pytest.mark.parametrize(("steps", "stopped"), [(9, 3), (1, 1)])
def test_a_run_stops_if_most_samples_go_unscored(steps, stopped):
    def reward(prompts):
        return [1 / (prompt == "so") for prompt in prompts]

    failing = Reward(reward, per_group=True, on_error="skip")
    tiny.fit(tiny.module("RLOO", reward=[tiny.vowels, Reward(failing, weight=0)]), tiny.PROMPTS[:4], min(steps, 3))
    with pytest.raises(UsageError, match=f"(?s)failed on most samples for {stopped} steps.*ZeroDivisionError"):
        tiny.fit(tiny.module("RLOO", reward=[tiny.vowels, failing]), tiny.PROMPTS[:4], steps)


@pytest.mark.parametrize(
    "settings", [{"on_error": "ignore"}, {"max_concurrent": 0}, {"per_group": True, "per_call": 2}]
)
def test_bad_settings(settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        Reward(raises, **settings)
