"""Training rows that are read as they are needed, a block at a time."""

import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from lit_rl.datamodules.serving.preparing import Examples, check_rows
from lit_rl.datamodules.serving.store import UNKNOWN, Split, Summary
from lit_rl.datamodules.serving.views import Record
from lit_rl.errors import require
from lit_rl.internals import keeps_its_order

BLOCK = 128  # rows that are tokenised together, and shuffled among themselves
BLOCKS_KEPT = 64
IMAGE_BYTES_KEPT = 2**28  # Beyond these, blocks are let go for as long as each reader still has two.
READERS = 2  # Training's batches come from one place in the stream, and spare batches from another.
_SHORTER = "The stream gave fewer rows when it was read again. Each pass must give the same rows."


def is_stream(source: Any) -> bool:
    return isinstance(source, IterableDataset)  # That of `datasets` is one too.


class Stream(Split):
    """Every rank reads all the rows. `records`, `summary` and `digest` are those of the first block.

    Args:
        examples: Starts a pass over the stream.
        prepare: Makes records of a block's examples.
        source: The stream itself. If it shuffles by epoch, it is told which pass is being read.
    """

    streamed = True

    def __init__(self, examples: Examples, prepare: Callable[[Examples], Split], source: Any = None) -> None:
        self._examples, self._prepare = examples, prepare
        self._source = source if hasattr(source, "set_epoch") and not keeps_its_order(source) else None
        self._first = _Pass(examples, prepare, nullcontext, Summary())
        self._later: dict[int, _Pass] = {}  # the latest few
        block = self._first.block(0)
        super().__init__(block.records, block.summary, block.digest)

    def or_whole(self) -> Split:
        """An ordinary split, if the stream ended within its first block."""
        if not self._first.ended or len(self._first.starts) > 2:
            return self
        return (Split if self._source is None else _Reshuffled)(self.records, self.summary, self.digest)

    def size(self, ahead: int = 0) -> int:
        """The first pass sets the length of every epoch."""
        return self._first.size(ahead)

    def key(self, epoch: int, row: int, seed: int | None) -> tuple[int, int]:
        """A pass, and a place in it."""
        laps, row = divmod(row, self.size(row + 1))
        lap = 0 if self._source is None else epoch + laps
        rows = self._pass(lap)
        require(rows.size(row + 1), _SHORTER)
        row %= rows.size()  # A stream that draws from several others at random may end sooner this time.
        number = bisect_right(rows.starts, row) - 1
        start, end = rows.starts[number : number + 2]
        return lap, start + self._shuffled(row - start, end - start, seed, epoch + laps, number)

    def record(self, key: tuple[int, int]) -> Record:
        return self._pass(key[0]).record(key[1])

    def state(self) -> Any:
        return self._first.state() | {"later": {lap: rows.state() for lap, rows in self._later.items()}}

    def restore(self, state: Any) -> None:
        if state:
            self._first.restore(state)
            for lap, own in state.get("later", {}).items():
                self._pass(lap).restore(own)

    def _pass(self, lap: int) -> "_Pass":
        if lap == 0:
            return self._first
        reading = partial(_in_epoch, self._source, lap)
        rows = self._later.pop(lap, None) or _Pass(self._examples, self._prepare, reading, self._first.summary)
        self._later = dict([*self._later.items(), (lap, rows)][-2 * READERS :])
        return rows


class _Reshuffled(Split):
    """The rows of a short stream that shuffles itself, even where the data module does not."""

    def key(self, epoch: int, row: int, seed: int | None) -> Any:
        return super().key(epoch, row, 0 if seed is None and (epoch or row >= self.size()) else seed)


@contextmanager
def _in_epoch(source: Any, lap: int) -> Iterator[None]:
    """Only while a block is read, since other passes and validation share the source."""
    before = getattr(source, "epoch", 0)
    source.set_epoch(before + lap)
    try:
        yield
    finally:
        source.set_epoch(before)


class _Pass:
    """The stream in one order. `reading` surrounds each read of it."""

    def __init__(
        self,
        examples: Examples,
        prepare: Callable[[Examples], Split],
        reading: Callable[[], AbstractContextManager],
        summary: Summary,
    ) -> None:
        self._examples, self._prepare, self._reading = examples, prepare, reading
        self.starts = [0]  # how many records come before each block, as far as the stream has been read
        self.ended = False
        self.summary = summary  # with those blocks added
        self._blocks: dict[int, Split] = {}
        self._readers: list[tuple[int, Iterator[Any]]] = []  # each with the number of its next block

    def size(self, ahead: int = 0) -> int:
        while not self.ended and self.starts[-1] < ahead:
            self.block(len(self.starts) - 1)
        return self.starts[-1] if self.ended else UNKNOWN

    def record(self, place: int) -> Record:
        self.size(place + 1)
        number = bisect_right(self.starts, place) - 1
        records = self.block(number).records
        require(records, _SHORTER)
        return records[(place - self.starts[number]) % len(records)]  # A pass in a new order may drop more of a block.

    def state(self) -> dict[str, Any]:
        return {"starts": self.starts.copy(), "ended": self.ended, "summary": asdict(self.summary)}

    def restore(self, state: dict[str, Any]) -> None:
        self.starts, self.ended = list(state["starts"]), state["ended"]
        self.summary = Summary(**state["summary"]) if "summary" in state else self.summary

    def block(self, number: int) -> Split:
        block = self._blocks.pop(number, None)
        if block is None:
            examples = self._read(number)
            block = self._prepare(examples.__iter__)
            if number == len(self.starts) - 1:
                summary = Summary.of([self.summary, block.summary])
                if number:  # The first block is announced with the other splits.
                    _report(block.summary, summary)
                self.starts.append(self.starts[-1] + len(block.records))
                self.ended, self.summary = len(examples) < BLOCK, summary
        self._blocks = dict([*self._blocks.items(), (number, block)][-BLOCKS_KEPT:])
        while (
            len(self._blocks) > 2 * READERS
            and sum(b.summary.image_bytes for b in self._blocks.values()) > IMAGE_BYTES_KEPT
        ):
            del self._blocks[next(iter(self._blocks))]
        return block

    def _read(self, number: int) -> list[Any]:
        """Go on with the nearest reader that has not passed this block, or else start again."""
        nearest = max((reader for reader in self._readers if reader[0] <= number), key=lambda r: r[0], default=None)
        self._readers = [reader for reader in self._readers if reader is not nearest]  # One that raises is spent.
        with self._reading():
            at, rows = nearest or (0, iter(self._examples()))
            examples = list(islice(rows, (number - at) * BLOCK, (number - at + 1) * BLOCK))
        self._readers = [*self._readers, (number + 1, rows)][-READERS:]
        return examples


def _report(block: Summary, so_far: Summary) -> None:
    check_rows("streamed", so_far)
    for change in [f"dropped ({reason})" for reason in block.dropped] + ["cut to fit"] * bool(block.cut):
        warnings.warn(f"Rows of the training stream are being {change}.", stacklevel=1)
