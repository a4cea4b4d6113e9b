"""Trainer settings that would train wrongly or hang, refused before the first step."""

import warnings

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from lit_rl.errors import require
from lit_rl.models.network import Network


def check_trainer(trainer: Trainer, network: Network, stage: str) -> None:
    strategy, precision = trainer.strategy, str(trainer.precision)
    require(
        isinstance(strategy, SingleDeviceStrategy | DDPStrategy) and not isinstance(strategy, DeepSpeedStrategy),
        f"lit_rl does not support {type(strategy).__name__}. Use strategy='ddp'.",
    )
    require(
        precision in ("32-true", "bf16-mixed", "16-mixed"),
        f"precision={precision!r} is not supported: weights that train stay in fp32, or small updates would "
        "be rounded away. Use 'bf16-mixed', and `dtype` for the frozen weights.",
    )
    if (precision == "16-mixed" or network.frozen_dtype == torch.float16) and "t5" in network.core.config.model_type:
        warnings.warn("T5's activations overflow in fp16. Use bf16: precision='bf16-mixed'.", stacklevel=1)
    if stage == "fit" and (factor := trainer.accumulate_grad_batches) != 1:
        size = getattr(getattr(trainer, "datamodule", None), "batch_size", 1)
        sequences = size * getattr(trainer.lightning_module, "group_size", 1)
        require(
            False,
            f"accumulate_grad_batches={factor} is not supported. For the same effect, set the data's "
            f"batch_size={size * factor} and the model's micro_batch_size={sequences}.",
        )
