"""A run whose long prompts are held between micro-batches, where one rank has more of those than the other."""

import lightning as L

from lit_rl.datamodules import TextDataModule
from tests import tiny
from tests.training.test_skipping import FIXED

ROWS = ["it is a long story and so on and so on", "the cat"] * 2


def run(trainer, world, micro_batch_tokens):
    """The weights, and whether any pass visited a trunk."""
    L.seed_everything(1, verbose=False)
    settings = {"group_size": 6, "sampling": FIXED, "optimizer": tiny.sgd(), "activation_checkpointing": True}
    module, visits = tiny.module("GRPO", "llama", micro_batch_tokens=micro_batch_tokens, **settings), []
    module.policy.register_forward_pre_hook(lambda _, args: visits.append(args[0].visit))
    trainer(2).fit(module, TextDataModule(ROWS, batch_size=2 // world, shuffle=False))
    return tiny.weights(module), any(visits)
