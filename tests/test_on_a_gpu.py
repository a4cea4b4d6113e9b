"""Whole runs on the pretend GPU, which stops at any tensor that is on the wrong device."""

import math
import threading

import pytest
import torch
from torch.testing import assert_close

import lit_rl
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.check import invariants, seeing
from lit_rl.datamodules import TextDataModule
from lit_rl.models import kernels
from lit_rl.models.policy import Policy
from tests import tiny, tiny_vision
from tests.pretend_gpu import pretend_gpu
from tests.rollouts.games import EPISODES

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run on the real one")


@pytest.fixture
def gpu():
    with pretend_gpu() as device:
        yield device


LORA = {"lora": {"r": 2}}
SHORT = {"sampling": lit_rl.Sampling(3, temperature=0.7)}
PAIRED = {"group_size": 2}
RUNS = {
    "GRPO": ("llama", "bf16-mixed", SHORT | PAIRED | LORA | {"updates_per_epoch": 2, "dynamic_sampling": 1}),
    "PPO": ("llama", "32-true", EPISODES | {"max_turns": 2, "update_epochs": 2}),
    "RLOO": ("gpt2", "bf16-mixed", SHORT | PAIRED | {"max_lag": 1, "kl_estimator": "k3"}),
    "REINFORCE": ("t5", "32-true", SHORT),
    "OnlineDPO": ("gpt2", "bf16-mixed", SHORT | {"updates_per_epoch": 2}),
    "Distill": ("gemma2", "bf16-mixed", SHORT),
    "SFT": ("llama", "bf16-mixed", SHORT | LORA | {"dtype": "bf16", "activation_checkpointing": True}),
    "DPO": ("bart", "bf16-mixed", SHORT),
    "KTO": ("gpt2", "32-true", SHORT),
    "ILQL": ("gpt2", "bf16-mixed", SHORT | {"target_interval": 1}),
    "RewardModel": ("bert", "bf16-mixed", {}),
}


def small(family, seed=0):
    return tiny.model(family, seed, **{} if family in ("t5", "bart") else {"num_hidden_layers": 1})


def new(algorithm):
    family, _, settings = RUNS[algorithm]
    torch.manual_seed(0)  # for new heads and adapters
    teacher = {"teacher": small(family, seed=1)} if algorithm == "Distill" else {}
    return tiny.module(algorithm, family, small(family), lr=1e-2, **settings, **teacher)


def fit(module, **options):
    rows = tiny.rows_for(module)[:4]
    if module.view == "labelled":
        rows = [{"prompt": r["prompt"], "completion": r["completion"], "label": i % 2 > 0} for i, r in enumerate(rows)]
    data = TextDataModule(rows, rows[:2], batch_size=2)
    return tiny.fit(module, data, precision=RUNS[type(module).__name__][1], gradient_clip_val=1.0, **options)


def lost_paths(module):
    return {path: cause for part in module.modules() if isinstance(part, Policy) for path, cause in part.lost.items()}


def test_every_algorithm_has_a_run():
    found = [getattr(lit_rl.algorithms, name) for name in lit_rl.algorithms.__all__]
    assert {cls.__name__ for cls in found if not cls.__name__.endswith("Algorithm")} == RUNS.keys()


@pytest.mark.parametrize("algorithm", RUNS)
def test_it_trains_resumes_validates_exports_and_answers(gpu, algorithm):
    first, module = new(algorithm), new(algorithm)
    start = fit(first, callbacks=[SafeCheckpoint()], limit_val_batches=0).metrics[0]
    assert start.get("train/sampler_gap", 0) < 0.02
    assert algorithm == "Distill" or abs(start.get("train/kl", 0)) < 0.02
    assert algorithm != "DPO" or start["train/loss"] == pytest.approx(math.log(2), abs=1e-6)

    history = fit(module, steps=2, ckpt_path="checkpoints/last.ckpt", callbacks=[SafeCheckpoint()])
    assert len(history.metrics) == 1 and history["grad_norm"][0] > 0
    if algorithm in ("REINFORCE", "ILQL"):
        fit(whole := new(algorithm), steps=2, limit_val_batches=0)
        assert torch.equal(tiny.weights(whole), tiny.weights(module))
    assert any(name.startswith("val/") for name in module.trainer.callback_metrics)

    def scores(model):
        return (model.score if algorithm == "RewardModel" else model.log_probs)(tiny.PROMPTS[:2], tiny.REPLIES[:2])

    assert algorithm == "RewardModel" or len(module.generate(["a", "the cat"])) == 2
    found = scores(module)
    assert {p.device for p in module.parameters()} == {gpu}
    module.export("out")
    assert_close(scores(lit_rl.load("out")), found.cpu(), atol=0.05 if algorithm == "SFT" else 1e-4, rtol=0)
    assert not lost_paths(first) and not lost_paths(module)


