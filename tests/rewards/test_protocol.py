"""How a reward is called, and what it may return."""

import functools
import math

import numpy as np
import pytest
import torch

from lit_rl import RewardError, UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.rewards import FinalAnswer, Reward, UnfinishedPenalty
from lit_rl.rewards.combined import WeightedSum
from tests import tiny


def score(rewards, responses="xyz"):
    origins = [f"row {i + 1}" for i in range(len(responses))]
    return WeightedSum(rewards)(["p"] * len(responses), list(responses), [{}] * len(responses), origins)


def test_weights_judges_and_none():
    totals, parts = score(
        [
            Reward(lambda completions: [1, None, None], "first", 2),
            Reward(lambda completions: [1, 3, None], "second", -1),
            Reward(lambda completions: [9, 9, 9], "judge", 0),
        ]
    )
    assert totals == [1, -3, None]
    assert parts["judge"] == [9, 9, 9]


async def later(completions):
    return [1, 0, 2]


@pytest.mark.parametrize(
    "reward",
    [
        lambda completions: torch.tensor([[1.0], [0.0], [2.0]]),
        lambda completions: np.array([1, 0, 2]),
        lambda completions: [torch.tensor(1.0), np.float32(0), 2],
        lambda completions: (x for x in (True, False, 2)),
        functools.partial(lambda completions, top: [1, 0, top], top=2),
        later,
    ],
)
def test_any_sequence_of_numbers_will_do(reward):
    assert score(reward)[0] == [1, 0, 2]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: [0, math.nan, 0], "returned nan for row 2"),
        (lambda: [0, 1e39, 0], r"returned 1e\+39 for row 2.*within"),
        (lambda: [10**400, 0, 0], "returned 1000.* for row 1"),
        (lambda: [0, 0, "good"], "returned 'good' for row 3"),
        (lambda: [0, 0], r"returned 2 values for 3 completions \(row 1"),
        (lambda: 1.0, "returned a float"),
        (lambda: 1 / 0, "raised ZeroDivisionError.*\n.*row 1"),
    ],
)
def test_a_bad_result_names_the_function_and_the_row(result, message):
    def mine(completions):
        return result()

    with pytest.raises(RewardError, match=f"mine {message}"):
        score(mine)


def test_a_rewards_name_stays_text(capsys):
    module = tiny.module("RLOO", reward=[Reward(tiny.vowels, "x[/oops]"), Reward(tiny.vowels, "[bold]y")])
    (results,) = tiny.trainer().validate(module, TextDataModule(validation=["a"]))
    printed = capsys.readouterr().out
    assert all(name in printed and name in results for name in ("val/reward/x[/oops]", "val/reward/[bold]y"))


def test_an_unscored_response_is_left_out_of_its_group():
    module = tiny.module("GRPO", reward=lambda completions: [-1, -3, None], group_size=3, scale_rewards=False)
    assert module.advantages(module.rollout(["a"])).tolist() == [1, -1, 0]


def test_a_reward_gets_the_rows_own_text_and_columns_once_per_sample():
    calls = []

    def spy(prompts, completions, completion_ids, finished, topic):
        calls.append((prompts, topic))
        assert len(completions) == len(completion_ids) == len(finished) == 4
        return [0, 1, 0, 1]

    rows = [{"prompt": "Ünknown <s> TEXT", "Topic": "x"}, {"prompt": "b"}]
    tiny.fit(tiny.module("RLOO", reward=spy, group_size=2), TextDataModule(rows, shuffle=False, max_prompt_length=3))
    assert calls == [(["Ünknown <s> TEXT"] * 2 + ["b"] * 2, ["x", "x", None, None])]


def test_chat_rows_arrive_as_messages_that_a_reward_cannot_spoil():
    rows = [{"prompt": [{"role": "user", "content": "hi"}]}]

    def meddle(prompts, completions):
        assert prompts[0] == [{"role": "user", "content": "hi"}]
        assert completions[0][0]["role"] == "assistant"
        prompts[0][0]["content"] = "changed"
        return list(range(len(prompts)))

    tiny.fit(tiny.module("RLOO", reward=[meddle, meddle]), rows, steps=2)
    assert rows[0]["prompt"][0]["content"] == "hi"


