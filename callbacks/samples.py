from collections import Counter
from typing import Any

from lightning import Trainer

from lit_rl.algorithms.base import Algorithm
from lit_rl.callbacks.recorder import Recorder
from lit_rl.errors import require_at_least
from lit_rl.runs.folder import SAMPLES, append_rows, read_rows, rewind_rows
from lit_rl.runs.history import early_and_late
from lit_rl.terminal import response_of, show_table
from lit_rl.types import Sample


class SampleLogger(Recorder):
    """Writes responses to `samples.jsonl` in the run folder, and ends by showing early and late ones.

    Args:
        every_n_steps: How often to write training samples. Every validation is written.
        max_samples: The most training samples to write for a step.
        max_validation_samples: The most for each validation set and each ILQL strength.
        show: How many prompts to print when `fit` ends.
        max_images: The most small copies of images to keep in `thumbnails`, for the report.
    """

    files = (SAMPLES,)

    def __init__(
        self,
        every_n_steps: int = 1,
        max_samples: int = 16,
        max_validation_samples: int = 256,
        show: int = 5,
        max_images: int = 1000,
    ) -> None:
        require_at_least(1, every_n_steps=every_n_steps)
        require_at_least(0, max_samples=max_samples, max_validation_samples=max_validation_samples, show=show)
        require_at_least(0, max_images=max_images)
        self.every_n_steps, self.show, self.max_images = every_n_steps, show, max_images
        self.max_samples, self.max_validation_samples = max_samples, max_validation_samples

    def record(self, trainer: Trainer, module: Algorithm, split: str) -> None:
        if split != "train" or trainer.global_step % self.every_n_steps == 0:
            limit = self.max_samples if split == "train" else self.max_validation_samples
            rows = [{"step": module.finished_steps, "split": split} | s for s in first_of_each(module.samples, limit)]
            if module.network.processing:
                from lit_rl.runs.thumbnails import with_thumbnails

                rows = with_thumbnails(rows, self.folder(trainer), self.max_images)
            append_rows(self.folder(trainer) / SAMPLES, rows)

    def rewind(self, trainer: Trainer, step: int) -> None:
        rewind_rows(self.folder(trainer) / SAMPLES, step)

    def on_fit_end(self, trainer: Trainer, pl_module: Algorithm) -> None:
        if not (trainer.is_global_zero and self.show):
            return
        samples = read_rows(self.folder(trainer) / SAMPLES)
        pairs = early_and_late(samples, self.show, getattr(pl_module, "guidance", None))
        if pairs:
            pairs = [pair for pair in pairs if [s["step"] for s in pair] == [s["step"] for s in pairs[0]]]
            rows = [(a["prompt"], response_of(a), a["reward"], response_of(b), b["reward"]) for a, b in pairs]
            before, after = (sample["step"] for sample in pairs[0])
            header = "Prompt", f"Before (step {before})", "Reward", f"After (step {after})", "Reward"
            kept = [i for i, column in enumerate(zip(*rows, strict=True)) if any(x is not None for x in column)]
            title = f"Samples at guidance {pairs[0][1]['guidance']:g}" if "guidance" in pairs[0][1] else "Samples"
            show_table(title, [header[i] for i in kept], [[row[i] for i in kept] for row in rows])


def first_of_each(samples: list[Sample], limit: int) -> list[Sample]:
    """At most `limit` samples of each validation set and guidance strength."""
    seen: Counter[Any] = Counter()
    kept = []
    for sample in samples:
        key = sample.get("source"), sample.get("guidance")
        seen[key] += 1
        if seen[key] <= limit:
            kept.append(sample)
    return kept
