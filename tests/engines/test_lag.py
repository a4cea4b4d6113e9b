"""Rollouts that are collected ahead, and the correction for a sampler that differs from the policy."""

import copy
import itertools
import math
import os
import signal
import threading
from pathlib import Path

import lightning as L
import pytest
import torch

import lit_rl
from lit_rl import Engine, RewardError, Sampling
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.rollouts import Reply
from tests import tiny

SMALL = {"group_size": 2, "lr": 0.02, "sampling": Sampling(max_new_tokens=2, temperature=0.7)}


class Recording(lit_rl.GRPO):
    """Keeps each rollout, with the model as it was at that step."""

    def rollout(self, prompts):
        rollout = super().rollout(prompts)
        vars(self).setdefault("seen", []).append((copy.deepcopy(self.policy.model), rollout))
        return rollout


def never_flat(completions):
    return list(range(len(completions)))


def sampled_by(model, rollout, log_probs):
    with torch.no_grad():
        plain = torch.cat([tiny.plain_log_probs(model, *row, 0.7) for row in tiny.unpadded(rollout)])
    return torch.allclose(plain, log_probs[rollout.mask], atol=1e-5)


@pytest.mark.parametrize(("served", "lora"), [(False, {"r": 2}), (True, None)])
def test_a_rollout_comes_from_the_weights_of_max_lag_steps_before(serve, served, lora):
    engine = lit_rl.VLLM(serve().url) if served else None
    module = tiny.module(Recording, reward=never_flat, max_lag=2, engine=engine, lora=lora, **SMALL)
    history = tiny.fit(module, steps=4, batch_size=1)
    models = [model for model, _ in module.seen]
    for step, (model, rollout) in enumerate(module.seen):
        makers = [i for i, m in enumerate(models) if sampled_by(m, rollout, rollout.extras["sampler_log_probs"])]
        assert makers == [max(step - 2, 0)] and sampled_by(model, rollout, rollout.old_log_probs)
    assert history["lag"] == [0, 1, 2, 2] and min(history["sampler_gap"][1:]) > 1e-3


def test_the_next_rollout_is_collected_during_this_update_and_none_after_the_last():
    scored = threading.Semaphore(0)

    def reward(completions):
        scored.release()
        return tiny.vowels(completions)

    class Waiting(L.Callback):
        def on_before_optimizer_step(self, trainer, *_):
            for _ in range([2, 1, 0][trainer.global_step]):
                assert scored.acquire(timeout=60)

    tiny.fit(tiny.module("GRPO", reward=reward, max_lag=1, **SMALL), steps=3, callbacks=[Waiting()])
    assert not scored.acquire(blocking=False)


def test_a_resume_after_a_failure_neither_loses_nor_repeats_a_prompt():
    def prompts(history):
        return [[sample["prompt"] for sample in samples] for samples in history.samples]

    calls, before = itertools.count(), tiny.History()
    failing = tiny.module(
        "GRPO", reward=lambda completions: tiny.vowels(completions * (next(calls) < 2)), max_lag=2, **SMALL
    )
    with pytest.raises(RewardError, match="Step 2 is saved"):
        tiny.fit(failing, steps=5, batch_size=3, callbacks=[before, SafeCheckpoint()])
    (path,) = Path().rglob("last.ckpt")
    after = tiny.fit(tiny.module("GRPO", max_lag=2, **SMALL), steps=5, batch_size=3, ckpt_path=path)
    plain = tiny.fit(tiny.module("GRPO", **SMALL), steps=5, batch_size=3)
    assert prompts(before) + prompts(after) == prompts(plain) and after["lag"] == [0, 1, 2]
    assert "lag" not in " ".join(plain.metrics[0]) and "log_probs" not in " ".join(plain.metrics[0])
    assert [sample["response"] for sample in before.samples[0]] == [sample["response"] for sample in plain.samples[0]]


def test_further_rollouts_within_a_step_have_the_current_weights(serve):
    def rare(completions):
        return [float(text[:1] in "abcdefgh") for text in completions]

    engine = lit_rl.VLLM(serve().url)
    module = tiny.module(Recording, reward=rare, dynamic_sampling=2, max_lag=1, engine=engine, **SMALL)
    tiny.fit(module, steps=3, batch_size=2)
    current = [(model, rollout) for model, rollout in module.seen if not rollout.extras["lag"].any()]
    assert len(module.seen) - len(current) == 2 and not module.seen[-1][1].extras["lag"].any()
    assert all(sampled_by(model, rollout, rollout.extras["sampler_log_probs"]) for model, rollout in current)


