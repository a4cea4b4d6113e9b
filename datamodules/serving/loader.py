"""Batches whose order depends on the seed and the step alone, so that any rank can resume anywhere."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from lit_rl.datamodules.serving.collate import collate
from lit_rl.datamodules.serving.store import Split
from lit_rl.types import Batch

SPARES_PER_STEP = 8  # A step that takes more spare batches than this takes some of the next step's.
SPARE_SEED = 2**33


class Position(NamedTuple):
    epoch: int = 0
    row: int = 0


@dataclass
class Loader:
    """One rank's share of each global batch. Every row is served once; a short last batch is kept.

    Args:
        position: Where training stands. Without it the loader evaluates: in order, from the first row.
        repeats: Whether every epoch is the first one again.
        standardise: The mean and standard deviation to remove from the rows' scores.
    """

    split: Split
    batch_size: int
    rank: int
    world_size: int
    name: str = ""
    seed: int | None = None
    position: Callable[[], Position] | None = None
    standardise: tuple[float, float] | None = None
    repeats: bool = False

    @property
    def global_size(self) -> int:
        return self.batch_size * self.world_size

    def batches_from(self, row: int) -> int:
        return max(-(-(self.split.size() - row) // self.global_size), 0)

    def __len__(self) -> int:
        if self.split.streamed:
            raise TypeError("A stream has no length.")
        return self.batches_from(0)

    def __iter__(self) -> Iterator[Batch]:
        epoch, row = self.position() if self.position else Position()
        while row < self.split.size(row + 1):
            yield self.batch(Position(epoch, row))
            row += self.global_size

    def batch(self, at: Position) -> Batch:
        return self._share(self._keys(at), first_index=0 if self.position else at.row)

    def spare(self, at: Position, step: int, attempt: int) -> Batch:
        """Rows that are neither in the batch `at` nor in earlier attempts, for as long as there are any.

        They come from a second pass over the data, in an order of its own, in which each step has a place to start.
        """
        seed, start = (self.seed or 0) + SPARE_SEED, step * SPARES_PER_STEP * self.global_size
        draws = (self.split.key(0, row, seed) for row in count(start))
        used, keys = set(self._keys(at)), list[Any]()
        for _ in range(attempt + 1):
            keys = []
            while len(keys) < min(self.global_size, self.split.distinct()):
                if len(used) == self.split.distinct():
                    used = set(keys)
                if (key := next(draws)) not in used:
                    used.add(key)
                    keys.append(key)
        return self._share(keys, first_index=0)

    def _keys(self, at: Position) -> list[Any]:
        epoch, end = 0 if self.repeats else at.epoch, at.row + self.global_size
        return [self.split.key(epoch, row, self.seed) for row in range(at.row, min(end, self.split.size(end)))]

    def _share(self, keys: list[Any], first_index: int) -> Batch:
        places = np.array_split(np.arange(len(keys)), self.world_size)[self.rank]
        records = [self.split.record(keys[place]) for place in places]
        batch = collate(records, (first_index + places).tolist(), self.split.summary.columns)
        if self.standardise and batch.rows:
            batch.rows.extras["scores"] = (batch.rows.extras["scores"] - self.standardise[0]) / self.standardise[1]
        return batch
