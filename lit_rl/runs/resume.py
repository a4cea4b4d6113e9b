"""Exact resuming: the parts of a run's state that Lightning does not restore."""

import random
from typing import Any

import numpy as np
import torch


def random_state(device: torch.device) -> dict[str, Any]:
    """The global generators. lit_rl does not draw from them while training, but users' code may."""
    kind, keys, *rest = np.random.get_state()
    state = {"python": random.getstate(), "numpy": (kind, np.asarray(keys).tolist(), *rest)}
    if device.type != "cpu":
        state["device"] = torch.get_device_module(device).get_rng_state(device)
    return state | {"torch": torch.get_rng_state()}


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    if device.type != "cpu" and "device" in state:
        torch.get_device_module(device).set_rng_state(state["device"].cpu(), device)


def place_loops(checkpoint: dict[str, Any], epoch: int, batch: int) -> None:
    """Rewrite Lightning's counters to "between two steps, about to start this batch of this epoch".

    As saved, they depend on the hook that saved them and on the old batch size, and Lightning then
    repeats or skips batches and validations.
    """
    loop, step = checkpoint["loops"]["fit_loop"], checkpoint["global_step"]

    def settle(counters: dict[str, int], done: int, begun: int = 0) -> None:
        counters.update({name: done + begun * (name in ("ready", "started")) for name in counters})

    for scope in ("total", "current"):
        settle(loop["epoch_progress"][scope], epoch, begun=batch > 0)
        settle(loop["epoch_loop.val_loop.batch_progress"][scope], 0)
    settle(loop["epoch_loop.batch_progress"]["total"], step)
    settle(loop["epoch_loop.batch_progress"]["current"], batch)
    loop["epoch_loop.batch_progress"]["is_last_batch"] = False
    loop["epoch_loop.val_loop.batch_progress"]["is_last_batch"] = False
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step
    checkpoint["epoch"] = epoch


def rescale_rates(optimizer: Any, schedulers: list[Any], old: list[float], new: list[float]) -> None:
    """A restored optimiser brings its old learning rates. Let a newly given rate win."""
    for i, (group, before, now) in enumerate(zip(optimizer.param_groups, old, new, strict=True)):
        if before != now:
            group["lr"] = group["lr"] / before * now if before else now
            if "initial_lr" in group:
                group["initial_lr"] = now
            for scheduler in schedulers:
                if hasattr(scheduler, "base_lrs"):
                    scheduler.base_lrs[i] = now
        for scheduler in schedulers:
            if type(scheduler) is torch.optim.lr_scheduler.LambdaLR:  # A raised max_steps stretches a named schedule.
                group["lr"] = now * scheduler.lr_lambdas[i](scheduler.last_epoch)
