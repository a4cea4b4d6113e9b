"""From a split's examples to its records, with a count of what was cut or dropped."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import transformers
import xxhash
from tqdm.auto import tqdm

from lit_rl import __version__
from lit_rl.datamodules.reading.good_or_bad import check_labels, is_marked_bad, kind_of_label
from lit_rl.datamodules.serving.content import content_of
from lit_rl.datamodules.serving.scoring import score_examples, tokenizer_digest
from lit_rl.datamodules.serving.store import Split, Summary, stored
from lit_rl.datamodules.serving.views import Record, Skip, Tokenising
from lit_rl.errors import naming, require
from lit_rl.rewards.combined import WeightedSum
from lit_rl.types import Example

# Below this many rows, tokenising again is quicker than a cache is worth.
CACHE_FROM = 20_000
PICTURE_WORK = 40  # Checking a picture takes about as long as tokenising this many rows.
FEW = 16  # So few rows that had to be cut say nothing about the data as a whole.
Examples = Callable[[], Iterable[tuple[str, Example]]]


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
    content, places, count, work, has_pictures = xxhash.xxh3_128(), xxhash.xxh3_128(), 0, 0, False
    kept: list[tuple[str, Example]] | None = []
    for origin, example in tqdm(examples(), "Reading", delay=2, unit=" rows"):
        content.update(content_of(example).encode())
        places.update(repr(origin).encode())
        for picture in (pictures := example.pictures):
            places.update(ascii(picture.path).encode())  # Records name the files.
        count, work = count + 1, work + 1 + PICTURE_WORK * len(pictures)
        has_pictures |= bool(pictures)
        if kept is not None:
            kept.append((origin, example))
            kept = None if may_cache and work >= CACHE_FROM else kept
    if kept is not None:
        examples = kept.__iter__
    scores = score_examples(scorer, examples, count, content.hexdigest()) if scorer else None

    imitates = tokenising.needs.view == "demonstrations" and not tokenising.label_replies
    has_limit = tokenising.max_length or tokenising.max_prompt_length or tokenising.needs.view == "texts"

    def records(summary: Summary) -> Iterator[Record]:
        for i, (origin, example) in enumerate(tqdm(examples(), "Tokenising", count, delay=2, unit=" rows")):
            unscored = scores is not None and math.isnan(scores[i])
            try:
                if unscored:
                    raise Skip("the scorer gave None")
                with naming(origin):
                    record = tokenising(example if scores is None else replace(example, score=float(scores[i])))
            except Skip as reason:
                summary.drop(str(reason), origin)
                too_long = tokenising.side is None and str(reason) == "too long"
                summary.lost += not (unscored or too_long or (imitates and is_marked_bad(example)))
                continue
            record["origin"] = origin
            record |= {"pictures": example.pictures} if has_pictures else {}
            summary.add(record)
            summary.overlong += tokenising.training and record["cut"] and not has_limit
            if imitates and tokenising.training and (kind := kind_of_label(example)):
                summary.labels.setdefault(kind, origin)
            # Plain text has no prompt by design. Anywhere else, a cell may have been left empty by mistake.
            prompted = tokenising.samples or example.rejected is not None or "completion" in example.columns
            summary.promptless += prompted and example.context == [""] and tokenising.needs_prompts
            yield record

    if kept is not None:
        summary = Summary()
        return Split(list(records(summary)), summary, content.hexdigest())
    settings = __version__, tokenising.settings(), tokenizer_digest(tokenising.tokenizer)
    places.update(repr((content.hexdigest(), settings)).encode())
    if has_pictures and (processing := tokenising.processing):
        places.update(repr((processing.described(), transformers.__version__)).encode())
    places.update(b"" if scores is None else scores.tobytes())
    return Split(*stored(f"records-{places.hexdigest()}", records), content.hexdigest())


def announce(name: str, summary: Summary, aloud: bool) -> None:
    """Refuse a split that is not fit to use, and say what was cut or dropped."""
    notes = "; ".join(_notes(summary))
    require(summary.rows, f"The {name} data has no rows to use. {notes.capitalize() or 'It is empty'}.")
    check_rows(name, summary)
    if notes and aloud:
        warnings.warn(f"The {name} data: kept {summary.rows} rows; {notes}.", stacklevel=1)


def check_rows(name: str, summary: Summary) -> None:
    """Refuse rows whose labels are unclear, or of which most would not be used as they were given."""
    check_labels(summary.labels)
    report = f"kept {summary.rows} rows; {'; '.join(_notes(summary))}"
    require(
        summary.lost <= summary.rows,
        f"Most of the {name} data would be dropped: {report}. Mend or remove those rows, and check `columns`. If they "
        "are too long, raise max_length, or set truncation_side=None to drop them on purpose.",
    )
    require(
        summary.overlong < FEW or 2 * summary.overlong <= summary.rows,
        f"Most of the {name} data is longer than the model's context: {report}. Divide those rows, choose a model "
        "with a longer context, or set max_length to cut them on purpose.",
    )


def _notes(summary: Summary) -> list[str]:
    notes = [f"dropped {n} ({reason}; first at {origin})" for reason, (n, origin) in summary.dropped.items()]
    if summary.cut:
        notes.append(f"cut {summary.cut} to fit")
    if summary.promptless:
        notes.append(f"{summary.promptless} have an empty prompt")
    return notes
