"""Teach a chat model to give the right answer and then stop, with GRPO and LoRA. Use the result in a pipeline.

Run `python chat_with_lora.py`. Ctrl-C saves after the current step, and running it again goes on from there.
"""

from pathlib import Path

import lightning as L
from transformers import pipeline

from lit_rl import GRPO, Sampling
from lit_rl.callbacks import HealthMonitor, MetricsLogger, SafeCheckpoint, SampleLogger, StepProgressBar
from lit_rl.datamodules import TextDataModule


def direct(completions, answer, finished):
    """`answer` is a column of prompts.csv. A chat's completion is a list of messages.

    A reply earns nothing unless it is both right and complete, so an empty or a rambling one does not pay.
    """
    right = [word.lower() in reply[0]["content"].lower() for reply, word in zip(completions, answer, strict=True)]
    return [{"score": a and b, "right": a} for a, b in zip(right, finished, strict=True)]


L.seed_everything(0)
model = GRPO(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    direct,
    lora={"r": 8},
    lr=5e-4,
    group_size=4,
    sampling=Sampling(max_new_tokens=16, temperature=0.7),
    eval_samples=4,
    kl_coef=0,
)
data = TextDataModule(Path(__file__).with_name("prompts.csv"), as_chat=True, batch_size=4, validation_fraction=0.25)
trainer = L.Trainer(
    default_root_dir="runs/direct",  # `lit-rl report runs/direct` draws it
    max_steps=24,
    check_val_every_n_epoch=2,
    gradient_clip_val=1.0,
    num_sanity_val_steps=-1,
    logger=False,
    callbacks=[SafeCheckpoint(), MetricsLogger(), SampleLogger(), HealthMonitor(), StepProgressBar()],
)
trainer.fit(model, data, ckpt_path="last")
model.export("runs/direct/merged", merge=True)

chat = pipeline("text-generation", "runs/direct/merged")
print(chat([{"role": "user", "content": "Which planet do we live on?"}], max_new_tokens=24)[0]["generated_text"][-1])
