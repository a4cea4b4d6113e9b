import copy
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import lit_rl
from lit_rl import OnlineDPO, Sampling, UsageError
from lit_rl.callbacks import HealthMonitor, SafeCheckpoint
from lit_rl.objectives import best_and_worst, group_advantages
from lit_rl.training.gathering import GlobalRollout
from lit_rl.training.updates import PLACE, updates_of
from tests import tiny
from tests.engines.conftest import serve, short_trials  # noqa: F401
from tests.rollouts.games import EPISODES

BETA, LR = 0.5, 0.05
RAGGED = {"sampling": Sampling(4, temperature=0.7, stop=list(range(4, 14)))}
# For groups of four: all different, ties at both ends, flat, the best and the worst beside unscored ones, one scored.
REWARDS = [1, 3, 0, 2, 0, 5, 5, 0, 2, 2, 2, 2, None, -1, None, -2, None, 7, None, None]
PAIRS = [[1, 2], [5, 4], [13, 15]]


class Recording(OnlineDPO):
    """Keeps each rollout, and which of its rows each update had."""

    def rollout(self, prompts):
        vars(self).setdefault("seen", []).append((rollout := super().rollout(prompts), []))
        return rollout

    def forward_pass(self, rows, update):
        updates = self.seen[-1][1]
        if not updates or updates[-1][0] is not update:
            updates.append((update, []))
        updates[-1][1].extend(rows.extras[PLACE].view(-1, 2).tolist())
        return super().forward_pass(rows, update)


def fixed(completions):
    return REWARDS[: len(completions)]


def summed(model, rollout, row):
    """The log-prob of one row's actions, from transformers alone."""
    present = rollout.present[row]
    ids, actions = rollout.completion_ids[row, present].tolist(), rollout.mask[row, present]
    return tiny.plain_log_probs(model, rollout.prompt_lists()[row], ids, 0.7)[actions].sum()


def follow(module, steps=2, reference=None):
    """Train it, and check its weights and losses against a naive loop over the same samples."""
    model = copy.deepcopy(module.policy.model)
    reference, optimizer = reference or copy.deepcopy(model), tiny.sgd(LR)(model.parameters())
    history, losses = tiny.fit(module, tiny.PROMPTS[:5], steps=steps, batch_size=5), []
    for rollout, updates in module.seen:
        own = []
        for _, pairs in updates:
            rows = [row for pair in pairs for row in pair]
            gains = torch.stack([summed(model, rollout, i) - summed(reference, rollout, i).detach() for i in rows])
            own.append(-F.logsigmoid(BETA * (gains[0::2] - gains[1::2])).mean())
            optimizer.zero_grad()
            own[-1].backward()
            optimizer.step()
        losses.append(float(sum(own).detach()) / len(own))
    assert history["loss"] == pytest.approx(losses, abs=1e-4) and min(history["grad_norm"]) > 0
    assert_close(tiny.weights(module), tiny.weights(model), atol=3e-5, rtol=1e-3)
    return history


def recording(**settings):
    return tiny.module(Recording, **{"reward": fixed, "beta": BETA, "optimizer": tiny.sgd(LR)} | RAGGED | settings)


def test_which_samples_make_the_pairs():
    rewards, scored = torch.tensor([x or 0.0 for x in REWARDS]), torch.tensor([x is not None for x in REWARDS])
    assert best_and_worst(group_advantages(rewards, scored, 4), 4).tolist() == PAIRS


@pytest.mark.parametrize(("family", "size"), [("gpt2", None), ("t5", 3)])
def test_it_starts_at_ln_2_and_follows_a_naive_loop(family, size):
    history = follow(module := recording(family=family, micro_batch_size=size))
    assert history["loss"][0] == pytest.approx(math.log(2), abs=1e-5) and history["accuracy"][0] == 0.5
    assert history["flat_groups"] == [0.4, 0.4]
    assert all(sorted(pairs) == PAIRS for _, ((_, pairs),) in module.seen)


@pytest.mark.parametrize(("per_epoch", "sizes"), [(2, [1, 2]), (20, [1, 1, 1])])
def test_later_updates_have_whole_pairs_and_the_same_reference(per_epoch, sizes):
    follow(module := recording(update_epochs=2, updates_per_epoch=per_epoch, micro_batch_size=1))
    for _, updates in module.seen:
        for epoch in (updates[: len(sizes)], updates[len(sizes) :]):
            assert sorted(len(pairs) for _, pairs in epoch) == sizes
            assert sorted(pair for _, pairs in epoch for pair in pairs) == PAIRS


