"""A rubric as a list of weighted criteria, whether it comes from the settings or from a row."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lit_rl.errors import require

SCALE, CHECK = ("1", "2", "3", "4", "5"), ("no", "yes")
KEYS = ("text", "weight", "name", "levels")
ALIASES = {"criterion": "text", "description": "text", "points": "weight"}  # as in published data sets
FIGURES = ("score", "reason", "criteria", "skipped_because")  # names that a criterion's figure would collide with


@dataclass(frozen=True)
class Criterion:
    """One thing to judge. Its `levels` run from 0, where it is not met at all, to 1. Its `name` is its metric's."""

    text: str
    weight: float
    name: str | None
    levels: tuple[str, ...]

    def value_of(self, level: int) -> float:
        return level / (len(self.levels) - 1)


def read_rubric(rubric: Any, levels: Sequence[Any] | None, from_row: bool = False) -> list[Criterion]:
    """One text, a list of texts and dicts, or a dict from texts to their weights."""
    if from_row and isinstance(rubric, str) and rubric.lstrip().startswith(("[", "{")):
        with suppress(ValueError):  # A table's cell holds a list as text.
            rubric = json.loads(rubric)
    rubric = rubric.tolist() if hasattr(rubric, "tolist") else rubric
    if rubric is None or isinstance(rubric, str):
        return [_criterion(rubric, levels or SCALE, None, from_row)] if (rubric or "").strip() else []
    if isinstance(rubric, Mapping):
        is_one = any(ALIASES.get(key, key) == "text" for key in rubric)
        rubric = [rubric] if is_one else [{"text": text, "weight": x} for text, x in rubric.items() if x is not None]
    require(isinstance(rubric, list | tuple), f"A rubric is a text or a list of criteria, not {rubric!r:.200}.")
    return [
        _criterion(item, levels or CHECK, None if from_row else f"criterion_{number}", from_row)
        for number, item in enumerate(rubric, 1)
    ]


def _criterion(item: Any, levels: Sequence[Any], name: str | None, from_row: bool) -> Criterion:
    given = item if isinstance(item, Mapping) else {"text": item}
    given = {ALIASES.get(key, key): value for key, value in given.items() if value is not None}
    text, weight, name = given.get("text"), given.get("weight", 1.0), given.get("name", name)
    require(
        isinstance(text, str) and text.strip() and (from_row or given.keys() <= set(KEYS)),
        f"A criterion is a text, or a dict with `text` and perhaps `weight`, `name` and `levels`, not {item!r:.200}.",
    )
    require(
        isinstance(weight, int | float) and math.isfinite(weight),
        f"The weight of the criterion {text!r:.80} must be a finite number, not {weight!r}.",
    )
    require(name not in FIGURES, f"A criterion cannot be named {name!r}, which the judge logs itself.")
    levels = given.get("levels", levels)
    spelt = () if isinstance(levels, str) else tuple(map(spelling, levels))
    require(
        len(set(spelt)) == len(spelt) > 1 and all(spelt),
        f"`levels` must list two or more different answers, from the worst to the best, not {levels!r}.",
    )
    return Criterion(str(text).strip(), float(weight), name, spelt)


def spelling(level: Any) -> str:
    """One form for each level. YAML reads a bare yes as True, and a judge may write 4 as 4.0."""
    if isinstance(level, bool):
        return CHECK[level]
    return str(int(level) if isinstance(level, float) and level.is_integer() else level).strip().lower()


def check_rubric(criteria: Sequence[Criterion]) -> None:
    require(any(criterion.weight > 0 for criterion in criteria), "A rubric needs a criterion with a weight above 0.")
    names = [criterion.name for criterion in criteria if criterion.name]
    require(len(set(names)) == len(names), f"Each criterion needs a name of its own, but they are {names}.")


def scored(criteria: Sequence[Criterion], values: Sequence[float], reason: str | None) -> dict[str, Any]:
    """The score, which is 1 at best, and the figures to log. A negative weight is a charge for a fault."""
    pairs = list(zip(criteria, values, strict=True))
    best = sum(max(criterion.weight, 0) for criterion in criteria)
    result: dict[str, Any] = {"score": sum(criterion.weight * value for criterion, value in pairs) / best}
    result |= {criterion.name: value for criterion, value in pairs if criterion.name}
    if len(pairs) > 1 and (unnamed := {criterion.text: value for criterion, value in pairs if not criterion.name}):
        result["criteria"] = unnamed
    return result | ({} if reason is None else {"reason": reason})
