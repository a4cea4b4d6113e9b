"""Replies that a token limit ended. Trained with a stop token, they would teach a model to stop in mid-sentence."""

from collections.abc import Container
from typing import Any

from lit_rl.types import Example

CUT_OFF = "cut_off"
PAIR_CUT_OFF = ("chosen_cut_off", "rejected_cut_off")


def without_false_stops(record: dict[str, Any], example: Example, stop_ids: Container[int]) -> dict[str, Any]:
    """The record without the stop token of each reply that the row marks as cut off."""
    names = PAIR_CUT_OFF if len(record["completions"]) == 2 else (CUT_OFF,)
    lengths = [
        len(ids) - (_is_true(example.columns.get(name)) and len(ids) > 1 and ids[-1] in stop_ids)
        for name, ids in zip(names, record["completions"], strict=True)
    ]
    per_token = [key for key in ("completions", "masks", "sequences") if key in record]
    return record | {key: [row[:n] for row, n in zip(record[key], lengths, strict=True)] for key in per_token}


def _is_true(cell: Any) -> bool:
    return str(cell).strip().lower() == "true"
