import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.testing import assert_close

from lit_rl import SFT, UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.training.batching import by_length, micro_batches
from lit_rl.types import Sequences, UpdatePart, padded
from tests import tiny


def trained(algorithm, family, steps=2, trainer=None, **settings):
    torch.manual_seed(0)
    module = tiny.module(algorithm, family, optimizer=tiny.sgd(0.02), **settings)
    return tiny.fit(module, steps=steps, **trainer or {}), tiny.weights(module)


@pytest.mark.parametrize("family", tiny.CORE)
@pytest.mark.parametrize("algorithm", tiny.ALGORITHMS)
def test_micro_batches_change_nothing(algorithm, family):
    if (algorithm, family) == ("RewardModel", "t5"):
        family = "bert"
    (whole, expected), (split, weights) = (trained(algorithm, family, micro_batch_size=size) for size in (None, 1))
    assert_close(weights, expected, atol=2e-5, rtol=1e-3)
    assert split["loss"] == pytest.approx(whole["loss"], abs=1e-4)
    assert split["grad_norm"][0] > 0


def sequences(lengths):
    (prompt_ids, prompt_mask), (ids, mask) = padded([[i] for i in lengths]), padded([[1] * n for n in lengths])
    return Sequences(prompt_ids=prompt_ids, prompt_mask=prompt_mask, completion_ids=ids, mask=mask)


def test_a_mean_is_not_a_mean_of_means():
    shares = [UpdatePart(rows=sequences([n]), total_tokens=10, total_sequences=2) for n in (1, 9)]
    assert float(
        shares[0].token_mean(torch.full((1, 1), 4.0)) + shares[1].token_mean(torch.ones(1, 9))
    ) == pytest.approx(1.3)


def test_rows_are_divided_only_where_padding_costs_more_than_a_pass():
    assert [part.prompt_ids.flatten().tolist() for part in by_length(sequences([9, 400, 10, 390]))] == [
        [400, 390],
        [10, 9],
    ]
    assert len(by_length(sequences([9, 40, 10, 39]))) == 1


def test_packed_rows_on_a_cpu_go_in_passes_of_bounded_size_unless_a_limit_is_given():
    rows = sequences([300, 301, 302, 303])
    for size, tokens, expected in ((None, None, [2, 2]), (4, None, [4]), (None, 2000, [4])):
        assert list(map(len, micro_batches(rows, size, tokens, whole_groups=False, packed=True))) == expected


def test_clipping_applies_to_the_whole_update():
    before = tiny.weights(tiny.module("SFT"))
    _, after = trained("SFT", "gpt2", 1, {"gradient_clip_val": 0.01}, micro_batch_size=1)
    assert float((after - before).norm()) == pytest.approx(0.02 * 0.01, rel=1e-2)


@pytest.mark.parametrize("algorithm", tiny.ALGORITHMS)
def test_mixed_precision_is_close_to_fp32(algorithm):
    scaled = MixedPrecision("16-mixed", tiny.DEVICE, torch.amp.GradScaler(tiny.DEVICE, init_scale=64))
    expected = trained(algorithm, "llama", 1)[0]
    for settings in ({"precision": "bf16-mixed"}, {"plugins": [scaled], "gradient_clip_val": 1.0}):
        history, weights = trained(algorithm, "llama", 1, settings)
        assert weights.dtype == torch.float32
        if algorithm in tiny.ONLINE:  # Rounding may change a sample, and with it the gradient.
            assert history["sampler_gap"][0] < 0.05
        tolerance = 1 if algorithm in tiny.ONLINE else 0.1
        assert history["grad_norm"][0] == pytest.approx(expected["grad_norm"][0], rel=tolerance)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_the_default_optimizer_sees_clipped_gradients_in_mixed_precision(precision):
    scaler = torch.amp.GradScaler(tiny.DEVICE, init_scale=64) if precision == "16-mixed" else None
    module = tiny.module("SFT", "llama")
    tiny.fit(module, plugins=[MixedPrecision(precision, tiny.DEVICE, scaler)], gradient_clip_val=0.01)
    moments = [state["exp_avg"] for state in module.trainer.optimizers[0].state.values()]
    assert float(torch.nn.utils.get_total_norm(moments)) == pytest.approx((1 - 0.9) * 0.01, rel=1e-3)


def test_t5_in_fp16_is_warned_about():
    with pytest.raises(UsageError, match="overflow in fp16"):
        tiny.fit(tiny.module("SFT", "t5"), steps=0, plugins=[MixedPrecision("16-mixed", tiny.DEVICE)])


def test_a_bf16_checkpoint_trains_in_fp32():
    module = tiny.module("SFT", source=tiny.model("gpt2").bfloat16())
    assert {p.dtype for p in module.parameters()} == {torch.float32}


class Spoilt(SFT):
    bad = ()

    def loss(self, batch):
        return super().loss(batch) * (torch.nan if self.global_step in self.bad else 1)


def test_a_non_finite_gradient_is_skipped_and_counted():
    module = tiny.module(Spoilt)
    module.bad = [1]
    assert tiny.fit(module, steps=3)["skipped_updates"] == [0, 1, 1]
    assert tiny.weights(module).isfinite().all()
    module.bad = range(0, 12, 2)  # Six are skipped, but never two in a row.
    assert tiny.fit(module, steps=12)["skipped_updates"][-1] >= 6
    module.bad = range(99)
    with pytest.raises(UsageError, match="not finite in 5 updates in a row"):
        tiny.fit(module, steps=9)


def test_a_scaler_may_skip_many_steps_while_it_lowers_its_scale():
    scaler = torch.amp.GradScaler(tiny.DEVICE, init_scale=2.0**30)
    history = tiny.fit(tiny.module("SFT"), steps=20, plugins=[MixedPrecision("16-mixed", tiny.DEVICE, scaler)])
    assert 5 < history["skipped_updates"][-1] < 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"accumulate_grad_batches": 4}, "batch_size=16 .* micro_batch_size=32"),
        ({"precision": "bf16-true"}, "bf16-mixed"),
    ],
)
def test_unsupported_trainers_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        tiny.fit(tiny.module("GRPO"), **settings)


def test_running_out_of_memory_names_the_setting():
    class Hungry(SFT):
        def loss(self, batch):
            raise torch.OutOfMemoryError

    with pytest.raises(UsageError, match="micro_batch_size"):
        tiny.fit(tiny.module(Hungry))


@pytest.mark.parametrize("algorithm", tiny.ALGORITHMS)
def test_validate_fit_validate_fit_in_one_process(algorithm):
    module = tiny.module(algorithm, lr=1e-2)
    rows = tiny.rows_for(module)
    original, data, results = copy.deepcopy(rows), TextDataModule(rows, rows), []
    for _ in range(2):
        results += tiny.trainer().validate(module, data, verbose=False)
        tiny.fit(module, data, steps=2)
    name = "val/kl" if module.view == "prompts" else "val/loss"
    assert results[0][name] != results[1][name]
    assert rows == original


def test_lightnings_own_loggers_and_checkpoints_work(tmp_path):
    loggers = [L.pytorch.loggers.CSVLogger("csv"), L.pytorch.loggers.TensorBoardLogger("board")]
    trainer = L.Trainer(max_steps=2, logger=loggers, log_every_n_steps=1, devices=1)
    trainer.fit(tiny.module("PPO"), TextDataModule(tiny.PROMPTS, tiny.PROMPTS, batch_size=4))
    assert "val/reward" in next(tmp_path.rglob("metrics.csv")).read_text()
    assert b"train/reward" in next(tmp_path.rglob("events.*")).read_bytes()
    assert torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)["global_step"] == 2
