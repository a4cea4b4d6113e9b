"""The invariants, for episodes of ragged turns."""

import itertools
from dataclasses import replace

import pytest
import torch
import transformers
from torch.testing import assert_close

import lit_rl
from lit_rl import GRPO, PPO, REINFORCE, RLOO, Observation, Sampling
from lit_rl.datamodules import TextDataModule
from lit_rl.types import Completions, Rollout, padded
from tests import tiny
from tests.algorithms.test_online import perturbed
from tests.rollouts.games import EPISODES


def whole_log_probs(model, rollout, temperature):
    """Of each action, from plain transformers on each unpadded episode."""
    rows = zip(rollout.prompt_lists(), rollout.completion_ids, rollout.mask, rollout.present, strict=True)
    return torch.cat([tiny.plain_log_probs(model, p, ids[n].tolist(), temperature)[m[n]] for p, ids, m, n in rows])


@pytest.mark.parametrize(("family", "chat"), [("gpt2", False), ("llama", True), ("mistral", False), ("mamba", False)])
def test_what_is_trained_is_what_was_sampled(family, chat):
    module = tiny.module("RLOO", family, group_size=2, **EPISODES)
    rollout = module.rollout([[{"role": "user", "content": p}] if chat else p for p in tiny.PROMPTS[:4]])
    assert len({len(sample["turns"]) for sample in rollout.samples}) > 1
    assert (rollout.present & ~rollout.mask).any()
    expected = whole_log_probs(module.policy.model, rollout, 0.7)
    assert_close(rollout.old_log_probs[rollout.mask], expected, atol=1e-4, rtol=0)
    assert_close(
        module.policy.token_stats(rollout, module.policy(rollout), 0.7).log_probs[rollout.mask],
        expected,
        atol=1e-4,
        rtol=0,
    )


def test_an_episode_is_the_same_alone_and_in_any_batch():
    together = tiny.module("REINFORCE", **EPISODES).rollout(tiny.PROMPTS)
    for row in (0, 2):
        module = tiny.module("REINFORCE", **EPISODES)
        (alone,) = module.rollout(module.as_prompts(tiny.PROMPTS).select(slice(row, row + 1))).samples
        assert alone["turns"] == together.samples[row]["turns"]
        assert alone["nll"] == pytest.approx(together.samples[row]["nll"], abs=1e-5)


@pytest.mark.parametrize(("algorithm", "family"), list(zip(tiny.ONLINE, itertools.cycle(["llama", "gpt2"]))))
def test_step_zero_and_micro_batches(algorithm, family):
    runs = []
    for size in (None, 1):
        settings = {"optimizer": tiny.sgd(0.02), "group_size": 2, "update_epochs": 1, "micro_batch_size": size}
        module = tiny.module(algorithm, family, **settings | EPISODES)
        history = tiny.fit(module, steps=2, batch_size=2)
        assert abs(history["kl"][0]) < 1e-5 < abs(history["kl"][1])
        assert max(history["sampler_gap"]) < 1e-5
        assert history["turns"][0] > 1
        runs.append(tiny.weights(module))
    assert_close(*runs, atol=2e-5, rtol=1e-3)


def test_plain_transformers_reproduces_an_exported_agent():
    module = tiny.module("PPO", lr=1e-2, **EPISODES)
    tiny.fit(module)
    module.export("export")
    rollout = lit_rl.load("export", environment=EPISODES["environment"]).rollout(tiny.PROMPTS)
    assert max(len(sample["turns"]) for sample in rollout.samples) == EPISODES["max_turns"]
    for model in (module.policy.model, transformers.AutoModelForCausalLM.from_pretrained("export")):
        assert_close(rollout.old_log_probs[rollout.mask], whole_log_probs(model.cpu(), rollout, 0.7), atol=1e-4, rtol=0)


