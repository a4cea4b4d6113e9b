"""What people bring from Lightning and from TRL either works, or is told what to do instead."""

import csv
import shutil
import warnings
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lit_rl import DPO, GRPO, PPO, SFT, UsageError
from lit_rl.callbacks import SafeCheckpoint
from lit_rl.datamodules import IMDBDataModule, TextDataModule
from lit_rl.datamodules.serving.collate import collate
from lit_rl.training.lightning_habits import Habits, back_to_its_device
from tests import tiny

MEND = r"Pass a TextDataModule with the rows"


class Own(L.LightningDataModule):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def train_dataloader(self):
        return DataLoader(self.batches, batch_size=None)

    val_dataloader = train_dataloader


def test_data_loaders_are_told_what_to_do_and_that_works():
    loader, module = DataLoader(tiny.SCORED, batch_size=2), tiny.module("SFT")
    for attempt in (
        lambda: tiny.trainer(num_sanity_val_steps=2).fit(module, loader, loader),
        lambda: tiny.trainer().fit(module, loader),
        lambda: tiny.trainer().validate(module, loader),
        lambda: tiny.trainer().test(module, loader),
        lambda: tiny.trainer().predict(module, loader),
    ):
        with pytest.raises(UsageError, match=MEND):
            attempt()
    tiny.trainer().fit(module, TextDataModule(loader.dataset, loader.dataset, batch_size=8))
    (samples,) = tiny.trainer().predict(module, TextDataModule(predict=loader.dataset))
    assert [sample["prompt"] for sample in samples] == tiny.PROMPTS


def test_a_data_module_of_ones_own_resumes_if_it_serves_our_batches():
    _, split = tiny.prepared(tiny.SCORED)
    data = Own([collate(split.records[i : i + 3], [0, 1, 2], ()) for i in (0, 3)])

    def trained(steps, data=data, **options):
        module = tiny.module("SFT", lr=1e-2)
        tiny.trainer(steps, callbacks=[SafeCheckpoint()]).fit(module, data, **options)
        return tiny.weights(module)

    whole = trained(4)
    shutil.rmtree("checkpoints")
    trained(2)
    with pytest.raises(UsageError, match=MEND):
        trained(4, Own(tiny.PROMPTS), ckpt_path="last")
    assert_close(trained(4, ckpt_path="last"), whole, atol=0, rtol=0)
    with pytest.raises(UsageError, match="dynamic_sampling and max_lag need further prompts"):
        tiny.trainer().fit(tiny.module("GRPO", dynamic_sampling=1), data)


def test_loading_that_is_not_strict_takes_what_fits():
    module = tiny.module("GRPO", lr=1e-2)
    tiny.fit(module, callbacks=[SafeCheckpoint()])
    with pytest.raises(UsageError, match="differ in value_head"):
        PPO.load_from_checkpoint("checkpoints/last.ckpt", strict=True)
    with pytest.warns(UserWarning, match="value_head.*2 tensors were not loaded"):
        loaded = PPO.load_from_checkpoint("checkpoints/last.ckpt", strict=False, weights_only=True)
    assert_close(tiny.weights(loaded.policy), tiny.weights(module.policy), atol=0, rtol=0)
    assert not tiny.weights(loaded.value_head).any()
    assert torch.equal(
        tiny.weights(GRPO.load_from_checkpoint("checkpoints/last.ckpt", strict=False)), tiny.weights(module)
    )


def test_overfit_batches_repeats_the_same_rows():
    history = tiny.fit(tiny.module("REINFORCE"), steps=6, batch_size=2, overfit_batches=2)
    assert [[sample["prompt"] for sample in step] for step in history.samples] == [
        tiny.PROMPTS[:2],
        tiny.PROMPTS[2:4],
    ] * 3


@pytest.mark.filterwarnings("ignore:When using `Trainer")
def test_accumulation_by_a_callback_is_refused():
    with pytest.raises(UsageError, match="GradientAccumulationScheduler.*batch_size=12 .* micro_batch_size=4"):
        tiny.fit(tiny.module("SFT"), steps=0, callbacks=[GradientAccumulationScheduler({5: 3})])
    raising = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda t, *_: setattr(t, "accumulate_grad_batches", 2)
    )
    with pytest.raises(UsageError, match="accumulate_grad_batches=2"):
        tiny.fit(tiny.module("SFT"), steps=2, callbacks=[raising])


@pytest.mark.parametrize(("interval", "steps"), [(1, [1, 2, 3, 4]), (2, [2, 4]), (50, [1, 2, 3, 4])])
def test_the_rate_monitor_agrees_and_small_data_is_logged_without_a_warning(interval, steps):
    options = {"logger": CSVLogger(".", "", ""), "log_every_n_steps": interval}
    with warnings.catch_warnings(record=True) as caught:
        module = tiny.module("PPO", lr=4e-3, scheduler="linear")
        tiny.fit(module, steps=4, batch_size=7, callbacks=[LearningRateMonitor("step")], **options)
    assert not [warning for warning in caught if "log_every_n_steps" in str(warning.message)]
    rows = list(csv.DictReader(Path("metrics.csv").read_text().splitlines()))
    for name in ("train/lr", "lr-AdamW/pg1"):
        logged = {int(row["step"]): float(row[name]) for row in rows if row[name]}
        assert logged == pytest.approx({step: (5 - step) * 1e-3 for step in steps})


@pytest.mark.parametrize(
    ("cls", "name", "mend"),
    [
        (GRPO, "num_generations", "Here it is called `group_size`"),
        (GRPO, "beta", "Here it is called `kl_coef`"),
        (GRPO, "learning_rate", "Here it is called `lr`"),
        (GRPO, "reward_funcs", "Here it is called `reward`"),
        (DPO, "peft_config", "Here it is called `lora`"),
        (GRPO, "grop_size", "Did you mean `group_size`"),
        (GRPO, "max_completion_length", r"Use sampling=Sampling\(max_new_tokens"),
        (SFT, "train_dataset", "Give the rows to the data module"),
        (SFT, "num_generations", "Its arguments are activation_checkpointing, "),
        (IMDBDataModule, "batchsize", "Did you mean `batch_size`"),
        (TextDataModule, "eval_dataset", "Here it is called `validation`"),
    ],
)
def test_a_misnamed_argument_is_told_ours_before_anything_loads(cls, name, mend):
    with pytest.raises(TypeError, match=f"{cls.__name__} has no argument `{name}`. {mend}") as error:
        cls("no/such/thing", **{name: 2})
    assert isinstance(error.value, UsageError)


@pytest.mark.parametrize(("strategy", "afterwards"), [("ddp", "meta"), ("fsdp2", "cpu")])
def test_a_module_that_was_sharded_does_not_go_whole_to_one_device(strategy, afterwards):
    module, trainer = tiny.module("SFT"), tiny.trainer(strategy=strategy, accelerator="cpu")
    with mock.patch.object(type(trainer.strategy), "root_device", torch.device("meta")):
        Habits(trainer, "fit").teardown(trainer, module, "fit")  # By then the strategy has let go of its shards.
    back_to_its_device(module)
    assert module.device.type == afterwards
