"""PPO (Schulman et al. 2017, arXiv:1707.06347), with a value head on the policy's own hidden states.

Ziegler et al. 2019 put a sampled KL into each token's reward. Here a token's reward holds the KL of the
next action, which that token led to, and each position's own KL is differentiated in the loss. Whitening
divides both parts alike, so it changes the size of the gradient and not the price of a nat.

A value is the head's output plus the first rollout's mean reward. A head that had to learn that constant would
err by more than small rewards vary, and its errors would drown the advantages.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lit_rl.algorithms.online import OnlineAlgorithm
from lit_rl.errors import require, require_at_least, require_positive
from lit_rl.models.load import Source
from lit_rl.models.value_heads import ValueHead
from lit_rl.objectives import at_next_action, clipped_policy_loss, clipped_value_loss, gae, whiten
from lit_rl.rewards.base import Rewards
from lit_rl.rollouts.prompts import Row
from lit_rl.training.checks import ONE_UPDATE, warn_if_idle
from lit_rl.training.divergence import in_pieces, states_of
from lit_rl.types import OnlineBatch, Prompts, Rollout


class PPO(OnlineAlgorithm):
    """Proximal policy optimisation.

    Args:
        policy: A hub name, a folder, an earlier export or adapter, or a transformers model.
        reward: A function, a `Reward`, or a list of them.
        update_epochs: Passes over each rollout.
        gamma: The discount per action.
        gae_lambda: 1 trusts only the final reward; lower values trust the value head more.
        value_coef: The weight of the value loss.
        value_clip: How far a value may move from its rollout's and still have a gradient.
        entropy_coef: The weight of the entropy bonus.
        whiten_advantages: Give the global batch's advantages mean 0 and variance 1.
        head_lr: The value head's learning rate; by default `lr`.
    """

    keeps_states = True

    def __init__(
        self,
        policy: Source,
        reward: Rewards | None = None,
        *,
        update_epochs: int = 4,
        gamma: float = 1.0,
        gae_lambda: float = 0.95,
        value_coef: float = 0.1,
        value_clip: float = 0.2,
        entropy_coef: float = 0.0,
        whiten_advantages: bool = True,
        head_lr: float | None = None,
        **kwargs: Any,
    ) -> None:
        require(0 <= gamma <= 1 and 0 <= gae_lambda <= 1, "gamma and gae_lambda must each be from 0 to 1.")
        require_at_least(0, value_coef=value_coef, head_lr=head_lr)
        require_positive(value_clip=value_clip)
        super().__init__(policy, reward, update_epochs=update_epochs, **kwargs)
        self.gamma, self.gae_lambda, self.whiten_advantages = gamma, gae_lambda, whiten_advantages
        self.value_coef, self.value_clip, self.entropy_coef = value_coef, value_clip, entropy_coef
        self.value_head, self.head_lr = ValueHead(self.policy.width).to(self.policy.device), head_lr
        self.value_offset: float | None = None
        self._spread = 1.0  # what whitening divided this rollout's advantages by
        if self.updates_once:
            warn_if_idle(ONE_UPDATE, value_clip=value_clip != 0.2)

    @torch.no_grad()
    def rollout(self, prompts: Prompts | Sequence[Row]) -> Rollout:
        rollout = super().rollout(prompts)

        def values(rows: Rollout) -> dict[str, Tensor]:
            return {"values": rows.spread(self.value_head(states_of(self.policy, rows)))}

        rollout.extras |= self.room.attempt(rollout, lambda: in_pieces(rollout, self.micro_batches, values))
        return rollout

    def advantages(self, rollout: Rollout) -> Tensor:
        if self.value_offset is None and rollout.scored.any():
            scores = rollout.rewards[rollout.scored]
            self.value_offset = float(scores.mean()) if len(scores) > 1 else 0.0
        advantages, counted = self._gae(rollout), rollout.mask & rollout.scored[:, None]
        if not self.whiten_advantages:
            return advantages
        spread = float(advantages[counted].std()) if counted.sum() > 1 else 1.0
        self._spread = max(spread, self.kl_coef / 10, 1e-8)  # Equal advantages have no spread to divide by.
        return whiten(advantages, counted)

    def token_advantages(self, advantages: Tensor, rollout: Rollout) -> Tensor:
        return advantages  # GAE has already charged for the later KL.

    def loss(self, batch: OnlineBatch) -> Tensor:
        rollout, old_values = batch.rows, batch.rows.extras["values"]
        values = rollout.spread(self.value_head(batch.hidden))
        errors = clipped_value_loss(values, old_values, old_values + self._gae(rollout), self.value_clip)
        value_loss = batch.token_mean(errors * rollout.scored[:, None])
        policy_loss = batch.token_mean(clipped_policy_loss(*self.clipping(batch)))
        batch.log("value_loss", value_loss)
        batch.log("policy_loss", policy_loss)
        kl_weight = self.kl_coef / self._spread
        loss = policy_loss + self.value_coef * value_loss + kl_weight * batch.token_mean(batch.kl)
        return loss - self.entropy_coef * batch.token_mean(batch.entropy) if self.entropy_coef else loss

    def _gae(self, rollout: Rollout) -> Tensor:
        mask = rollout.mask
        earned = torch.zeros_like(rollout.kl) if rollout.turn_rewards is None else rollout.turn_rewards
        is_last = mask & ~at_next_action(mask.float(), mask).bool()
        final = (rollout.rewards - earned.sum(1))[:, None]  # the part of the total that no single turn earned
        rewards = earned + torch.where(is_last, final, -self.kl_coef * at_next_action(rollout.kl, mask))
        values = rollout.extras["values"] + (self.value_offset or 0.0)
        return gae(rewards, values, rollout.mask, self.gamma, self.gae_lambda)

    def saved_state(self) -> dict[str, Any]:
        return super().saved_state() | {"value_offset": self.value_offset}

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        self.value_offset = state.get("value_offset", 0.0)
