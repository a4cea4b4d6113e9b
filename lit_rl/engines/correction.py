"""For samples from a sampler that differs from the policy, through another engine's arithmetic or through lag.

`old_log_probs` become the policy's own, and anchor the clip. Each token's term is then multiplied by
min(exp(old − sampler), cap), without gradient: truncated importance sampling, one token at a time.
"""

from dataclasses import replace

import torch
from torch import Tensor

from lit_rl.models.policy import Policy
from lit_rl.training.divergence import Divide, in_pieces
from lit_rl.types import OnlineBatch, Rollout

SAMPLER, LAG = "sampler_log_probs", "lag"  # in a rollout's `extras`


@torch.no_grad()
def with_own_log_probs(
    rollout: Rollout, policy: Policy, divide: Divide, temperature: float, states: bool, lag: int
) -> Rollout:
    """The rollout with the policy's log-probs, and the sampler's kept apart. `states` keeps the hidden states."""

    def measure(rows: Rollout) -> dict[str, Tensor]:
        hidden = policy(rows)
        found = {"old_log_probs": policy.token_stats(rows, hidden, temperature).log_probs}
        return found | {"hidden": rows.spread(hidden)} if states else found

    own = in_pieces(rollout, divide, measure)
    extras = rollout.extras | {SAMPLER: rollout.old_log_probs, LAG: torch.full_like(rollout.rewards, lag)}
    return replace(rollout, old_log_probs=own["old_log_probs"], hidden=own.get("hidden"), extras=extras)


def corrected(batch: OnlineBatch, cap: float) -> OnlineBatch:
    """The batch with each token's importance weight in its `advantages` and its `kl`, of which losses are made."""
    if SAMPLER not in batch.rows.extras:
        return batch
    weights = _ratios(batch.rows).clamp(max=cap)
    return replace(batch, advantages=weights * batch.advantages, kl=weights * batch.kl)


def correction_metrics(rollout: Rollout | None, cap: float) -> dict[str, float]:
    if rollout is None or SAMPLER not in rollout.extras:
        return {}
    gaps = (rollout.old_log_probs - rollout.extras[SAMPLER]).abs()
    values = {
        "sampler_gap": gaps[rollout.mask],
        "capped": _ratios(rollout)[rollout.mask] > cap,
        LAG: rollout.extras[LAG],
    }
    return {name: float(value.float().mean()) for name, value in values.items()}


def _ratios(rollout: Rollout) -> Tensor:
    return (rollout.old_log_probs - rollout.extras[SAMPLER]).exp()
