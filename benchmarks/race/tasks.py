"""The two tasks, as settings and plain text that both sides are given."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from lit_rl.models.kernels import use_fast_kernels
from lit_rl.recipes import recipes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RECIPE = yaml.safe_load(recipes()["quickstart"].read_bytes())
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Task:
    model: str
    algorithm: str
    train: Callable[[int, int], Rows]  # from a count and a seed, in the order of training
    unseen: Callable[[], Rows]
    reward: Callable[..., list[float]]
    steps: int
    score_every: int
    scored_samples: int  # responses to each unseen prompt
    batch_size: int
    group_size: int
    max_new_tokens: int
    lr: float
    warmup_steps: int = 0
    scheduler: str | None = None
    kl_coef: float = 0
    stop: str | None = None
    bf16: bool = False

    def load(self) -> tuple[Any, Any]:
        model = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32).to(DEVICE)
        tokenizer = AutoTokenizer.from_pretrained(self.model, padding_side="left")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return model, tokenizer

    def stop_ids(self, tokenizer: Any) -> list[int]:
        """The stop rule for transformers and TRL: EOS, and every token that holds the character `stop`."""
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))]) if self.stop else []
        return [tokenizer.eos_token_id, *(token for token, text in enumerate(texts) if self.stop in text)]


def as_text(prompt: Any, tokenizer: Any) -> str:
    """TRL would close the begun reply and open another, so a chat is rendered for it beforehand."""
    if isinstance(prompt, str):
        return prompt
    return tokenizer.apply_chat_template(prompt, tokenize=False, continue_final_message=True)


def needles(count: int, seed: int) -> Rows:
    from examples.reasoning_gym_task import problems  # Only this task needs reasoning-gym.

    return list(problems(count, seed=10_000 * seed))


def right_name(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """The example's score. lit_rl gives a message that ends before the line break, and TRL text that includes it."""
    replies = [reply if isinstance(reply, str) else reply[0]["content"] for reply in completions]
    return [float(reply.partition("\n")[0].strip() == name) for reply, name in zip(replies, answer, strict=True)]


def openings(count: int, seed: int) -> Rows:
    prompts, generator = RECIPE["data"]["init_args"]["train"], torch.Generator().manual_seed(seed)
    epochs = [torch.randperm(len(prompts), generator=generator) for _ in range(0, count, len(prompts))]
    return [{"prompt": prompts[index]} for index in torch.cat(epochs)[:count]]


@cache
def classifier() -> tuple[Any, Any]:
    name = RECIPE["model"]["init_args"]["reward"]["init_args"]["model"]
    model = AutoModelForSequenceClassification.from_pretrained(name).to(DEVICE)
    use_fast_kernels(model)
    return model, AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def positive(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    model, tokenizer = classifier()
    texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    logits = model(**tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)).logits
    return logits.softmax(1)[:, model.config.label2id["POSITIVE"]].tolist()


TASKS = {
    "reasoning": Task(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "GRPO",
        train=needles,
        unseen=lambda: needles(200, seed=100),  # the example's own
        reward=right_name,
        steps=16,
        score_every=2,
        scored_samples=2,
        batch_size=8,
        group_size=8,
        max_new_tokens=8,
        lr=4e-5,
        warmup_steps=3,
        stop="\n",
        bf16=DEVICE == "cuda",  # Most CPUs are many times slower in bf16.
    ),
    "quickstart": Task(
        "distilbert/distilgpt2",
        "RLOO",
        train=openings,
        unseen=lambda: [{"prompt": prompt} for prompt in RECIPE["data"]["init_args"]["validation"]],
        reward=positive,
        steps=32,
        score_every=8,
        scored_samples=8,
        batch_size=4,
        group_size=4,
        max_new_tokens=16,
        lr=5e-5,
        scheduler="linear",
        kl_coef=0.05,
    ),
}
