"""The optimiser and its schedule, from an algorithm's settings."""

import inspect
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from lightning import Trainer
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from transformers import get_scheduler

from lit_rl.errors import require, require_at_least, require_choice
from lit_rl.internals import leave_unscaling_to_the_scaler
from lit_rl.runs import resume
from lit_rl.runs.checkpoint import KEY
from lit_rl.training.step import Step

Scheduler = Literal["cosine", "linear"] | LRSchedulerCallable | None


@dataclass
class Optimisers:
    """Makes a fit's optimiser and schedule. In a resumed fit, the settings that are given now win over those saved."""

    make: OptimizerCallable | None
    scheduler: Scheduler
    warmup_steps: float
    resumed: dict[str, Any] | None = None  # a checkpoint whose optimiser Lightning is about to restore
    given: dict[str, Any] = field(default_factory=lambda: {"rates": [], "optimizer": {}})  # for checkpoints to keep

    def __post_init__(self) -> None:
        require_at_least(0, warmup_steps=self.warmup_steps)
        if callable(self.scheduler):
            require(not self.warmup_steps, "warmup_steps cannot be added to your own scheduler. Remove one of the two.")
        else:
            require_choice("scheduler", self.scheduler, ("cosine", "linear", None))

    def configure(self, module: Step, lr: float | None, head_lr: float | None) -> Any:
        body = [p for p in module.network.parameters() if p.requires_grad]
        ours = {id(p) for p in body}
        heads = [p for p in module.parameters() if p.requires_grad and id(p) not in ours]
        require(body or heads, "Every weight is frozen, so there is nothing to train.")
        groups: list[Any] = [
            {"params": parameters} | ({} if rate is None else {"lr": rate})
            for parameters, rate in ((body, lr), (heads, lr if head_lr is None else head_lr))
            if parameters
        ]
        optimizer = make_optimizer(self.make, groups, lr)
        leave_unscaling_to_the_scaler(optimizer)
        rates = [float(group["lr"]) for group in optimizer.param_groups]
        self.given = {"rates": rates, "optimizer": resume.optimizer_settings(optimizer)}
        checkpoint, self.resumed = self.resumed, None
        if checkpoint:
            resume.carry_settings(checkpoint, optimizer, checkpoint[KEY]["resume"].get("optimizer"))
        scheduler = make_scheduler(module.trainer, self.scheduler, self.warmup_steps, optimizer)
        if checkpoint:
            resume.carry_schedule(checkpoint, optimizer, scheduler, checkpoint[KEY]["resume"]["rates"], rates)
        if scheduler is None:
            return optimizer
        schedule = {"scheduler": scheduler, "interval": "step", "monitor": getattr(scheduler, "monitor", None)}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


def make_optimizer(make: OptimizerCallable | None, groups: list[Any], lr: float | None) -> torch.optim.Optimizer:
    if make is None:
        return torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
    optimizer = make(groups)
    usual = getattr(inspect.signature(type(optimizer)).parameters.get("lr"), "default", None)
    require(
        lr is None or optimizer.defaults.get("lr") in (lr, usual),
        f"lr is {lr}, but the optimizer has its own lr of {optimizer.defaults.get('lr')}. Give one.",
    )
    return optimizer


def make_scheduler(trainer: Trainer, scheduler: Scheduler, warmup: float, optimizer: torch.optim.Optimizer) -> Any:
    if callable(scheduler):
        return scheduler(optimizer)
    if scheduler is None and not 0 < warmup < 1:
        return get_scheduler("constant_with_warmup", optimizer, int(warmup)) if warmup else None
    steps = trainer.estimated_stepping_batches
    require(0 <= steps < math.inf, "The schedule needs to know the run's length. Set max_steps or max_epochs.")
    rising = math.ceil(warmup * steps if warmup < 1 else warmup)
    return get_scheduler(scheduler or "constant_with_warmup", optimizer, rising, int(steps))
