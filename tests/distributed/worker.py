"""Runs many scenarios in one launch, since starting a process costs more than any of them."""

import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

from benchmarks import sharding
from lit_rl import GRPO, PPO, SFT, Sampling
from lit_rl.callbacks import MetricsLogger, SafeCheckpoint, SampleLogger
from lit_rl.datamodules import TextDataModule
from lit_rl.errors import UsageError
from lit_rl.runs import stacks
from tests import tiny
from tests.distributed import holding, skipping
from tests.engines.on_ranks import shared_servers
from tests.rollouts.games import EPISODES


def mostly_flat(prompts, completions):
    return [len(text) * (" " in prompt) for prompt, text in zip(prompts, completions, strict=True)]


WORLD, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))
RAGGED = {"sampling": Sampling(8, temperature=0.7, stop=list(range(4, 14)))}
CASES = {
    "PPO": ("PPO", "gpt2", RAGGED | {"kl_target": 0.1, "kl_horizon": 8, "update_epochs": 2, "updates_per_epoch": 2}),
    "GRPO": ("GRPO", "llama", RAGGED | {"group_size": 3, "micro_batch_size": 2, "lora": {"r": 2}}),
    "RLOO": ("RLOO", "bart", RAGGED | {"group_size": 2, "prefix_stride": 2}),
    "REINFORCE": ("REINFORCE", "t5", RAGGED | {"baseline": "running", "activation_checkpointing": True}),
    "agent": ("PPO", "llama", EPISODES | {"update_epochs": 1, "group_size": 2, "micro_batch_size": 1}),
    "dynamic": ("GRPO", "gpt2", RAGGED | {"group_size": 2, "dynamic_sampling": 2, "reward": mostly_flat}),
    "SFT": ("SFT", "gemma2", {"micro_batch_size": 1}),
    "DPO": ("DPO", "gpt2", {}),
    "KTO": ("KTO", "gpt2", {"beta": 0.5, "micro_batch_size": 1, "reference": tiny.model("llama", vocab_size=64)}),
    "Distill": ("Distill", "gpt2", RAGGED | {"teacher": tiny.model("llama", vocab_size=64), "teacher_prompt": "hi "}),
    "OnlineDPO": (
        "OnlineDPO",
        "gpt2",
        RAGGED | {"group_size": 3, "updates_per_epoch": 2, "micro_batch_size": 1, "reward": mostly_flat},
    ),
    "ILQL": ("ILQL", "gpt2", {"target_interval": 2}),
    "RewardModel": ("RewardModel", "bert", {}),
    "AdamW": ("SFT", "llama", {"optimizer": None, "lr": 1e-2}),
    "QLoRA": ("DPO", "llama", {"source": "bf16", "lora": {"r": 2}, "quantize": "nf4"}),
}
LAYER_BY_LAYER = ("GRPO", "RLOO", "agent")  # The others' layers stay gathered while they sample.
ROOM = stacks.CPU_ROOM


def trainer(steps, strategy="ddp", **settings):
    return tiny.trainer(steps, accelerator="cpu", devices=WORLD, strategy=strategy if WORLD > 1 else "auto", **settings)


