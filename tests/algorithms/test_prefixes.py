"""Credit for each token, from the scores of a response's beginnings."""

import pytest
import torch
from torch.testing import assert_close

from lit_rl import Sampling, UsageError
from lit_rl.objectives import prefix_advantages
from tests import tiny
from tests.rollouts.games import EPISODES

NONE = torch.nan


def test_worked_values():
    """Pieces of two tokens, and a decay of a half. The returns are (0.375, 0.75, 0.5), (0.5, 0) and (1)."""
    rewards, mask = torch.tensor([0.5, 0, 1]), torch.arange(5) < torch.tensor([[5], [4], [1]])
    scores = torch.tensor([[NONE, 0, NONE, 1, NONE], [NONE, 1, NONE, NONE, NONE], [NONE] * 5])
    # The later pieces have the points (0, 0.75), (1, 0.5) and (1, 0), whose line goes from 0.75 to 0.25.
    expected = [[-0.375, -0.375, 0, 0, 0.25], [-0.1875, -0.1875, -0.25, -0.25, 0], [0.5625, 0, 0, 0, 0]]
    assert_close(prefix_advantages(rewards, scores, mask, 3, 2, 0.5), torch.tensor(expected))


def test_the_reward_sees_each_prefix_as_a_finished_response_with_its_columns():
    seen = []

    def reward(completions, completion_ids, finished, tag):
        seen.append(list(zip(completions, map(len, completion_ids), finished, tag, strict=True)))
        return [None if len(ids) == 4 else len(ids) for ids in completion_ids]

    module = tiny.module("RLOO", reward=reward, group_size=2, prefix_stride=2, sampling=Sampling(7, 7))
    rollout = module.rollout([{"prompt": "a", "tag": "x"}])
    texts = [[module.codec.decode(ids[:end]) for end in (2, 4, 6)] for ids in rollout.completion_ids.tolist()]
    assert seen[1] == [(text, end, True, "x") for row in texts for text, end in zip(row, (2, 4, 6), strict=True)]
    assert rollout.extras["prefix_scores"].tolist() == [[0, 2, 0, 0, 0, 6, 0]] * 2
    assert rollout.extras["has_prefix_score"].sum() == 4
    assert not module.advantages(rollout).isnan().any()


def test_only_the_token_that_earned_the_reward_is_credited():
    def third(completion_ids):
        return [len(ids) > 2 and ids[2] % 2 for ids in completion_ids]

    settings = {"group_size": 64, "prefix_stride": 1, "prefix_decay": 0, "sampling": Sampling(3, 3)}
    module = tiny.module("RLOO", reward=third, **settings)
    rollout = module.rollout(["a"])
    advantages = module.advantages(rollout)
    assert advantages[:, :2].std(0).max() < 1e-6
    assert_close(advantages[:, 2].sign(), rollout.rewards * 2 - 1)


def test_a_stride_beyond_the_responses_is_plain_rloo():
    modules = [tiny.module("RLOO", optimizer=tiny.sgd(), prefix_stride=stride) for stride in (None, 6)]
    for module in modules:
        tiny.fit(module, steps=2)
    assert_close(*map(tiny.weights, modules))


@pytest.mark.parametrize("settings", [{"max_lag": 1}, EPISODES, {"prefix_decay": 2}])
def test_what_it_cannot_do_is_refused(settings):
    with pytest.raises(UsageError, match="prefix_"):
        tiny.module("RLOO", prefix_stride=2, **settings)
