"""A missing verdict is no penalty: it counts as the mean of those that the response is compared with."""

from collections.abc import Sequence
from statistics import mean  # It is exact, so equal verdicts leave no rounding for GRPO to scale up.

Verdicts = dict[str, float | None]  # what each part adds to one response's total, or None where it gave nothing


def filled(rows: Sequence[Verdicts], peers: Sequence[Verdicts] | None = None) -> list[Verdicts]:
    """Each None replaced by that part's mean among `peers`, which are by default the rows themselves.

    A part that none of them has stays None, and so does a response that no part scored.
    """
    means: Verdicts = {}
    for name in {name for row in rows for name, value in row.items() if value is None}:
        given = [value for peer in (rows if peers is None else peers) if (value := peer.get(name)) is not None]
        means[name] = mean(given) if given else None
    return [
        row if total(row) is None else {name: means[name] if value is None else value for name, value in row.items()}
        for row in rows
    ]


def total(verdicts: Verdicts) -> float | None:
    return sum_given(*verdicts.values())


def sum_given(*rewards: float | None) -> float | None:
    given = [reward for reward in rewards if reward is not None]
    return sum(given) if given else None
