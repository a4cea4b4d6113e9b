"""A run as its folder tells it: metrics, timings, and how the responses to the same prompts changed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_rl.runs.folder import SAMPLES, WARNINGS, read_rows
from lit_rl.types import Sample

PHASES = ("sample", "environment", "reward", "reference", "update")
PROMPTS_SHOWN = 8


@dataclass
class Run:
    name: str
    folder: Path
    metrics: list[dict[str, float]]
    settings: dict[str, Any]

    def latest(self, prefix: str) -> dict[str, float]:
        """The last row that has such metrics, without their prefix."""
        rows = (
            {k.removeprefix(prefix): v for k, v in row.items() if k.startswith(prefix)} for row in self.metrics[::-1]
        )
        return next(filter(None, rows), {})

    @property
    def confusion(self) -> dict[str, dict[str, int]]:
        table: dict[str, dict[str, int]] = defaultdict(dict)
        for name, count in self.latest("val/confusion/").items():
            label, _, prediction = name.partition("/")
            table[label][prediction] = int(count)
        return table

    @property
    def seconds(self) -> dict[str, float]:
        """The mean time of each phase of a step."""
        steps = [row for row in self.metrics if "time/step" in row]
        return {phase: sum(row.get(f"time/{phase}", 0) for row in steps) / max(len(steps), 1) for phase in PHASES}

    @property
    def warnings(self) -> list[dict[str, Any]]:
        return list(read_rows(self.folder / WARNINGS))

    @property
    def responses(self) -> list[tuple[Sample, Sample]]:
        return early_and_late(read_rows(self.folder / SAMPLES), PROMPTS_SHOWN, self.settings.get("model.guidance"))


def early_and_late(samples: Iterable[Sample], count: int, guidance: float | None) -> list[tuple[Sample, Sample]]:
    """The first response to each prompt in a run's first validation, and in its last.

    A run that has validated less than twice is shown by the prompts that came up again in training.
    """
    firsts: dict[str, dict[str, Sample]] = defaultdict(dict)
    lasts: dict[str, dict[str, Sample]] = defaultdict(dict)
    for sample in samples:
        if "length" in sample and sample.get("guidance") == guidance:
            first, last = firsts[sample["split"]], lasts[sample["split"]]
            # Episodes with the same prompt may differ in what their environments were told.
            prompt = repr((sample.get("source"), sample["origin" if "turns" in sample else "prompt"]))
            if last.get(prompt, first.setdefault(prompt, sample))["step"] < sample["step"]:
                last[prompt] = sample
    split = "val" if lasts["val"] else "train"
    first, last = firsts[split], lasts[split]
    return [(first[prompt], late) for prompt in first if (late := last.get(prompt))][:count]
