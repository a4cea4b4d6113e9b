"""Rows whose advantages are all 0 take no pass, and a run ends as if they had taken one."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.testing import assert_close

import lit_rl
from lit_rl import GRPO, Sampling, sum_over_tokens, zero_without_advantage
from lit_rl.datamodules import TextDataModule
from lit_rl.training.skipping import without_idle_rows
from lit_rl.training.updates import PLACE, Update
from lit_rl.types import Rollout, padded
from tests import tiny, tiny_vision
from tests.rollouts import games
from tests.rollouts.agents import scripted

PROMPTS = ["a", "the cat", "so", "one two"]
FIXED = Sampling(5, min_new_tokens=5, temperature=0.7)


def with_a_space(prompts, completions):
    """The groups of the other prompts are flat."""
    return [sum(map(ord, text)) ** 0.5 * (" " in prompt) for prompt, text in zip(prompts, completions, strict=True)]


class Off(GRPO):
    """Its sampler differs from the policy, so the sampler's log-probs cannot pass for anchors."""

    def sample(self, *args):
        found = super().sample(*args)
        found.old_log_probs = found.old_log_probs - 0.25 * found.mask
        return found


def unskipped(cls):
    """An override of `loss` does not inherit the declaration."""
    return type("Plain", (cls,), {"loss": lambda self, batch: cls.loss(self, batch)})


def run(module, rows=PROMPTS, steps=1, batch_size=4, **options):
    """The history, and the prompt and reply tokens of the rows in each pass with and without gradient."""
    tokens = {True: [], False: []}
    module.policy.register_forward_pre_hook(
        lambda _, args: tokens[torch.is_grad_enabled()].extend(args[0].sizes.tolist())
    )
    history = tiny.fit(module, TextDataModule(rows, batch_size=batch_size, shuffle=False), steps, **options)
    return SimpleNamespace(module=module, history=history, trained=tokens[True], anchored=tokens[False])


def both(cls=GRPO, rows=PROMPTS, options=(), **settings):
    defaults = {"kl_coef": 0, "group_size": 3, "reward": with_a_space, "sampling": FIXED, "optimizer": tiny.sgd()}
    modules = (tiny.module(kind, **defaults | settings) for kind in (cls, unskipped(cls)))
    return [run(module, rows, **dict(options)) for module in modules]


def assert_same(ours, plain, *names):
    assert_close(tiny.weights(ours.module), tiny.weights(plain.module), atol=2e-6, rtol=1e-4)
    assert [row.keys() - {"time/log_probs"} for row in ours.history.metrics] == [
        row.keys() - {"time/log_probs"} for row in plain.history.metrics
    ]
    for name in ("loss", "grad_norm", "updates", "lr", *names):
        assert ours.history[name] == pytest.approx(plain.history[name], rel=1e-4, abs=1e-5), name


@pytest.mark.parametrize(
    ("name", "settings"),
    [("GRPO", {}), ("GRPO", {"average": "token", "micro_batch_size": 2}), ("RLOO", {"family": "t5"})],
)
def test_flat_groups_take_no_pass_and_change_nothing(name, settings):
    ours, plain = both(getattr(lit_rl, name), **settings)
    size = 7 + 5 + (name == "RLOO")
    assert ours.trained == [size] * 6 and len(plain.trained) == 12
    assert_same(ours, plain, "entropy")
    assert ours.history["grad_norm"][0] > 0.1


def test_single_rows_are_skipped_too():
    ours, plain = both(lit_rl.REINFORCE, reward=lambda completions: [0, 1, 2, None] * 3)
    assert len(ours.trained) == 6
    assert_same(ours, plain)


def test_later_updates_neither_anchor_nor_train_flat_groups():
    ours, plain = both(rows=["a", "so", "the cat", "one two"], update_epochs=2, updates_per_epoch=2, clip=0.01)
    assert (ours.trained, ours.anchored) == ([12] * 12, [12] * 3)
    assert (len(plain.trained), len(plain.anchored)) == (24, 6)
    assert_same(ours, plain, "clip_fraction")
    assert ours.history["clip_fraction"][0] > 0


def test_the_gap_and_the_movement_are_means_over_the_rows_that_took_a_pass():
    class Moving(Off):
        @zero_without_advantage
        def loss(self, batch):
            self.moved = (batch.ratio - 1 - batch.ratio.log())[batch.mask].mean().item()
            return super().loss(batch)

    ours = run(
        tiny.module(Moving, kl_coef=0, group_size=3, reward=with_a_space, sampling=FIXED, update_epochs=2, lr=1e-2)
    )
    assert len(ours.trained) == 12
    assert ours.history["sampler_gap"] == pytest.approx([0.25], abs=1e-5)
    assert ours.history["update_kl"] == pytest.approx([ours.module.moved], rel=1e-3)


@pytest.mark.parametrize("scaled", [False, True])
def test_an_update_of_flat_groups_still_steps_the_optimiser(scaled):
    class WithSpare(GRPO):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.spare = torch.nn.Parameter(torch.ones(2))

    def made(cls):
        settings = {"optimizer": functools.partial(torch.optim.AdamW, lr=1e-2, eps=1e-2, weight_decay=0.5)}
        module = tiny.module(cls, kl_coef=0, group_size=3, reward=with_a_space, scheduler="linear", **settings)
        plugins = [MixedPrecision("16-mixed", tiny.DEVICE, torch.amp.GradScaler(tiny.DEVICE, 4.0))] * scaled
        return run(module, ["the cat", "one two", "so", "a"], steps=2, batch_size=2, plugins=plugins)

    ours, plain = made(WithSpare), made(unskipped(WithSpare))
    assert ours.trained[6:] == [min(plain.trained[6:])]
    assert ours.history["updates"] == [1, 1] and ours.history["grad_norm"][1] == 0
    assert ours.history["entropy"] == pytest.approx(plain.history["entropy"], rel=1e-4)
    assert ours.module.spare.tolist() == [1, 1]  # It has no gradient, so it does not decay.
    assert_close(tiny.weights(ours.module), tiny.weights(plain.module), atol=1e-4 if scaled else 1e-6, rtol=0)


