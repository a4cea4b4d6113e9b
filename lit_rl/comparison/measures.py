"""What is measured of two models' samples, over all the rows or those that share a value."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lit_rl.comparison.statistics import Difference, of_samples
from lit_rl.terminal import as_text, response_of
from lit_rl.training.metrics import PASS_MARK
from lit_rl.types import Sample

MOST_NUMBERS = 12  # A column with more distinct numbers is broken down by its quartiles.
EMPTY = "(empty)"


class Pair(NamedTuple):
    """The candidates of each model for one row."""

    a: list[Sample]
    b: list[Sample]

    @property
    def alike(self) -> bool:
        return list(map(response_of, self.a)) == list(map(response_of, self.b))

    def drop_unlike_totals(self, weights: dict[str, float]) -> None:
        """A part that scored only one model's candidates would count as 0 in the other's totals."""
        for name in (name for name, weight in weights.items() if weight):
            scored = [any(sample["rewards"].get(name) is not None for sample in side) for side in self]
            for sample in self[scored.index(False)] if any(scored) and not all(scored) else ():
                sample["reward"] = None


@dataclass(frozen=True)
class Measure:
    """The best of `k` samples' scores.

    Args:
        direction: 1 if more is better, -1 if less is, and 0 if it only describes the responses.
    """

    score: Callable[[Sample], float | None]
    direction: int = 1
    k: int = 1

    def over(self, pairs: Sequence[Pair]) -> Difference | None:
        a, b = ([[self.score(sample) for sample in pair[side]] for pair in pairs] for side in (0, 1))
        return of_samples(a, b, self.k, all(pair.alike for pair in pairs))


def all_measures(weights: dict[str, float], candidates: int, pass_by: str | None) -> dict[str, Measure]:
    """One for which no sample has a score gives no result. Samples get `passed`, `kl` and `wins` after sampling.

    Args:
        weights: Of the reward's parts. One below 0 says that less is better.
        pass_by: The reward whose score of 1 is a pass. Without it, `passed` says.
    """

    def key(name: str) -> Callable[[Sample], float | None]:
        return lambda sample: sample.get(name)

    def part(name: str, then: Callable[[Any], float | None] = lambda x: x) -> Callable[[Sample], float | None]:
        return lambda sample: then(sample["rewards"].get(name))

    passed = part(pass_by, lambda x: None if x is None else x >= PASS_MARK) if pass_by else key("passed")
    ks = sorted({*(2**power for power in range(candidates.bit_length())), candidates})
    return {
        "reward": Measure(key("reward")),
        **{f"reward/{name}": Measure(part(name), -1 if weight < 0 else 1) for name, weight in weights.items()},
        **{f"pass@{k}": Measure(passed, k=k) for k in ks},
        **{f"best@{k}": Measure(key("reward"), k=k) for k in ks[1:]},
        "win_rate": Measure(key("wins")),
        # A mean leaves out what was not scored, which would flatter a model whose worst responses cannot be.
        **{f"unscored/{name}": Measure(part(name, lambda x: x is None), -1) for name in weights},
        **{name: Measure(key(name), -1) for name in ("failed", "tool_errors")},
        **{name: Measure(key(name), 0) for name in ("length", "finished", "tool_calls", "kl")},
    }


def idle(samples: list[Sample], measures: dict[str, Measure], guessed: str | None) -> set[str]:
    """The measures that would say nothing of these samples.

    Args:
        guessed: The reward that decides pass@k, unless the user chose it. It may go past 1, or only ever near it.
    """
    scores = [score for sample in samples if (score := sample["rewards"].get(guessed)) is not None]
    no_verdicts = any(scores) and not PASS_MARK <= max(scores) <= 2 - PASS_MARK
    repeats_passes = not no_verdicts and all(sample["reward"] == measures["pass@1"].score(sample) for sample in samples)
    kinds = ("pass@",) * no_verdicts + ("best@",) * repeats_passes
    mishaps = [name for name in measures if name.startswith("unscored/") or name in ("failed", "tool_errors")]
    never = {name for name in mishaps if not any(map(measures[name].score, samples))}
    return never | {name for name in measures if name.startswith(kinds)}


def broken_down(pairs: Sequence[Pair], column: str) -> dict[str, list[Pair]]:
    """The rows that have each value of a column."""
    cells = [{name.lower(): x for name, x in pair.b[0]["columns"].items()}.get(column.lower()) for pair in pairs]
    slices = defaultdict(list)
    for (_, label), pair in sorted(zip(_labels(cells), pairs, strict=True), key=lambda entry: entry[0]):
        slices[label].append(pair)
    return slices


def _labels(cells: list[Any]) -> Iterator[tuple[float, str]]:
    """A place in the order, and a name, for each cell. A table holds its numbers as text."""
    filled = [cell for cell in cells if cell not in (None, "")]
    try:
        numbers = np.array(list(map(float, filled)))
    except (TypeError, ValueError):
        numbers = np.array([np.nan])
    is_numeric = np.isfinite(numbers).all()
    edges = (
        np.unique(np.quantile(numbers, [0.25, 0.5, 0.75])) if is_numeric and len(set(numbers)) > MOST_NUMBERS else None
    )
    quarters = None if edges is None else np.searchsorted(edges, numbers)
    for cell in cells:
        if cell in (None, ""):
            yield np.inf, EMPTY
        elif edges is None:
            yield float(cell) if is_numeric else 0, str(cell) if is_numeric else as_text(cell)
        else:
            own = numbers[quarters == np.searchsorted(edges, float(cell))]
            yield own.min(), f"{own.min():.10g} to {own.max():.10g}"
