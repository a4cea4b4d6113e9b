"""lit_rl's side: a plain script, with default settings wherever the workload does not say otherwise."""

from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from workloads import LORA, LR, VLM, Workload

import lit_rl
from lit_rl.datamodules import TextDataModule


def train(work: Workload, model: Any, tokenizer: Any, rows: list[Any], tick: Callable[..., None], **extra: Any) -> None:
    class Clock(L.Callback):
        def on_train_batch_end(self, trainer: L.Trainer, module: Any, *_: Any) -> None:
            tick({name[5:]: value for name, value in module.latest_metrics.items() if name.startswith("time/")})

    cuda_graphs = extra.pop("cuda_graphs")
    settings = {"tokenizer": tokenizer, "lr": LR, "lora": LORA if work.lora else None, **extra}
    if work.model == VLM:
        settings |= {"processor": tokenizer, "tokenizer": tokenizer.tokenizer}
    if work.online:
        sampling = lit_rl.Sampling(work.response, min_new_tokens=0 if work.stops else work.response)
        settings |= {"reward": work.reward, "sampling": sampling, "group_size": work.group, "update_epochs": 1}
        settings |= {"kl_coef": work.kl_coef, "kl_estimator": "k3" if work.kl_coef else "exact"}
    if work.algorithm == "ILQL":
        settings["q_head"] = "mlp"  # as in the plain loop
    quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    precision: Any = "bf16-mixed" if work.bf16 else "32-true"
    trainer = L.Trainer(
        max_steps=work.steps + 1, gradient_clip_val=1.0, devices=1, precision=precision, callbacks=[Clock()], **quiet
    )
    data = TextDataModule(rows, batch_size=work.rows, shuffle=False)
    module = getattr(lit_rl, work.algorithm)(model, **settings)
    module.cuda_graphs = cuda_graphs
    if work.spread > 1:
        end_at(work.lengths, module, work.slots)
    trainer.fit(module, data)


def end_at(lengths: list[int], module: Any, slots: int | None) -> None:
    """Make the responses end at these `lengths`. The sampler does not use them to choose which row goes next."""
    sample = module.sample

    def limited(prompts: Any, *settings: Any) -> Any:
        prompts.extras["limits"] = torch.tensor(lengths, device=module.policy.device)
        module.source.built_in.slots = slots
        return sample(prompts, *settings)

    module.sample = limited
