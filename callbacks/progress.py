import math
import sys
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

from lit_rl.algorithms.base import Algorithm
from lit_rl.callbacks.recorder import is_partial

HEADLINES = ("reward", "kl", "loss", "accuracy", "auroc")


class StepProgressBar(ProgressBar):
    """One bar for the whole run, with reward and KL, and a line for each validation."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._steps, self._batches = tqdm(disable=True), tqdm(disable=True)

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        if self._enabled:
            tqdm.write(sep.join(map(str, args)), **kwargs)

    def on_train_start(self, trainer: Trainer, pl_module: Algorithm) -> None:
        self._steps = self._bar("Training", trainer.estimated_stepping_batches, initial=trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Algorithm, *args: Any, **kwargs: Any) -> None:
        self._steps.set_postfix_str(_headline(pl_module.latest_metrics, "train"), refresh=False)
        self._steps.update()

    def on_train_end(self, trainer: Trainer, pl_module: Algorithm) -> None:
        self._steps.close()

    def on_validation_start(self, trainer: Trainer, pl_module: Algorithm) -> None:
        batches: Any = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._batches = self._bar("Validating", sum(batches), leave=False, delay=2)

    def on_test_start(self, trainer: Trainer, pl_module: Algorithm) -> None:
        self._batches = self._bar("Testing", sum(trainer.num_test_batches), leave=False, delay=2)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._batches.update()

    on_test_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, pl_module: Algorithm) -> None:
        self._batches.close()
        if trainer.state.fn == "fit" and not is_partial(trainer):
            self.print(f"Validation at step {trainer.global_step}: {_headline(pl_module.latest_metrics, 'val')}")

    def on_test_end(self, trainer: Trainer, pl_module: Algorithm) -> None:
        self._batches.close()

    def on_exception(self, trainer: Trainer, pl_module: Algorithm, exception: BaseException) -> None:
        self._batches.close()
        self._steps.close()

    def _bar(self, name: str, total: float, **options: Any) -> tqdm:
        seconds = 0.1 if sys.stderr.isatty() else 10  # A log file keeps every redraw.
        length = total if 0 < total < math.inf else None
        return tqdm(desc=name, total=length, disable=not self._enabled, mininterval=seconds, **options)


def _headline(metrics: dict[str, float], split: str) -> str:
    return ", ".join(f"{name}={metrics[key]:.3f}" for name in HEADLINES if (key := f"{split}/{name}") in metrics)
