"""One GRPO step, timed in lit_rl and in a plain transformers loop that does the same work."""

import copy
import gc
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lit_rl import GRPO, Sampling
from lit_rl.check import subjects
from lit_rl.training.room import planned_peak

GROUP, MICRO_BATCH, KL_COEF, LR = 8, 16, 0.04, 1e-6
LARGEST_GAP = 0.1  # nats per token
PLAN_ERROR = 0.15  # how far a peak may lie above its plan
STEPS = 3  # The first is not timed.


class Work(NamedTuple):
    vocabulary: int
    width: int
    layers: int
    prompts: int = 4
    prompt_tokens: int = 64
    new_tokens: int = 128

    def model(self, device: torch.device) -> Any:
        heads = {"num_attention_heads": self.width // 64, "num_key_value_heads": self.width // 256}
        sizes = {"vocab_size": self.vocabulary, "hidden_size": self.width, "intermediate_size": 4 * self.width}
        sizes |= {"num_hidden_layers": self.layers, "tie_word_embeddings": True}
        return subjects.random_model("llama", device, **sizes, **heads)


SIZES = {"1.2B": Work(128_256, 2048, 16), "140M": Work(49_152, 768, 12), "3M": Work(4096, 256, 2, 2, 16, 16)}


def size_for(device: torch.device) -> str:
    """The largest that both sides have room for."""
    if device.type != "cuda":
        return "3M"
    return "1.2B" if torch.cuda.mem_get_info(device)[0] > 44e9 else "140M"


def ours(work: Work, model: Any, prompts: list[list[int]], mixed: bool, tick: Callable[[], None], graphs: bool) -> int:
    """Returns the bytes that were planned for it."""
    module = GRPO(
        model,
        subjects.reward,
        tokenizer=subjects.number_tokenizer(work.vocabulary),
        sampling=Sampling(work.new_tokens, min_new_tokens=work.new_tokens),
        group_size=GROUP,
        kl_coef=KL_COEF,
        kl_estimator="k3",
        lr=LR,
        cuda_graphs=graphs,
        micro_batch_size=MICRO_BATCH,
    )
    clock = LambdaCallback(on_train_batch_end=lambda *_: tick())
    options: Any = {"precision": "bf16-mixed" if mixed else "32-true", "callbacks": [clock]}
    subjects.fit(module, [subjects.text(ids) for ids in prompts], model.device, STEPS, **options)
    if not (gap := module.latest_metrics["train/sampler_gap"]) <= LARGEST_GAP:
        raise ArithmeticError(f"the sampler's log-probs were {gap:.1e} from those of the gradient pass")
    return planned_peak(module)


# Without cuDNN's attention, which would make a plan for each new token and so flatter lit_rl.
@sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
def plain(work: Work, model: Any, prompts: list[list[int]], mixed: bool, tick: Callable[[], None]) -> None:
    reference, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), LR, fused=True)
    starts = torch.tensor(prompts, device=model.device).repeat_interleave(GROUP, 0)
    autocast = partial(torch.autocast, model.device.type, torch.bfloat16, enabled=mixed)
    sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": work.new_tokens, "max_new_tokens": work.new_tokens}

    def log_probs(network: Any, ids: Tensor) -> Tensor:
        with autocast():
            logits = network(ids[:, :-1], logits_to_keep=work.new_tokens, use_cache=False).logits
            return logits.log_softmax(2).gather(2, ids[:, -work.new_tokens :, None])[..., 0]

    for _ in range(STEPS):
        with autocast():
            sequences = model.generate(starts, attention_mask=torch.ones_like(starts), **sampling)
        rewards = torch.tensor(subjects.reward(sequences[:, -work.new_tokens :].tolist())).view(-1, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
        pieces = sequences.split(MICRO_BATCH), advantages.to(model.device).view(-1, 1).split(MICRO_BATCH)
        for ids, advantage in zip(*pieces, strict=True):
            with torch.no_grad():
                ref_log_probs = log_probs(reference, ids)
            new = log_probs(model, ids)
            kl = torch.expm1(ref_log_probs - new) + new - ref_log_probs
            ((KL_COEF * kl - advantage * new).mean(1).sum() / len(sequences)).backward()
        optimizer.step()
        optimizer.zero_grad()
        tick()


class Measured(NamedTuple):
    seconds: float  # for each step
    peak: int | None  # bytes, which only a GPU counts
    planned: int | None

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s" + (f", {self.peak / 1e9:.1f} GB" if self.peak else "")


def measure(side: Callable[..., int | None], work: Work, device: torch.device, mixed: bool) -> Measured:
    gc.collect()
    if on_gpu := device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    ticks = []

    def tick() -> None:
        torch.get_device_module(device).synchronize()
        ticks.append(time.perf_counter())

    prompts = subjects.random_ids([work.prompt_tokens] * work.prompts, work.vocabulary)
    planned = side(work, work.model(device), prompts, mixed, tick)
    seconds = median(end - start for start, end in pairwise(ticks))
    return Measured(seconds, torch.cuda.max_memory_allocated(device) if on_gpu else None, planned)


def against_the_plan(found: Measured) -> Iterator[str]:
    """A plan that is too high only wastes room. One that is too low lets a run start that cannot fit."""
    assert found.planned
    verdict = f"{found.planned / found.peak - 1:+.0%} from the peak" if found.peak else "which only a GPU can check"
    yield f"  {'memory plan':24}{found.planned / 1e9:.2f} GB, {verdict}"
    if found.peak and found.peak > (1 + PLAN_ERROR) * found.planned:
        raise ArithmeticError(f"the peak was {found.peak / found.planned - 1:.0%} above the memory plan")


def report(size: str, device: torch.device, mixed: bool) -> Iterator[str]:
    work = SIZES[size]
    yield (
        f"A GRPO step of a {size} Llama in {'bf16-mixed' if mixed else 'fp32'}: {work.prompts} prompts x {GROUP} "
        f"samples, {work.prompt_tokens} + {work.new_tokens} tokens"
    )
    baseline, runs = measure(plain, work, device, mixed), []
    yield f"  {'plain transformers':24}{baseline}"
    for graphs in (False, True) if device.type == "cuda" else (False,):
        runs.append(found := measure(partial(ours, graphs=graphs), work, device, mixed))
        name = "lit_rl, CUDA graphs" if graphs else "lit_rl"
        yield f"  {name:24}{found}, {baseline.seconds / found.seconds:.1f} times as fast"
    yield from against_the_plan(runs[0])
