from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lit_rl.algorithms.base import Algorithm
from lit_rl.runs.folder import CONFIG, EXPORT, replacing, writing
from lit_rl.runs.manifest import FORMAT_VERSION
from lit_rl.runs.owner import RunFolder
from lit_rl.runs.ranks import on_first_rank

HEADER = f"# lit_rl config, format {FORMAT_VERSION}\n"


class ConfigAndExport(Callback):
    """What the command line adds to a run folder: its config, and an export when training ends."""

    def __init__(self, config: str) -> None:
        self.config = config

    def setup(self, trainer: Trainer, pl_module: Algorithm, stage: str) -> None:
        folder = RunFolder.of(trainer)
        folder.claim(trainer, *[CONFIG] * _is_ours(folder.path / CONFIG))

    def on_fit_start(self, trainer: Trainer, pl_module: Algorithm) -> None:
        folder = RunFolder.of(trainer)
        if folder.resumed_at is None:
            on_first_rank(trainer, lambda: self._write_config(folder.path / CONFIG))

    def on_train_batch_end(self, trainer: Trainer, pl_module: Algorithm, *args: Any, **kwargs: Any) -> None:
        folder = RunFolder.of(trainer)
        if folder.resumed_at == trainer.global_step - 1:  # Only now are a resumed run's new settings true of it.
            on_first_rank(trainer, lambda: self._write_config(folder.path / CONFIG))
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # This, unlike max_steps, makes Lightning validate before it ends.

    def on_fit_end(self, trainer: Trainer, pl_module: Algorithm) -> None:
        folder = Path(trainer.default_root_dir, EXPORT)
        pl_module.export(folder)
        rank_zero_info(f"Exported to {folder}")

    def _write_config(self, path: Path) -> None:
        if path.exists() and not _is_ours(path):
            with writing(path):  # It is the user's own, with their comments.
                path.replace(path.with_name("config.original.yaml"))
        with replacing(path) as file:
            file.write((HEADER + self.config).encode())


def _is_ours(config: Path) -> bool:
    return config.is_file() and config.read_bytes().startswith(b"# lit_rl config")
