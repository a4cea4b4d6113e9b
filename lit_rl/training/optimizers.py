"""The optimiser and its schedule, from an algorithm's settings."""

import inspect
import math
from typing import Any, Literal

import torch
from lightning import Trainer
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from transformers import get_scheduler

from lit_rl.errors import require, require_at_least, require_choice
from lit_rl.internals import leave_unscaling_to_the_scaler

Scheduler = Literal["cosine", "linear"] | LRSchedulerCallable | None


def make_optimizer(make: OptimizerCallable | None, groups: list[Any], lr: float | None) -> torch.optim.Optimizer:
    if make is None:
        adam = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
        leave_unscaling_to_the_scaler(adam)
        return adam
    optimizer = make(groups)
    usual = getattr(inspect.signature(type(optimizer)).parameters.get("lr"), "default", None)
    require(
        lr is None or optimizer.defaults.get("lr") in (lr, usual),
        f"lr is {lr}, but the optimizer has its own lr of {optimizer.defaults.get('lr')}. Give one.",
    )
    return optimizer


def check_scheduler(scheduler: Scheduler, warmup_steps: float) -> None:
    require_at_least(0, warmup_steps=warmup_steps)
    if callable(scheduler):
        require(not warmup_steps, "warmup_steps cannot be added to your own scheduler. Remove one of the two.")
    else:
        require_choice("scheduler", scheduler, ("cosine", "linear", None))


def make_scheduler(trainer: Trainer, scheduler: Scheduler, warmup: float, optimizer: torch.optim.Optimizer) -> Any:
    if callable(scheduler):
        return scheduler(optimizer)
    if scheduler is None and not 0 < warmup < 1:
        return get_scheduler("constant_with_warmup", optimizer, int(warmup)) if warmup else None
    steps = trainer.estimated_stepping_batches
    require(0 <= steps < math.inf, "The schedule needs to know the run's length. Set max_steps or max_epochs.")
    rising = math.ceil(warmup * steps if warmup < 1 else warmup)
    return get_scheduler(scheduler or "constant_with_warmup", optimizer, rising, int(steps))
