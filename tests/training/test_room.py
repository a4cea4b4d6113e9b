"""Limits that are chosen from the free memory, and smaller pieces where it runs out."""

import lightning as L
import pytest
import torch

import lit_rl
from lit_rl import UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.training import memory, room
from lit_rl.training.memory import Limits
from tests import tiny


def starve(network, most, backward=False):
    """Passes of more than `most` rows run out of memory. In a backward pass, some gradients are there by then."""

    def fail(*_):
        raise torch.OutOfMemoryError("no room")

    def hook(_, inputs, output):
        if len(inputs[0]) > most and not backward:
            fail()
        if len(inputs[0]) > most and output.requires_grad:
            output.register_hook(fail)

    network.register_forward_hook(hook)


@pytest.mark.parametrize(
    ("algorithm", "backward"), [("GRPO", True), ("PPO", False), ("DPO", False), ("RewardModel", True)]
)
def test_smaller_pieces_give_the_same_weights_and_metrics(algorithm, backward):
    results = []
    for most in (99, 2):
        torch.manual_seed(0)
        module = tiny.module(algorithm, "llama", optimizer=tiny.sgd(0.02))
        assert module.network.packs in (True, False)  # The probe comes first.
        starve(module.network, most, backward)
        rows = tiny.rows_for(module)
        history = tiny.fit(module, TextDataModule(rows, rows, batch_size=4), steps=2)
        results.append((tiny.weights(module), history["loss"], module.latest_metrics, module.room.limits.tokens))
    (weights, losses, evaluated, unlimited), starved = results
    torch.testing.assert_close(starved[0], weights, atol=1e-5, rtol=0)
    assert starved[1] == pytest.approx(losses, abs=1e-5) and starved[2] == pytest.approx(evaluated, abs=1e-3)
    assert unlimited is None and starved[3] < 100


def test_validation_goes_on_with_smaller_pieces():
    module, data = tiny.module("SFT", "llama"), TextDataModule(validation=tiny.SCORED)
    expected = tiny.trainer().validate(module, data, verbose=False)[0]
    starve(module.policy, 2)
    with pytest.warns(UserWarning, match="ran out of memory"):
        assert tiny.trainer().validate(module, data, verbose=False)[0] == pytest.approx(expected)


def test_a_row_that_does_not_fit_alone_fails_with_the_cause():
    module = tiny.module("SFT", "llama")
    starve(module.policy, 0)
    with pytest.raises(UsageError, match=r"update phase.*lit-rl plan.*no room"):
        tiny.fit(module)


class StarvedOnOneRank(L.Callback):
    """The second rank fails in its first forward pass, and then in backward passes of more than one row."""

    def on_train_start(self, trainer, module):
        if trainer.global_rank == 1:
            starve(module.policy, 2)
            starve(module.policy, 1, backward=True)

    def on_train_end(self, trainer, module):
        torch.save((tiny.weights(module), module.room.limits.tokens), f"{trainer.global_rank}.pt")


def test_one_rank_of_ddp_starts_again_by_itself():
    whole, divided = (tiny.module("SFT", "llama", optimizer=tiny.sgd()) for _ in range(2))
    tiny.fit(whole, steps=2, batch_size=8, accelerator="cpu")
    tiny.fit(divided, steps=2, callbacks=[StarvedOnOneRank()], devices=2, strategy="ddp_spawn", accelerator="cpu")
    (first, limit), (second, other) = (torch.load(f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, tiny.weights(whole), atol=1e-6, rtol=0)
    assert torch.equal(first, second) and limit == other < 100


def with_memory(monkeypatch, size, steps, ckpt_path=None):
    monkeypatch.setattr(room, "free_memory", lambda *_: (size + memory.PROCESS) / memory.USABLE)
    torch.manual_seed(0)
    module = tiny.module("GRPO", "llama", lr=1e-2, sampling=lit_rl.Sampling(max_new_tokens=30, min_new_tokens=30))
    tiny.fit(module, steps=steps, ckpt_path=ckpt_path, accelerator="cpu")
    return module


def test_little_memory_lowers_the_limits_and_a_resumed_run_keeps_them(monkeypatch):
    tight = with_memory(monkeypatch, 2.2e6, steps=1)
    limits = tight.room.limits
    assert limits.tokens < 1024 and room.planned_peak(tight) < 2.2e6
    assert tight.source.built_in.slots == limits.slots
    tight.trainer.save_checkpoint("tight.ckpt")
    resumed = with_memory(monkeypatch, 1e9, steps=2, ckpt_path="tight.ckpt")
    assert resumed.room.limits == limits
    assert torch.equal(tiny.weights(resumed), tiny.weights(with_memory(monkeypatch, 2.2e6, steps=2)))

    roomy = with_memory(monkeypatch, 1e9, steps=1)
    assert roomy.room.limits == Limits()
    roomy.trainer.save_checkpoint("roomy.ckpt")
    assert with_memory(monkeypatch, 2.2e6, steps=2, ckpt_path="roomy.ckpt").room.limits == limits
