import copy
import itertools
from pathlib import Path
from statistics import fmean

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.testing import assert_close

import lit_rl
from lit_rl import GRPO, REINFORCE, RLOO, Sampling, UsageError
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.datamodules import TextDataModule
from lit_rl.rewards import Constant, Reward
from lit_rl.runs.folder import read_metrics
from lit_rl.training.updates import Update
from lit_rl.types import Completions
from tests import tiny


def first_half(completion_ids):
    return [fmean(4 <= token < 14 for token in ids) for ids in completion_ids]


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("algorithm", tiny.ONLINE)
def test_a_toy_reward_rises_from_chance(algorithm, family):
    settings = {"lr": 3e-3, "group_size": 4, "sampling": Sampling(max_new_tokens=4)}
    settings |= {"beta" if algorithm == "OnlineDPO" else "kl_coef": 0.001}
    module = tiny.module(algorithm, family, reward=first_half, **settings)
    rewards = tiny.fit(module, tiny.PROMPTS * 8, steps=15 if algorithm == "PPO" else 30, batch_size=8)["reward"]
    assert rewards[0] < 0.45
    assert fmean(rewards[-5:]) > 0.8


def test_reinforce_learns_from_batches_of_one():
    module = tiny.module("REINFORCE", reward=first_half, lr=3e-3, kl_coef=0, sampling=Sampling(2))
    rewards = tiny.fit(module, steps=160, batch_size=1)["reward"]
    assert fmean(rewards[-40:]) > fmean(rewards[:40]) + 0.3


@pytest.mark.parametrize("algorithm", tiny.ONLINE)
def test_the_defaults_work_on_one_row(algorithm):
    module = getattr(lit_rl, algorithm)(tiny.model("gpt2"), tiny.vowels, tokenizer=tiny.tokenizer_for("gpt2"))
    before = tiny.weights(module)
    tiny.fit(module, ["a"], steps=2)
    assert tiny.weights(module).isfinite().all()
    assert not torch.equal(tiny.weights(module), before)


@pytest.mark.parametrize(
    ("algorithm", "estimator"),
    [(name, kind) for name in tiny.ONLINE for kind in ("exact", "k1", "k3") if name != "OnlineDPO" or kind == "k1"],
)
def test_step_zero(algorithm, estimator):
    history = tiny.fit(tiny.module(algorithm, "bart", kl_estimator=estimator, lr=1e-2), steps=3)
    assert abs(history["kl"][0]) < 1e-5 < abs(history["kl"][2])
    assert max(history["sampler_gap"]) < 1e-5


def perturbed(module):
    """Move the policy away from its reference, and return a copy of each."""
    module.keep_reference()
    reference = copy.deepcopy(module.policy.model)
    for parameter in module.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter) * parameter.requires_grad
    return copy.deepcopy(module.policy.model), reference


def exact_kl(policy, reference, prompt, completion, temperature):
    log_p, log_ref = (
        (tiny.plain_logits(m, prompt, completion) / temperature).log_softmax(1) for m in (policy, reference)
    )
    return (log_p.exp() * (log_p - log_ref.detach())).sum(1)


