"""One model's turn on the Trainer, and the judge's turn after both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning import Callback, Trainer

from lit_rl.algorithms import GenerativeAlgorithm
from lit_rl.comparison.likelihood import Trace, kl_from, losses_on, traces_of
from lit_rl.comparison.measures import Pair
from lit_rl.rewards import Judge
from lit_rl.runs.ranks import gather, with_weights
from lit_rl.terminal import response_of
from lit_rl.types import Batch, Sample

TEXTS_AT_ONCE = 16  # on each rank


@dataclass(eq=False)
class Turn(Callback):
    """Stands in for a module's `predict`, which keeps no tokens. It also reads the texts while the model is in place.

    Args:
        leaves_traces: Whether each sample gets a `trace`, as B's do.
        traces: B's, by the origin of their row. Each sample then gets the `kl` of B's in the same place.
    """

    module: GenerativeAlgorithm
    texts: Sequence[str] = ()
    leaves_traces: bool = False
    traces: Mapping[str, list[Trace]] = field(default_factory=dict)
    losses: list[tuple[float, int]] = field(default_factory=list)

    def on_predict_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.predict = self.predict

    def predict(self, batch: Batch) -> list[Sample]:
        if not batch.prompts:
            return []
        rollout = self.module.source.for_evaluation(batch.prompts)
        samples, count = rollout.samples, self.module.eval_samples
        if self.leaves_traces:
            for sample, trace in zip(samples, traces_of(self.module, rollout), strict=True):
                sample["trace"] = trace
        if places := [i for i, sample in enumerate(samples) if sample["origin"] in self.traces]:
            traces = [self.traces[samples[i]["origin"]][i % count] for i in places]
            own = rollout.select(torch.tensor(places))
            for i, kl in zip(places, kl_from(self.module, own, traces), strict=True):
                samples[i]["kl"] = kl
        return samples

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        def losses(start: int) -> list[list[tuple[float, int]]]:
            own = self.texts[start + trainer.global_rank * TEXTS_AT_ONCE :][:TEXTS_AT_ONCE]
            return with_weights(trainer, lambda: gather(trainer, lambda: losses_on(self.module, own)))

        with trainer.precision_plugin.forward_context():
            for start in range(0, len(self.texts), TEXTS_AT_ONCE * trainer.world_size):
                self.losses += [loss for part in losses(start) for loss in part]


def add_wins(judge: Judge, pairs: Sequence[Pair]) -> tuple[int, int]:
    """Give each sample its `wins` against the other model's in the same place: the mean of both orders.

    Equal responses tie unasked. Returns how many matches had no verdict, and in how many the order changed it.
    """
    matches = [match for pair in pairs for match in zip(*pair, strict=True)]
    for a, b in matches:
        a["wins"] = b["wins"] = 0.5 if response_of(a) == response_of(b) else None
    matches = [(a, b) for a, b in matches if a["wins"] is None]
    prompts, columns = ([b[key] for _, b in matches] for key in ("prompt", "columns"))
    firsts, seconds = ([_answer(match[side]) for match in matches] for side in (0, 1))
    for_a, for_b = judge.prefers(prompts, firsts, seconds, columns), judge.prefers(prompts, seconds, firsts, columns)
    unread = swayed = 0
    for (a, b), first, second in zip(matches, for_a, for_b, strict=True):
        if first is None or second is None:
            unread += 1
        else:
            a["wins"], b["wins"] = (1 + first - second) / 2, (1 + second - first) / 2
            swayed += first + second != 1
    return unread, swayed


def _answer(sample: Sample) -> Any:
    """What the judge is given. It leaves thoughts out itself, but cannot know one that has no tag."""
    messages = sample.get("messages")
    if not sample.get("only_thought"):
        return messages or sample["response"]
    return [*messages[:-1], messages[-1] | {"content": ""}] if messages else ""