def test_another_reference():
    other = tiny.model("llama", seed=1)
    follow(recording(reference=other), reference=other)


@pytest.mark.parametrize("served", [False, True])
def test_lag_changes_the_samples_and_not_their_loss(serve, served):  # noqa: F811
    engine = lit_rl.VLLM(serve().url) if served else None
    history = follow(recording(engine=engine, max_lag=1, updates_per_epoch=2))
    assert history["lag"] == [0, 1] and history["sampler_gap"][1] > 1e-3


def test_in_episodes_only_the_policys_tokens_count():
    history = follow(recording(reward=None, **EPISODES), steps=1)
    assert history["turns"][0] > 1


def test_each_rank_trains_its_own_share_of_the_same_updates():
    whole = recording().rollout(tiny.PROMPTS[:5])

    def places(is_local):
        rollouts = GlobalRollout(whole, whole.select(is_local), is_local, [])
        updates = list(updates_of(rollouts, whole.kl, 2, 2, [0], torch.tensor(PAIRS)))
        for rows in filter(None, (update.rows for update in updates)):
            assert torch.equal(rows.completion_ids, whole.completion_ids[rows.extras[PLACE]])
        return [(u.sequences, u.rows.extras[PLACE].tolist() if u.rows else []) for u in updates]

    first = torch.arange(len(whole)) < 8
    for (count, together), (own, left), (other, right) in zip(*map(places, (first | True, first, ~first)), strict=True):
        assert together == left + right and count == own == other == len(together)


def test_a_step_without_a_pair_changes_nothing():
    module = tiny.module("OnlineDPO", reward=lambda completions: [1.0] * len(completions), lr=0.1)
    before = tiny.weights(module)
    assert tiny.fit(module, steps=2)["updates"] == [0, 0]
    assert torch.equal(tiny.weights(module), before)


def test_dynamic_sampling_fills_a_step_with_pairs():
    def reward(prompts):
        return [place * (" " in prompt) for place, prompt in enumerate(prompts)]

    class Counting(OnlineDPO):
        def loss(self, batch):
            assert batch.total_sequences == 4
            return super().loss(batch)

    history = tiny.fit(tiny.module(Counting, reward=reward, dynamic_sampling=True), steps=3, batch_size=2)
    assert history["updates"] == [1, 1, 1] and max(history["flat_groups"]) > 0


def test_only_pairs_are_kept_whole_in_a_micro_batch():
    module = tiny.module("OnlineDPO", micro_batch_size=1)
    assert set(map(len, module.micro_batches(module.rollout(["a"])))) == {1}


def test_settings_that_do_not_apply():
    for name in ("kl_coef", "kl_target"):
        with pytest.raises(UsageError, match=f"`{name}` cannot be set. In OnlineDPO, set `beta`"):
            tiny.module("OnlineDPO", **{name: 0.3})
    with pytest.warns(UserWarning, match="clip can have no effect, because DPO's loss"):
        tiny.module("OnlineDPO", clip=0.1, update_epochs=2)
    with pytest.raises(UsageError, match="needs a `reward`"):
        tiny.fit(tiny.module("OnlineDPO", reward=None))
    with pytest.warns(UserWarning, match="KL has run away.*Raise beta, or lower lr"):
        tiny.fit(tiny.module("OnlineDPO", lr=0.1), steps=4, callbacks=[HealthMonitor(window=1, max_kl=1e-3)])


def test_a_subclass_that_is_gone_loads_as_online_dpo():
    tiny.fit(tiny.module(type("Gone", (OnlineDPO,), {}), beta=0.3), callbacks=[SafeCheckpoint()])
    assert type(loaded := lit_rl.load(".")) is OnlineDPO and loaded.beta == 0.3


def test_the_command_line_resumes_to_the_same_weights(cli, saved):
    Path("prompts.txt").write_text("\n".join(tiny.PROMPTS))
    fit = ["fit", "--model=OnlineDPO", f"--model.policy={saved('gpt2')}", "--model.reward=tests.tiny.vowels"]
    fit += ["--data.train=prompts.txt", "--model.sampling.max_new_tokens=4", "--model.lr=0.01"]
    assert "kl_coef" not in cli(*fit, "--print_config")
    cli(*fit, "--trainer.max_steps=2", "--trainer.default_root_dir=whole")
    cli(*fit, "--trainer.max_steps=1", "--trainer.default_root_dir=parts")
    cli("fit", "--ckpt_path=parts", "--trainer.max_steps=2")
    assert torch.equal(*(tiny.weights(lit_rl.load(f"{run}/export")) for run in ("whole", "parts")))
