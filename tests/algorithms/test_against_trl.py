"""On the same tokens, TRL computes the same losses and gradients."""

import copy

import datasets
import pytest
import torch
import trl
from torch.testing import assert_close

from lit_rl import Sampling
from tests import tiny


def one_trl_step(name, model, rows, settings, **parts):
    common = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "bf16": False}
    common |= {"use_cpu": True, "report_to": "none", "save_strategy": "no", "gradient_checkpointing": False}
    config = getattr(trl, f"{name}Config")("trl", **common | settings)
    data, tokenizer = datasets.Dataset.from_list(rows), copy.deepcopy(tiny.tokenizer_for("qwen3"))
    trainer = getattr(trl, f"{name}Trainer")(
        model, args=config, train_dataset=data, processing_class=tokenizer, **parts
    )
    return trainer.train().training_loss


def models():
    policy, reference = (tiny.model("qwen3", attention_dropout=0.0) for _ in range(2))
    for parameter in policy.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return policy, reference


def ours(name, policy, reference, **settings):
    module = tiny.module(name, "qwen3", copy.deepcopy(reference), optimizer=tiny.sgd(), **settings)
    module.keep_reference()
    module.policy.model.load_state_dict(policy.state_dict())
    return module


@pytest.mark.parametrize(
    ("name", "settings", "theirs"),
    [
        ("SFT", {}, {}),
        ("DPO", {}, {}),
        ("DPO", {"objective": "ipo", "beta": 2.0}, {"loss_type": "ipo", "beta": 2.0}),
    ],
)
def test_offline_losses(name, settings, theirs):
    policy, reference = models()
    module = ours(name, policy, reference, **settings)
    rows = tiny.PAIRS if name == "DPO" else [{k: row[k] for k in ("prompt", "completion")} for row in tiny.SCORED]
    loss = tiny.fit(module, rows, batch_size=7, accelerator="cpu")["loss"][0]
    parts = {"ref_model": reference} if name == "DPO" else {}
    expected = one_trl_step(name, policy, rows, {"per_device_train_batch_size": 7} | theirs, **parts)
    assert loss == pytest.approx(expected, rel=1e-4)
    assert_close(tiny.weights(module), tiny.weights(policy), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("average", "loss_type"), [("sequence", "grpo"), ("token", "dapo"), ("constant", "dr_grpo")])
def test_the_grpo_gradient(monkeypatch, average, loss_type):
    policy, reference = models()
    reference.save_pretrained("reference")
    policy.config.name_or_path = "reference"
    settings = {"group_size": 4, "kl_estimator": "k3", "kl_coef": 0.5, "average": average}
    module = ours("GRPO", policy, reference, sampling=Sampling(30, temperature=0.7), **settings)
    rollouts, roll = [], module.rollout
    module.rollout = lambda prompts: rollouts.append(roll(prompts)) or rollouts[0]
    module.reward = type(module.reward)(reward := lambda completion_ids, **_: [float(sum(x)) for x in completion_ids])
    tiny.fit(module, tiny.PROMPTS[:3], accelerator="cpu")

    rows = tiny.unpadded(rollouts[0])
    assert len({len(ids) for _, ids in rows}) > 1

    def replay(prompts, trainer):
        return {"prompt_ids": [p for p, _ in rows], "completion_ids": [c for _, c in rows], "logprobs": None}

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    settings = {"per_device_train_batch_size": 12, "num_generations": 4, "beta": 0.5, "temperature": 0.7}
    settings |= {"loss_type": loss_type, "max_completion_length": 30}
    prompts = [{"prompt": prompt} for prompt in tiny.PROMPTS[:3]]
    one_trl_step("GRPO", policy, prompts, settings, reward_funcs=reward, rollout_func=replay)
    assert_close(tiny.weights(module), tiny.weights(policy), atol=1e-5, rtol=1e-3)
