"""Teach a chat model to answer briefly, with GRPO and LoRA, and use the result in a transformers pipeline.

Run `python chat_with_lora.py`. Ctrl-C saves after the current step, and running it again goes on from there.
"""

from pathlib import Path

import lightning as L
from transformers import pipeline

from lit_rl import GRPO, Sampling
from lit_rl.callbacks import HealthMonitor, MetricsLogger, SafeCheckpoint, SampleLogger, StepProgressBar
from lit_rl.datamodules import TextDataModule


def brief(completions, words):
    """`words` is a column of prompts.csv. A chat's completion is a list of messages.

    Only length is paid for, so "A fruit is a fruit." scores well. A real task needs a reward for quality too.
    """
    lengths = [len(reply[0]["content"].split()) for reply in completions]
    return [-abs(length - int(wanted)) / 10 for length, wanted in zip(lengths, words, strict=True)]


L.seed_everything(0)
model = GRPO(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    brief,
    lora={"r": 8},
    lr=5e-4,
    group_size=4,
    sampling=Sampling(max_new_tokens=24, temperature=0.7),
)
data = TextDataModule(Path(__file__).with_name("prompts.csv"), as_chat=True, batch_size=2, validation_fraction=0.2)
trainer = L.Trainer(
    default_root_dir="runs/brief",  # `lit-rl report runs/brief` draws it
    max_steps=48,
    gradient_clip_val=1.0,
    num_sanity_val_steps=-1,
    logger=False,
    callbacks=[SafeCheckpoint(), MetricsLogger(), SampleLogger(), HealthMonitor(), StepProgressBar()],
)
trainer.fit(model, data, ckpt_path="last")
model.export("runs/brief/merged", merge=True)

chat = pipeline("text-generation", "runs/brief/merged")
print(chat([{"role": "user", "content": "Why is the sky blue?"}], max_new_tokens=24)[0]["generated_text"][-1])
