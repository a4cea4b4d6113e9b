"""Episodes run freely: a slow call delays only its own, and no episode's tokens depend on the timing."""

import asyncio
import functools
import random
import threading

import pytest
import torch
from torch.testing import assert_close

from lit_rl import RLOO, Observation, Sampling
from lit_rl.callbacks import SafeCheckpoint
from tests import tiny
from tests.rollouts.games import EPISODES, Ragged


def relay(episodes):
    """Episode i waits, in its turn i, until all later ones have played theirs. Lockstep turns could not do that."""
    reached = [asyncio.Event() for _ in range(episodes)]

    class Relay:
        def reset(self, prompt):
            self.number, self.turn = len(prompt) - 1, -1

        async def step(self, reply):
            self.turn += 1
            if self.turn == self.number:
                reached[self.number].set()
                await asyncio.wait_for(reached[-1].wait(), 20)
            return Observation("a", 1)

    return {"environment": Relay, "max_turns": episodes, "sampling": Sampling(2), "reward": None}


class Watching(RLOO):
    def sample(self, prompts, *rest):
        vars(self).setdefault("histories", []).extend(prompts.prompt_lists())
        return super().sample(prompts, *rest)


class Jittery(Ragged):
    async def step(self, reply):
        await asyncio.sleep(random.SystemRandom().random() / 200)
        return super().step(reply)


@pytest.mark.parametrize(("cls", "family"), [(RLOO, "gpt2"), (Watching, "gpt2"), (RLOO, "mamba")])
def test_six_episodes_wait_at_the_same_time_in_different_turns(cls, family):
    module = tiny.module(cls, family, group_size=2, **relay(6))
    assert module.rollout(["a" * n for n in range(1, 7)]).rewards.tolist() == [6] * 12


def test_a_short_turn_reaches_its_world_while_a_long_one_decodes():
    heard, steps = threading.Event(), []

    class Listener:
        async def step(self, reply):
            heard.set()
            return Observation(done=True)

    def before_a_pass(_, args, keywords):
        if "slot_pass" in keywords and keywords["input_ids"].shape == (1, 1):  # The long turn is alone.
            steps.append(not steps or heard.wait(20))  # The first such pass ends the short turn's last step.

    sampling = Sampling(8, min_new_tokens=8, max_length_ratio=1)
    module = tiny.module("REINFORCE", environment=Listener, sampling=sampling, group_size=1)
    module.rollout(["aaa"] * 2)  # The sampler's trials come first.
    heard.clear()
    module.policy.core.base_model.register_forward_pre_hook(before_a_pass, with_kwargs=True)
    module.rollout(["aa", "aaaaaaaa"])
    assert len(steps) > 1 and all(steps)


def test_timing_changes_no_token():
    def rollout(**changes):
        return tiny.module("RLOO", "llama", group_size=2, **EPISODES | changes).rollout(tiny.PROMPTS[:4])

    plain = rollout()
    for settings in ({}, {"max_concurrent": 3}, {"micro_batch_size": 1}, {"plain_calls": "threads"}):
        free = rollout(environment=Jittery, **settings)
        assert [sample["turns"] for sample in free.samples] == [sample["turns"] for sample in plain.samples], settings
        assert_close((free.old_log_probs, free.kl), (plain.old_log_probs, plain.kl), atol=1e-5, rtol=0)


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_override_of_sample_sees_every_turn_with_its_history(wrapped):
    module = tiny.module(Watching, group_size=2, **EPISODES | {"environment": Jittery})
    if wrapped:
        module.sample = functools.wraps(RLOO.sample)(lambda *turn: Watching.sample(module, *turn))
    rollout, expected = module.rollout(tiny.PROMPTS[:3]), []
    for prompt, ids, mask in zip(rollout.prompt_lists(), rollout.completion_ids.tolist(), rollout.mask, strict=True):
        assert prompt in module.histories
        expected += [prompt + ids[:i] for i in range(1, len(ids)) if mask[i] and not mask[i - 1]]
    assert expected and all(history in module.histories for history in expected)
    assert len(module.histories) == sum(len(sample["turns"]) for sample in rollout.samples)


def test_plain_serial_calls_resume_with_the_same_bits():
    class Lucky(Ragged):
        def step(self, reply):
            return super().step(reply + "a" * random.randrange(9))

    settings = EPISODES | {"environment": Lucky, "group_size": 2, "max_concurrent": 3, "lr": 1e-2}
    first, resumed, whole = (tiny.module("GRPO", **settings) for _ in range(3))
    tiny.fit(first, steps=1, batch_size=3, callbacks=[SafeCheckpoint()])
    tiny.fit(resumed, steps=2, batch_size=3, ckpt_path="checkpoints/last.ckpt")
    tiny.fit(whole, steps=2, batch_size=3)
    assert torch.equal(tiny.weights(resumed), tiny.weights(whole))