@pytest.mark.parametrize("check", ["step zero, DPO", "padding", "micro-batches", "export"])
def test_the_invariants_hold_in_bf16(gpu, check):
    measure, limit = invariants.CHECKS[check]
    assert measure(invariants.Case("gpt2", "bf16-mixed", gpu)) <= limit
    assert kernels._keeps_sums(gpu, torch.bfloat16)  # So the logits took a GPU's path.


@pytest.mark.filterwarnings("error:.*runs without")
@pytest.mark.parametrize(("family", "check"), [("gemma3", "padding"), ("qwen3_vl", "step zero")])
def test_they_hold_with_images(gpu, family, check):
    measure, limit = invariants.CHECKS[check]
    assert measure(seeing.SeeingCase(family, "bf16-mixed", gpu)) <= limit


def test_a_vision_part_trains_there_and_scores_as_on_the_host(gpu):
    module, rows = tiny_vision.module("RewardModel", "qwen2_5_vl", vision="trained"), tiny_vision.rows_for("pairs")
    assert tiny.fit(module, rows)["grad_norm"][0] > 0
    given = {"prompts": [row["prompt"] for row in rows], "images": [row["images"] for row in rows]}
    found = module.score(**given, completions=["so"] * len(rows))
    assert module.backbone.device == gpu and not module.backbone.lost
    assert_close(module.cpu().score(**given, completions=["so"] * len(rows)), found)


def test_a_module_stays_where_its_user_has_put_it(gpu):
    module = new("SFT")
    fit(module, limit_val_batches=0)
    assert module.policy.device != gpu  # Until it is used, it leaves the GPU to others.
    module.cpu().generate(["a"])
    assert module.policy.device != gpu


def test_a_tensor_left_on_the_host_is_caught(gpu, monkeypatch):
    monkeypatch.setattr(lit_rl.REINFORCE, "token_advantages", lambda self, advantages, _: advantages.cpu())
    with pytest.raises(RuntimeError, match="same device"):
        fit(new("REINFORCE"))


def test_a_fault_in_the_backward_pass_or_in_numpy_is_caught(gpu):
    x = torch.ones(2, device=gpu, requires_grad=True)
    x.register_hook(lambda gradient: gradient * torch.ones(2))
    with pytest.raises(RuntimeError, match="same device"):
        (2 * x).sum().backward()
    with pytest.raises(TypeError, match="numpy"):
        x.detach().numpy()
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2)[x.long()]


def test_a_fault_in_the_thread_that_collects_ahead_is_caught(gpu, monkeypatch):
    module, usual = new("RLOO"), lit_rl.RLOO.sample

    def sample(self, prompts, *args):
        assert threading.current_thread() is not threading.main_thread()
        return usual(self, prompts.to("cpu"), *args)

    monkeypatch.setattr(lit_rl.RLOO, "sample", sample)
    with pytest.raises(RuntimeError, match="same device"):
        fit(module)


def test_a_fault_that_a_trial_swallows_shows_as_a_lost_path(gpu, monkeypatch):
    usual = Policy.packed_rows
    monkeypatch.setattr(Policy, "packed_rows", lambda self, rows: usual(self, rows.to("cpu")))
    fit(module := new("SFT"), limit_val_batches=0)
    assert "same device" in lost_paths(module)["packing"]


def test_it_leaves_nothing_behind():
    before = dict(vars(torch.Tensor)), torch.tensor, threading.Thread.run
    with pretend_gpu() as gpu:
        x = torch.ones(2, device=gpu)
    assert (dict(vars(torch.Tensor)), torch.tensor, threading.Thread.run) == before
    assert (x + torch.ones(2)).is_cpu and tiny.trainer().strategy.root_device != gpu