@pytest.mark.parametrize("cls", [RLOO, REINFORCE])
def test_the_expected_gradient_is_that_of_the_objective(cls):
    """Enumerate every group that a four-token model can sample, and weigh each by its probability."""
    responses = [[3], *([a, b] for a in range(3) for b in range(4))]
    groups = list(itertools.product(responses, repeat=2 if cls is RLOO else 1))

    def value(ids):
        return ids[0] - 0.5 * ids[-1] + len(ids)

    class Enumerating(cls):
        def sample(self, prompts, *_):
            ids, mask = lit_rl.types.padded([response for group in groups for response in group])
            rows = Completions(
                **{name: getattr(prompts, name) for name in ("prompt_ids", "prompt_mask", "group_size")},
                completion_ids=ids, mask=mask, old_log_probs=torch.zeros(ids.shape), finished=mask[:, 0],
            )  # fmt: skip
            rows.old_log_probs = self.policy.token_stats(rows, self.policy(rows), 0.7).log_probs
            return rows

        def loss(self, batch):
            return super().loss(tiny.weighed_by_chance(batch, self.group_size))

    module = Enumerating(
        tiny.model("gpt2", vocab_size=4, eos_token_id=3, initializer_range=0.1),
        lambda completion_ids: [value(ids) for ids in completion_ids],
        tokenizer=tiny.letters(4), sampling=Sampling(2, temperature=0.7), kl_coef=0.8, optimizer=tiny.sgd(1),
        **({"group_size": 2} if cls is RLOO else {"baseline": "running"}),
    )  # fmt: skip
    module.running_mean = 0.4
    module.micro_batches = lambda rows: [rows]
    policy, reference = perturbed(module)
    before = tiny.weights(module)
    tiny.fit(module, ["ab"] * len(groups), batch_size=len(groups), accelerator="cpu")

    objective = 0
    for response in responses:
        log_p, log_ref = (tiny.plain_log_probs(m, [0, 1], response, 0.7).sum() for m in (policy, reference))
        objective += log_p.exp() * (value(response) - 0.8 * (log_p - log_ref.detach()))
    expected = torch.cat([g.flatten() for g in torch.autograd.grad(objective, list(policy.parameters()))])
    assert_close(tiny.weights(module) - before, expected, atol=1e-4, rtol=1e-3)


def test_the_first_token_answers_for_the_kl_after_it():
    module = tiny.module("RLOO", kl_coef=1.0)
    rollout = module.rollout(["a"]).select(slice(2))
    later = 0.8 * torch.tensor(1.6).log() + 0.2 * torch.tensor(0.4).log()
    rollout.kl, rollout.mask = torch.tensor([[0, later], [0, 0]]), torch.ones(2, 2, dtype=torch.bool)
    first = module.token_advantages(torch.zeros(2, 1), rollout)[:, 0]
    assert float(-(0.5 * first * torch.tensor([0.5, -0.5])).sum()) == pytest.approx(0.0482, abs=1e-4)


def keeping_rollouts(module):
    kept, roll = [], module.rollout
    module.rollout = lambda prompts: kept.append(roll(prompts)) or kept[-1]
    return kept


def descend(parameters, loss, lr):
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.data -= lr * gradient


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scale_rewards": False, "average": "constant"},
        {"clip_high": 0.28, "average": "token"},
        {"ratio": "sequence"},
    ],
    ids=["GRPO", "Dr. GRPO", "DAPO", "GSPO"],
)
def test_grpo_equals_a_naive_loop(settings):
    options = {"group_size": 3, "update_epochs": 2, "kl_estimator": "k3", "kl_coef": 0.3, "clip": 0.05}
    module = tiny.module(
        "GRPO", optimizer=tiny.sgd(0.05), sampling=Sampling(6, stop=[4, 5, 6, 7]), **options | settings
    )
    (policy, reference), rollouts = perturbed(module), keeping_rollouts(module)
    history = tiny.fit(module, batch_size=2, accelerator="cpu")

    rows, groups = tiny.unpadded(rollouts[0]), rollouts[0].rewards.view(2, 3)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) if module.scale_rewards else 1)
    olds = [tiny.plain_log_probs(policy, *row).detach() for row in rows]
    for _ in range(2):
        loss = 0
        for row, advantage, old in zip(rows, advantages.flatten(), olds, strict=True):
            log_p, log_ref = tiny.plain_log_probs(policy, *row), tiny.plain_log_probs(reference, *row).detach()
            ratio = (log_p - old).mean().exp() if module.ratio == "sequence" else (log_p - old).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.95, 1 + settings.get("clip_high", 0.05)) * advantage)
            k3 = ((log_ref - log_p).exp() - (log_ref - log_p) - 1) * (log_p - old).exp()
            divisors = {"sequence": 6 * len(old), "token": sum(map(len, olds)), "constant": 6 * 6}
            loss += (0.3 * k3 - gain).sum() / divisors[module.average]
        descend(list(policy.parameters()), loss, 0.05)
    assert history["clip_fraction"][0] > 0
    assert_close(tiny.weights(module), tiny.weights(policy), atol=1e-5, rtol=1e-3)


