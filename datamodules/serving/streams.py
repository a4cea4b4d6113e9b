"""Training rows that are read as they are needed, a block at a time."""

import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from lit_rl.datamodules.serving.preparing import Examples
from lit_rl.datamodules.serving.store import UNKNOWN, Split
from lit_rl.datamodules.serving.views import Record
from lit_rl.errors import require

BLOCK = 128  # rows that are tokenised together, and shuffled among themselves
BLOCKS_KEPT = 64
READERS = 2  # Training's batches come from one place in the stream, and spare batches from another.


def is_stream(source: Any) -> bool:
    return isinstance(source, IterableDataset)  # That of `datasets` is one too.


class Stream(Split):
    """Every rank reads all the rows. `records`, `summary` and `digest` are those of the first block.

    Args:
        examples: Starts a pass over the stream.
        prepare: Makes records of a block's examples.
    """

    streamed = True

    def __init__(self, examples: Examples, prepare: Callable[[Examples], Split]) -> None:
        self._examples, self._prepare = examples, prepare
        self._starts = [0]  # how many records come before each block, as far as the stream has been read
        self._ended = False
        self._blocks: dict[int, Split] = {}
        self._readers: list[tuple[int, Iterator[Any]]] = []  # each with the number of its next block
        first = self._block(0)
        super().__init__(first.records, first.summary, first.digest)

    def or_whole(self) -> Split:
        """An ordinary split, if the stream ended within its first block."""
        return self._block(0) if self._ended and len(self._starts) == 2 else self

    def size(self, ahead: int = 0) -> int:
        while not self._ended and self._starts[-1] < ahead:
            self._block(len(self._starts) - 1)
        return self._starts[-1] if self._ended else UNKNOWN

    def key(self, epoch: int, row: int, seed: int | None) -> int:
        laps, row = divmod(row, self.size(row + 1))
        number = bisect_right(self._starts, row) - 1
        start, end = self._starts[number : number + 2]
        return start + self._shuffled(row - start, end - start, seed, epoch + laps, number)

    def record(self, key: int) -> Record:
        number = bisect_right(self._starts, key) - 1
        records = self._block(number).records
        require(records, "The stream gave fewer rows when it was read again. Each pass must give the same rows.")
        return records[(key - self._starts[number]) % len(records)]  # A pass in a new order may drop more of a block.

    def state(self) -> Any:
        return {"starts": self._starts.copy(), "ended": self._ended}

    def restore(self, state: Any) -> None:
        if state:
            self._starts, self._ended = list(state["starts"]), state["ended"]

    def _block(self, number: int) -> Split:
        block = self._blocks.pop(number, None)
        if block is None:
            examples = self._read(number)
            block = self._prepare(examples.__iter__)
            if number == len(self._starts) - 1:
                self._starts.append(self._starts[-1] + len(block.records))
                self._ended = len(examples) < BLOCK
            for reason in block.summary.dropped if number else ():
                warnings.warn(f"Rows of the training stream are being dropped ({reason}).", stacklevel=1)
        self._blocks = dict([*self._blocks.items(), (number, block)][-BLOCKS_KEPT:])
        return block

    def _read(self, number: int) -> list[Any]:
        """Go on with the nearest reader that has not passed this block, or else start again."""
        nearest = max((reader for reader in self._readers if reader[0] <= number), key=lambda r: r[0], default=None)
        at, rows = nearest or (0, iter(self._examples()))
        examples = list(islice(rows, (number - at) * BLOCK, (number - at + 1) * BLOCK))
        self._readers = [*(reader for reader in self._readers if reader is not nearest), (number + 1, rows)][-READERS:]
        return examples
