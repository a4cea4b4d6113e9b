"""GRPO on each reward's rank within its group, which a rare huge reward cannot dominate.

From this folder: lit-rl fit --config quickstart --model rank_grpo.RankGRPO --trainer.devices 2
"""

from lit_rl import GRPO


class RankGRPO(GRPO):
    def advantages(self, rollout):
        rewards = rollout.rewards.view(-1, rollout.group_size)
        # +1 for each response of the group that this one beats, and −1 for each that beats it.
        wins = (rewards[:, :, None] - rewards[:, None, :]).sign().sum(2)
        return (wins / (rollout.group_size - 1)).flatten()
