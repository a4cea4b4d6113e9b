"""For samples from a sampler that differs from the policy, through another engine's arithmetic or through lag.

The policy scores them again, so that KL and values are its own. `training.anchors` makes up for the difference.
"""

from dataclasses import replace

import torch
from torch import Tensor

from lit_rl.models.policy import Policy
from lit_rl.training.anchors import SAMPLER, anchored, sampler_gaps
from lit_rl.training.divergence import Divide, in_pieces
from lit_rl.types import ENTROPY, Rollout

LAG = "lag"  # in a rollout's `extras`


@torch.no_grad()
def with_own_log_probs(
    rollout: Rollout, policy: Policy, divide: Divide, temperature: float, states: bool, lag: int, entropy: bool = False
) -> Rollout:
    """The rollout with the policy's log-probs, and the sampler's kept apart. `states` keeps the hidden states."""

    def measure(rows: Rollout) -> dict[str, Tensor]:
        hidden = policy(rows)
        stats = policy.token_stats(rows, hidden, temperature, entropy=entropy)
        found = {"old_log_probs": stats.log_probs, ENTROPY: stats.entropy}
        return found | {"hidden": rows.spread(hidden)} if states else found

    own = in_pieces(rollout, divide, measure)
    extras = rollout.extras | {LAG: torch.full_like(rollout.rewards, lag)}
    if entropy:
        extras[ENTROPY] = own[ENTROPY].sum(1) / rollout.mask.sum(1).clamp(min=1)
    return anchored(replace(rollout, hidden=own.get("hidden"), extras=extras), own["old_log_probs"])


def correction_metrics(rollout: Rollout | None, cap: float) -> dict[str, float]:
    if rollout is None or SAMPLER not in rollout.extras:
        return {}
    gaps = sampler_gaps(rollout)[rollout.mask]
    values = {"sampler_gap": gaps.abs(), "capped": gaps.exp() > cap, LAG: rollout.extras[LAG]}
    return {name: float(value.float().mean()) for name, value in values.items()}
