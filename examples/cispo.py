"""CISPO (arXiv:2506.13585) clips the importance weight instead of the update, so every token keeps a gradient.

From this folder: lit-rl fit --config quickstart --model cispo.CISPO --model.update_epochs 2 --trainer.devices 2
"""

from lit_rl import GRPO, zero_without_advantage


class CISPO(GRPO):
    def __init__(self, *args, max_weight: float = 5.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.max_weight = max_weight

    @zero_without_advantage
    def loss(self, batch):
        weight = batch.ratio.detach().clamp(max=self.max_weight)
        return batch.token_mean(-weight * batch.advantages * batch.log_probs + self.kl_coef * batch.kl)
