"""A comparison in the terminal, and as one HTML page that has no script and fetches nothing."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from lit_rl.comparison.measures import Pair
from lit_rl.comparison.verdict import HEADER, Result, cells, measures_in
from lit_rl.runs.page import render
from lit_rl.terminal import show, show_table
from lit_rl.types import Sample

EXAMPLES = 10  # of gains, and of losses
VALUES_IN_TERMINAL = 20


def show_result(result: Result) -> None:
    about = result["about"]
    for line in (f"A: {about['a']}", f"B: {about['b']}", about["summary"]):
        show(line)
    for title, first, entries in _tables(result):
        if first != "Measure" and len(entries) > VALUES_IN_TERMINAL:
            title += f": the {VALUES_IN_TERMINAL} of {len(entries)} values that gained least"
            entries = dict(sorted(entries.items(), key=lambda item: item[1]["difference"])[:VALUES_IN_TERMINAL])
        show_table(title, [first, *HEADER], [[name, *cells(entry)] for name, entry in entries.items()], lines=False)
    for line in (*about["notes"], "", _headline(result), *(f"  {reason}" for reason in result["verdict"]["reasons"])):
        show(line)


def page(result: Result, pairs: Sequence[Pair]) -> str:
    by_judge = result["verdict"]["decided_by"] == "win_rate" or "reward" not in result
    key, label = ("wins", "win rate") if by_judge else ("reward", "reward")
    examples = sorted(filter(None, (_example(pair, key) for pair in pairs)), key=lambda example: example["change"])
    extremes = {
        "gains": [example for example in reversed(examples) if example["change"] > 0][:EXAMPLES],
        "losses": [example for example in examples if example["change"] < 0][:EXAMPLES],
    }
    shown = {"tables": _tables(result), "header": HEADER, "cells": cells, "headline": _headline(result)}
    return render("comparison/page.html", result=result, extremes=extremes, key=key, label=label, **shown)


def _headline(result: Result) -> str:
    return "GO: B is better than A." if result["verdict"]["go"] else "NO-GO: keep A, or look closer."


def _tables(result: Result) -> list[tuple[str, str, Result]]:
    """The title, the first column's name and the rows of each."""
    whole = measures_in(result)
    name = result["verdict"]["decided_by"] or "length"
    return [("", "Measure", whole)] + [
        (f"{name} by {column}", column, {value: own[name] for value, own in values.items() if name in own})
        for column, values in result["by"].items()
    ]


def _example(pair: Pair, key: str) -> dict[str, Any] | None:
    """Each model's mean on a row, and its candidate that is nearest to that, since the extreme one would mislead."""
    scored = [[sample for sample in side if sample.get(key) is not None] for side in pair]
    if not all(scored):
        return None
    means = [fmean(sample[key] for sample in side) for side in scored]

    def typical(side: list[Sample], mean: float) -> Sample:
        return min(side, key=lambda sample: abs(sample[key] - mean))

    return {"change": means[1] - means[0], "means": means, "samples": list(map(typical, scored, means))}