def test_episodes_that_were_collected_under_other_settings_are_not_used():
    class Shortening(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.sampling = module.sampling.changed(max_new_tokens=1)

    with pytest.warns(UserWarning, match="collected again"):
        history = tiny.fit(tiny.module("GRPO", max_lag=1, **SMALL), steps=3, callbacks=[Shortening()])
    assert history["lag"] == [0, 0, 1] and {sample["length"] for sample in history.samples[1]} == {1}


def test_an_environment_that_samples_from_the_training_policy_is_refused_and_does_not_hang():
    class Opponent:
        def step(self, reply):
            return lit_rl.Observation(module.generate([reply + "?"])[0])

    module = tiny.module("GRPO", environment=Opponent, max_lag=1, **SMALL)
    with pytest.raises(RewardError, match="Set max_lag to 0"):
        tiny.fit(module, batch_size=1)


def test_a_callback_may_copy_the_module_during_a_fit():
    class Snapshot(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.copy = copy.deepcopy(module)

    module, snapshot = tiny.module("GRPO", max_lag=1, **SMALL), Snapshot()
    tiny.fit(module, callbacks=[snapshot])
    assert snapshot.copy.generate(["a"], temperature=0) == module.generate(["a"], temperature=0)


class Enumerating(Engine):
    """Deals out every response exactly as often as `counts` says, which makes a batch's mean an expectation."""

    tolerance = math.inf

    def __init__(self, counts):
        total = sum(counts.values())

        def share(start):
            return sum(count for ids, count in counts.items() if ids[: len(start)] == start) / total

        log_probs = {ids: [math.log(share(ids[: i + 1]) / share(ids[:i])) for i in range(len(ids))] for ids in counts}
        self.replies = iter([(list(ids), log_probs[ids]) for ids, count in counts.items() for _ in range(count)])

    def load(self, weights):
        pass

    def generate(self, request):
        return Reply(*next(self.replies), finished=False, version=request.weights.version)


class NoBaseline(lit_rl.REINFORCE):
    def advantages(self, rollout):
        return rollout.rewards


REWARDS, KL_COEF, TEMPERATURE = torch.tensor([1.0, -0.5, 0.25]), 0.3, 0.7


def three_tokens(seed=0):
    return tiny.model("gpt2", seed, vocab_size=3, eos_token_id=None, bos_token_id=None, initializer_range=0.06)


def corrected_gradient(counts, cap):
    """Of a policy that has moved from its reference. The reward is that of the last token."""
    module = NoBaseline(
        three_tokens(1),
        lambda completion_ids: [float(REWARDS[ids[-1]]) for ids in completion_ids],
        tokenizer=tiny.letters(3),
        sampling=Sampling(max_new_tokens=len(next(iter(counts))), temperature=TEMPERATURE),
        group_size=sum(counts.values()),
        kl_coef=KL_COEF,
        optimizer=tiny.sgd(1.0),
        engine=Enumerating(counts),
        importance_cap=cap,
    )
    module.keep_reference()
    module.policy.model.load_state_dict(three_tokens().state_dict())
    before = tiny.weights(module)
    history = tiny.fit(module, ["a"], batch_size=1)
    return tiny.weights(module) - before, history


def gradient_of(value, model):
    return torch.cat([part.flatten() for part in torch.autograd.grad(value, list(model.parameters()))])


def log_probs_of(model, responses):
    return torch.stack([tiny.plain_log_probs(model, [0], list(ids), TEMPERATURE) for ids in responses])


def on_policy_gradient(responses):
    model = three_tokens()
    ours, theirs = log_probs_of(model, responses).sum(1), log_probs_of(three_tokens(1), responses).sum(1)
    rewards = REWARDS[[ids[-1] for ids in responses]]
    return gradient_of((ours.exp() * (rewards - KL_COEF * (ours - theirs))).sum(), model)


ONE_TOKEN = {(0,): 1, (1,): 2, (2,): 9}


def test_the_corrected_gradient_of_one_token_is_the_on_policy_gradient():
    gradient, history = corrected_gradient(ONE_TOKEN, cap=100)
    torch.testing.assert_close(gradient, on_policy_gradient(ONE_TOKEN), atol=1e-5, rtol=1e-4)
    assert history["capped"] == [0] and history["sampler_gap"][0] > 0.5


@pytest.mark.parametrize(
    ("counts", "cap"), [(ONE_TOKEN, 1.5), ({(a, b): (1 + 2 * a) * (3 - b) for a in range(3) for b in range(3)}, 100)]
)
def test_elsewhere_its_bias_is_the_one_that_the_docs_state(counts, cap):
    """Each token counts with min(policy, cap · sampler), and all that comes before and after it follows the sampler."""
    model, reference, total, objective = three_tokens(), three_tokens(1), sum(counts.values()), 0
    sampler = Enumerating(counts).replies
    capped = []
    for ids, theirs in sampler:
        log_p, log_r = ((tiny.plain_logits(m, [0], ids) / TEMPERATURE).log_softmax(1) for m in (model, reference))
        kl, chosen = (log_p.exp() * (log_p - log_r)).sum(1), log_p[range(len(ids)), ids]
        ratios = (chosen - torch.tensor(theirs)).exp().detach()
        later = (kl.sum() - kl.cumsum(0)).detach()
        terms = (REWARDS[ids[-1]] - KL_COEF * later) * chosen - KL_COEF * kl
        objective += (ratios.clamp(max=cap) * terms).sum() / total
        capped += (ratios > cap).tolist()
    gradient, history = corrected_gradient(counts, cap)
    torch.testing.assert_close(gradient, gradient_of(objective, model), atol=1e-5, rtol=1e-4)
    assert history["capped"] == [pytest.approx(sum(capped) / len(capped))]
    assert not torch.allclose(gradient, on_policy_gradient(counts), atol=1e-3)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("lag", [0, 1])
def test_sigterm_while_a_server_is_down(serve, lag):
    class Outage(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1:
                server.stop()
                threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGTERM)).start()

    server, history = serve(), tiny.History()
    module = tiny.module("GRPO", engine=lit_rl.VLLM(server.url, retries=1000), max_lag=lag, **SMALL)
    with pytest.raises(SystemExit, match="143"):
        tiny.fit(module, steps=9, batch_size=2, callbacks=[history, Outage(), SafeCheckpoint()])
    assert torch.load("checkpoints/last.ckpt")["global_step"] == len(history.metrics) <= 1 + lag