def test_ppo_equals_a_naive_loop():
    options = {"update_epochs": 2, "kl_coef": 0.3, "gamma": 0.9, "entropy_coef": 0.02, "value_clip": 0.01}
    module = tiny.module("PPO", optimizer=tiny.sgd(0.05), sampling=Sampling(6, stop=[4, 5, 6, 7]), **options)
    (policy, reference), rollouts = perturbed(module), keeping_rollouts(module)
    head = copy.deepcopy(module.value_head)
    tiny.fit(module, accelerator="cpu")

    def values(prompt, completion):
        return head(policy.transformer(torch.tensor([prompt + completion[:-1]]))[0][0, -len(completion) :])

    rows, olds, gains = tiny.unpadded(rollouts[0]), [], []
    for row, reward in zip(rows, rollouts[0].rewards, strict=True):
        value, kl = values(*row).tolist(), exact_kl(policy, reference, *row, 1).tolist()
        offset = rollouts[0].rewards.mean()
        rewards, full, gain = [-0.3 * x for x in kl[1:]] + [reward], [*(v + offset for v in value), 0], [0]
        for t in reversed(range(len(value))):
            gain.insert(0, rewards[t] + 0.9 * full[t + 1] - full[t] + 0.9 * 0.95 * gain[0])
        gains.append(torch.tensor(gain[:-1]))
        olds.append((tiny.plain_log_probs(policy, *row).detach(), torch.tensor(value)))
    every = torch.cat(gains)
    for _ in range(2):
        loss = 0
        for row, gain, (old, old_value) in zip(rows, gains, olds, strict=True):
            ratio, advantage = (tiny.plain_log_probs(policy, *row) - old).exp(), (gain - every.mean()) / every.std()
            loss -= torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).sum()
            value, target = values(*row), old_value + gain
            clipped = old_value + (value - old_value).clamp(-0.01, 0.01)
            loss += 0.1 * 0.5 * torch.maximum((value - target) ** 2, (clipped - target) ** 2).sum()
            loss += 0.3 / every.std() * exact_kl(policy, reference, *row, 1).sum()
            loss -= 0.02 * torch.distributions.Categorical(logits=tiny.plain_logits(policy, *row)).entropy().sum()
        descend([*policy.parameters(), *head.parameters()], loss / len(every), 0.05)
    assert_close(tiny.weights(module), torch.cat([tiny.weights(policy), tiny.weights(head)]), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("whiten", [True, False])
@pytest.mark.parametrize("scale", [0.02, 5])
def test_ppo_settles_at_the_optimum_whatever_the_size_of_the_rewards(scale, whiten):
    """The best policy is the reference times exp(reward / kl_coef), which here has odds of e to 1."""
    module = lit_rl.PPO(
        tiny.constant_model([0.5, 0.5]), lambda completion_ids: [scale * ids[0] for ids in completion_ids],
        tokenizer=tiny.letters(2), sampling=Sampling(1), kl_coef=scale, whiten_advantages=whiten, value_coef=0,
        group_size=256, update_epochs=1, optimizer=tiny.sgd(1 if whiten else 2 / scale),
    )  # fmt: skip
    module.policy.requires_grad_(False).model.lm_head.requires_grad_(True)
    assert fmean(tiny.fit(module, ["a"], steps=15)["reward"][5:]) / scale == pytest.approx(0.731, abs=0.03)


def test_ppo_does_not_mind_a_constant_in_the_reward():
    modules = [tiny.module("PPO", reward=[tiny.vowels, Constant(c)], optimizer=tiny.sgd(0.02)) for c in (0, 7)]
    for module in modules:
        tiny.fit(module, steps=3)
    assert_close(*map(tiny.weights, modules), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "share"), [({}, 3 / 6), ({"clip_high": 0.4}, 1 / 6), ({"ratio": "sequence"}, 0), ({"clip": 0.6}, 0)]
)
def test_clip_fraction_is_what_the_loss_clipped(settings, share):
    """A ratio is clipped only if it has gone too far the way that its advantage pays for."""
    module = tiny.module("GRPO", group_size=2, kl_coef=0, sampling=Sampling(3, min_new_tokens=3), **settings)
    rows = module.rollout(["a"])
    rows.old_log_probs -= torch.tensor([[1.3, 1.3, 0.5], [0.7, 1.5, 1.0]]).log()
    rows.extras["advantages"] = torch.tensor([[1.0] * 3, [-1.0] * 3])
    batch = module.forward_pass(rows, Update(rows, 6, 2, first=False))
    assert batch.metrics["clip_fraction"] == pytest.approx(share)
    (gradient,) = torch.autograd.grad(module.loss(batch), batch.log_probs)
    assert (gradient == 0).float().mean() == pytest.approx(share)


