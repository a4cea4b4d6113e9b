"""A user's program, made of what this release's manual shows. It writes what it saw to results.json."""

import json
from pathlib import Path

import lightning as L
import torch
import transformers

import lit_rl
from lit_rl import GRPO, ILQL, KTO, PPO, RLOO, SFT, Distill, Engine, Example, Observation, Sampling, check_engine
from lit_rl.datamodules import TextDataModule
from lit_rl.objectives import at_next_action
from lit_rl.rollouts import Reply

MODEL, SHORT = "distilbert/distilgpt2", {"sampling": Sampling(max_new_tokens=4), "lr": 1e-3}
PROMPTS = ["a cat", "the dog is", "so"]
results = {"numbers": [], "texts": []}


class Variant(GRPO):
    def sample(self, prompts, sampling, seeds, guide=None):
        return super().sample(prompts, sampling.changed(top_k=20), seeds, guide)

    def token_advantages(self, advantages, rollout):
        return advantages + at_next_action(rollout.kl, rollout.mask)

    def loss(self, batch):
        weight = batch.ratio.detach().clamp(max=1.01)
        return batch.token_mean(-weight * batch.advantages * batch.log_probs + self.kl_coef * batch.kl)

    def summarise(self, means, samples):
        return super().summarise(means, samples) | {"longest": max(sample["length"] for sample in samples)}

    def saved_state(self):
        return super().saved_state() | {"own": 7}


class Game:
    def reset(self, seed):
        self.luck = seed % 3

    def step(self, reply):
        return Observation(" no" * self.luck, len(set(reply)) / 4, done="a" in reply)


class Parity(TextDataModule):
    task_columns = ("a",)
    labels = {"even": " even", "odd": " odd"}  # noqa: RUF012

    def example(self, row):
        label = "odd" if row["a"] % 2 else "even"
        return Example([f"{row['a']} is", self.labels[label]], columns={"label": label})


class Plain(Engine):
    def load(self, weights):
        self.model, self.version = transformers.AutoModelForCausalLM.from_pretrained(weights.folder), weights.version

    @torch.no_grad()
    def generate(self, request):
        ids, log_probs, settings = [], [], request.sampling
        generator = torch.Generator().manual_seed(request.seed)
        while len(ids) < settings.max_new_tokens and not set(ids) & set(settings.stops):
            logits = self.model(torch.tensor([request.prompt + ids])).logits[0, -1]
            log_p = (logits / (settings.temperature or 1e-6)).log_softmax(0)
            ids.append(int(torch.multinomial(log_p.exp(), 1, generator=generator)))
            log_probs.append(float(log_p[ids[-1]]))
        return Reply(ids, log_probs, ids[-1] in settings.stops, self.version)


def variety(completion_ids):
    return [len(set(ids)) / 4 + ids[0] / 100 for ids in completion_ids]


def train(model, rows, *metrics):
    data = rows if isinstance(rows, TextDataModule) else TextDataModule(rows, rows, batch_size=2)
    settings = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu", "devices": 1}
    L.Trainer(max_steps=3, num_sanity_val_steps=0, limit_val_batches=0, **settings).fit(model, data)
    results["texts"] += [sample["response"] for sample in model.samples]
    results["numbers"] += [model.latest_metrics["train/grad_norm"], *model.log_probs(PROMPTS, [" is"] * 3).tolist()]
    (validated,) = L.Trainer(**settings).validate(model, data, verbose=False)
    results["numbers"] += [validated[f"val/{name}"] for name in metrics]


L.seed_everything(0)
train(Variant(MODEL, variety, group_size=2, update_epochs=2, **SHORT), PROMPTS, "longest", "kl", "reward")
train(PPO(MODEL, environment=Game, max_turns=3, update_epochs=2, **SHORT), PROMPTS, "turns", "reward")
train(RLOO(MODEL, variety, group_size=2, max_lag=1, **SHORT), PROMPTS, "reward")
train(GRPO(MODEL, variety, group_size=2, engine=Plain(), **SHORT), PROMPTS, "reward")
assert check_engine(Plain(), MODEL)
train(KTO(MODEL, lr=1e-3), [{"prompt": p, "completion": " is", "label": "a" in p} for p in PROMPTS], "loss")
train(ILQL(MODEL, **SHORT), [{"prompt": p, "completion": " is", "reward": len(p)} for p in PROMPTS], "loss")
numbers = [{"a": a} for a in range(6)]
train(model := SFT(MODEL, lr=1e-2), Parity(numbers, numbers, batch_size=2), "accuracy", "loss")
model.export("teacher")
train(Distill(MODEL, "teacher", **SHORT), PROMPTS, "kl")
results["texts"] += lit_rl.load("teacher").generate(PROMPTS, temperature=0, max_new_tokens=4)
Path("results.json").write_text(json.dumps(results) + "\n")
