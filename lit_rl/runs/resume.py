"""Exact resuming: the parts of a run's state that Lightning does not restore."""

import random
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_rl.errors import require
from lit_rl.internals import set_logged_step
from lit_rl.runs.checkpoint import KEY
from lit_rl.runs.manifest import plain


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


class RandomStates(Callback):
    """Puts each rank's generators back as training resumes, after all else that may draw from them."""

    _states: Sequence[dict[str, Any]] = ()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._states = checkpoint[KEY]["resume"]["random"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(self._states) == trainer.world_size:
            set_random_state(self._states[trainer.global_rank], pl_module.device)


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
    set_logged_step(checkpoint, step)
    checkpoint["epoch"] = epoch


def optimizer_settings(optimizer: Any) -> dict[str, Any]:
    """What a new optimiser was given, apart from its rates."""
    groups: list[dict[str, Any]] = [{} for _ in optimizer.param_groups]
    for kept, group in zip(groups, optimizer.param_groups, strict=True):
        for name in optimizer.defaults.keys() & group.keys() - {"lr"}:
            with suppress(TypeError):
                kept[name] = plain(group[name])
    return {"class": type(optimizer).__name__, "groups": groups}


def carry_settings(checkpoint: dict[str, Any], optimizer: Any, old: dict[str, Any] | None) -> None:
    """Rewrite what Lightning is about to restore, so that the optimiser's settings that are given now win.

    Those that are given as before keep their saved values, since some optimisers keep state among them. `old` is
    None for a checkpoint that does not say what was given.
    """
    new = optimizer_settings(optimizer)
    mend = "Resume with the earlier optimizer, or export the checkpoint and start a new run from the export."
    kind = old["class"] if old else new["class"]
    require(
        kind == new["class"] or {kind, new["class"]} == {"Adam", "AdamW"},
        f"The checkpoint holds the state of {kind}, which {new['class']} cannot use. {mend}",
    )
    if old is None and not type(optimizer).__module__.startswith("torch."):
        return
    for saved in checkpoint.get("optimizer_states", [])[:1]:
        before = old["groups"] if old else [{}] * len(new["groups"])
        for group, given, then, now in zip(
            saved["param_groups"], optimizer.param_groups, before, new["groups"], strict=True
        ):
            for name in ("amsgrad", "centered"):
                require(group.get(name) or not now.get(name), f"{name} needs state that the checkpoint lacks. {mend}")
            group.update({name: given[name] for name in now if name not in then or then[name] != now[name]})


def carry_schedule(
    checkpoint: dict[str, Any], optimizer: Any, scheduler: Any, old: list[float], new: list[float]
) -> None:
    """Rewrite what Lightning is about to restore, so that the rates and the schedule that are given now win.

    Args:
        checkpoint: Its optimiser and scheduler have not been restored yet.
        optimizer: The new optimiser, with `scheduler` on it or none.
        scheduler: It is brought to the checkpoint's step.
        old: Each group's rate as the earlier run was given it, and `new` as this run is.
    """
    if "optimizer_states" not in checkpoint:
        return  # It holds weights only, which Lightning goes on to explain.
    groups = checkpoint["optimizer_states"][0]["param_groups"]
    saved: dict[str, Any] = next(iter(checkpoint["lr_schedulers"]), {})
    fresh = scheduler.state_dict() if scheduler else {}
    # PyTorch's schedules follow from the step alone. Any other may hold what it has seen, as may a rate set by hand.
    watches = isinstance(scheduler, ReduceLROnPlateau)
    if saved.keys() == fresh.keys() and (watches or not type(scheduler).__module__.startswith("torch.")):
        for i, (group, before, now) in enumerate(zip(groups, old, new, strict=True)):
            if before != now:
                group["lr"] = group["lr"] / before * now if before else now
                if "base_lrs" in saved:
                    group["initial_lr"] = saved["base_lrs"][i] = now
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it steps before the optimiser
        for _ in range(checkpoint["global_step"] if scheduler and not watches else 0):
            scheduler.step()
    checkpoint["lr_schedulers"] = [scheduler.state_dict()] if scheduler else []
    for group, given in zip(groups, optimizer.param_groups, strict=True):
        group.update({name: value for name, value in given.items() if name.endswith(("lr", "_momentum"))})
