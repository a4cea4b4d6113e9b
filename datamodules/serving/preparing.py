"""From a split's examples to its records, with a count of what was cut or dropped."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import xxhash
from tqdm.auto import tqdm

from lit_rl import __version__
from lit_rl.datamodules.serving.identity import tokenizer_digest
from lit_rl.datamodules.serving.scoring import score_examples
from lit_rl.datamodules.serving.store import Split, Summary, stored
from lit_rl.datamodules.serving.views import Record, Skip, Tokenising
from lit_rl.errors import UsageError, require
from lit_rl.rewards.combined import WeightedSum
from lit_rl.types import Example

# Below this many rows, tokenising again is quicker than a cache is worth.
CACHE_FROM = 20_000
Examples = Callable[[], Iterable[tuple[str, Example]]]


@contextmanager
def naming(origin: str) -> Iterator[None]:
    """Put the row's place in front of an error about it."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{origin}: {error}") from None


def choose(keys: Iterable[str], fraction: float, held_out: bool, limit: int | None, seed: int) -> np.ndarray:
    """Whether to use each row: at most `limit` of those that are, or are not, in a held-out `fraction` of the keys."""
    generator = np.random.default_rng(seed)
    digests = np.fromiter((xxhash.xxh3_64_intdigest(ascii(key).encode()) for key in keys), np.uint64)
    keep = np.ones(len(digests), dtype=bool)
    if fraction:
        distinct = generator.permutation(np.unique(digests))
        keep = np.isin(digests, distinct[: max(round(len(distinct) * fraction), 1)]) == held_out
    keep[generator.permutation(keep.nonzero()[0])[limit or len(digests) :]] = False
    return keep


def prepare(examples: Examples, tokenising: Tokenising, scorer: WeightedSum, may_cache: bool) -> Split:
    content, places, count = xxhash.xxh3_128(), xxhash.xxh3_128(), 0
    kept: list[tuple[str, Example]] | None = []
    for origin, example in tqdm(examples(), "Reading", delay=2, unit=" rows"):
        content.update(repr(example).encode())
        places.update(repr(origin).encode())
        count += 1
        if kept is not None:
            kept.append((origin, example))
            kept = None if may_cache and count >= CACHE_FROM else kept
    if kept is not None:
        examples = kept.__iter__
    scores = score_examples(scorer, examples, count, content.hexdigest()) if scorer else None

    def records(summary: Summary) -> Iterator[Record]:
        for i, (origin, example) in enumerate(tqdm(examples(), "Tokenising", count, delay=2, unit=" rows")):
            try:
                if scores is not None and math.isnan(scores[i]):
                    raise Skip("the scorer gave None")
                with naming(origin):
                    record = tokenising(example if scores is None else replace(example, score=float(scores[i])))
            except Skip as reason:
                summary.drop(str(reason), origin)
                continue
            record["origin"] = origin
            summary.add(record)
            # Plain text has no prompt by design. Anywhere else, a cell may have been left empty by mistake.
            prompted = tokenising.samples or example.rejected is not None or "completion" in example.columns
            summary.promptless += prompted and example.context == [""] and tokenising.needs_prompts
            yield record

    if kept is not None:
        summary = Summary()
        return Split(list(records(summary)), summary, content.hexdigest())
    settings = __version__, tokenising.settings(), tokenizer_digest(tokenising.tokenizer)
    places.update(repr((content.hexdigest(), settings)).encode())
    places.update(b"" if scores is None else scores.tobytes())
    return Split(*stored(f"records-{places.hexdigest()}", records), content.hexdigest())


def announce(name: str, summary: Summary, aloud: bool) -> None:
    """Refuse a split that has no rows, and say what was cut or dropped."""
    notes = [f"dropped {n} ({reason}; first at {origin})" for reason, (n, origin) in summary.dropped.items()]
    require(summary.rows, f"The {name} data has no rows to use. {'; '.join(notes).capitalize() or 'It is empty'}.")
    if summary.cut:
        notes.append(f"cut {summary.cut} to fit")
    if summary.promptless:
        notes.append(f"{summary.promptless} have an empty prompt")
    if notes and aloud:
        warnings.warn(f"The {name} data: kept {summary.rows} rows; {'; '.join(notes)}.", stacklevel=1)
