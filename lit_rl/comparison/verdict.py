"""From differences to go or no-go, as the plain data that the JSON file, the page and the terminal all show."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lit_rl.comparison.measures import Measure, Pair, broken_down
from lit_rl.comparison.statistics import CONFIDENCE, Difference

PERPLEXITY = "perplexity"
PERPLEXITY_TOLERANCE = 0.05  # as a share of A's. Any tuning raises it a little, and enough text would show that.
Result = dict[str, Any]


@dataclass
class Standards:
    """What B must do to get a go.

    Args:
        decide_by: The measure that must be better. By default the reward, or else the win rate.
        tolerance: How much worse a measure may get. For one that only describes, such as `kl`, how much it may rise.
        lower_is_better: Measures whose direction is not the usual one.
        needed: Further measures without which there is no go.
    """

    decide_by: str | None = None
    tolerance: Mapping[str, float] = field(default_factory=dict)
    lower_is_better: Sequence[str] = ()
    needed: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [*filter(None, [self.decide_by]), *self.tolerance, *self.lower_is_better]

    def entry(self, name: str, found: Difference, direction: int, among: int = 1) -> Result:
        """The more parts a result is one `among`, the surer it must be to count, or one would be worse by chance."""
        direction = -1 if name in self.lower_is_better or (not direction and name in self.tolerance) else direction
        allowed = self.tolerance.get(name, PERPLEXITY_TOLERANCE * found.a if name == PERPLEXITY else 0.0)
        low, high = found.interval()
        change = None
        if direction:
            least, most = sorted(direction * end for end in found.interval(1 - (1 - CONFIDENCE) / among))
            change = "better" if least > 0 else "worse" if most < -allowed else "tolerated" if most < 0 else "unclear"
            change = "same" if least == most == 0 else change
        ends = {"low": low, "high": high} if math.isfinite(found.error) else {"low": None, "high": None}
        return {
            "a": found.a,
            "b": found.b,
            "difference": found.difference,
            **ends,
            "count": found.count,
            "change": change,
        }


def judge_all(
    pairs: Sequence[Pair],
    measures: Mapping[str, Measure],
    standards: Standards,
    columns: Sequence[str] = (),
    perplexity: Difference | None = None,
) -> Result:
    """Each measure by its name; `by`, which has them for each value of each column; and the `verdict`."""

    def entries(rows: Sequence[Pair], among: int = 1) -> Result:
        found = {name: measure.over(rows) for name, measure in measures.items()}
        return {name: standards.entry(name, x, measures[name].direction, among) for name, x in found.items() if x}

    whole = entries(pairs) | ({PERPLEXITY: standards.entry(PERPLEXITY, perplexity, -1)} if perplexity else {})
    slices = {column: broken_down(pairs, column) for column in columns}
    among = sum(len(rows) > 1 for values in slices.values() for rows in values.values()) or 1
    by = {column: {value: entries(rows, among) for value, rows in values.items()} for column, values in slices.items()}
    return whole | {"by": by, "verdict": _verdict(whole, by, standards)}


def measures_in(result: Result) -> Result:
    return {name: entry for name, entry in result.items() if name not in ("by", "verdict", "about")}


def _verdict(whole: Result, by: Result, standards: Standards) -> Result:
    deciding = standards.decide_by or next((name for name in ("reward", "win_rate") if name in whole), None)
    worse = {name: entry for name, entry in whole.items() if entry["change"] == "worse"}
    for column, values in by.items():
        for value, own in values.items():
            if own.get(deciding, {}).get("change") == "worse":
                worse[f"{deciding} where {column} is {value}"] = own[deciding]
    # A limit that could not be checked has not been kept.
    missing = [name for name in dict.fromkeys([*standards.names, *standards.needed]) if name not in whole]
    entry, reasons = whole.get(deciding or ""), []
    if entry and entry["change"] != "worse":
        words = {"better": "is better", "same": "is the same"}.get(entry["change"], "is not shown to be better")
        reasons.append(f"{deciding} {words}: {_change(entry)}.")
    elif deciding is None:
        reasons.append("Nothing says which is better. Give --model.reward or --judge.")
    names = defaultdict(list)  # A lone reward has the same figures under several names.
    for name, own in worse.items():
        names[_change(own)].append(name)
    reasons += [f"{' and '.join(alike)} got worse: {change}." for change, alike in names.items()]
    reasons += [f"{name} could not be measured." for name in missing]
    go = bool(entry and entry["change"] == "better" and not worse and not missing)
    reasons += ["Nothing else is shown to be worse."] * go
    return {"go": go, "decided_by": deciding, "worse": list(worse), "reasons": reasons}


def number(value: float, sign: str = "") -> str:
    """With three decimals, or as many as it takes to show that it is not 0."""
    return f"{value:{sign}.2g}" if 0 < abs(value) < 0.001 else f"{value:{sign}.3f}" if value else "0"


def cells(entry: Result) -> list[str]:
    """A measure's row in a table, under `HEADER`."""
    interval = "" if entry["low"] is None else f"{number(entry['low'], '+')} to {number(entry['high'], '+')}"
    values = number(entry["a"]), number(entry["b"]), number(entry["difference"], "+")
    return [*values, interval, str(entry["count"]), entry["change"] or ""]


HEADER = ["A", "B", "B − A", f"{CONFIDENCE:.0%} interval", "Rows", "B is"]


def _change(entry: Result) -> str:
    a, b, difference, interval, *_ = cells(entry)
    return f"from {a} to {b}, a change of {difference} ({interval or 'one row gives no interval'})"