def test_eval_sampling_follows_sampling_where_it_is_silent():
    sampling = Sampling(9, stop="x", exploration=0.1)
    for changes, expected in (({"temperature": 0.6}, 0.1), ({"temperature": 0}, 0)):
        found = tiny.module("RLOO", sampling=sampling, eval_sampling=changes).eval_sampling
        assert found == Sampling(9, stop="x", exploration=expected, **changes)
    assert tiny.module("RLOO", sampling=sampling, eval_sampling=Sampling()).eval_sampling == Sampling()


def test_hidden_states_are_kept_only_if_they_are_needed_and_fit_a_micro_batch():
    def kept(**settings):
        rollout = tiny.module("GRPO", **settings).rollout(["a", "b"])
        return rollout.hidden is not None, rollout.ref_hidden is not None

    assert kept() == (True, True)
    assert kept(kl_estimator="k3") == kept(kl_coef=0) == (False, False)
    assert kept(micro_batch_size=2) == kept(micro_batch_tokens=16) == (False, False)


def test_each_epoch_deals_the_rows_into_other_updates():
    seen = []

    class Watched(REINFORCE):
        def loss(self, batch):
            seen.append(frozenset(batch.old_log_probs.sum(1).tolist()))
            return super().loss(batch)

    tiny.fit(tiny.module(Watched, update_epochs=3, updates_per_epoch=2), batch_size=7)
    assert len(seen) == 6 and len(set(seen)) > 2
    assert [len(first | second) for first, second in zip(seen[::2], seen[1::2], strict=True)] == [7] * 3


def test_an_unscored_response_has_no_advantage_whatever_the_hook_returns():
    seen = []

    class Ones(GRPO):
        def advantages(self, rollout):
            return torch.ones_like(rollout.rewards)

        def loss(self, batch):
            seen.extend(batch.advantages[:, 0].tolist())
            return super().loss(batch)

    tiny.fit(tiny.module(Ones, reward=lambda completions: [0.0, None, 1.0], group_size=3), ["a"], batch_size=1)
    assert sorted(seen) == [0, 1, 1]


def test_max_update_kl_ends_the_updates():
    settings = {"update_epochs": 3, "updates_per_epoch": 2, "lr": 1e-2}
    assert tiny.fit(tiny.module("PPO", **settings))["updates"] == [6]
    assert tiny.fit(tiny.module("PPO", max_update_kl=1e-7, **settings))["updates"] == [1]


