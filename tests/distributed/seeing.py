"""Trains models that see, in batches where one rank has pictures and the other has none, or no rows at all."""

import os

import lightning as L
import pytest
import torch

from lit_rl import UsageError
from lit_rl.datamodules import TextDataModule
from lit_rl.runs import stacks
from tests import tiny, tiny_vision


def only_with_pictures(completions, images):
    return [score * bool(own) for score, own in zip(tiny.vowels(completions), images, strict=True)]


WORLD, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))
CASES = {
    "GRPO": ("idefics3", {"group_size": 2, "lora": {"r": 2}}),
    "RLOO": ("llava", {"group_size": 2, "kl_coef": 0, "reward": only_with_pictures}),  # They move to the first rank.
    "KTO": ("gemma3", {}),  # Its baseline joins the rows of all ranks.
    "RewardModel": ("llava", {}),
    "SFT": ("qwen3_vl", {"vision": "trained"}),
}


def train(algorithm, strategy):
    L.seed_everything(1, verbose=False)
    family, settings = CASES[algorithm]
    module = tiny_vision.module(algorithm, family, optimizer=tiny.sgd(0.05), **settings)
    one, other, text, two = tiny_vision.rows_for(module.view)
    data = TextDataModule([text, one, text, text, two, text, other], batch_size=2 // WORLD, shuffle=False)
    tiny.trainer(4, accelerator="cpu", devices=WORLD, strategy=strategy).fit(module, data)
    torch.save(tiny.weights(module), f"{algorithm}-{strategy}-{RANK}.pt")


if __name__ == "__main__":
    stacks.CPU_ROOM = 0  # Layers are gathered one by one, even while sampling.
    for strategy in ["ddp", "fsdp2"] if WORLD > 1 else ["auto"]:
        for algorithm in CASES:
            if (algorithm, strategy) == ("SFT", "fsdp2"):
                with pytest.raises(UsageError, match="fsdp2 cannot train a vision part"):
                    train(algorithm, strategy)
            else:
                train(algorithm, strategy)
