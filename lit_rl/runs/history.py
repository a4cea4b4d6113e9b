"""Finds how the responses to the same prompts changed over a run."""

from collections.abc import Iterable

from lit_rl.types import Sample


def early_and_late(samples: Iterable[Sample], count: int, guidance: float | None) -> list[tuple[Sample, Sample]]:
    """The first response to each prompt in a run's first validation, and in its last."""
    first: dict[str, Sample] = {}
    last: dict[str, Sample] = {}
    start = None
    for sample in samples:
        if sample["split"] != "val" or "length" not in sample or sample.get("guidance") != guidance:
            continue
        start = sample["step"] if start is None else start
        prompt = repr(sample["prompt"])
        if sample["step"] == start:
            first.setdefault(prompt, sample)
        elif prompt in first and (prompt not in last or last[prompt]["step"] < sample["step"]):
            last[prompt] = sample
    return [(first[prompt], late) for prompt, late in last.items()][:count]
