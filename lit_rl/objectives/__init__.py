"""Advantages, losses and KL as pure functions of tensors. Shapes follow `lit_rl.types`."""

from lit_rl.objectives.advantages import (
    at_next_action,
    centre,
    gae,
    group_advantages,
    leave_one_out,
    prefix_advantages,
    whiten,
)
from lit_rl.objectives.clipping import clipped_policy_loss, clipped_value_loss, is_clipped, sequence_ratio
from lit_rl.objectives.ilql import expectile_loss, td_targets
from lit_rl.objectives.kl import adapt_kl_coef, later_kl, sampled_kl
from lit_rl.objectives.preferences import bradley_terry_loss, ipo_loss, kto_loss

__all__ = [
    "adapt_kl_coef",
    "at_next_action",
    "bradley_terry_loss",
    "centre",
    "clipped_policy_loss",
    "clipped_value_loss",
    "expectile_loss",
    "gae",
    "group_advantages",
    "ipo_loss",
    "is_clipped",
    "kto_loss",
    "later_kl",
    "leave_one_out",
    "prefix_advantages",
    "sampled_kl",
    "sequence_ratio",
    "td_targets",
    "whiten",
]
