"""One run in each library. Both call `tick(step)` as training begins, and after each step."""

import tempfile
from collections.abc import Callable
from functools import wraps
from typing import Any
from unittest import mock

import datasets
import lightning as L
import transformers
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from benchmarks.race.tasks import DEVICE, Rows, Task, as_text
from lit_rl import GRPO, RLOO, Sampling
from lit_rl.datamodules import TextDataModule
from lit_rl.models.allocator import keep_freed_memory
from lit_rl.models.kernels import use_fast_kernels

Tick = Callable[[int], None]


def with_trl(task: Task, model: Any, tokenizer: Any, rows: Rows, seed: int, tick: Tick) -> None:
    """The defaults of both are AdamW (0.9, 0.999, 1e-8) with no decay, one update a step, and plain sampling."""

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            tick(0)

        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            tick(state.global_step)

    is_grpo = task.algorithm == "GRPO"
    config, make_trainer = (GRPOConfig, GRPOTrainer) if is_grpo else (RLOOConfig, RLOOTrainer)
    model.generation_config.eos_token_id = task.stop_ids(tokenizer)
    data = datasets.Dataset.from_list([row | {"prompt": as_text(row["prompt"], tokenizer)} for row in rows])
    with tempfile.TemporaryDirectory() as folder:
        settings = config(
            folder,
            seed=seed,
            max_steps=task.steps,
            per_device_train_batch_size=task.batch_size * task.group_size,
            num_generations=task.group_size,
            shuffle_dataset=False,
            max_completion_length=task.max_new_tokens,
            beta=task.kl_coef,
            learning_rate=task.lr,
            warmup_steps=task.warmup_steps,
            lr_scheduler_type=task.scheduler or "constant_with_warmup",
            optim="adamw_torch_fused",
            max_grad_norm=1.0,
            bf16=task.bf16,
            disable_dropout=True,
            activation_checkpointing=False,
            pad_to_multiple_of=None,  # It pads only for the sake of cuDNN's attention.
            use_cpu=DEVICE == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **({"loss_type": "grpo"} if is_grpo else {}),  # the mean within each response first
        )
        trainer = make_trainer(model, task.reward, settings, data, processing_class=tokenizer, callbacks=[Clock()])
        if trainer.ref_model is not None:
            use_fast_kernels(trainer.ref_model)
        trainer.train()


def with_levelled_trl(*arguments: Any) -> None:
    """TRL without the handicaps that it has only on a CPU, or only with GPT-2.

    Where Triton is missing, its head scores the prompts and the padding too. Here it scores the responses alone, as
    on a GPU. It gets the setting of the allocator that lit_rl makes for itself. And it pads prompts on the left but
    trains without position ids, which gives GPT-2 other positions than it sampled with. Here it gets those ids.
    """
    keep_freed_memory(True)
    usual = transformers.GPT2Model.forward

    @wraps(usual)
    def with_positions(model: Any, *args: Any, **inputs: Any) -> Any:
        if inputs.get("position_ids") is None and (mask := inputs.get("attention_mask")) is not None:
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        return usual(model, *args, **inputs)

    with (
        mock.patch("trl.trainer.utils._use_triton", return_value=True),  # There it only chooses the positions.
        mock.patch.object(transformers.GPT2Model, "forward", with_positions),
    ):
        with_trl(*arguments)


def with_lit_rl(task: Task, model: Any, tokenizer: Any, rows: Rows, seed: int, tick: Tick) -> None:
    class Clock(L.Callback):
        def on_train_start(self, *_: Any) -> None:
            tick(0)

        def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
            tick(trainer.global_step)

    L.seed_everything(seed)
    module = {"GRPO": GRPO, "RLOO": RLOO}[task.algorithm](
        model,
        task.reward,
        tokenizer=tokenizer,
        group_size=task.group_size,
        sampling=Sampling(task.max_new_tokens, stop=task.stop),
        kl_coef=task.kl_coef,
        lr=task.lr,
        warmup_steps=task.warmup_steps,
        scheduler=task.scheduler,
        **({"kl_estimator": "k1"} if task.kl_coef else {}),  # as in TRL's RLOO
    )
    quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            default_root_dir=folder,
            max_steps=task.steps,
            precision="bf16-mixed" if task.bf16 else "32-true",
            gradient_clip_val=1.0,
            accelerator=DEVICE,
            devices=1,
            callbacks=[Clock()],
            **quiet,
        )
        trainer.fit(module, TextDataModule(rows, batch_size=task.batch_size, shuffle=False))


SIDES = {"TRL": with_levelled_trl, "TRL-unlevelled": with_trl, "lit_rl": with_lit_rl}
