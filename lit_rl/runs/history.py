"""Finds how the responses to the same prompts changed over a run."""

from collections import defaultdict
from collections.abc import Iterable

from lit_rl.types import Sample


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
