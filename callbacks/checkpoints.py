import math
import shutil
import signal
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from lit_rl.algorithms.base import Algorithm
from lit_rl.callbacks.recorder import is_partial
from lit_rl.errors import require, require_at_least, require_choice, require_positive
from lit_rl.internals import FindsLastCheckpoint
from lit_rl.runs.best import STATE_KEY, record_in
from lit_rl.runs.folder import BEST, LAST, replacing, writing
from lit_rl.runs.owner import RunFolder
from lit_rl.runs.ranks import gather, on_first_rank
from lit_rl.runs.saving import save
from lit_rl.runs.signals import Listener, listeners


class SafeCheckpoint(FindsLastCheckpoint, ModelCheckpoint):
    """Keeps `checkpoints/last.ckpt` in the run folder, written atomically, and stops safely on a signal.

    After SIGTERM, SIGUSR1 or Ctrl-C to any rank, the last finished step is saved, and every rank exits with 128 plus
    the signal's number. A step that is still sampling or scoring is dropped. The end of training is always saved.

    Args:
        every_n_steps: Save after this many steps.
        every_minutes: Save when this long has passed since the last save.
        monitor: Also keep `checkpoints/best.ckpt`, by this validation metric. `lit-rl fit` then exports that.
        mode: Whether the best is its "min" or its "max". By default "min" for a loss, and otherwise "max".
    """

    def __init__(
        self,
        every_n_steps: int | None = None,
        every_minutes: float | None = 10,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        # The base saves nothing. It is here so that the Trainer's ckpt_path="last" and "best" find our files.
        super().__init__(save_top_k=0)
        require_at_least(1, every_n_steps=every_n_steps)
        require_positive(every_minutes=every_minutes)
        require_choice("mode", mode, ("min", "max", None))
        self.every_n_steps, self.every_minutes, self.metric = every_n_steps, every_minutes, monitor
        self.sign = -1 if mode == "min" or (mode is None and str(monitor).endswith(("loss", "perplexity"))) else 1
        self.best = -math.inf
        self._saved_time = 0.0

    @property
    def state_key(self) -> str:
        return STATE_KEY

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": [self.metric, self.sign], "best": self.best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["monitor"] == [self.metric, self.sign]:
            self.best = state_dict["best"]

    def last_checkpoints(self, trainer: Trainer) -> set[str]:
        return {str(path) for path in [Path(trainer.default_root_dir, LAST)] if path.exists()}

    def setup(self, trainer: Trainer, pl_module: Algorithm, stage: str) -> None:
        RunFolder.of(trainer).claim(trainer, LAST, BEST)
        self.best_model_path = str(Path(trainer.default_root_dir, BEST)) if self.metric else ""
        if stage == "fit":
            self.best = self.best if trainer.global_step else -math.inf  # A resume restores it after this.
            on_first_rank(trainer, lambda: _try_writing(Path(trainer.default_root_dir, LAST)))

    def on_fit_start(self, trainer: Trainer, pl_module: Algorithm) -> None:
        if self.metric and RunFolder.of(trainer).resumed_at is not None:
            self.best = on_first_rank(trainer, lambda: self._find_best(trainer))

    def _find_best(self, trainer: Trainer) -> float:
        """The value to beat after a resume. It is that of a file which this folder has, or else there is none."""
        folder, resumed = RunFolder.of(trainer).path, Path(str(trainer.ckpt_path)).resolve()
        own, beside = record_in(folder / BEST), resumed.with_name(Path(BEST).name)
        # A kill between the two saves leaves `best.ckpt` ahead of `last.ckpt`.
        goes_on = resumed == (folder / LAST).resolve() and own.get("monitor") == [self.metric, self.sign]
        if goes_on or own == self.state_dict():
            return own["best"]
        if record_in(beside) != self.state_dict():
            return -math.inf
        with beside.open("rb") as source, replacing(folder / BEST) as file:
            shutil.copyfileobj(source, file)
        return self.best

    def on_sanity_check_start(self, trainer: Trainer, pl_module: Algorithm) -> None:
        self._listen(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: Algorithm) -> None:
        require(
            self.metric is None or (trainer.enable_validation and trainer.val_dataloaders != []),
            f"monitor is {self.metric!r}, but this run never validates. Give it validation rows, as with the data's "
            "`validation` or `validation_fraction`, and leave limit_val_batches above 0.",
        )
        self._listen(trainer)
        self._saved_time = time.monotonic()

    def on_train_batch_start(self, trainer: Trainer, pl_module: Algorithm, batch: Any, batch_idx: int) -> None:
        """Between two steps, when the earlier one's validation and logging are over."""
        overdue = self.every_minutes is not None and time.monotonic() - self._saved_time > self.every_minutes * 60
        received, late = map(max, zip(*gather(trainer, lambda: (listeners[trainer].number, overdue)), strict=True))
        if received:
            raise SystemExit(128 + received)  # Like every early end, it is saved by `Rescue`.
        if late or (self.every_n_steps and trainer.global_step % self.every_n_steps == 0):
            self._save_last(trainer)

    def on_exception(self, trainer: Trainer, pl_module: Algorithm, exception: BaseException) -> None:
        if trainer in listeners and listeners[trainer].number:
            name = signal.Signals(listeners[trainer].number).name
            rank_zero_info(
                f"\nStopped by {name} after step {trainer.global_step}. "
                "To go on, repeat the command with `--ckpt_path last`."
            )
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Trainer, pl_module: Algorithm, stage: str) -> None:
        if trainer in listeners:
            listeners[trainer].close()

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        pass

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Algorithm) -> None:
        pass

    def on_validation_end(self, trainer: Trainer, pl_module: Algorithm) -> None:
        if self.metric is None or trainer.state.fn != "fit" or is_partial(trainer):
            return
        metrics = dict(trainer.callback_metrics) | pl_module.latest_metrics
        known = ", ".join(pl_module.latest_metrics)
        require(self.metric in metrics, f"monitor is {self.metric!r}, but validation logs only {known}.")
        value = on_first_rank(trainer, lambda: self.sign * float(metrics[str(self.metric)]))
        if value > self.best and not trainer.sanity_checking:
            self.best = value
            pl_module.validated = pl_module.validated | {"best_by": self.metric}
            save(trainer, Path(trainer.default_root_dir, BEST))
            self._save_last(trainer)  # Or a resume could replace the best with something worse.

    def on_train_end(self, trainer: Trainer, pl_module: Algorithm) -> None:
        self._save_last(trainer)

    def _save_last(self, trainer: Trainer) -> None:
        folder = RunFolder.of(trainer)
        if trainer.global_step != folder.saved_step:
            self.last_model_path = save(trainer, folder.path / LAST)
        folder.saved_step, self._saved_time = trainer.global_step, time.monotonic()

    def _listen(self, trainer: Trainer) -> None:
        if trainer not in listeners:
            Listener(trainer)


def _try_writing(path: Path) -> None:
    with writing(path), tempfile.TemporaryFile(dir=path.parent):
        pass
