"""Fits a module's work into the memory that its device has free, and makes the pieces smaller if that runs out."""

import gc
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import psutil
import torch
from lightning import Callback, Trainer

from lit_rl.models.network import Network
from lit_rl.runs.ranks import gather, is_sharded
from lit_rl.training.memory import PROCESS, Devices, Limits, Run, choose, needed, peaks
from lit_rl.training.needs import findings_of
from lit_rl.training.workload import Planned, run_of
from lit_rl.types import Rows

T = TypeVar("T")
# A sequence being sampled holds only its cache, so several fit in the memory of one being trained on.
SAMPLED_PER_TRAINED = 4


def free_memory(device: torch.device, processes: int = 1) -> int:
    """The bytes that this process can have of the device, with those that it has already."""
    if device.type != "cpu":
        with suppress(RuntimeError, ValueError):  # A device that cannot say shares the host's memory.
            return int(
                torch.accelerator.get_memory_info(device)[0] + torch.accelerator.memory_reserved(device) + PROCESS
            )
    free = psutil.virtual_memory().available // processes + psutil.Process().memory_info().rss
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # that of a container
        with suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", limit).read_text()) // processes)
    return free


def limits_for(run: Run) -> Limits:
    return choose(run, run.size and run.size * SAMPLED_PER_TRAINED)


class Divides(Protocol):
    """What repeating a pass needs of a module."""

    room: "Room"

    @property
    def network(self) -> Network: ...
    def micro_batches(self, rows: Rows) -> list[Any]: ...


def planned_peak(module: Divides) -> int:
    """The planned peak of a device's tensors in bytes, for a module whose Trainer has begun or ended a `fit`."""
    assert module.room.run is not None
    return max(peaks(module.room.run, module.room.limits).values())


class Room(Callback):
    """A module's `limits`, chosen as each `fit`, `validate`, `test` or `predict` starts.

    Other limits round differently. So a checkpoint keeps them, and a resumed fit takes them again if they still fit.
    """

    def __init__(self, module: Divides) -> None:
        self.module, self.limits = module, Limits()
        self.run: Run | None = None
        self._planned: Planned | None = None
        self._saved: dict[str, Any] = {}

    def renewed(self, planned: Planned) -> "Room":
        self._planned, self.run, self._saved = planned, None, {}
        return self

    def on_train_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self.run is not None or self._planned is None:
            return
        device, trains = trainer.strategy.root_device, trainer.state.fn == "fit"
        memory = min(gather(trainer, lambda: free_memory(device, trainer.num_devices)))
        counts, mixed = (trainer.world_size, trainer.num_devices), "mixed" in trainer.precision
        devices = Devices(memory, device.type != "cpu", *counts, is_sharded(trainer), mixed)
        run = self.run = run_of(self._planned, findings_of(trainer), devices, trains)
        self.limits = limits_for(run)
        if trains and self._saved.get("for") == self._purpose():
            saved = Limits(**self._saved["limits"])
            most, asked = (max(needed(run, limits, full=True)) for limits in (self.limits, saved))
            self.limits = saved if asked <= max(most, devices.usable) else self.limits

    on_validation_start = on_test_start = on_predict_start = on_train_start

    def _purpose(self) -> list[Any]:
        """Limits that were chosen for other settings are not taken again."""
        run = self.run
        assert run is not None
        where = asdict(replace(run.devices, memory=0))
        return [where, asdict(run.batch), run.size, run.tokens, run.checkpointing, run.narrow]

    def state_dict(self) -> dict[str, Any]:
        return {"limits": asdict(self.limits), "for": self._purpose()} if self.run else self._saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def agree(self, tokens: list[int | None]) -> None:
        """Take the lowest of the ranks' limits, so that one checkpoint holds that of all."""
        self.limits = replace(self.limits, tokens=min(filter(None, tokens), default=None))

    def attempt(self, rows: Rows | None, work: Callable[[], T]) -> T:
        """Do `work`, which divides `rows` into micro-batches. If memory runs out, do it again with smaller ones."""
        before = self.limits
        while True:
            try:
                result = work()
                break
            except torch.OutOfMemoryError:
                # A sharded rank may have failed within a gather, in which the others still wait.
                if not rows or self.module.network.sharded or not self._shrink(rows):
                    self.limits = before
                    raise
            gc.collect()  # Only here has the error let go of the failed attempt's tensors.
            torch.cuda.empty_cache()
        if self.limits != before:
            warnings.warn(
                f"A pass ran out of memory. The run goes on with micro-batches of {self.limits.tokens} tokens, which "
                "gives the same results.",
                stacklevel=1,
            )
        return result

    def _shrink(self, rows: Rows) -> bool:
        """Halve the limit until the rows are divided further. Returns whether they can be."""
        pieces = self.module.micro_batches(rows)
        tokens = max(int(piece.sizes.sum()) for piece in pieces)
        tokens = min(tokens, self.limits.tokens or tokens)
        while (tokens := tokens // 2) > 0:
            self.limits = replace(self.limits, tokens=tokens, states=False)
            if len(self.module.micro_batches(rows)) > len(pieces):
                return True
        return False
