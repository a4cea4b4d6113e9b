"""Batches whose order depends on the seed and the step alone, so that any rank can resume anywhere."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lit_rl.datamodules.collate import collate
from lit_rl.datamodules.store import Split
from lit_rl.types import Batch


class Position(NamedTuple):
    epoch: int = 0
    row: int = 0


@dataclass
class Loader:
    """One rank's share of each global batch. Every row is served once; a short last batch is kept.

    Args:
        position: Where training stands. Without it the loader evaluates: in order, from the first row.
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

    @property
    def global_size(self) -> int:
        return self.batch_size * self.world_size

    def batches_from(self, row: int) -> int:
        return max(-(-(len(self.split.records) - row) // self.global_size), 0)

    def __len__(self) -> int:
        return self.batches_from(0)

    def __iter__(self) -> Iterator[Batch]:
        records = self.split.records
        epoch, first = self.position() if self.position else Position()
        order = np.arange(len(records))
        if self.seed is not None:
            np.random.default_rng([self.seed, epoch]).shuffle(order)
        for start in range(first, len(records), self.global_size):
            rows = order[start : start + self.global_size]
            places = np.array_split(np.arange(len(rows)), self.world_size)[self.rank]
            index = places if self.position else rows[places]
            batch = collate([records[row] for row in rows[places]], index.tolist(), self.split.summary.columns)
            if self.standardise and batch.rows:
                batch.rows.extras["scores"] = (batch.rows.extras["scores"] - self.standardise[0]) / self.standardise[1]
            yield batch
