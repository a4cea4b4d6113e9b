"""Training data from several named sources, each with its share of every batch."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lit_rl.datamodules.reading.good_or_bad import check_labels
from lit_rl.datamodules.serving.preparing import Examples
from lit_rl.datamodules.serving.store import UNKNOWN, Split, Summary
from lit_rl.datamodules.serving.views import Record
from lit_rl.errors import naming, require
from lit_rl.training.metrics import SOURCE
from lit_rl.types import Example


def sources_to_mix(train: Any, weights: Mapping[str, float] | None, columns: Collection[str]) -> dict[str, Any]:
    """The named sources in `train`, less those of weight 0. A dict of splits or of `columns` has none."""
    if weights is None:
        if not isinstance(train, Mapping) or any(re.match(r"(train|test|validation)(\b|_)", str(n)) for n in train):
            return {}
        lengths = {len(part) if isinstance(part, list) else None for part in train.values()}
        is_table = len(lengths) == 1 and None not in lengths and any(str(name).lower() in columns for name in train)
        return {} if is_table else dict(train)
    require(
        isinstance(train, Mapping) and isinstance(weights, Mapping),
        "`weights` is for named sources, as in train={'math': ..., 'code': ...}, weights={'math': 3, 'code': 1}.",
    )
    for name, weight in weights.items():
        require(name in train, f"`weights` names {name!r}, but the sources in `train` are {', '.join(train)}.")
        require(
            isinstance(weight, int | float) and 0 <= weight < math.inf,
            f"The weight of {name!r} must be a number that is 0 or more, but is {weight!r}.",
        )
    for name in train:
        require(name in weights, f"`weights` lacks the source {name!r}. Give it a weight, or 0 to leave it out.")
    require(any(weights.values()), "Every weight is 0, so there is nothing to train on.")
    return {name: source for name, source in train.items() if weights[name]}


def from_source(name: str, examples: Examples) -> Iterator[tuple[str, Example]]:
    """The examples with their source's name, in their origins, their columns and any error."""
    with naming(name):
        for origin, example in examples():
            yield f"{name}: {origin}", replace(example, columns=example.columns | {SOURCE: name})


class Mixture(Split):
    """Each source gives its share of the rows, and starts again when it runs out. With a stream there is no end.

    Args:
        weights: By default each source's number of rows, so that an epoch has every row once; or, with a stream, 1.
    """

    def __init__(self, parts: Mapping[str, Split], weights: Mapping[str, float] | None) -> None:
        self.parts = list(parts.values())
        self.streamed = any(part.streamed for part in self.parts)
        given = [weights[name] if weights else 1 if self.streamed else part.size() for name, part in parts.items()]
        self.shares = [weight / sum(given) for weight in given]
        digest = repr([(part.digest, share) for part, share in zip(self.parts, self.shares, strict=True)])
        super().__init__(_Joined(self.parts), Summary.of([part.summary for part in self.parts]), digest)
        check_labels(self.summary.labels)

    def size(self, ahead: int = 0) -> int:
        return UNKNOWN if self.streamed else len(self.records)

    def distinct(self) -> int:
        return sum(part.size() for part in self.parts)

    def key(self, epoch: int, row: int, seed: int | None) -> tuple[int, Any]:
        source, drawn = _source_of_draw(self.shares, row if self.streamed else epoch * self.size() + row)
        return source, self.parts[source].key(0, drawn, None if seed is None else seed + (source << 40))

    def record(self, key: tuple[int, Any]) -> Record:
        return self.parts[key[0]].record(key[1])

    def state(self) -> Any:
        return [part.state() for part in self.parts]

    def restore(self, state: Any) -> None:
        for part, own in zip(self.parts, state, strict=True):
            part.restore(own)


def _source_of_draw(shares: list[float], draw: int) -> tuple[int, int]:
    """The source that gives this draw, and how many it has given before.

    A source's kth row is due at the time (k + ½) / share, and rows are drawn as they fall due. Each source so stays
    within about a row of its share, and any draw can be found without making the earlier ones.
    """
    counts = [max(math.floor(share * (draw - len(shares)) + 0.5), 0) for share in shares]
    while True:
        source = min(range(len(shares)), key=lambda s: (counts[s] + 0.5) / shares[s])
        if sum(counts) == draw:
            return source, counts[source]
        counts[source] += 1


class _Joined(Sequence[Record]):
    def __init__(self, parts: list[Split]) -> None:
        self._parts = [part.records for part in parts]

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def __getitem__(self, index: Any) -> Any:
        for records in self._parts:
            if index < len(records):
                return records[index]
            index -= len(records)
        raise IndexError(index)
