"""Training on only part of what was sampled."""

import warnings

import pytest
import torch
from torch.testing import assert_close

from lit_rl import GRPO, PPO, Sampling, UsageError
from lit_rl.callbacks import HealthMonitor
from lit_rl.datamodules import TextDataModule
from tests import tiny

ROWS = [{"prompt": f"row {i}", "flat": i % 10 > 0} for i in range(100)]


def first_of_group(flat):
    """In a group of two that is not flat, the first sample earns 1."""
    return [float(not is_flat and i % 2 == 0) for i, is_flat in enumerate(flat)]


def small(algorithm="GRPO", **settings):
    defaults = {"reward": first_of_group, "group_size": 2, "sampling": Sampling(3), "optimizer": tiny.sgd(0.05)}
    return tiny.module(algorithm, **defaults | settings)


def test_rows_that_are_mostly_flat_still_fill_the_batch():
    trained = []

    class Seeing(GRPO):
        def advantages(self, rollout):
            trained.append([sample["columns"]["flat"] for sample in rollout.samples])
            return super().advantages(rollout)

    history = tiny.fit(small(Seeing, dynamic_sampling=25), ROWS, steps=2)
    assert trained == [[False] * 8] * 2
    for metrics, samples in zip(history.metrics, history.samples, strict=True):
        useful = sum(not sample["columns"]["flat"] for sample in samples)
        assert len({sample["row"] for sample in samples}) == len(samples) / 2 > 4
        assert metrics["train/reward"] == pytest.approx(useful / 2 / len(samples))
        assert metrics["train/flat_groups"] == pytest.approx(1 - useful / len(samples))
        assert (metrics["train/trained"], metrics["train/trained_flat_groups"]) == (8 / len(samples), 0)


def test_the_gradient_is_that_of_the_groups_that_were_kept():
    kept = []

    class Seeing(GRPO):
        def advantages(self, rollout):
            kept.append(rollout)
            return super().advantages(rollout)

    module, plain = small(Seeing, dynamic_sampling=25), tiny.model("gpt2")
    tiny.fit(module, ROWS, accelerator="cpu")
    signs = [1, -1] * 4
    loss = -sum(
        s * 0.5**0.5 * tiny.plain_log_probs(plain, *row).mean()
        for s, row in zip(signs, tiny.unpadded(kept[0]), strict=True)
    )
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss / 8, list(plain.parameters()))])
    assert_close(tiny.weights(module), tiny.weights(plain) - 0.05 * gradient, atol=1e-5, rtol=1e-3)


def test_a_run_whose_groups_all_stay_flat_goes_on_and_says_so():
    with pytest.warns(UserWarning, match="rewards do not vary"):
        history = tiny.fit(small(dynamic_sampling=2), ROWS[1:10], steps=2, callbacks=[HealthMonitor(window=1)])
    assert [len(samples) for samples in history.samples] == [24, 24]
    assert history["updates"] == [1, 1]


@pytest.mark.parametrize("cls", [GRPO, PPO])
def test_filtering_in_rollout_logs_all_that_was_sampled_and_may_leave_nothing(cls):
    class Filtering(cls):
        def rollout(self, prompts):
            rollout = super().rollout(prompts)
            return rollout.select((rollout.rewards.view(-1, 2).std(1) > 0).repeat_interleave(2))

    module, data = small(Filtering, update_epochs=1), TextDataModule(ROWS, batch_size=5, shuffle=False)
    history = tiny.fit(module, data, steps=3)
    assert history["reward"] == pytest.approx([0.1, 0, 0.1])
    assert history["flat_groups"] == pytest.approx([0.8, 1, 0.8])
    assert history["updates"] == [1, 0, 1]


def test_settings_that_can_have_no_effect():
    with pytest.warns(UserWarning, match="clip_high and ratio can have no effect, because a rollout has one update"):
        small(clip_high=0.28, ratio="sequence")
    with pytest.warns(UserWarning, match="kl_estimator can have no effect"):
        small(kl_coef=0, kl_estimator="k3")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no effect")
        small(clip_high=0.28, updates_per_epoch=2)
    with pytest.raises(UsageError, match="Raise group_size"):
        small("REINFORCE", group_size=1, dynamic_sampling=True)
