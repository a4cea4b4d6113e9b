from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lightning import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lit_rl.errors import UsageError
from lit_rl.runs.folder import CONFIG, EXPORT, replacing, writing
from lit_rl.runs.manifest import FORMAT_VERSION
from lit_rl.runs.ranks import on_first_rank

HEADER = f"# lit_rl config, format {FORMAT_VERSION}\n"


class RunFolder(Callback):
    """Claims the run folder for one `fit`, writes its config there, and exports when training ends."""

    def __init__(self, config: str) -> None:
        self.config = config
        self._lock: FileLock | None = None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        on_first_rank(trainer, lambda: self._claim(Path(trainer.default_root_dir)))

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """By now a resume has been accepted, so a refused one leaves the earlier config as it was."""
        on_first_rank(trainer, lambda: self._write_config(Path(trainer.default_root_dir, CONFIG)))

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # This, unlike max_steps, makes Lightning validate before it ends.

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        folder = Path(trainer.default_root_dir, EXPORT)
        pl_module.export(folder)
        rank_zero_info(f"Exported to {folder}")

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _claim(self, folder: Path) -> None:
        """The system releases the lock when its process dies, so a killed run leaves nothing to clear."""
        self._lock = FileLock(folder / ".lock", blocking=False)
        with writing(folder / ".lock"):
            try:
                self._lock.acquire()
            except Timeout:
                raise UsageError(
                    f"Another run is using {folder}. Wait for it to end, or choose another --trainer.default_root_dir."
                ) from None

    def _write_config(self, path: Path) -> None:
        if path.exists() and not path.read_bytes().startswith(b"# lit_rl config"):
            with writing(path):  # It is the user's own, with their comments.
                path.replace(path.with_name("config.original.yaml"))
        with replacing(path) as file:
            file.write((HEADER + self.config).encode())
