"""TRL's side: one batch, with activation checkpointing and dropout off, no added padding, and its fused optimiser."""

import copy
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from workloads import LORA, LR, Workload

from lit_rl.models.kernels import use_fast_kernels


def train(work: Workload, model: Any, tokenizer: Any, rows: list[Any], tick: Callable[..., None], equal: bool) -> None:
    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "max_steps": work.steps + 1,
            "per_device_train_batch_size": work.rows * work.group,
            "learning_rate": LR,
            "max_grad_norm": 1.0,
            "optim": "adamw_torch_fused",
            "bf16": work.bf16,
            "gradient_checkpointing": False,
            "use_cpu": not torch.cuda.is_available(),
            **({"pad_to_multiple_of": None} if equal else {}),  # It pads only for the sake of cuDNN's attention.
            "save_strategy": "no",
            "report_to": "none",
        }
        parts = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
        if work.online:
            settings |= {"num_generations": work.group, "beta": work.kl_coef, "loss_type": "grpo"}
            settings |= {"max_completion_length": work.response, "shuffle_dataset": False}
            settings["generation_kwargs"] = {"min_new_tokens": 0 if work.stops else work.response}
            parts |= {"reward_funcs": work.reward, "peft_config": peft.LoraConfig(**LORA) if work.lora else None}
            model.save_pretrained(folder)  # TRL loads its reference by the policy's name.
            model.config.name_or_path = folder
        else:
            settings |= {"train_sampling_strategy": "sequential", "max_length": work.response}
            parts |= {"ref_model": copy.deepcopy(model)} if work.algorithm == "DPO" else {}
        config = getattr(trl, f"{work.algorithm}Config")(**settings)
        trainer = getattr(trl, f"{work.algorithm}Trainer")(model, args=config, callbacks=[Clock()], **parts)
        if equal and getattr(trainer, "ref_model", None) is not None:
            use_fast_kernels(trainer.ref_model)
        if work.spread > 1:
            ending = partial(end_at, torch.tensor(work.lengths, device=model.device) + work.prompt[0], tokenizer)
            model.generate = partial(model.generate, logits_processor=[ending])
        trainer.train()


def end_at(lengths: torch.Tensor, tokenizer: Any, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Make EOS certain in the rows that are one token short of their `lengths`."""
    scores[:, tokenizer.eos_token_id] = torch.where(lengths == ids.shape[1] + 1, 1e9, -torch.inf)
    return scores