class Fork(L.Callback):
    """Copies the run as it is after three steps, which spares a run that stops there."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3 and RANK == 0:
            shutil.copytree(trainer.default_root_dir, trainer.default_root_dir.removesuffix("whole") + "resumed")


def train(case, strategy, name, steps, resume=False):
    """Five rows in batches of four: every other batch ends an epoch, and leaves a second rank with nothing."""
    L.seed_everything(1, verbose=False)
    algorithm, family, settings = CASES[case]
    stacks.CPU_ROOM = 0 if case in LAYER_BY_LAYER else ROOM
    defaults = {
        "optimizer": lambda parameters: torch.optim.SGD(parameters, 0.02, momentum=0.5),
        "scheduler": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
    }
    module = tiny.module(algorithm, family, **defaults | settings)
    rows, folder = tiny.rows_for(module), Path(f"{case}-{strategy}-{name}")
    rows = [row | {"label": i != 4} for i, row in enumerate(rows)] if module.view == "labelled" else rows
    callbacks = [SafeCheckpoint(3), MetricsLogger(), SampleLogger(show=0), *[Fork()] * (name == "whole" and WORLD > 1)]
    options = {"gradient_clip_val": 1.0, "default_root_dir": folder, "check_val_every_n_epoch": None}
    runner = trainer(steps, strategy, callbacks=callbacks, val_check_interval=3, **options)
    data = TextDataModule(rows[:5], rows[2:], batch_size=4 // WORLD)
    runner.fit(module, data, ckpt_path="last" if resume else None)
    torch.save(module.state_dict(), folder / f"rank{RANK}.pt")
    if resume:
        module.export(folder / "export")


class Act(L.Callback):
    def __init__(self, action):
        self.action = action

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2 and RANK == 1:
            self.action()


class Disagreeing(GRPO):
    def loss(self, batch):
        batch.log(f"only_on_{RANK}", batch.sequence_mean(torch.ones(len(batch.mask))))
        return super().loss(batch)


class Filtering(GRPO):
    def rollout(self, prompts):
        rollout = super().rollout(prompts)
        return rollout.select(slice(0 if RANK or self.global_step % 2 == 0 else None))


class Spoilt(SFT):
    def loss(self, batch):
        return super().loss(batch) * (torch.nan if RANK == 1 and self.global_step == 1 else 1)


class Halfway(PPO):
    def plan(self, batch):
        def accepts(metrics):
            if self.global_step == 2 and "update_kl" in metrics:
                raise OSError("between updates")
            return True

        return replace(super().plan(batch), accepts=accepts)


def faults(strategy):
    """What each rank saw of each fault: its last metrics, or how it ended."""

    def fit(module, **settings):
        runner = trainer(4, strategy, **settings)
        try:
            runner.fit(module, TextDataModule(tiny.rows_for(module), batch_size=2))
        except (Exception, SystemExit) as error:
            return f"{type(error).__name__} at {runner.global_step}: {error}"
        return module.latest_metrics

    def broken(completions):
        return [1 / (RANK * failing.global_step - 1)] * len(completions)

    def signalling(number):
        callbacks = [SafeCheckpoint(), Act(lambda: os.kill(os.getpid(), number))]
        return fit(tiny.module("SFT"), callbacks=callbacks, default_root_dir=f"{strategy}-{number.name}")

    def stuck(completions):
        """Only rank 1 is signalled, while rank 0 waits for a service."""
        if waiting.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM) if RANK else time.sleep(600)
        return tiny.vowels(completions)

    def saving(module, name, **settings):
        torch.manual_seed(0)
        callbacks = [SafeCheckpoint(**settings)]
        return fit(module, callbacks=callbacks, default_root_dir=f"{strategy}-{name}")

    waiting = tiny.module("RLOO", reward=stuck)
    failing = tiny.module("RLOO", reward=broken)
    ones = TextDataModule(validation=list("abcde"), batch_size=2)
    judged = tiny.module("RLOO", reward=lambda prompts: [float(prompt == "a") for prompt in prompts])
    return {
        "raises": fit(failing, callbacks=[SafeCheckpoint()], default_root_dir=f"{strategy}-raises"),
        "stuck": saving(waiting, "stuck"),
        "halfway": saving(tiny.module(Halfway, lr=1e-2, update_epochs=2), "halfway"),
        "before": saving(tiny.module(Halfway, lr=1e-2, update_epochs=2), "before", every_n_steps=2),
        "unscored": fit(tiny.module("RLOO", reward=lambda completions: [None if RANK else 1.0] * len(completions))),
        "keys": fit(tiny.module(Disagreeing, group_size=2)),
        "filtered": fit(tiny.module(Filtering, group_size=2)),
        "engine": shared_servers(partial(trainer, strategy=strategy), f"{strategy}-engine"),
        "skipping": skipping.runs(partial(trainer, strategy=strategy), WORLD),
        "holding": holding.run(partial(trainer, strategy=strategy), WORLD, 20),
        "nan": fit(tiny.module(Spoilt)),
        "early": fit(tiny.module("PPO", lr=1e-2, max_update_kl=1e-7)),
        **{number.name: signalling(number) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)},
        "validation": (trainer(1, strategy).validate(judged, ones, verbose=False)[0], len(judged.samples)),
        "predict": [s["prompt"] for batch in trainer(1, strategy).predict(judged, ones) for s in batch],
    }


def sharded_only():
    def fit(module, strategy="fsdp2", steps=1, **settings):
        runner = trainer(steps, strategy, **settings)
        runner.fit(module, TextDataModule(tiny.rows_for(module), batch_size=2))
        return module

    def gathers(tokens):
        """The types in which a step gathers, and how often."""
        module = tiny.module("GRPO", "llama", group_size=2, sampling=Sampling(tokens, min_new_tokens=tokens))
        with mock.patch.object(
            DefaultAllGather, "__call__", autospec=True, side_effect=DefaultAllGather.__call__
        ) as spy:
            fit(module, precision="bf16-mixed")
        return [(call.kwargs["output_tensor"].dtype, len(call.kwargs["output_tensor"])) for call in spy.call_args_list]

    def mixed(strategy):
        module = tiny.module("SFT", "gpt2", optimizer=tiny.sgd())
        return fit(module, strategy, precision="bf16-mixed").state_dict()

    class Holdings(L.Callback):
        def on_train_end(self, trainer, module):
            base = [p for name, p in module.named_parameters() if "base_layer" in name]
            self.held = len(base), len({p.to_local().data_ptr() for p in base})

    def out_of_memory_in_sampling():
        def fail(*_):
            if RANK == 1 and module.global_step == 1:
                raise torch.OutOfMemoryError("no room")

        module = tiny.module("RLOO", "llama")
        module.policy.core.model.layers[0].mlp.register_forward_hook(fail)
        try:
            with mock.patch.object(stacks, "CPU_ROOM", 0):
                fit(module, steps=2, callbacks=[SafeCheckpoint()], default_root_dir="no-room")
        except UsageError as error:
            return str(error)

    adapted = fit(tiny.module("DPO", source="bf16", lora={"r": 2}), callbacks=[holdings := Holdings()])
    with mock.patch.object(stacks, "CPU_ROOM", 0):
        memory = sharding.measure(Path("wide"), Path("wide-run"), WORLD)
    return {
        "gathers": (gathers(2), gathers(6)),
        "mixed": (mixed("fsdp2"), mixed("ddp")),
        "base": holdings.held,
        "afterwards": (adapted.generate(["a"], temperature=0), fit(adapted, "ddp").latest_metrics["train/grad_norm"]),
        "no room": out_of_memory_in_sampling(),
        "memory": memory,
    }


def stock_strategies():
    outcomes = []
    for strategy in (ModelParallelStrategy(), ModelParallelStrategy(2, 1)):
        try:
            trainer(1, strategy).fit(tiny.module("SFT"), TextDataModule(tiny.SCORED))
            outcomes.append("trained")
        except ValueError as error:
            outcomes.append(str(error))
    return outcomes


if __name__ == "__main__":
    strategies = ["ddp", "fsdp2"] if WORLD > 1 else ["single"]
    for strategy in strategies:
        for case in CASES:
            print(strategy, case, flush=True)
            if sys.argv[1] == "start":
                train(case, strategy, "whole", 6)
                if WORLD == 1:
                    train(case, strategy, "resumed", 3)
            else:
                train(case, strategy, "resumed", 6, resume=True)
    stacks.CPU_ROOM = ROOM
    if sys.argv[1] == "start" and WORLD > 1:
        torch.save(sharded_only(), f"sharded{RANK}.pt")
    if sys.argv[1] == "resume" and WORLD > 1:
        torch.save({s: faults(s) for s in strategies} | {"stock": stock_strategies()}, f"faults{RANK}.pt")
