"""The one owner of a run folder: its place, its lock, and what a fit may overwrite there."""

import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lit_rl.errors import UsageError, require
from lit_rl.internals import set_hyperparameters, set_root_dir
from lit_rl.runs.checkpoint import KEY
from lit_rl.runs.folder import BEST, LAST, json_line, replacing, writing
from lit_rl.runs.module import Module
from lit_rl.runs.ranks import on_first_rank


@dataclass
class Traces:
    """What a module remembers of its last fit.

    Args:
        files: That fit's files with their times, by which its folder knows the module again.
        given: If that fit had nothing left to train, the module states the arguments and settings of its checkpoint,
            so that exports tell the truth. These are its own, which the next fit brings back.
    """

    files: list[tuple[str, int]] = field(default_factory=list)
    given: tuple[dict[str, Any], dict[str, Any]] | None = None


class Occupant(Module, Protocol):
    traces: Traces
    loaded_from: str | None
    finished_steps: int


class RunFolder(Callback):
    """Every Trainer that runs an algorithm gets one. Callbacks `claim` the files that they write.

    A fit that claims nothing takes no lock and is never refused. Any other loses nothing of an earlier fit:

    - It goes on in the same files if it resumes from `last.ckpt`, or has the earlier fit's module and Trainer.
    - It is refused if the folder holds checkpoints that it does not carry on from.
    - Otherwise the earlier files are put in `earlier/1`, `earlier/2` and so on.
    """

    module: Occupant  # from its `setup` on

    def __init__(self, path: Path) -> None:
        self.path = path
        self.resumed_at: int | None = None
        self.saved_step = 0  # the step of which this fit has a checkpoint
        self._claimed: set[str] = set()
        self._begun = False
        self._trained_with: list[dict[str, Any]] = []  # the arguments and settings in the checkpoint
        self._lock: FileLock | None = None
        self._results: Path | None = None

    @classmethod
    def of(cls, trainer: Any) -> "RunFolder":
        """The first call makes the Trainer's folder absolute, since users' code may change the working directory."""
        for callback in trainer.callbacks:
            if isinstance(callback, cls):
                return callback
        if "://" not in trainer.default_root_dir:
            set_root_dir(trainer, os.path.abspath(trainer.default_root_dir))
        trainer.callbacks = [cls(Path(trainer.default_root_dir)), *trainer.callbacks]
        return trainer.callbacks[0]

    def admit(self, module: Occupant, stage: str) -> None:
        self.module = module
        if stage == "fit" and module.traces.given:
            _state(module, *module.traces.given)
            module.traces.given = None

    def claim(self, trainer: Trainer, *names: str) -> None:
        """Take the folder for this fit, which will write these files. All ranks must call it, in `setup`."""
        if trainer.state.fn == "fit":
            on_first_rank(trainer, self._take)
            self._claimed.update(names)

    def records(self, trainer: Trainer) -> Path:
        """Where metrics and samples go. Each `validate` or `test` has a new folder, which says whose they are."""
        if trainer.state.fn == "fit":
            return self.path
        if self._results is None:
            name, module = getattr(trainer.state.fn, "value", ""), self.module
            self._results = _new_folder(self.path / (f"{name}-{n}" if n > 1 else name) for n in count(1))
            origin = trainer.ckpt_path or module.loaded_from or module.network.source
            with replacing(self._results / "model.json") as file:
                file.write(json_line({"model": origin, "step": module.finished_steps}))
            rank_zero_info(f"Results: {self._results}")
        return self._results

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.resumed_at = checkpoint["global_step"] if trainer.state.fn == "fit" else None
        self._trained_with = [checkpoint[KEY]["arguments"], checkpoint[KEY]["settings"]]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """By now the settings and any checkpoint have been accepted, so a refused fit has moved nothing."""
        self.saved_step = self.resumed_at or 0
        if self._claimed:
            on_first_rank(trainer, lambda: self._keep_earlier(trainer))
            self._begun = True

    def trained_nothing(self, trainer: Trainer) -> bool:
        return self.resumed_at == trainer.global_step

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.trained_nothing(trainer):
            state_as_trained(self.module, self._trained_with)
            rank_zero_info(
                f"Nothing was left to train: the run had already reached step {self.resumed_at}, and keeps the "
                "settings that it was trained with. To go on, raise max_steps or max_epochs."
            )

    def release(self, *_: Any, **__: Any) -> None:
        if self._lock is not None:
            if self._begun:
                self.module.traces.files = self._stamp()
            self._lock.release()
        self._lock = self._results = self.resumed_at = None
        self._claimed, self._begun = set(), False

    teardown = release  # After an exception, `Rescue` calls it, once the run is saved.

    def _take(self) -> None:
        """The system releases the lock when its process dies, so a killed run leaves nothing to clear."""
        if self._lock is not None:
            return
        lock = FileLock(self.path / ".lock", blocking=False, thread_local=False)
        with writing(self.path / ".lock"):
            try:
                lock.acquire()
            except Timeout:
                raise UsageError(
                    f"Another run is using {self.path}. Wait for it to end, or choose another default_root_dir."
                ) from None
        self._lock = lock

    def _stamp(self) -> list[tuple[str, int]]:
        """It changes whenever another fit writes here."""
        files = [self.path / name for name in sorted({LAST, BEST, *self._claimed})]
        return [(str(file), file.stat().st_mtime_ns) for file in files if file.is_file()]

    def _left_by_module(self) -> bool:
        """Whether this module's last fit was also the folder's last."""
        left = dict(self.module.traces.files)
        return any(Path(name).is_relative_to(self.path) for name in left) and all(
            left.get(name) == time for name, time in self._stamp() if name in left or name.endswith(".ckpt")
        )

    def _keep_earlier(self, trainer: Trainer) -> None:
        if not self._left_by_module():
            refuse_if_used(self.path, trainer.ckpt_path)
        resumed, last = trainer.ckpt_path and Path(trainer.ckpt_path).resolve(), self.path / LAST
        goes_back = resumed and resumed.is_relative_to(self.path.resolve())
        if goes_back and (resumed == last.resolve() or not last.exists()):
            return
        if not resumed and trainer.global_step and self._left_by_module():
            return
        names = [name for name in sorted({LAST, BEST, *self._claimed}) if (self.path / name).is_file()]
        if not names:
            return
        earlier = _new_folder(self.path / "earlier" / str(n) for n in count(1))
        keep: Callable[[Path, Path], Any] = shutil.copy2 if goes_back else Path.replace
        for name in names:
            with writing(earlier / name):
                keep(self.path / name, earlier / name)
        rank_zero_info(f"The files of an earlier fit are kept in {earlier}.")


