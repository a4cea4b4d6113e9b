"""What KTO needs because its rows are not pairs: a baseline from other rows, and classes that weigh alike."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from lit_rl.models.policy import Policy
from lit_rl.runs.ranks import gather
from lit_rl.training.step import Step
from lit_rl.types import Rows, Sequences


def mismatched_mean(module: Step, policy: Policy, rows: Rows | None, measure: Callable[[Sequences], Tensor]) -> float:
    """The mean `measure` of the prompts of all ranks, each with the completion of the row before it.

    All ranks must call it, with their own rows if they have any. A single row has no other, and gives 0.
    """
    trainer = module.trainer
    parts = [part for part in gather(trainer, lambda: rows and (trainer.global_rank, rows.to("cpu"))) if part]
    if not parts or len(whole := cast(Sequences, Rows.join(*(part for _, part in parts)))) < 2:
        return 0.0
    start = sum(len(part) for rank, part in parts if rank < trainer.global_rank)

    def own_sum(rows: Rows) -> float:
        mixed = replace(whole, completion_ids=whole.completion_ids.roll(1, 0), mask=whole.mask.roll(1, 0))
        mixed = mixed.select(slice(start, start + len(rows)))
        if policy.context is not None and not policy.has_encoder:  # A long prompt may now have a long completion.
            mixed.mask &= torch.arange(mixed.mask.shape[1]) < policy.context - mixed.prompt_mask.sum(1, keepdim=True)
        return sum(float(measure(piece).sum()) for piece in module.micro_batches(mixed.to(rows.prompt_ids.device)))

    return sum(gather(trainer, lambda: own_sum(rows) if rows else 0.0)) / len(whole)


def check_balance(good_share: float, desirable_weight: float, undesirable_weight: float) -> None:
    """Warn if one class has more than twice the other's weight in all."""
    good, bad = good_share * desirable_weight, (1 - good_share) * undesirable_weight
    if min(good, bad) < 1e-9:
        warnings.warn(f"Every `label` is {str(good > bad).lower()}. KTO learns best from both kinds.", stacklevel=1)
    elif max(good, bad) > 2 * min(good, bad):
        name, weight = ("desirable", bad / good_share) if good < bad else ("undesirable", good / (1 - good_share))
        warnings.warn(
            f"{good_share:.0%} of the rows are good, so with these weights one class dominates KTO's loss. "
            f"{name}_weight={weight:.3g} would balance them.",
            stacklevel=1,
        )
