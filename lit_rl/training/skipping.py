"""Leaves out of each update the rows that teach nothing, and shares the rest evenly among the ranks.

Without a KL term, a row whose advantages are all 0 adds exactly 0 to the loss and to its gradient. The update keeps its
counts of tokens and sequences, so the other rows weigh what they would have weighed.

An optimiser treats a gradient of 0 and a missing gradient differently, and only a pass shows which weights get one. So
an update that would have no rows left keeps its shortest. It then also goes as any other for the ranks and the scaler.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from lightning import Trainer
from torch import Tensor

from lit_rl.training.updates import PLACE, Update
from lit_rl.types import ENTROPY, FIRST_PICTURE_ID, Rollout


def without_idle_rows(
    updates: Iterable[Update], whole: Rollout, advantages: Tensor, trainer: Trainer, trains_vision: bool
) -> Iterator[Update]:
    """Every rank has the `whole` rollout and its `advantages` `[N, T]`, so it can take rows that another sampled."""
    places = torch.arange(len(whole), device=advantages.device)
    whole = replace(whole, extras=whole.extras | {"advantages": advantages, PLACE: places})
    teaches, acts, sizes = (advantages != 0).any(1), whole.mask.any(1), whole.sizes
    # Each of these marks the rows whose pass reaches some of the weights.
    reaches = [acts & _has_pictures(whole), acts] if trains_vision else [acts]
    for update in updates:
        assert update.chosen is not None
        kept = update.chosen & teaches
        for reaching in reaches:
            candidates = places[update.chosen & reaching]
            if len(candidates) and not kept[candidates].any():
                kept[candidates[sizes[candidates].argmin()]] = True
        if not kept.any() or kept.equal(update.chosen):
            yield update
        else:
            rows = _share_of(trainer.global_rank, trainer.world_size, whole.select(kept))
            yield replace(update, rows=rows, passed=int(whole.mask[kept].sum()) / update.tokens)


def _has_pictures(rows: Rollout) -> Tensor:
    return (torch.cat([rows.prompt_ids, rows.completion_ids * rows.present], 1) >= FIRST_PICTURE_ID).any(1)


def _share_of(rank: int, ranks: int, rows: Rollout) -> Rollout | None:
    """Whole groups, so that they still share their prompts. The largest goes first, to the rank with fewest tokens."""
    _, group, counts = (rows.extras[PLACE] // rows.group_size).unique(return_inverse=True, return_counts=True)
    prompts = rows.prompt_mask.sum(1)
    tokens = (
        torch.zeros_like(counts).scatter_reduce(0, group, prompts, "amax").index_add(0, group, rows.sizes - prompts)
    )
    loads, is_own = [0] * ranks, [False] * len(counts)
    for number, size in sorted(enumerate(tokens.tolist()), key=lambda pair: -pair[1]):
        lightest = loads.index(min(loads))
        loads[lightest] += size
        is_own[number] = lightest == rank
    own = torch.tensor(is_own, device=group.device)
    if not own.any():
        return None
    rows = rows.select(own[group])
    # What is left of broken groups is treated as one.
    return rows if (counts[own] == rows.group_size).all() else replace(rows, group_size=len(rows))


def mean_entropy(rollout: Rollout) -> float:
    """Nats per action of all rows, from the sampler. If a `sample` hook gave none, its tokens' −log p stands in."""
    each = rollout.extras[ENTROPY][:, None] if ENTROPY in rollout.extras else -rollout.old_log_probs
    return float(torch.where(rollout.mask, each, 0).sum()) / max(rollout.actions, 1)
