"""Divides a rollout into updates, in a way that does not depend on how its rows are spread over the ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.training.gathering import GlobalRollout
from lit_rl.types import Rollout, Rows

PLACE = "place_in_rollout"  # in the `extras` of an update's rows: where each stands among all ranks' rows


@dataclass
class Update:
    """One optimiser step: this rank's rows, if any, and the counts of actions and sequences over all ranks."""

    rows: Rows | None
    tokens: int
    sequences: int
    first: bool = True
    note: Callable[[Rollout, Tensor], None] | None = None  # takes each micro-batch's log-probs, for later updates

    @property
    def totals(self) -> dict[str, Any]:
        return {"total_tokens": self.tokens, "total_sequences": self.sequences}


def updates_of(
    rollouts: GlobalRollout, advantages: Tensor, epochs: int, per_epoch: int, seed: Sequence[int]
) -> Iterator[Update]:
    """`epochs` passes of `per_epoch` updates each. `advantages` `[N, T]` are those of all ranks' rows."""
    whole, local = rollouts.whole, rollouts.local
    assert whole is not None
    if local is not None:
        own = advantages[rollouts.is_local, : local.mask.shape[1]]
        local = replace(local, extras=local.extras | {"advantages": own, PLACE: rollouts.is_local.nonzero()[:, 0]})
    updates = min(per_epoch, len(whole))
    # Groups stay together where there are enough of them, so that their rows share their prompt's computation.
    groups, left_over = divmod(len(whole), whole.group_size)
    by_group = groups >= updates and not left_over
    unit = whole.group_size if by_group else 1
    for epoch in range(epochs):
        update_of_row = _deal(len(whole), unit, updates, [*seed, epoch]).to(whole.mask.device)
        for number in range(updates):
            chosen = update_of_row == number  # of all ranks' rows
            rows = local
            if rows is not None and updates > 1:
                rows = rows.select(chosen[rollouts.is_local])
            if rows is not None and (not by_group or len(rows) % unit):
                rows = replace(rows, group_size=len(rows))  # What is left of the groups is treated as one.
            tokens, sequences = int(whole.mask[chosen].sum()), int(chosen.sum())
            yield Update(rows, tokens, sequences, first=epoch == 0 and number == 0)


def _deal(rows: int, unit: int, updates: int, seed: Sequence[int]) -> Tensor:
    """`[rows]`: the update that each row belongs to. Rows are dealt out like cards, `unit` adjacent rows at a time.

    Every round of dealing gives one unit to each update, in a random order. A rank's rows are adjacent, so each
    update gets about as many rows from one rank as from another.
    """
    rounds = -(-rows // (unit * updates))
    orders = np.random.default_rng(seed).permuted(np.tile(np.arange(updates), (rounds, 1)), axis=1)
    return torch.from_numpy(orders.repeat(unit)[:rows])