def test_a_vision_part_that_only_flat_groups_reach_still_gets_its_zero_gradient():
    def made(cls):
        def reward(completions):
            return [0, 0, 0, 1]

        decaying = functools.partial(torch.optim.SGD, lr=0.1, weight_decay=0.5)
        module = tiny_vision.module(
            cls, "llava", reward=reward, kl_coef=0, group_size=2, vision="trained", optimizer=decaying
        )
        picture, _, text, _ = tiny_vision.rows_for("prompts")
        return run(module, [picture, text], batch_size=2)

    ours, plain = made(GRPO), made(unskipped(GRPO))
    assert (len(ours.trained), len(plain.trained)) == (3, 4)
    assert_same(ours, plain)


class Unpaid(games.Ragged):
    def step(self, reply):
        return replace(super().step(reply), reward=0.0)


def talking(endpoint):
    for text in ("hi", "so"):
        scripted.chat(endpoint)(messages=[scripted.user(text)])


@pytest.mark.parametrize(
    "settings",
    [
        {"sampling": Sampling(5, temperature=0.7, top_k=3, stop=list(range(4, 14)))},
        games.EPISODES | {"environment": Unpaid},
        {"max_lag": 1},
        {"agent": talking},
    ],
    ids=["restricted", "episodes", "lag", "agent"],
)
def test_the_entropy_is_that_of_all_rows(settings):
    def reward(completions):
        return [float(i == 0) for i in range(len(completions))]

    ours, plain = both(rows=PROMPTS[:2], options={"steps": 2}, **{"family": "llama", "reward": reward} | settings)
    assert len(ours.trained) < len(plain.trained)
    assert_same(ours, plain, "entropy")


def test_a_sampler_that_gives_no_entropy_has_it_estimated():
    class Own(GRPO):
        def sample(self, *args):
            return replace(super().sample(*args), extras={})

    history = run(tiny.module(Own, kl_coef=0, group_size=3, reward=with_a_space, sampling=FIXED)).history
    assert history["entropy"] == pytest.approx(history["nll"])


def passing_on(name, declare=lambda method: method):
    return type("Own", (GRPO,), {name: declare(lambda self, *args: getattr(GRPO, name)(self, *args))})


@pytest.mark.parametrize("name", ["loss", "clipping", "forward_pass"])
def test_an_override_skips_only_if_it_says_so_itself(name):
    def skips(declare):
        return tiny.module(passing_on(name, declare), kl_coef=0).skips_rows

    assert skips(zero_without_advantage) and skips(lambda method: sum_over_tokens(zero_without_advantage(method)))
    assert not skips(sum_over_tokens) and not skips(functools.wraps(getattr(GRPO, name)))
    assert not skips(functools.partial(zero_without_advantage, when=lambda module: module.clip > 1))


def test_what_needs_every_row_keeps_them():
    assert not tiny.module("GRPO").skips_rows
    assert not tiny.module("PPO", kl_coef=0).skips_rows
    assert not tiny.module("GRPO", kl_coef=0, update_epochs=2, max_update_kl=0.1).skips_rows
    bonus = type("Bonus", (GRPO,), {"token_advantages": lambda self, advantages, rollout: advantages + 0.1})
    assert len(run(tiny.module(bonus, kl_coef=0, group_size=3, reward=with_a_space)).trained) == 12


@pytest.mark.parametrize(
    ("ranks", "groups"), [(1, [[0, 1, 2, 3]]), (2, [[1], [0, 2, 3]]), (5, [[1], [3], [2], [0], []])]
)
def test_whole_groups_are_shared_out_by_their_tokens(ranks, groups):
    """With its prompt counted once, the groups have 3, 16, 6, 7 and 40 tokens. The last is flat."""
    prompt_ids, prompt_mask = padded([[5] * size for size in (1, 2, 4, 1, 20) for _ in range(2)], "left")
    ids, mask = padded([[5] * size for size in (1, 7, 1, 3, 10) for _ in range(2)])
    rest = dict.fromkeys(("old_log_probs", "finished", "rewards", "scored", "kl", "samples"))
    whole = Rollout(prompt_ids=prompt_ids, prompt_mask=prompt_mask, completion_ids=ids, mask=mask, group_size=2, **rest)
    advantages = mask * torch.tensor([1.0, -1.0] * 4 + [0, 0])[:, None]
    for rank, expected in enumerate(groups):
        trainer = SimpleNamespace(global_rank=rank, world_size=ranks)
        given = Update(None, 44, 10, chosen=torch.ones(10, dtype=torch.bool))
        (update,) = without_idle_rows([given], whole, advantages, trainer, False)
        assert (update.tokens, update.sequences, update.passed) == (44, 10, 24 / 44)
        places = update.rows.extras[PLACE].tolist() if update.rows else []
        assert places == [2 * group + i for group in expected for i in range(2)]