def test_a_step_is_a_batch_for_schedulers_too():
    module = tiny.module("PPO", lr=0.1, scheduler=lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.5))
    assert tiny.fit(module, steps=3)["lr"] == pytest.approx([0.1, 0.05, 0.025])


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"scheduler": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"scheduler": "cosine"}, [1, 0.85355, 0.5, 0.14645]),
        ({"warmup_steps": 2}, [0, 0.5, 1, 1]),
        ({"warmup_steps": 0.75}, [0, 1 / 3, 2 / 3, 1]),
        ({"scheduler": "linear", "warmup_steps": 2}, [0, 0.5, 1, 0.5]),
    ],
)
def test_named_schedules_span_the_run(settings, factors):
    settings = settings | {"lr": 1e-3, "update_epochs": 2, "sampling": Sampling(1), "kl_coef": 0}
    by_steps = tiny.fit(tiny.module("PPO", **settings), steps=4)
    by_epochs = tiny.fit(tiny.module("PPO", **settings), steps=-1, max_epochs=2)
    assert by_steps["lr"] == by_epochs["lr"] == pytest.approx([1e-3 * x for x in factors], abs=1e-8)


def test_a_named_schedule_stretches_when_a_resume_adds_steps():
    tiny.fit(tiny.module("SFT", lr=1e-3, scheduler="linear"), steps=2, callbacks=[SafeCheckpoint()])
    history = tiny.fit(tiny.module("SFT", lr=2e-3, scheduler="linear"), steps=4, ckpt_path="checkpoints/last.ckpt")
    assert history["lr"] == pytest.approx([1e-3, 0.5e-3])


def test_a_metric_that_a_step_lacks_is_not_repeated():
    answers = iter([1.0, None])
    sometimes = Reward(lambda completions: [next(answers)] * len(completions), "sometimes")
    module = tiny.module("RLOO", reward=[tiny.vowels, sometimes])
    tiny.fit(module, steps=2, logger=CSVLogger(".", "", ""), log_every_n_steps=1)
    assert ["train/reward/sometimes" in row for row in read_metrics(Path("metrics.csv"))] == [True, False]
    assert "train/reward/sometimes" not in module.trainer.callback_metrics


def test_the_kl_coefficient_follows_its_target():
    history = tiny.fit(tiny.module("PPO", kl_coef=0.2, kl_target=6, kl_horizon=40), steps=2)
    assert history["kl_coef"] == pytest.approx([0.2, 0.2 * (1 - 0.2 * 4 / 40)])


def test_a_second_fit_has_new_rows_and_samples_and_resumes_as_itself():
    def seen(history, key):
        return [sample[key] for step in history.samples for sample in step]

    module, other = (tiny.module("REINFORCE", lr=0) for _ in range(2))
    first, second = (tiny.fit(module, steps=2) for _ in range(2))
    assert seen(first, "prompt") != seen(second, "prompt")
    tiny.fit(other)
    tiny.fit(other, callbacks=[SafeCheckpoint()])
    resumed = tiny.fit(tiny.module("REINFORCE", lr=0), steps=2, callbacks=[SafeCheckpoint()], ckpt_path="last")
    assert resumed.samples == second.samples[1:]
    assert seen(tiny.fit(module, ["a"] * 4), "response") != seen(tiny.fit(module, ["a"] * 4), "response")


def test_a_model_trained_on_chats_takes_plain_prompts_as_chats():
    module = tiny.module("RLOO", "llama")
    tiny.fit(module, TextDataModule(tiny.PROMPTS, system_prompt="be nice"))
    module.export("export")
    chat = [{"role": "system", "content": "be nice"}, {"role": "user", "content": "the cat"}]
    plain = tiny.module("RLOO", source="export")
    plain.codec = plain.codec.framed(as_chat=False, system_prompt=None)
    expected = plain.generate([chat], temperature=0)
    assert plain.generate(["the cat"], temperature=0) != expected
    for trained in (module, lit_rl.load("export"), tiny.module("RLOO", source="export")):
        assert trained.generate(["the cat"], temperature=0) == expected
        assert_close(trained.log_probs(["the cat"], ["sat"]), plain.log_probs([chat], ["sat"]))
        (samples,) = tiny.trainer().predict(trained, TextDataModule(predict=["the cat"]))
        assert samples[0]["prompt"] == chat


