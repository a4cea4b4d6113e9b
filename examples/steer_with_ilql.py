"""Learn from logged, scored dialogues with ILQL, and choose how strongly to steer after training.

The logs hold as many unhelpful replies as helpful ones, so imitating them (guidance 0) gives both.
"""

from itertools import product

import lightning as L
import torch

import lit_rl
from lit_rl.datamodules import TextDataModule

PROBLEMS = ["My parcel is late.", "The lamp is broken.", "I was charged twice.", "I cannot log in."]
RATINGS = {" Let me fix that.": 5, " Sorry, I will help.": 4, " Not my problem.": 1, " Try again tomorrow.": 2}
logs = [
    {"dialogue": [f"Customer: {problem}\nAgent:", reply], "reward": RATINGS[reply]}
    for problem, reply in product(PROBLEMS, RATINGS)
]

L.seed_everything(0)
model = lit_rl.ILQL("distilbert/distilgpt2", lora={"r": 8}, lr=1e-3, target_interval=1)
trainer = L.Trainer(max_steps=60, gradient_clip_val=1.0, logger=False, enable_checkpointing=False)
trainer.fit(model, TextDataModule(logs))
model.export("runs/agent")

agent = lit_rl.load("runs/agent")
for guidance in (0, 1, 4):
    torch.manual_seed(0)  # The same random numbers, so that only the guidance differs.
    replies = agent.generate(["Customer: The box was empty.\nAgent:"] * 32, guidance=guidance, max_new_tokens=8)
    print(f"guidance {guidance}: {sum(RATINGS.get(reply, 0) >= 4 for reply in replies)} of 32 replies are helpful")
