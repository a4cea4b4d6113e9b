"""A missing verdict is no penalty."""

import pytest
import torch

from lit_rl import Observation
from lit_rl.rewards import Constant
from lit_rl.training.gathering import GlobalRollout, with_batch_verdicts
from lit_rl.training.metrics import response_metrics
from tests import tiny
from tests.rollouts.games import play
from tests.rollouts.test_tools import call, repeat, tagged


def judge(completions):
    return [0.7, 0.7, 0.7, None]


@pytest.mark.parametrize("algorithm", ["GRPO", "RLOO", "REINFORCE"])
def test_the_rest_of_the_group_stands_in(algorithm):
    module = tiny.module(algorithm, reward=[judge, Constant(0.1)], group_size=4)
    rollout = module.rollout(["a"])
    assert module.advantages(rollout).tolist() == [0] * 4
    assert rollout.samples[3]["rewards"] == {"judge": None, "constant": 0.1}
    means = response_metrics(rollout.samples)
    assert [means[name] for name in ("reward", "reward/judge", "unscored/judge")] == pytest.approx([0.8, 0.7, 0.25])


def test_the_other_parts_still_count():
    rewards = [lambda completions: [0, 2, None, None], lambda completions: [0, 0, 5, None]]
    assert [sample["reward"] for sample in play(["a"], reward=rewards, count=4).samples] == [0, 2, 6, None]


def test_the_batch_stands_in_for_a_group_of_one_on_every_rank():
    module = tiny.module("REINFORCE", reward=[judge, Constant(0.1)], group_size=1)
    whole, is_local = module.rollout(list("abcd")), torch.tensor([False, False, True, True])
    rollouts = with_batch_verdicts(GlobalRollout(whole, whole.select(is_local), is_local, whole.samples))
    assert module.advantages(rollouts.whole).tolist() == pytest.approx([0] * 4, abs=1e-6)
    assert rollouts.local.rewards.tolist() == pytest.approx([0.8, 0.8])
    assert rollouts.samples[3]["reward"] == 0.1


def test_a_prefix_without_a_verdict():
    def fickle(completions):
        return [None if i % 3 == 1 else 1 for i in range(len(completions))]

    module = tiny.module("RLOO", reward=[fickle, Constant(1)], group_size=4, prefix_stride=1)
    extras = module.rollout(["a"]).extras
    assert extras["prefix_scores"][extras["has_prefix_score"]].unique().tolist() == [2]


def test_an_environments_verdict_may_be_missing_but_stalling_earns_nothing():
    verdicts = iter([1, 1, 1, None])

    class Judged:
        def reset(self):
            self.verdict = next(verdicts, None)

        def step(self, reply):
            return Observation(reward=0.5, done=True)

        def get_reward(self):
            return self.verdict

    assert play(["a"], environment=Judged, count=4).rewards.tolist() == [1.5] * 4
    assert play([tagged(call(text="a"))], environment=Judged, tools=[repeat]).samples[0]["reward"] == 0
