"""The base of callbacks that keep a file of what each step did."""

from pathlib import Path
from typing import Any

from lightning import Callback, Trainer

from lit_rl.algorithms.base import Algorithm
from lit_rl.runs.owner import RunFolder
from lit_rl.runs.ranks import on_first_rank


class Recorder(Callback):
    """Calls `record` on rank 0 after each step and each evaluation, with the number of finished steps.

    A run that is killed has written past its last checkpoint, so a resume first calls `rewind`.
    """

    files: tuple[str, ...] = ()  # what it writes in the run folder

    def record(self, trainer: Trainer, module: Algorithm, split: str) -> None:
        raise NotImplementedError

    def rewind(self, trainer: Trainer, step: int) -> None:
        """Forget what came after `step`. A fresh run rewinds to −1."""

    def folder(self, trainer: Trainer) -> Path:
        return RunFolder.of(trainer).records(trainer)

    def setup(self, trainer: Trainer, pl_module: Algorithm, stage: str) -> None:
        RunFolder.of(trainer).claim(trainer, *self.files)

    def on_fit_start(self, trainer: Trainer, pl_module: Algorithm) -> None:
        resumed_at = RunFolder.of(trainer).resumed_at
        step = (trainer.global_step or -1) if resumed_at is None else resumed_at
        on_first_rank(trainer, lambda: self.rewind(trainer, step))

    def on_train_batch_end(self, trainer: Trainer, pl_module: Algorithm, *args: Any, **kwargs: Any) -> None:
        on_first_rank(trainer, lambda: self.record(trainer, pl_module, "train"))

    def on_validation_end(self, trainer: Trainer, pl_module: Algorithm) -> None:
        on_first_rank(trainer, lambda: self.record(trainer, pl_module, "val"))

    def on_test_end(self, trainer: Trainer, pl_module: Algorithm) -> None:
        on_first_rank(trainer, lambda: self.record(trainer, pl_module, "test"))


def is_partial(trainer: Trainer) -> bool:
    """Whether this is a sanity check that leaves out some of the validation batches."""
    return trainer.sanity_checking and trainer.num_sanity_val_batches != trainer.num_val_batches
