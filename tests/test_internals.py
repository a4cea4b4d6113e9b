"""Each private name of another library still does what lit_rl relies on."""

from functools import partial

import lightning as L
import pytest
import torch
import transformers
from lightning.pytorch.plugins import MixedPrecision
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from lit_rl import internals
from tests import tiny
from tests.models import test_tree


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_multiplies():
    x, weight, bias = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    assert_close(internals.onednn_product(x, weight, bias), x @ weight.T + bias)


def test_a_list_of_modules_is_emptied_and_filled_again():
    layers = torch.nn.ModuleList([layer := torch.nn.ReLU()])
    with internals.emptied([layers]):
        assert list(layers) == list(layers[:1]) == []
    assert list(layers) == [layer]


def test_lightning_clips_for_a_fused_optimizer():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer, precision = torch.optim.AdamW([weight], fused=True), MixedPrecision("bf16-mixed", "cpu")
    weight.grad = torch.full((1,), 5.0)
    internals.leave_unscaling_to_the_scaler(optimizer)
    precision.clip_gradients(optimizer, 1.0)
    assert float(weight.grad) == pytest.approx(1)


@pytest.mark.parametrize(
    ("family", "names", "recurrent"),
    [
        ("lfm2", {internals.CONVOLUTION}, False),
        ("qwen3_5_text", {internals.CONVOLUTION, internals.DELTA_RULE}, True),
    ],
)
def test_a_hybrids_mixing_functions_get_its_keywords_and_other_calls_stay_as_they_were(family, names, recurrent):
    model, ids, seen = test_tree.model(family), torch.tensor([[4, 5, 6]], device=tiny.DEVICE), set()
    before = model(ids, use_cache=True)
    assert internals.has_recurrent_state(before.past_key_values.layers[0]) == recurrent

    def noted(name, given, usual, *args, **kwargs):
        given.add(name)
        return usual(*args, **kwargs)

    for name in names:
        assert internals.diverted(type(model).__module__, name, "noted", partial(noted, name))
    assert not internals.diverted(type(model).__module__, "absent", "noted", noted)
    assert_close([model(ids).logits, model(ids, use_cache=False, noted=seen).logits], [before.logits] * 2)
    assert seen == names


def test_attention_is_swapped_for_a_while():
    model, ids = tiny.model("llama"), torch.tensor([[4, 5]])
    with internals.using_attention(model.config, "eager"):
        assert len(model(ids, output_attentions=True).attentions) == 2  # Only eager attention has its weights.
    assert internals.attention_of(model.config) == "sdpa"


def test_t5_keeps_its_output_layers_in_fp32():
    assert internals.fp32_patterns(tiny.model("t5"), torch.float16) == ["wo"]


def test_what_loading_converted_stays_converted_when_it_is_saved():
    tiny.model("llama").save_pretrained("first")
    weights = load_file("first/model.safetensors")
    weights["old_name.weight"] = weights.pop("lm_head.weight")
    save_file(weights, "first/model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained("first", key_mapping={"old_name": "lm_head"})
    model.save_pretrained("undone")
    internals.forget_conversions(model)
    model.save_pretrained("kept")
    assert "old_name.weight" in load_file("undone/model.safetensors")
    assert "lm_head.weight" in load_file("kept/model.safetensors")


def test_an_option_of_a_newer_peft_is_dropped_only_if_it_is_unset():
    assert internals.peft_config({"peft_type": "LORA", "r": 3, "newer": None}).r == 3
    with pytest.raises(TypeError, match="newer"):
        internals.peft_config({"peft_type": "LORA", "newer": 1})


def test_lightnings_state_is_where_it_was():
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
            internals.set_hyperparameters(self, {"size": 3})

        def training_step(self, batch, index):
            assert internals.current_hook(self) == "training_step"
            if index:
                internals.forget_metric(self, "early")
            self.log("late" if index else "early", 1.0)
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    module, trainer = Module(), tiny.trainer(2)
    assert not internals.has_trainer(module)
    trainer.fit(module, torch.ones(2, 1))
    assert internals.has_trainer(module)
    assert set(trainer.callback_metrics) == {"late"}
    checkpoint = internals.whole_checkpoint(trainer)
    assert checkpoint["hyper_parameters"] == module.hparams_initial == {"size": 3}
    assert checkpoint["optimizer_states"]
    internals.set_logged_step(checkpoint, 7)
    trainer.fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])
    assert list(trainer.fit_loop.epoch_loop.on_save_checkpoint().values()) == [7]


def test_lightning_still_has_the_names_that_we_replace():
    assert callable(L.pytorch.callbacks.ModelCheckpoint._find_last_checkpoints)
    strategy = L.pytorch.strategies.ModelParallelStrategy()
    strategy.parallel_devices, before = [torch.device("cpu")] * 2, dict(vars(strategy))
    internals.use_data_parallelism_alone(strategy)
    changed = {name: value for name, value in vars(strategy).items() if before[name] == "auto" != value}
    assert changed == {"_data_parallel_size": 2, "_tensor_parallel_size": 1}
    strategy.optimizers = [torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])]
    internals.forget_optimizers(strategy)
    assert not strategy.optimizers


def test_without_a_private_name_there_is_a_plain_way(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    x = torch.randn(3, 4)
    assert_close(internals.onednn_product(x, x, None), x @ x.T)
    assert internals.fp32_patterns(object(), torch.float16) == []
    assert internals.attention_of(object()) == "unknown"


def test_a_wandb_logger_shows_how_it_will_start():
    pytest.importorskip("wandb")
    logger = L.pytorch.loggers.WandbLogger(project="cats", offline=True)
    options, offline = internals.wandb_options(logger)
    assert (options["project"], options["id"], offline) == ("cats", None, True)


def test_loading_hands_over_each_weight_before_it_is_cast():
    tiny.model("llama").bfloat16().save_pretrained("narrow")
    seen = set()

    def read(values, dtype):
        seen.add((values.dtype, dtype))
        return torch.ones_like(values, dtype=dtype)

    with internals.intercepting_reads(read):
        model = transformers.AutoModelForCausalLM.from_pretrained("narrow", dtype=torch.float32)
    assert seen == {(torch.bfloat16, torch.float32)}
    assert all(p.eq(1).all() for p in model.parameters())
