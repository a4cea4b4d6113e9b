import itertools
import random
from statistics import fmean

import lightning as L
import pytest

import lit_rl
from lit_rl import UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.rewards import Constant, FinalAnswer, Reward
from lit_rl.training.metrics import pass_at_k
from tests import tiny


def samples(*groups):
    return [{"origin": str(n), "rewards": {"r": reward}} for n, group in enumerate(groups) for reward in group]


def test_one_pass_in_four():
    found = pass_at_k(samples([0, 0.99, 0.7 + 0.2 + 0.1, 0, None], [None] * 5), None)
    assert found == {"pass@1/r": 0.25, "pass@2/r": 0.5, "pass@4/r": 1}
    assert pass_at_k(samples([None]), "r") == {}


class Quarter(FinalAnswer):
    def __call__(self, completions):
        return [1, 0, 0, 0]


QUARTER = Reward(lambda completions: [1, 0, 0, 0], "correct")


@pytest.mark.parametrize(
    ("reward", "pass_by", "headline"),
    [
        ([QUARTER, Constant(1)], None, None),
        ([QUARTER, Constant(-0.03)], "correct", 0.25),
        ([Constant(1), Reward(Quarter(), weight=0.5)], None, 0.25),
        ([Constant(1), Quarter()], "constant", 1),
        ([Reward(QUARTER, weight=0), Constant(1)], None, None),
        ([QUARTER], None, 0.25),
    ],
)
def test_another_reward_does_not_decide_what_is_right(reward, pass_by, headline):
    module = tiny.module("RLOO", reward=reward, pass_by=pass_by, eval_samples=4)
    (found,) = tiny.trainer().validate(module, TextDataModule(validation=[{"prompt": "a", "answer": 1}]), verbose=False)
    assert (found["val/pass@1/correct"], found.get("val/pass@1")) == (0.25, headline)


def test_pass_by_must_name_a_reward():
    with pytest.raises(UsageError, match="pass_by is 'right'. Choose one of 'vowels'"):
        tiny.fit(tiny.module("RLOO", pass_by="right"))


@pytest.mark.parametrize("algorithm", ["GRPO", "REINFORCE"])
def test_a_missing_verdict_is_no_penalty(algorithm):
    class Keeping(getattr(lit_rl, algorithm)):
        def token_advantages(self, advantages, rollout):
            self.found = advantages.flatten().tolist()
            return advantages

    size = 4 if algorithm == "GRPO" else 1
    module = tiny.module(Keeping, reward=[lambda completions: [1, None, 1, 1], Constant(1)], group_size=size)
    tiny.fit(module, batch_size=4 // size)
    assert module.found == [0] * 4


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    generator = random.Random(0)
    groups = [generator.choices([0, 2], [3, 1], k=7) for _ in range(9)]
    shares = {k: fmean(any(s) for group in groups for s in itertools.combinations(group, k)) for k in (1, 2, 4)}
    assert pass_at_k(samples(*groups), None) == pytest.approx({f"pass@{k}/r": share for k, share in shares.items()})


def test_a_callback_sees_the_evaluation_that_is_ending():
    seen = []

    class Look(L.Callback):
        def on_validation_epoch_end(self, trainer, module):
            seen.append([(sample["prompt"], sample.get("source")) for sample in module.samples[::4]])

        on_test_epoch_end = on_validation_epoch_end

    module = tiny.module("REINFORCE", reward=lambda completions: [1, 0, 0, 0][: len(completions)], eval_samples=4)
    data = TextDataModule(["a"], {"one": ["b", "c"], "two": ["d"]}, ["e"], batch_size=1)
    tiny.fit(module, data, steps=2, callbacks=[Look()])
    assert [module.latest_metrics[f"val/two/pass@{k}"] for k in (1, 2, 4)] == [0.25, 0.5, 1]
    tiny.trainer(callbacks=[Look()]).test(module, data, verbose=False)
    assert seen == [[("b", "one"), ("c", "one"), ("d", "two")]] * 2 + [[("e", None)]]


def test_what_peers_rewards_log_reaches_the_metrics_and_the_samples():
    def trl(completions, trainer_state, log_metric, log_extra):
        log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
        log_extra("parsed", [text.upper() for text in completions])
        return [0, 1]

    def verl(completions):
        return [{"score": 1, "acc": True, "pred": "7"}, {"score": 3, "acc": False}]

    history = tiny.fit(tiny.module("RLOO", reward=[trl, verl], group_size=2), steps=2, batch_size=1)
    assert history["reward/trl/progress"] == [0, 0.5]
    assert (history["reward"], history["reward/verl/acc"]) == ([2.5] * 2, [0.5] * 2)
    first = history.samples[0][0]
    assert (first["figures"]["trl/parsed"], first["figures"]["verl/pred"]) == (first["response"].upper(), "7")


def test_a_validation_that_was_cut_short_leaves_nothing_behind():
    def reward(prompts):
        return [1 / len(prompt.strip("b")) for prompt in prompts]

    module = tiny.module("RLOO", reward=reward)
    with pytest.raises(lit_rl.RewardError):
        tiny.trainer().validate(module, TextDataModule(validation=["a", "b"], batch_size=1))
    assert tiny.trainer().validate(module, TextDataModule(validation=["aa"]), verbose=False)[0]["val/reward"] == 0.5
