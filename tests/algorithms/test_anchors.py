"""The ratio is measured from the training pass's own log-probs, whatever the sampler's arithmetic."""

from dataclasses import replace
from importlib.resources import files

import pytest
import torch
import yaml
from torch.testing import assert_close

from lit_rl import GRPO, Sampling
from tests import tiny

RECIPE = yaml.safe_load((files("lit_rl.recipes") / "gspo.yaml").read_text())["model"]["init_args"]
GSPO = {name: RECIPE[name] for name in ("ratio", "clip", "clip_high", "updates_per_epoch", "kl_coef")}


class Watched(GRPO):
    """A loss of the user's own. It keeps each micro-batch with the slope of its log-probs."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = []

    def advantages(self, rollout):
        return 1.0 - 2 * (torch.arange(len(rollout)) % 2)

    def loss(self, batch):
        loss = super().loss(batch)
        self.seen.append((batch, *torch.autograd.grad(loss, batch.log_probs, retain_graph=True)))
        return loss


def fitted(cls=Watched, precision="bf16-mixed", steps=1, **settings):
    module = tiny.module(cls, "llama", group_size=4, sampling=Sampling(12, 8, temperature=0.7), **GSPO | settings)
    return module, tiny.fit(module, steps=steps, precision=precision)


def test_gspo_s_clips_leave_every_sequence_its_gradient_until_the_weights_move():
    class Rounding(Watched):
        """On some processors bf16 rounds alike in the sampler and in training, so the gap is put there."""

        def sample(self, *args, **kwargs):
            sampled = super().sample(*args, **kwargs)
            return replace(sampled, old_log_probs=sampled.old_log_probs - 0.01 * sampled.mask)

    module, history = fitted(Rounding, source=tiny.model("llama", initializer_range=0.5), optimizer=tiny.sgd(0))
    assert history["sampler_gap"][0] > RECIPE["clip_high"]
    assert history["clip_fraction"] == history["update_kl"] == [0]
    assert sum(int(slopes.any(1).sum()) for _, slopes in module.seen) == 16


@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        ("bf16-mixed", {"ratio": "token", "update_epochs": 2, "updates_per_epoch": 1}),
        ("bf16-mixed", {"max_lag": 1, "update_epochs": 2, "updates_per_epoch": 1}),
        ("32-true", {"updates_per_epoch": 2, "kl_coef": 0.1, "kl_estimator": "k3"}),
    ],
)
def test_the_first_ratio_of_each_step_is_exactly_one(precision, settings):
    module, _ = fitted(precision=precision, steps=2, lr=1e-2, **settings)
    assert [bool((batch.ratio == 1).all()) for batch, _ in module.seen] == [True, False] * 2


def test_every_update_is_anchored_on_the_weights_that_the_step_began_with():
    class Off(Watched):
        def sample(self, *args):
            found = super().sample(*args)
            return replace(found, old_log_probs=found.old_log_probs - 0.25 * found.mask)

    module, history = fitted(Off, "32-true", update_epochs=2, updates_per_epoch=2, micro_batch_size=3, lr=1e-2)
    assert history["sampler_gap"] == pytest.approx([0.25], abs=1e-5) and history["updates"] == [4]
    start = tiny.model("llama")
    for batch, _ in module.seen:
        expected = torch.cat([tiny.plain_log_probs(start, *row, 0.7) for row in tiny.unpadded(batch.rows)])
        assert_close(batch.old_log_probs[batch.mask].cpu(), expected, atol=1e-5, rtol=0)
        weights = batch.advantages[batch.mask].abs()  # They make up for the sampler, apart from the clip.
        assert_close(weights, torch.full_like(weights, 0.25).exp(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("epochs", "per_epoch", "extra"), [(3, 1, 0), (2, 4, 12)])
def test_only_rows_that_the_first_update_leaves_out_cost_another_pass(epochs, per_epoch, extra):
    module = tiny.module("GRPO", group_size=4, kl_coef=0, update_epochs=epochs, updates_per_epoch=per_epoch)
    passes = []
    module.policy.register_forward_pre_hook(lambda _, args: passes.append(len(args[0])))
    tiny.fit(module)
    assert sum(passes) == 16 * epochs + extra