def test_a_missing_column_is_found_before_any_call():
    with pytest.raises(UsageError, match="needs `answer`"):
        tiny.fit(tiny.module("RLOO", reward=lambda completions, answer: 1 / 0))


def test_a_wrapped_reward_keeps_all_that_the_wrapper_does_not_set():
    inner = FinalAnswer()
    with pytest.raises(UsageError, match="reward correct needs `answer`"):
        tiny.fit(tiny.module("RLOO", reward=Reward(inner, weight=2)))
    twice = Reward(Reward(inner, weight=0, timeout=5), retries=2)
    assert (twice.name, twice.weight, twice.unwrapped) == ("correct", 0, inner)
    assert (twice.retries, twice.timeout, twice.per_call) == (2, 5, None)


def test_a_subclass_around_a_function_is_given_what_its_own_call_takes():
    class Doubled(Reward):
        def __call__(self, completions):
            return [2 * self.function(text) for text in completions]

    assert WeightedSum(Reward(Doubled(len)))(["p"], ["abc"], [{}], ["1"])[0] == [6]
    with pytest.raises(UsageError, match="needs a function"):
        WeightedSum(Reward(Reward()))


def test_the_penalty_for_never_finishing():
    rollout = tiny.module("RLOO", reward=UnfinishedPenalty(weight=0.5), group_size=64).rollout(["a"])
    assert 0 < rollout.finished.sum() < 64
    assert rollout.rewards.tolist() == [0 if done else -0.5 for done in rollout.finished]


def test_trls_rewards_run_unchanged_in_four_bits(saved):
    from trl.rewards import get_soft_overlong_punishment, think_format_reward

    rewards = [think_format_reward, get_soft_overlong_punishment(6, 5)]
    module = tiny.module("GRPO", source=saved("llama"), reward=rewards, lora={"r": 2}, quantize="nf4", group_size=16)
    history = tiny.fit(module, TextDataModule(tiny.PROMPTS, as_chat=True))
    for sample in history.samples[0]:
        assert list(sample["rewards"].values()) == pytest.approx([0, -(sample["length"] - 1) / 5])
    assert history["grad_norm"][0] > 0


def test_a_reward_for_strings_is_told_about_chats():
    module = tiny.module("RLOO", "llama", reward=lambda completions: [len(text.split()) for text in completions])
    with pytest.raises(RewardError, match="each completion is a list of messages"):
        tiny.fit(module, TextDataModule(tiny.PROMPTS, as_chat=True))


def test_a_dict_needs_a_score():
    assert score(lambda completions: [{"score": 1, "acc": True}, {"score": None}, 2])[0] == [1, None, 2]
    with pytest.raises(RewardError, match="row 1. A dict must have the reward under `score`"):
        score(lambda completions: [{"acc": 1}] * 3)


def test_trls_extras_leave_every_keyword_usable_as_a_column():
    def by_row(**columns):
        columns["log_metric"]("step", columns["trainer_state"].global_step)
        return [len(row[0]) for row in zip(columns.pop("completions"), *columns.values(), strict=True)]

    assert score(by_row)[0] == [1, 1, 1]


def test_only_the_try_that_succeeds_logs(monkeypatch):
    monkeypatch.setattr("lit_rl.rewards.calling.FIRST_PAUSE", 0)
    tries, figures = [], [{}, {}]

    def flaky(completions, log_metric):
        tries.append(completions[0])
        log_metric("try", tries.count(completions[0]))
        return [1 / (tries.count(completions[0]) - 1)]

    WeightedSum(Reward(flaky, retries=1, per_call=1))(["p"] * 2, ["x", "y"], [{}] * 2, ["1", "2"], figures)
    assert figures == [{"flaky/try": 2}] * 2
