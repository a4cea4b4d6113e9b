"""Trainer settings that would train wrongly or hang, refused before the first step, and settings that do nothing."""

import warnings
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy, SingleDeviceStrategy

from lit_rl.errors import UsageError, require
from lit_rl.models.network import Network, layer_stacks
from lit_rl.runs.fsdp import FSDP2Strategy
from lit_rl.types import Batch

ONE_UPDATE = "a rollout has one update, in which the policy has not moved yet. Raise update_epochs or updates_per_epoch"


def warn_if_idle(reason: str, **given: bool) -> None:
    """Name each setting that was given, but can have no effect for this reason."""
    if names := [name for name, is_given in given.items() if is_given]:
        warnings.warn(f"{' and '.join(names)} can have no effect, because {reason}.", stacklevel=1)


def refuse_changes(given: dict[str, Any], mend: str, **fixed: Any) -> None:
    """Take out of `given` the settings that a subclass fixes. Stored settings repeat those, which is no change."""
    for name, value in fixed.items():
        require(given.pop(name, value) == value, f"`{name}` cannot be set. {mend}")


def check_batch(batch: object) -> None:
    require(
        isinstance(batch, Batch),
        "lit_rl tokenises and batches the rows itself, so it cannot use the batches of a DataLoader or of another "
        "LightningDataModule. Pass a TextDataModule with the rows, as in "
        "trainer.fit(model, TextDataModule(train_loader.dataset, val_loader.dataset, batch_size=8)) or "
        "trainer.predict(model, TextDataModule(predict=loader.dataset)). For rows of your own kind, subclass it "
        "and write `example`.",
    )


def check_trainer(trainer: Trainer, network: Network, stage: str) -> None:
    _check_strategy(trainer, network)
    precision = str(trainer.precision)
    require(
        precision in ("32-true", "bf16-mixed", "16-mixed"),
        f"precision={precision!r} is not supported: weights that train stay in fp32, or small updates would "
        "be rounded away. Use 'bf16-mixed', and `dtype` for the frozen weights.",
    )
    require(
        not (
            (precision == "16-mixed" or network.frozen_dtype == torch.float16)
            and "t5" in network.core.config.model_type
        ),
        "T5's activations overflow in fp16. Use bf16 or fp32, for both `precision` and `dtype`.",
    )
    if stage == "fit":
        check_accumulation(trainer)


def check_accumulation(trainer: Any) -> None:
    """A callback can change this setting during a run, so every step checks it again."""
    schedulers = [callback for callback in trainer.callbacks if isinstance(callback, GradientAccumulationScheduler)]
    factor = max([trainer.accumulate_grad_batches, *(n for each in schedulers for n in each.scheduling.values())])
    if factor != 1:
        size = getattr(trainer.datamodule, "batch_size", 1)
        sequences = size * getattr(trainer.lightning_module, "group_size", 1)
        setting = "GradientAccumulationScheduler" if schedulers else f"accumulate_grad_batches={factor}"
        raise UsageError(
            f"{setting} is not supported. To accumulate {factor} batches, remove it, and set the data's "
            f"batch_size={size * factor} and the model's micro_batch_size={sequences}."
        )


def _check_strategy(trainer: Trainer, network: Network) -> None:
    strategy = trainer.strategy
    if type(strategy) is ModelParallelStrategy:
        require(
            strategy.device_mesh["tensor_parallel"].size() == 1,
            "lit_rl does not support tensor parallelism, which is ModelParallelStrategy's default. "
            "Use strategy='fsdp2'.",
        )
        strategy.__class__ = FSDP2Strategy  # The same settings, with the sharding that it leaves to its user.
    if isinstance(strategy, FSDP2Strategy):
        require(trainer.precision != "16-mixed", "fsdp2 has no gradient scaler. Use precision='bf16-mixed'.")
        require(
            not network.trains_vision,
            "fsdp2 cannot train a vision part: a rank without images would wait for the others' gradients for ever. "
            "Use strategy='ddp', or leave `vision` frozen.",
        )
        require(layer_stacks(network), f"{type(network.core).__name__} has no layers to shard. Use strategy='ddp'.")
        return
    require(
        isinstance(strategy, SingleDeviceStrategy | DDPStrategy) and not isinstance(strategy, DeepSpeedStrategy),
        f"lit_rl does not support {type(strategy).__name__}. Use strategy='ddp', or 'fsdp2' to shard the model.",
    )