def test_ppo_gives_a_turns_reward_to_its_last_action():
    module = tiny.module(PPO, whiten_advantages=False, kl_coef=0.1)
    module.value_offset = 0.0
    mask, junk = torch.tensor([[1, 0, 0, 1, 1]]).bool(), torch.tensor([[0, 9.0, -9, 0, 0]])
    rollout = Rollout(
        prompt_ids=mask[:, :1].long(), prompt_mask=mask[:, :1], completion_ids=mask.long(), mask=mask, kl=junk,
        old_log_probs=junk, finished=mask[:, 0], scored=mask[:, 0], samples=[{}], extras={"values": junk},
        rewards=torch.tensor([1.5]), turn_rewards=torch.tensor([[0.5, 0, 0, 0, 0]]),
    )  # fmt: skip
    assert_close(module.advantages(rollout), torch.tensor([[1.4025, 0, 0, 0.95, 1]]))
    rollout.kl = junk + torch.tensor([0, 0, 0, 2.0, 0])  # The action before the gap led to this KL.
    assert_close(module.advantages(rollout), torch.tensor([[1.2025, 0, 0, 0.95, 1]]))


@pytest.mark.parametrize("cls", [PPO, GRPO, RLOO])
def test_junk_in_a_gap_changes_no_weight(cls):
    class Junk(cls):
        def rollout(self, prompts):
            rollout = super().rollout(prompts)
            for x in (rollout.old_log_probs, rollout.kl, *filter(torch.is_floating_point, rollout.extras.values())):
                x[~rollout.mask] = 3
            return rollout

    settings = EPISODES | {"optimizer": tiny.sgd(0.02), "group_size": 2} | ({"update_epochs": 2} if cls is PPO else {})
    modules = [tiny.module(kind, source=tiny.model("gpt2", n_layer=1), **settings) for kind in (cls, Junk)]
    for module in modules:
        tiny.fit(module, steps=2, batch_size=2)
    assert_close(*map(tiny.weights, modules))


class TwoTurns:
    """A first reply of c ends the game. After a or b come observations of different lengths."""

    def reset(self):
        self.first = None

    def step(self, reply):
        if self.first is None:
            self.first = reply
            return Observation({"a": "cc", "b": "a", "c": ""}[reply], 0.3 * (reply == "b"), done=reply == "c")
        return Observation(reward=2.0 * (reply == self.first), done=True)


@pytest.mark.parametrize("cls", [RLOO, REINFORCE])
def test_the_expected_gradient_of_a_two_turn_game_is_that_of_the_objective(cls):
    games = [[2], *([a, b] for a in range(2) for b in range(3))]
    groups = list(itertools.product(games, repeat=2 if cls is RLOO else 1))
    script = [game for group in groups for game in group]

    class Enumerating(cls):
        def sample(self, prompts, *_):
            turns = (prompts.sizes > 2).tolist()
            ids, mask = padded([[script[i][t]] for i, t in zip(prompts.extras["episode"].tolist(), turns, strict=True)])
            rows = Completions(
                prompt_ids=prompts.prompt_ids, prompt_mask=prompts.prompt_mask, completion_ids=ids, mask=mask,
                old_log_probs=torch.zeros(ids.shape), finished=~mask[:, 0],
            )  # fmt: skip
            return replace(rows, old_log_probs=self.policy.token_stats(rows, self.policy(rows), 0.7).log_probs)

        def loss(self, batch):
            return super().loss(tiny.weighed_by_chance(batch, self.group_size))

    module = Enumerating(
        tiny.model("gpt2", vocab_size=3, eos_token_id=None, initializer_range=0.1),
        lambda completions: map(len, completions),
        tokenizer=tiny.letters(3), environment=TwoTurns, sampling=Sampling(1, temperature=0.7), kl_coef=0.8,
        optimizer=tiny.sgd(1), **({"group_size": 2} if cls is RLOO else {"baseline": "running"}),
    )  # fmt: skip
    module.running_mean = 0.4
    module.micro_batches = lambda rows: [rows]
    policy, reference = perturbed(module)
    before = tiny.weights(module)
    tiny.fit(module, TextDataModule(["ab"] * len(groups), batch_size=len(groups)), accelerator="cpu")

    objective = 0
    for first, *second in games:
        ids = [first, *[[2, 2], [0], []][first], *second]
        actions = sorted({0, len(ids) - 1})
        value = len(ids) + 0.3 * (first == 1) + 2.0 * (second == [first])
        log_p, log_ref = (tiny.plain_log_probs(m, [0, 1], ids, 0.7)[actions].sum() for m in (policy, reference))
        objective += log_p.exp() * (value - 0.8 * (log_p - log_ref.detach()))
    expected = torch.cat([g.flatten() for g in torch.autograd.grad(objective, list(policy.parameters()))])
    assert_close(tiny.weights(module) - before, expected, atol=1e-4, rtol=1e-3)
