"""Rank 1 fails where the other rank must wait for it in a collective. Its arguments are a strategy and a place."""

import sys

import torch

from lit_rl.callbacks import SafeCheckpoint
from lit_rl.datamodules import TextDataModule
from lit_rl.runs import alarm, rescue
from tests import tiny
from tests.distributed.worker import RANK, trainer

if __name__ == "__main__":
    strategy, place = sys.argv[1:]
    alarm.GRACE, alarm.LAST_WORDS, rescue.MEETING_SECONDS = 1.0, 0.1, 0.5
    module = tiny.module("SFT", "llama")

    def fail(*_):
        if RANK == 1 and module.global_step == 1:
            raise torch.OutOfMemoryError("no room for 2 GiB")

    def hook(layer, inputs, output):
        if output.requires_grad:
            fail() if place == "forward" else output.register_hook(fail)

    module.policy.core.model.layers[1].mlp.register_forward_hook(hook)
    runner = trainer(3, strategy, callbacks=[SafeCheckpoint()], default_root_dir="run")
    runner.fit(module, TextDataModule(tiny.SCORED, batch_size=1))
