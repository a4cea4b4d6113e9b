"""Advantages, losses and KL as pure functions of tensors. Shapes follow `lit_rl.types`."""

from typing import TYPE_CHECKING

from lit_rl.lazy import on_first_use

if TYPE_CHECKING:
    from lit_rl.objectives.advantages import at_next_action as at_next_action
    from lit_rl.objectives.advantages import centre as centre
    from lit_rl.objectives.advantages import gae as gae
    from lit_rl.objectives.advantages import group_advantages as group_advantages
    from lit_rl.objectives.advantages import leave_one_out as leave_one_out
    from lit_rl.objectives.advantages import prefix_advantages as prefix_advantages
    from lit_rl.objectives.advantages import whiten as whiten
    from lit_rl.objectives.clipping import clipped_policy_loss as clipped_policy_loss
    from lit_rl.objectives.clipping import clipped_value_loss as clipped_value_loss
    from lit_rl.objectives.clipping import is_clipped as is_clipped
    from lit_rl.objectives.clipping import sequence_ratio as sequence_ratio
    from lit_rl.objectives.ilql import expectile_loss as expectile_loss
    from lit_rl.objectives.ilql import td_targets as td_targets
    from lit_rl.objectives.kl import adapt_kl_coef as adapt_kl_coef
    from lit_rl.objectives.kl import later_kl as later_kl
    from lit_rl.objectives.kl import sampled_kl as sampled_kl
    from lit_rl.objectives.preferences import best_and_worst as best_and_worst
    from lit_rl.objectives.preferences import bradley_terry_loss as bradley_terry_loss
    from lit_rl.objectives.preferences import ipo_loss as ipo_loss
    from lit_rl.objectives.preferences import kto_loss as kto_loss

__all__, __getattr__, __dir__ = on_first_use(__name__)
