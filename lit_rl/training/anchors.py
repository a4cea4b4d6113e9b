"""The log-probs that a ratio is measured from: the training pass's own, under the weights that the step began with.

A sampler's log-probs will not do. In bf16 they differ from the training pass's by more than a narrow clip allows, so
tokens would lose their gradient before any update. The first update is its own anchor, which makes its ratio exactly 1
at no cost. Only the rows that it leaves out need a pass of their own.

The sampler's difference is made up for apart from the clip. Each token's term is multiplied by
min(exp(anchor − sampler), cap), without gradient: truncated importance sampling, one token at a time.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, tee
from typing import cast

import torch
from lightning import Trainer
from torch import Tensor

from lit_rl.runs.ranks import gather
from lit_rl.training.divergence import Compared, in_pieces
from lit_rl.training.updates import PLACE, Update
from lit_rl.types import Rollout

SAMPLER = "sampler_log_probs"  # in the `extras` of rows whose `old_log_probs` are no longer the sampler's
ROUNDING = 1e-4  # A smaller gap is fp32's rounding, and leaves a token's weight at exactly 1.


def anchored(rows: Rollout, log_probs: Tensor) -> Rollout:
    """The rows with these as their `old_log_probs`, and with the sampler's kept apart."""
    return replace(rows, old_log_probs=log_probs.detach(), extras={SAMPLER: rows.old_log_probs} | rows.extras)


def sampler_gaps(rows: Rollout) -> Tensor:
    """`[N, T]`: log policy − log sampler."""
    return torch.where(rows.mask, rows.old_log_probs - rows.extras.get(SAMPLER, rows.old_log_probs), 0)


def importance_weights(rows: Rollout, cap: float) -> Tensor:
    gaps = sampler_gaps(rows)
    return gaps.masked_fill(gaps.abs() < ROUNDING, 0).exp().clamp(max=cap)


def with_anchors(
    updates: Iterable[Update], per_epoch: int, whole: Rollout, module: Compared, trainer: Trainer
) -> Iterator[Update]:
    """The updates, each with its anchors. This must be called before the weights change."""
    anchors, (ahead, updates) = _Anchors(whole), tee(updates)
    per_epoch = min(per_epoch, len(whole))
    anchors.measure(islice(ahead, 1, per_epoch), module)
    return anchors.given_to(updates, per_epoch, trainer)


class _Anchors:
    """One step's anchors, by each row's place in the rollout of all ranks.

    A row that was skipped in the first epoch keeps the sampler's log-probs. It has no gradient for them to change.
    """

    def __init__(self, whole: Rollout) -> None:
        self._log_probs, self._known = whole.old_log_probs.clone(), torch.zeros_like(whole.scored)

    def keep(self, rows: Rollout, log_probs: Tensor) -> None:
        """A row's first pass counts. A sharded rank that has run out of rows may make another, to fill the time."""
        self._write(rows.extras[PLACE], log_probs)

    def _write(self, places: Tensor, log_probs: Tensor) -> None:
        kept = self._log_probs[:, : log_probs.shape[1]]
        kept[places] = torch.where(self._known[places, None], kept[places], log_probs.detach().to(kept.dtype))
        self._known[places] = True

    @torch.no_grad()
    def measure(self, updates: Iterable[Update], module: Compared) -> None:
        """Before any update: a pass over these updates' rows, in the micro-batches that they will be trained in."""

        def log_probs(rows: Rollout) -> dict[str, Tensor]:
            return {"own": module.policy.token_stats(rows, module.policy(rows), module.sampling.temperature).log_probs}

        for rows in (cast(Rollout, update.rows) for update in updates if update.rows):
            if SAMPLER in rows.extras:  # With an engine or lag, the policy has already scored them.
                self.keep(rows, rows.old_log_probs)
            else:
                with module.clock("log_probs"):
                    measure = partial(in_pieces, rows, module.micro_batches, log_probs)
                    self.keep(rows, module.room.attempt(rows, measure)["own"])

    def exchange(self, trainer: Trainer) -> None:
        """Where rows are skipped, each update shares out the rest anew, so a row may go to another rank."""
        for known, log_probs in gather(trainer, lambda: (self._known.cpu(), self._log_probs[self._known].cpu())):
            places = known.nonzero()[:, 0].to(self._known.device)
            self._write(places, log_probs.to(places.device))

    def given_to(self, updates: Iterable[Update], per_epoch: int, trainer: Trainer) -> Iterator[Update]:
        """The first update notes its log-probs as it goes, and each later one is anchored when its turn comes."""
        for number, update in enumerate(updates):
            if number == per_epoch > 1 and trainer.world_size > 1:
                self.exchange(trainer)
            rows = cast(Rollout | None, update.rows)
            if update.first:
                yield replace(update, note=self.keep)
            elif rows:
                yield replace(update, rows=anchored(rows, self._log_probs[rows.extras[PLACE], : rows.mask.shape[1]]))
            else:
                yield update
