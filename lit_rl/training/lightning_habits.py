"""Makes Lightning's logging, warnings and results fit a run in which every step is a whole batch of updates."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.plugins import TorchCheckpointIO

from lit_rl.internals import current_hook, forget_metric, has_trainer
from lit_rl.models.allocator import MOST_WEIGHTS, keep_freed_memory
from lit_rl.runs.checkpoint import CheckedIO
from lit_rl.runs.fsdp import will_shard
from lit_rl.terminal import show_table

# Lightning's warnings that do not apply.
HARMLESS = (
    r"Found \d+ module\(s\) in eval mode",  # Dropout is off on purpose.
    "Total length of `list`",  # Validation is optional.
    "You're resuming from a checkpoint that",  # Our loaders do resume in the middle of an epoch.
    "The number of training batches",  # Lightning counts the steps between logs across epochs.
)
# Lightning ends each run by moving the module to the CPU. This has that `device`, and the one that it ran on.
_PARKED: WeakKeyDictionary[LightningModule, tuple[object, torch.device]] = WeakKeyDictionary()


class Habits(Callback):
    """One is made for each `fit`, `validate`, `test` or `predict`, as that begins."""

    def __init__(self, trainer: Trainer, stage: str) -> None:
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = CheckedIO()
        for message in HARMLESS:
            warnings.filterwarnings("ignore", message)
        if trainer.strategy.root_device.type == "cpu":
            keep_freed_memory(sum(p.numel() for p in trainer.lightning_module.parameters()) < MOST_WEIGHTS)
        # Lightning's table of results would read a reward's name as markup, so `teardown` prints it instead.
        loop = {"validate": trainer.validate_loop, "test": trainer.test_loop}.get(stage)
        self._prints_results = loop is not None and loop.verbose
        if loop is not None:
            loop.verbose = False

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        if 0 < trainer.estimated_stepping_batches < trainer.log_every_n_steps:
            trainer.log_every_n_steps = 1  # Otherwise the loggers would get no step at all.
        for callback in trainer.callbacks:
            if isinstance(callback, LearningRateMonitor):
                for name in {"on_train_batch_start", "on_train_epoch_start"} - vars(callback).keys():
                    setattr(callback, name, partial(_counting_from_one, getattr(callback, name)))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not will_shard(trainer):  # A model that was sharded may not fit on one device.
            _PARKED[pl_module] = pl_module.device, trainer.strategy.root_device
        if self._prints_results and trainer.is_global_zero:
            results = sorted(trainer.callback_metrics.items())
            show_table("", ["Metric", "Value"], [(name, f"{float(value):.6g}") for name, value in results])
        if trainer.strategy.root_device.type == "cpu":
            keep_freed_memory(False)


class Reporter:
    """Logs values that already cover all ranks, and withdraws those that an earlier step had and this one lacks."""

    def __init__(self) -> None:
        self._logged: dict[str, set[str]] = {}

    def log(self, module: LightningModule, metrics: dict[str, float]) -> None:
        hook, trainer = current_hook(module), module.trainer
        for name in self._logged.get(hook, set()) - metrics.keys():
            forget_metric(module, name)
        self._logged[hook] = set(metrics)
        headline = ("reward", "kl") if any(name.endswith("/reward") for name in metrics) else ("loss",)
        step = module.global_step + trainer.training  # Loggers count finished steps, as max_steps does.
        for name, value in (metrics | {"step": step} if trainer.state.fn == "fit" else metrics).items():
            shown = name.partition("/")[2] in headline
            module.log(name, float(value), prog_bar=shown, batch_size=1, rank_zero_only=True)


def back_to_its_device(module: LightningModule) -> None:
    """Return a module to the device of its last run, unless the user has since put it somewhere, even on the CPU."""
    left_on, ran_on = _PARKED.pop(module, (None, None))
    if module.device is left_on and ran_on != left_on:  # Every `to` or `cpu` gives it a new `device` object.
        with torch.inference_mode(False):
            module.to(ran_on)


def running_fit(module: object) -> Trainer | None:
    """The Trainer, while it is fitting this module."""
    trainer = module.trainer if isinstance(module, LightningModule) and has_trainer(module) else None
    return trainer if trainer and trainer.state.fn == "fit" and not trainer.state.stopped else None


def progress_of(module: object, step: int) -> dict[str, Any]:
    """What rewards are told in `trainer_state`."""
    if (trainer := running_fit(module)) is None:
        return {"global_step": step, "max_steps": max(step, 1), "epoch": 0.0}
    return {
        "global_step": step,
        "max_steps": trainer.estimated_stepping_batches,
        "epoch": step / trainer.num_training_batches,
        "is_world_process_zero": trainer.is_global_zero,
        "is_local_process_zero": trainer.local_rank == 0,
    }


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
