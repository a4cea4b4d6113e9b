"""The optimiser and its schedule, from an algorithm's settings."""

import inspect
import math
from typing import Any, Literal

import torch
from lightning import Trainer
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from transformers import get_scheduler

from lit_rl.errors import require, require_at_least, require_choice

Scheduler = Literal["cosine", "linear"] | LRSchedulerCallable | None


def make_optimizer(
    trainer: Trainer, make: OptimizerCallable | None, groups: list[Any], lr: float | None
) -> torch.optim.Optimizer:
    if make is None:
        # Lightning cannot clip a fused optimiser's gradients while a scaler is in use.
        fused = getattr(trainer.precision_plugin, "scaler", None) is None
        return torch.optim.AdamW(groups, weight_decay=0.0, fused=fused)
    optimizer = make(groups)
    usual = getattr(inspect.signature(type(optimizer)).parameters.get("lr"), "default", None)
    require(
        lr is None or optimizer.defaults.get("lr") in (lr, usual),
        f"lr is {lr}, but the optimizer has its own lr of {optimizer.defaults.get('lr')}. Give one.",
    )
    return optimizer


def check_scheduler(scheduler: Scheduler, warmup_steps: int) -> None:
    require_at_least(0, warmup_steps=warmup_steps)
    if callable(scheduler):
        require(not warmup_steps, "warmup_steps cannot be added to your own scheduler. Remove one of the two.")
    elif scheduler is not None:
        require_choice("scheduler", scheduler, ("cosine", "linear"))


def make_scheduler(trainer: Trainer, scheduler: Scheduler, warmup_steps: int, optimizer: torch.optim.Optimizer) -> Any:
    if callable(scheduler):
        return scheduler(optimizer)
    if scheduler is None:
        return get_scheduler("constant_with_warmup", optimizer, warmup_steps) if warmup_steps else None
    steps = trainer.estimated_stepping_batches
    require(0 <= steps < math.inf, f"The {scheduler} schedule needs an end. Set the Trainer's max_steps or max_epochs.")
    return get_scheduler(scheduler, optimizer, warmup_steps, int(steps))
