"""Saves the last finished step when a fit ends early, whatever the cause.

A step that was under way is first undone. The ranks save together if all of them have ended outside a pass. Otherwise
the others may be waiting in a collective, so a rank that holds the whole model saves by itself.
"""

import copy
import sys
import time
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor

from lit_rl.errors import UsageError, require
from lit_rl.internals import FindsLastCheckpoint, whole_checkpoint
from lit_rl.runs.folder import LAST, writing
from lit_rl.runs.module import Module
from lit_rl.runs.owner import RunFolder
from lit_rl.runs.ranks import alone, is_in_pass, is_sharded, on_first_rank, store
from lit_rl.runs.resume import random_state, set_random_state
from lit_rl.runs.saving import save, write
from lit_rl.runs.spool import spooled

MOST_COPIED = 2**27  # trained weights on one rank. With Adam's moments they take 1.5 GiB of host memory.
MEETING_SECONDS = 10.0


class StepStart:
    """What a step changes, as it was before. The weights are copied only where a step has several updates."""

    def __init__(self, trainer: Trainer, module: Module, updates_once: bool) -> None:
        self.trainer, self.module, self.updates_once, self.step = trainer, module, updates_once, trainer.global_step
        self.state = copy.deepcopy((self.module.saved_state(), trainer.precision_plugin.state_dict()))
        self.random = random_state(self.module.network.device)
        self.moved = self.is_moving = False
        self.copies: list[tuple[Tensor, Tensor, dict[str, Any]]] | None = None

    def before_update(self, optimizer: Any) -> None:
        if not self.moved and not self.updates_once:
            weights = [p for group in optimizer.param_groups for p in group["params"]]
            if sum(_local(p).numel() for p in weights) <= MOST_COPIED:
                self.copies = self._copied([(p, optimizer.state.get(p, {})) for p in weights])
        self.moved = self.is_moving = True

    def _copied(self, live: list[tuple[Tensor, dict[str, Any]]]) -> list[tuple[Tensor, Tensor, dict[str, Any]]]:
        """To the host. Sharded CPU ranks use a file, or they would hold nearly twice their share."""
        tensors = [_local(x) for p, state in live for x in (p, *state.values()) if isinstance(x, Tensor)]
        if is_sharded(self.trainer) and tensors[0].is_cpu:
            copies = iter(spooled(tensors, self.trainer.default_root_dir))
        else:
            copies = (tensor.to("cpu", copy=True) for tensor in tensors)
        return [
            (
                p,
                next(copies),
                {k: next(copies) if isinstance(x, Tensor) else copy.deepcopy(x) for k, x in state.items()},
            )
            for p, state in live
        ]

    @property
    def is_lost(self) -> bool:
        return self.moved and not self.copies

    def go_back(self) -> None:
        require(not (self.is_lost and self.is_moving), "the optimiser was in the middle of changing the weights")
        optimizer = self.trainer.optimizers[0]
        for parameter, value, state in self.copies or ():
            _put(parameter, value)
            optimizer.state[parameter] = {name: _put(optimizer.state[parameter][name], x) for name, x in state.items()}
        self.module.restore_state(self.state[0])
        self.trainer.precision_plugin.load_state_dict(self.state[1])
        set_random_state(self.random, self.module.network.device)


