"""A split's records: in memory when small, and otherwise memory-mapped from a cache that ranks share."""

import json
import math
import mmap
import os
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from lit_rl.datamodules.serving.json_values import Opaque, pack, unpack
from lit_rl.datamodules.serving.views import Record
from lit_rl.errors import UsageError

LAYOUT = 5  # Raise it when the files that `stored` writes change, so that older ones are not read.
UNKNOWN = 2**52  # stands for the size of a stream whose end has not been seen
LENGTHS = ("longest_prompt", "longest_row", "longest_reply", "image_tokens")


@dataclass
class Summary:
    """What became of a split's rows. `dropped` maps each reason to a count and the first such row."""

    rows: int = 0
    cut: int = 0
    promptless: int = 0
    lost: int = 0  # rows that were dropped, though no setting or label asked for it
    overlong: int = 0  # rows that were cut, though no limit was set
    dropped: dict[str, tuple[int, str]] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)  # each name -> the first row that has it
    kinds: dict[str, str] = field(default_factory=dict)  # "pairs", "labels" or "scores" -> the first such row
    labels: dict[str, str] = field(default_factory=dict)  # each `kind_of_label` -> the first such row
    score_count: int = 0
    score_mean: float = 0.0
    score_spread: float = 0.0  # the sum of squared deviations
    longest_prompt: int = 0  # in tokens, of those that are sampled from
    longest_row: int = 0
    longest_reply: int = 0
    image_tokens: int = 0  # the most in one row
    largest_image: list[int] = field(default_factory=list)  # its tokens, width and height
    image_bytes: int = 0  # of the pictures that are held in memory

    def add(self, record: Record) -> None:
        self.rows += 1
        self.cut += record["cut"]
        self.image_bytes += sum(len(picture.stored) for picture in record.get("pictures", ()) if not picture.path)
        self.longest_prompt = max(self.longest_prompt, len(record.get("sample_ids", ())))
        for part in (*record.get("earlier", ()), record):
            reply = max(map(len, part.get("completions") or part.get("texts") or [()]))
            self.longest_reply = max(self.longest_reply, reply)
            self.longest_row = max(self.longest_row, len(part.get("ids", ())) + reply)
        if record.get("pictures"):
            self._add_pictures(record)
        for name in record.get("columns", ()):
            self.columns.setdefault(name, record["origin"])
        if scores := record.get("scores"):
            kind = "pairs" if len(scores) == 2 else "labels" if scores[0] in (0, 1) else "scores"
            self.kinds.setdefault(kind, record["origin"])
            self.score_count += 1
            deviation = scores[0] - self.score_mean
            self.score_mean += deviation / self.score_count
            self.score_spread += deviation * (scores[0] - self.score_mean)

    def _add_pictures(self, record: Record) -> None:
        sequences = [record.get("sample_ids", ()), *record.get("texts", ())]
        for part in (*record.get("earlier", ()), record):
            sequences.append(chain(part.get("ids", ()), *part.get("completions", ())))
        for counts in map(Counter[int], sequences):
            self.image_tokens = max(self.image_tokens, sum(counts[picture.id] for picture in set(record["pictures"])))
            for picture in record["pictures"]:  # One may be there several times.
                tokens = counts[picture.id] // record["pictures"].count(picture)
                self.largest_image = max(self.largest_image, [tokens, *picture.size])

    def drop(self, reason: str, origin: str, rows: int = 1) -> None:
        count, first = self.dropped.get(reason, (0, origin))
        self.dropped[reason] = count + rows, first

    @staticmethod
    def of(parts: Sequence["Summary"]) -> "Summary":
        """The summary of several splits together."""
        whole = Summary()
        for name in ("rows", "cut", "promptless", "lost", "overlong", "score_count"):
            setattr(whole, name, sum(getattr(part, name) for part in parts))
        for name in LENGTHS:
            setattr(whole, name, max((getattr(part, name) for part in parts), default=0))
        whole.largest_image = max((part.largest_image for part in parts), default=[])
        whole.score_mean = sum(part.score_count * part.score_mean for part in parts) / max(whole.score_count, 1)
        for part in parts:
            whole.columns, whole.kinds = part.columns | whole.columns, part.kinds | whole.kinds
            whole.labels = part.labels | whole.labels
            whole.score_spread += part.score_spread + part.score_count * (part.score_mean - whole.score_mean) ** 2
            for reason, (count, origin) in part.dropped.items():
                whole.drop(reason, origin, count)
        return whole

    @property
    def score_std(self) -> float:
        return math.sqrt(self.score_spread / max(self.score_count, 1))


