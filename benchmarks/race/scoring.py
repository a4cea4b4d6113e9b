"""Scores either side's weights on the unseen prompts. It samples with transformers, and so with neither trainer."""

from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from benchmarks.race.tasks import DEVICE, Rows, Task, as_text
from lit_rl.models.kernels import use_fast_kernels

PROMPTS_AT_ONCE = 20


class Evaluator:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.model, self.tokenizer = task.load()
        self.reference = task.load()[0] if task.kl_coef else None
        for model in filter(None, (self.model, self.reference)):
            use_fast_kernels(model)
        self.stops = torch.tensor(task.stop_ids(self.tokenizer), device=DEVICE)
        rows = [row | {"prompt": as_text(row["prompt"], self.tokenizer)} for row in task.unseen()]
        self.rows = sorted(rows, key=lambda row: len(self.tokenizer.encode(row["prompt"])))  # for less padding

    @torch.no_grad()
    def __call__(self, weights: dict[str, Tensor], seed: int) -> dict[str, float]:
        """The mean reward at temperature 1, and the mean KL from the untrained model in nats per response."""
        self.model.load_state_dict(weights)
        torch.manual_seed(seed)
        rewards, kls = [], []
        for start in range(0, len(self.rows), PROMPTS_AT_ONCE):
            rows = self.rows[start : start + PROMPTS_AT_ONCE]
            with torch.autocast(DEVICE, torch.bfloat16, enabled=self.task.bf16):
                replies, kl = self.sample(rows)
            rows = [row for row in rows for _ in range(self.task.scored_samples)]
            columns = {name: [row[name] for row in rows] for name in rows[0]}
            rewards += self.task.reward(prompts=columns.pop("prompt"), completions=replies, **columns)
            kls += kl.tolist()
        return {"reward": fmean(rewards)} | ({"kl": fmean(kls)} if self.reference else {})

    def sample(self, rows: Rows) -> tuple[list[str], Tensor]:
        """Each prompt is read once. KL is summed over the whole vocabulary at each position."""
        batch = self.tokenizer([row["prompt"] for row in rows], padding=True, return_tensors="pt").to(DEVICE)
        ids, mask, count = batch.input_ids, batch.attention_mask, self.task.scored_samples
        models = list(filter(None, (self.model, self.reference)))
        caches: list[Any] = [None] * len(models)
        replies: list[list[int]] = [[] for _ in range(len(rows) * count)]
        live, kl = torch.arange(len(replies), device=DEVICE), torch.zeros(len(replies), device=DEVICE)
        keep = live // count  # for each response that goes on, its row in the latest pass
        for _ in range(self.task.max_new_tokens):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            inputs = {"attention_mask": mask, "position_ids": positions, "logits_to_keep": 1}
            outputs = [model(ids, cache=cache, **inputs) for model, cache in zip(models, caches, strict=True)]
            log_probs = [output.logits[keep, -1].float().log_softmax(1) for output in outputs]
            probs = log_probs[0].exp()
            kl[live] += (probs * (log_probs[0] - log_probs[-1])).sum(1)
            ids = torch.multinomial(probs, 1)
            for row, token in zip(live.tolist(), ids[:, 0].tolist(), strict=True):
                replies[row].append(token)
            goes_on = ~torch.isin(ids[:, 0], self.stops)
            if not goes_on.any():
                break
            live, ids, keep = live[goes_on], ids[goes_on], keep[goes_on]
            caches = [output.cache for output in outputs]
            for cache in caches:
                cache.batch_select_indices(keep)
            mask, keep = torch.cat([mask[keep], torch.ones_like(ids)], 1), torch.arange(len(live), device=DEVICE)
        return self.tokenizer.batch_decode(replies, skip_special_tokens=True), kl
