"""Validation, testing and prediction: each rank's part of a batch, and the metrics of whole sets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lit_rl.runs.ranks import gather, total, with_weights
from lit_rl.runs.signals import given_up_on_a_signal
from lit_rl.training.checks import check_batch
from lit_rl.training.step import Step
from lit_rl.training.updates import Update
from lit_rl.types import Batch, Rows, Sample

T = TypeVar("T")
Summarise = Callable[[dict[str, float], list[Sample]], dict[str, float]]


@dataclass
class Evaluation:
    """Part of an evaluation. `sums` become means when they are divided by the total `count`."""

    sums: dict[str, float] = field(default_factory=dict)
    count: int = 0
    samples: list[Sample] = field(default_factory=list)


def losses_of(
    module: Step, rows: Rows | None, unit: str, describe: Callable[[Any], list[Sample]] = lambda batch: []
) -> Evaluation:
    """The loss on `rows` and what it logs, counted in "tokens" or "sequences". `describe` sees each micro-batch."""
    return module.room.attempt(rows, lambda: _losses(module, rows, unit, describe))


def _losses(module: Step, rows: Rows | None, unit: str, describe: Callable[[Any], list[Sample]]) -> Evaluation:
    result = Evaluation()
    for piece in module.micro_batches(rows) if rows else ():
        micro_batch = module.forward_pass(piece, Update(piece, tokens=1, sequences=1))
        micro_batch.log("loss", module.loss(micro_batch))
        result.sums = total([result.sums, {k: float(v) for k, v in micro_batch.metrics.items()}])
        result.count += piece.actions if unit == "tokens" else len(piece)
        result.samples += describe(micro_batch)
    return result


def on_all_ranks(module: Step, work: Callable[[Batch], T], batch: Batch) -> list[T]:
    check_batch(batch)
    with given_up_on_a_signal(module.trainer, validation=True), module.clock("evaluation"):
        return with_weights(module.trainer, lambda: gather(module.trainer, lambda: work(batch)))


class Evaluator:
    """Collects the batches of one validation or test, which may have several named sets."""

    def __init__(self) -> None:
        self._sets: dict[str, list[Evaluation]] = {}

    def add(self, module: Step, parts: list[Evaluation], number: int) -> None:
        """`parts` are one batch of the set with this `number`."""
        trainer = module.trainer
        loaders: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        name = getattr(loaders[number] if isinstance(loaders, list) else loaders, "name", "")
        if not self._sets:
            module.samples = []
        self._sets.setdefault(name, []).extend(parts)
        # Kept as they come, because callbacks get `on_validation_epoch_end` before the module does.
        module.samples += [sample | {"source": name} if name else sample for part in parts for sample in part.samples]

    def finish(self, module: Step, stage: str, summarise: Summarise) -> None:
        """Log the metrics of all sets together, and of each named one."""
        evaluations, self._sets = self._sets, {}
        named = {f"{stage}/{name}": {name: parts} for name, parts in evaluations.items() if name}
        metrics: dict[str, float] = {}
        for prefix, sets in ({stage: evaluations} | named).items() if evaluations else ():
            parts = [part for own in sets.values() for part in own]
            count = sum(part.count for part in parts)
            means = {name: value / count for name, value in total([part.sums for part in parts]).items()}
            # Rows of different sets may have the same origin, by which pass@k groups the samples.
            samples = [
                sample | {"origin": f"{name}: {sample.get('origin')}"} if len(sets) > 1 else sample
                for name, own in sets.items()
                for part in own
                for sample in part.samples
            ]
            metrics |= {f"{prefix}/{key}": value for key, value in summarise(means, samples).items()}
        module.latest_metrics = metrics
        module.reporter.log(module, metrics)
