"""A `label` that marks a reply as good or bad, and how to tell it from one that names a class."""

from collections.abc import Mapping
from typing import Any

from lit_rl.errors import require
from lit_rl.types import Example

_WORDS = {"true": True, "false": False}
_NUMBERS = {"1": True, "1.0": True, "0": False, "0.0": False}
_VERDICTS = _WORDS | _NUMBERS | {"-1": False, "-1.0": False}
GOOD, CLASS = "good", "class_label"  # the names in `columns` that say what a label means
_REPLY_COLUMNS = {"completion", "messages", "dialogue", "conversations", "instruction", "output"}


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


def as_verdict(value: Any) -> bool | None:
    """A cell of the column that the user has named as `good`."""
    good = _VERDICTS.get(_spelt(value))
    require(
        good is not None or value in (None, ""),
        f"`{GOOD}` must be true, false, 1, 0 or -1, but is {value!r:.100}. Mend or remove the row.",
    )
    return good


def is_marked_bad(example: Example) -> bool:
    return _label_of_reply(example) == "false"


def kind_of_label(example: Example) -> str | None:
    """What the row's label adds to the evidence for `check_labels`: "0" (perhaps bad), "1" or "class"."""
    label = _label_of_reply(example)
    if label in ("2", "2.0"):  # Classes are numbered 0, 1, 2 and so on. Any other label may be a stray.
        return "class"
    good = _VERDICTS.get(label)
    if good is None or label == "false":
        return None
    if not good and label == _spelt(example.reply):  # The label is itself the text to learn.
        return None
    return str(int(good))


def check_labels(kinds: Mapping[str, str]) -> None:
    """Refuse to imitate replies that may be marked bad. `kinds` has the first row of each `kind_of_label`."""
    require(
        kinds.keys() != {"0", "1"},
        f"Some replies have the `label` 0 or -1 (first at {kinds.get('0')}) and others 1. If that marks a bad reply, "
        f"set columns={{'{GOOD}': 'label'}} to leave those out, or use KTO to learn from them. If the label is a "
        f"class, set columns={{'{CLASS}': 'label'}} to train on every row.",
    )


def _label_of_reply(example: Example) -> str:
    """A label beside whole text, or one that a task reads itself, says nothing of a reply."""
    if example.score is None or not _REPLY_COLUMNS & example.columns.keys():
        return ""
    return _spelt(example.columns.get("label"))


def _spelt(label: Any) -> str:
    return str(label).strip().lower()