@dataclass
class Split:
    """Records, and the order in which they are drawn. A `Stream` and a `Mixture` each have their own."""

    records: Sequence[Record]
    summary: Summary
    digest: str  # of the rows' content
    streamed = False

    def __post_init__(self) -> None:
        self._orders: dict[tuple[int, ...], np.ndarray] = {}  # the latest few

    def size(self, ahead: int = 0) -> int:
        """The rows in an epoch. A stream looks for its end within `ahead` rows, and may not find it."""
        return len(self.records)

    def distinct(self) -> int:
        """How many different rows can be drawn."""
        return self.size()

    def key(self, epoch: int, row: int, seed: int | None) -> Any:
        """Which record has this place in an epoch's order. Places past its end go on into the next epoch."""
        laps, row = divmod(row, len(self.records))
        return self._shuffled(row, len(self.records), seed, epoch + laps)

    def _shuffled(self, place: int, count: int, seed: int | None, *lap: int) -> int:
        if seed is None:
            return place
        if (seeds := (seed, *lap)) not in self._orders:
            self._orders = dict([*self._orders.items()][-2:]) | {seeds: np.random.default_rng(seeds).permutation(count)}
        return int(self._orders[seeds][place])

    def record(self, key: Any) -> Record:
        return self.records[key]

    def state(self) -> Any:
        """What has been learnt by reading, which spares a resumed run from tokenising the same rows again."""

    def restore(self, state: Any) -> None:
        """The inverse of `state`."""


@contextmanager
def writing_cache() -> Iterator[Path]:
    """The cache's folder, which may not exist yet."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lit_rl"
    root = Path(os.environ.get("LIT_RL_CACHE") or home)
    try:
        yield root
    except OSError as error:
        raise UsageError(
            f"Could not write to the data cache in {root}: {error.strerror or error}. Free some space there, or set "
            "LIT_RL_CACHE to a folder that you can write to."
        ) from error


def cached(key: str, write: Callable[[Path], None]) -> Path:
    """The cache's folder for `key`, filled by `write` if it is new. One process writes while others wait."""
    with writing_cache() as root:
        if (root / key).exists():  # An entry is whole once it has its name, so reading needs no lock or right to write.
            return root / key
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{key}.lock"):
            if not (root / key).exists():
                with tempfile.TemporaryDirectory(dir=root) as temporary:
                    (staging := Path(temporary) / key).mkdir()
                    write(staging)
                    staging.rename(root / key)
    return root / key


class MappedRecords(Sequence[Record]):
    """One JSON object per line, with an index of where each line starts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.offsets = np.load(folder / "offsets.npy", mmap_mode="r")
        with (folder / "records.jsonl").open("rb") as file:
            self.lines = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if len(self) else b""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        return json.loads(self.lines[self.offsets[index] : self.offsets[index + 1]], object_hook=unpack)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return MappedRecords, (self.folder,)


def stored(key: str, make: Callable[[Summary], Iterator[Record]]) -> tuple[Sequence[Record], Summary]:
    """The records from the cache, or in memory if a row holds an object that the cache would change."""

    def write(folder: Path) -> None:
        summary, offsets = Summary(), array("q", [0])
        with (folder / "records.jsonl").open("wb") as file:
            for record in make(summary):
                own = {name: pack(record[name]) for name in ("prompt", "columns") if name in record}
                line = json.dumps(record | own, separators=(",", ":"), default=pack) + "\n"
                offsets.append(offsets[-1] + file.write(line.encode()))
        np.save(folder / "offsets.npy", np.frombuffer(offsets, dtype=np.int64))
        (folder / "summary.json").write_text(json.dumps(asdict(summary)))

    try:
        folder = cached(f"{key}-{LAYOUT}", write)
    except Opaque:
        summary = Summary()
        return list(make(summary)), summary
    return MappedRecords(folder), Summary(**json.loads((folder / "summary.json").read_text()))
