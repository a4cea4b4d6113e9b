"""A `label` that marks a reply as good or bad, and how to tell it from one that names a class."""

import warnings
from typing import Any

from lit_rl.errors import require
from lit_rl.types import Example

_WORDS = {"true": True, "false": False}
_NUMBERS = {"1": True, "1.0": True, "0": False, "0.0": False}
_REPLY_COLUMNS = {"completion", "messages", "dialogue", "conversations", "instruction"}


def label_of(example: Example) -> Any:
    """The row's `label`, or else the score that its `reward` or its task gave it."""
    label = example.columns.get("label")
    return example.score if label is None else label


def is_good(example: Example) -> bool:
    require(
        example.rejected is None,
        "This algorithm learns from single replies. Use DPO for pairs, or make each pair two rows, each with a "
        "`completion` and a `label`.",
    )
    label = label_of(example)
    good = (_WORDS | _NUMBERS).get(_spelt(label))
    problem = "There is no `label`" if label in (None, "") else f"The label is {label!r:.100}"
    require(
        good is not None, f"{problem}. Give each row a `label` that is true (or 1) if good, and false (or 0) if bad."
    )
    return bool(good)


def is_marked_bad(example: Example) -> bool:
    """Whether a reply's `label` is false. A label beside whole text, or one that a task reads itself, is a class."""
    if example.score is None or not _REPLY_COLUMNS & example.columns.keys():
        return False
    label = _spelt(example.columns.get("label"))
    if _NUMBERS.get(label) is False:
        warnings.warn(
            "Some rows have the `label` 0. It may be a class, so their replies are trained on. If it marks bad "
            "replies, write it as false to leave them out, or use KTO.",
            stacklevel=1,
        )
    return label == "false"


def _spelt(label: Any) -> str:
    return str(label).strip().lower()