def state_as_trained(module: Occupant, trained_with: list[dict[str, Any]]) -> None:
    """Until its next fit, the module states these arguments and settings, which are a checkpoint's."""
    given = module.traces.given = module.traces.given or (module.arguments, dict(module.hparams))
    # Where the models are is a fact of today, as they may have moved.
    places = module.network_argument, "tokenizer", "reference", "teacher"
    pairs = zip(trained_with, given, strict=True)
    _state(module, *(then | {name: now[name] for name in places if name in now} for then, now in pairs))


def _state(module: Module, arguments: dict[str, Any], settings: dict[str, Any]) -> None:
    module.arguments = arguments
    set_hyperparameters(module, settings)


def refuse_if_used(folder: Path, resumed: str | os.PathLike | None, files: Iterable[str] = (LAST, BEST)) -> None:
    if resumed is None or not Path(resumed).resolve().is_relative_to(folder.resolve()):
        require(
            not any((folder / name).exists() for name in files),
            f"{folder} already holds a checkpoint or an export. To resume it, add `--ckpt_path last`, or in Python "
            "ckpt_path='last'. For a new run, give the Trainer another default_root_dir.",
        )


def _new_folder(candidates: Iterable[Path]) -> Path:
    """The first that does not exist yet. Two processes never get the same one."""
    for folder in candidates:
        with writing(folder):
            try:
                folder.mkdir()
            except FileExistsError:
                continue
        break
    return folder
