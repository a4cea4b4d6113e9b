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
CHOSEN = "chosen_of_pair"  # there too, if the rows are pairs, which no micro-batch may part: whether each is the better


@dataclass
class Update:
    """One optimiser step: this rank's rows, if any, and the counts of actions and sequences over all ranks."""

    rows: Rows | None
    tokens: int
    sequences: int
    first: bool = True
    note: Callable[[Rollout, Tensor], None] | None = None  # takes each micro-batch's log-probs, for later updates
    chosen: Tensor | None = None  # `[N]`: which of all ranks' rows it has, unless they are pairs
    passed: float = 1.0  # the share of its actions that go through the model, which is less where rows are skipped

    @property
    def totals(self) -> dict[str, Any]:
        return {"total_tokens": self.tokens, "total_sequences": self.sequences}


def updates_of(
    rollouts: GlobalRollout,
    advantages: Tensor,
    epochs: int,
    per_epoch: int,
    seed: Sequence[int],
    pairs: Tensor | None = None,
) -> Iterator[Update]:
    """`epochs` passes of `per_epoch` updates each. `advantages` `[N, T]` are those of all ranks' rows.

    With `pairs`, `[P, 2]` places of two rows from one group, only those rows are trained on, each beside its partner.
    """
    whole, local, is_local = rollouts.whole, rollouts.local, rollouts.is_local
    assert whole is not None
    if local is not None:
        own = advantages[is_local, : local.mask.shape[1]]
        local = replace(local, extras=local.extras | {"advantages": own, PLACE: is_local.nonzero()[:, 0]})
    if pairs is not None:
        yield from _paired(replace(rollouts, local=local), pairs, epochs, per_epoch, seed)
        return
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
                rows = rows.select(chosen[is_local])
            if rows is not None and (not by_group or len(rows) % unit):
                rows = replace(rows, group_size=len(rows))  # What is left of the groups is treated as one.
            tokens, sequences = int(whole.mask[chosen].sum()), int(chosen.sum())
            yield Update(rows, tokens, sequences, first=epoch == 0 and number == 0, chosen=chosen)


def _paired(
    rollouts: GlobalRollout, pairs: Tensor, epochs: int, per_epoch: int, seed: Sequence[int]
) -> Iterator[Update]:
    """Whole pairs are dealt out, so there are no more updates in a pass than pairs. A group lies on one rank."""
    whole, local, is_local = rollouts.whole, rollouts.local, rollouts.is_local
    assert whole is not None
    if not len(pairs):
        yield Update(None, tokens=0, sequences=0)
        return
    updates, place_here = min(per_epoch, len(pairs)), is_local.cumsum(0) - 1
    for epoch in range(epochs):
        update_of_pair = _deal(len(pairs), 1, updates, [*seed, epoch]).to(pairs.device)
        for number in range(updates):
            places = pairs[update_of_pair == number].flatten()
            rows = local and local.select(place_here[places[is_local[places]]])
            if rows:
                chosen = torch.arange(len(rows), device=pairs.device) % 2 == 0
                rows = replace(rows, group_size=2, extras=rows.extras | {CHOSEN: chosen})
            yield Update(rows, int(whole.mask[places].sum()), len(places), first=epoch == 0 and number == 0)


def _deal(rows: int, unit: int, updates: int, seed: Sequence[int]) -> Tensor:
    """`[rows]`: the update that each row belongs to. Rows are dealt out like cards, `unit` adjacent rows at a time.

    Every round of dealing gives one unit to each update, in a random order. A rank's rows are adjacent, so each
    update gets about as many rows from one rank as from another.
    """
    rounds = -(-rows // (unit * updates))
    orders = np.random.default_rng(seed).permuted(np.tile(np.arange(updates), (rounds, 1)), axis=1)
    return torch.from_numpy(orders.repeat(unit)[:rows])
