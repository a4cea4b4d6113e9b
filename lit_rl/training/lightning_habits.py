"""Makes Lightning's own logging fit a run in which every step is a whole batch of updates."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning.pytorch.callbacks import LearningRateMonitor

# Lightning's warnings that do not apply.
HARMLESS = (
    r"Found \d+ module\(s\) in eval mode",  # Dropout is off on purpose.
    "Total length of `list`",  # Validation is optional.
    "You're resuming from a checkpoint that",  # Our loaders do resume in the middle of an epoch.
    "The number of training batches",  # Lightning counts the steps between logs across epochs.
)


def hide_harmless_warnings() -> None:
    for message in HARMLESS:
        warnings.filterwarnings("ignore", message)


def adapt_logging(trainer: Any) -> None:
    """Call it as training starts."""
    if 0 < trainer.estimated_stepping_batches < trainer.log_every_n_steps:
        trainer.log_every_n_steps = 1  # Otherwise the loggers would get no step at all.
    for callback in trainer.callbacks:
        if isinstance(callback, LearningRateMonitor):
            for name in {"on_train_batch_start", "on_train_epoch_start"} - vars(callback).keys():
                setattr(callback, name, partial(_counting_from_one, getattr(callback, name)))


def _counting_from_one(hook: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Lightning's monitor logs the first step's rate as step 0, whereas `train/lr` has it at step 1."""
    loggers = trainer.loggers
    trainer.loggers = [_OneStepLater(logger) for logger in loggers]
    try:
        hook(trainer, *args, **kwargs)
    finally:
        trainer.loggers = loggers


@dataclass
class _OneStepLater:
    logger: Any

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        self.logger.log_metrics(metrics, step + 1)