class Rescue(Callback):
    """Every fit has one, after the user's callbacks. It saves unless the Trainer's checkpointing is off."""

    def __init__(self, module: Module, updates_once: bool) -> None:
        self.module, self.updates_once = module, updates_once
        self._start: StepStart | None = None
        self._path: Path | None = None  # while there is training to save
        self._name = ""  # of this fit, in the ranks' store

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.checkpoint_callback is not None:
            self._path, self._name = on_first_rank(trainer, lambda: (_place(trainer), uuid.uuid4().hex))
            trainer.optimizers[0].register_step_post_hook(self._after_update)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._start = StepStart(trainer, self.module, self.updates_once) if self._path else None

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if self._start:
            self._start.before_update(optimizer)

    def _after_update(self, *_: Any) -> None:
        if self._start:
            self._start.is_moving = False

    def on_train_end(self, *_: Any) -> None:
        self._start = self._path = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        folder, step = RunFolder.of(trainer), trainer.global_step
        try:
            start = self._start if self._start and self._start.step == step else None
            if self._path and start and start.is_lost and step != folder.saved_step:
                self._save(trainer, start, path := self._path.with_name("interrupted.ckpt"))
                news = "with some updates of the next step, which were too large to undo. The run can resume from it."
                _tell(trainer, exception, f"Step {step} is saved in {path}, {news}")
            elif self._path and step:
                if step != folder.saved_step:
                    self._save(trainer, start, self._path)
                path = self._path if self._path.exists() else Path(trainer.ckpt_path or "")
                _tell(trainer, exception, f"Step {step} is saved in {path}, from which the run can resume.")
        except Exception as error:  # It must not hide what ended the run.
            _tell(trainer, exception, f"Step {step} could not be saved: {error}. Any earlier checkpoint is whole.")
        finally:
            self.on_train_end()
            folder.release()

    def _save(self, trainer: Trainer, start: StepStart | None, path: Path) -> None:
        ready = False
        try:
            if start:
                start.go_back()
            ready = not is_in_pass(trainer)
        finally:
            together = trainer.world_size == 1 or self._meet(trainer, ready)
        if together:
            save(trainer, path)
            return
        require(not is_sharded(trainer), "the weights are sharded, and not every rank could give its part")
        with writing(path), FileLock(path.with_name(".saving")), alone(trainer):
            # Several ranks may come here, and one of them is enough.
            if not path.exists() or _saved_by(path) != [self._name, trainer.global_step]:
                write(whole_checkpoint(trainer) | {"rescued": [self._name, trainer.global_step]}, path)

    def _meet(self, trainer: Trainer, ready: bool) -> bool:
        """Whether all ranks are ready, at the same step. The first to know decides for all, so none waits in vain."""
        with suppress(RuntimeError):  # The store may have ended with its rank.
            shared, arrived, verdict = store(), f"{self._name}/{trainer.global_step}", f"{self._name}/verdict"
            everyone = ready and shared.add(arrived, 1) == trainer.world_size
            deadline = time.monotonic() + MEETING_SECONDS
            while ready and not everyone and not shared.check([verdict]) and time.monotonic() < deadline:
                time.sleep(0.02)
            return shared.compare_set(verdict, "", "together" if everyone else "alone") == b"together"
        return False


def _place(trainer: Trainer) -> Path:
    """`last.ckpt`, unless nothing has claimed that name and the file is another run's."""
    saver = trainer.checkpoint_callback
    if any(isinstance(callback, FindsLastCheckpoint) for callback in trainer.checkpoint_callbacks):
        return RunFolder.of(trainer).path / LAST
    folder = Path(getattr(saver, "dirpath", None) or (RunFolder.of(trainer).path / LAST).parent).resolve()
    resumed = trainer.ckpt_path and Path(trainer.ckpt_path).resolve()
    paths = (folder / (f"last-v{n}.ckpt" if n else "last.ckpt") for n in count())
    return next(path for path in paths if path == resumed or not path.exists())


def _saved_by(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True).get("rescued")


def _tell(trainer: Trainer, exception: BaseException, news: str) -> None:
    if isinstance(exception, UsageError):
        exception.args = (f"{exception}\n{news}",)
    elif isinstance(exception, Exception):
        exception.add_note(news)
    elif trainer.is_global_zero:
        print(news, file=sys.stderr)


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.inference_mode(False)
def _put(live: Any, saved: Any) -> Any:
    if not isinstance(saved, Tensor):
        return saved
    _local(live).copy_(saved)
    return live