def test_without_kl_there_is_no_reference():
    module = tiny.module("GRPO", kl_coef=0)
    tiny.fit(module)
    assert module.reference is None


def test_all_three_hooks():
    class Hooked(GRPO):
        def rollout(self, prompts):
            rollout = super().rollout(prompts)
            rollout.rewards = torch.full_like(rollout.rewards, 3)
            return rollout

        def advantages(self, rollout):
            return rollout.rewards[:, None] * rollout.mask

        def loss(self, batch):
            assert batch.log_probs.shape == batch.entropy.shape == batch.kl.shape == batch.old_log_probs.shape
            return batch.token_mean(batch.advantages + 0 * batch.log_probs)

    history = tiny.fit(tiny.module(Hooked, micro_batch_size=3))
    assert history["reward"] + history["loss"] == pytest.approx([3, 3])


def test_training_goes_on_when_every_response_is_empty():
    model = tiny.constant_model([0, 0, 1] + [0] * (len(tiny.SYMBOLS) - 3), eos=tiny.EOS)
    assert tiny.fit(tiny.module("PPO", source=model), steps=2)["empty"] == [1, 1]


def test_a_frozen_encoder_stays_as_it_was():
    module, plain = tiny.module("REINFORCE", "bart", freeze_encoder=True, lr=1e-2), tiny.model("bart")
    tiny.fit(module)
    changed = [k for k, v in module.policy.model.state_dict().items() if not torch.equal(v, plain.state_dict()[k])]
    assert changed
    assert all(name.startswith("model.decoder.") and "embed_tokens" not in name for name in changed)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("GRPO", {"group_size": 1}, "group_size must be at least 2"),
        ("GRPO", {"scale_rewards": "none"}, "Choose one of True, False"),
        ("RLOO", {"group_size": 1}, "group_size must be at least 2"),
        ("PPO", {"source": "no/such/model"}, "Cannot load the model 'no/such/model'"),
        ("PPO", {"source": tiny.model("classifier")}, "cannot generate text"),
        ("PPO", {"kl_coef": 0, "kl_target": 3}, "Raise kl_coef"),
        ("PPO", {"sampling": Sampling(temperature=0)}, "eval_sampling"),
        ("PPO", {"freeze_encoder": True}, "no encoder"),
        ("PPO", {"updates_per_epoch": 9}, "only 4 samples"),
        ("PPO", {"reward": lambda completions, answer: []}, "needs `answer`"),
        ("PPO", {"scheduler": "cosin"}, "Choose one of 'cosine', 'linear'"),
        ("PPO", {"scheduler": torch.optim.lr_scheduler.LinearLR, "warmup_steps": 2}, "warmup_steps"),
        ("PPO", {"lora": {"rank": 2}}, "LoraConfig"),
    ],
)
def test_bad_settings_are_refused_before_training(algorithm, settings, message):
    with pytest.raises(UsageError, match=message):
        tiny.fit(tiny.module(algorithm, **settings), steps=0)


def test_a_missing_reward_is_refused_before_any_update():
    """Only a rollout shows that it is missing, since a subclass's `rollout` may give the rewards."""
    module = tiny.module("PPO", reward=None)
    before = tiny.weights(module)
    with pytest.raises(UsageError, match="needs a `reward`"):
        tiny.fit(module)
    assert torch.equal(tiny.weights(module), before)


def test_an_overflowing_prompt_is_settled_before_training():
    module = tiny.module("RLOO", source=tiny.model("gpt2", n_positions=32), sampling=Sampling(8))
    with pytest.raises(UsageError, match=r"train row 2: .* 30 tokens.* max_prompt_length"):
        tiny.fit(module, ["a", "b" * 30], steps=0)
    assert tiny.fit(module, TextDataModule(["a", "b" * 30], max_prompt_length=24))["updates"] == [1]
