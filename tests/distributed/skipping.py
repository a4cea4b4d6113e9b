"""Runs whose flat groups all fall to the second rank, and whose last step has no others."""

import lightning as L
import torch

from lit_rl.datamodules import TextDataModule
from tests import tiny
from tests.training.test_skipping import FIXED, Off, with_a_space

ROWS = ["a b", "the cat", "one two three", "so it is", "a", "so", "zebra", "cat", "b", "c"]


def runs(trainer, world, cls=Off):
    """For one update in a step and for four: the weights, the metrics, and the tokens of each row that was trained."""

    def run(**settings):
        L.seed_everything(1, verbose=False)
        module = tiny.module(cls, "llama", reward=with_a_space, kl_coef=0, group_size=2, sampling=FIXED, **settings)
        history, sizes = tiny.History(), []
        module.policy.register_forward_pre_hook(
            lambda _, args: sizes.extend(args[0].sizes.tolist() * torch.is_grad_enabled())
        )
        trainer(2, callbacks=[history]).fit(module, TextDataModule(ROWS, batch_size=8 // world, shuffle=False))
        return (
            tiny.weights(module),
            {name: history[name] for name in ("loss", "grad_norm", "entropy", "updates")},
            sizes,
        )

    def optimizer(parameters):
        return torch.optim.SGD(parameters, 0.02, momentum=0.5)

    return run(optimizer=optimizer), run(optimizer=optimizer, update_epochs=3, updates_per_epoch=2)
