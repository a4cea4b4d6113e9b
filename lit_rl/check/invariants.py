"""What must hold on any device. Each check returns an error, which only rounding may keep from being 0."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from lit_rl import DPO, GRPO, PPO, SFT, Rollout, Sampling
from lit_rl.algorithms import Algorithm
from lit_rl.check import subjects
from lit_rl.check.subjects import EOS, random_ids, reward, text

VOCABULARY = 21  # so small that responses end at many different lengths
TEMPERATURE, KL_COEF, GROUP, LR = 0.7, 0.5, 4, 0.25
PROMPTS, REPLIES = random_ids([1, 19, 6], VOCABULARY), random_ids([12, 2, 7], VOCABULARY)
DIALOGUES = [{"prompt": text(p), "completion": text(r)} for p, r in zip(PROMPTS, REPLIES, strict=True)]
PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " 2 3 4"} for row in DIALOGUES]
TEXTS = [text(ids) for ids in PROMPTS]
ONLINE = {"reward": reward, "sampling": Sampling(16, temperature=TEMPERATURE), "group_size": GROUP, "kl_coef": KL_COEF}


@dataclass
class Case:
    family: str
    precision: str
    device: torch.device

    def model(self) -> Any:
        return subjects.random_model(self.family, self.device, vocab_size=VOCABULARY, **subjects.FAMILIES[self.family])

    def module(self, algorithm: Any, model: Any = None, **settings: Any) -> Any:
        """It trains with SGD, because Adam would hide a gradient of the wrong size."""
        settings = {"optimizer": partial(torch.optim.SGD, lr=LR, momentum=0.9)} | settings
        return algorithm(model or self.model(), **{"tokenizer": subjects.number_tokenizer(VOCABULARY)} | settings)

    def fit(self, module: Algorithm, rows: list[Any], **options: Any) -> Any:
        subjects.fit(module, self.rows(rows), self.device, precision=self.precision, **options)
        return module.to(self.device)

    def rows(self, rows: list[Any]) -> list[Any]:
        """One of the lists above, as this kind of model is given it."""
        return rows

    def log_probs(self, module: Any) -> Tensor:
        return module.log_probs(self.rows(TEXTS), [text(ids) for ids in REPLIES])

    def plain_logits(self, model: Any, row: int, reply: list[int], sampled: bool) -> Tensor:
        inputs = {"input_ids": PROMPTS[row] + reply[:-1]}
        if model.config.is_encoder_decoder:
            start = model.config.decoder_start_token_id
            inputs = {"input_ids": PROMPTS[row], "decoder_input_ids": [start, *reply[:-1]]}
        return model(**{name: torch.tensor([ids], device=model.device) for name, ids in inputs.items()}).logits[0]

    def plain_log_p(self, model: Any, row: int, reply: list[int], sampled: bool = False) -> Tensor:
        """`[T, V]`: the log-probs before each token of the reply, from transformers on one row without padding."""
        logits = self.plain_logits(model, row, reply, sampled)[-len(reply) :]
        return (logits / (TEMPERATURE if sampled else 1)).log_softmax(1)

    def plain_totals(self, model: Any, replies: list[list[int]]) -> Tensor:
        each = (self.plain_log_p(model, row, reply)[range(len(reply)), reply] for row, reply in enumerate(replies))
        return torch.stack([log_probs.sum() for log_probs in each])


def weights(model: Any) -> Tensor:
    return parameters_to_vector(p.detach() for p in model.parameters() if p.requires_grad)


def distance(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).detach().norm() / expected.detach().norm())


def gradient_error(trained: Any, plain: Any, loss: Tensor) -> float:
    """How far one step of `trained` was from that of its copy `plain` on this loss."""
    gradients = torch.autograd.grad(loss, [p for p in plain.parameters() if p.requires_grad], materialize_grads=True)
    return distance(weights(plain) - weights(trained), LR * parameters_to_vector(g.contiguous() for g in gradients))


def sampler(case: Case, model: Any = None, **settings: Any) -> float:
    """Before an update, the gradient pass agrees with the sampler's own log-probs, and KL is 0."""
    metrics = case.fit(case.module(GRPO, model, **ONLINE, **settings), TEXTS).latest_metrics
    return metrics["train/sampler_gap"] + abs(metrics["train/kl"])


def first_dpo_loss(case: Case) -> float:
    return abs(case.fit(case.module(DPO), PAIRS).latest_metrics["train/loss"] - math.log(2))


def padding(case: Case) -> float:
    with torch.autocast(case.device.type, torch.bfloat16, enabled=case.precision == "bf16-mixed"):
        found = case.log_probs(case.module(SFT))
    return distance(found, case.plain_totals(case.model(), REPLIES))


def sft_gradient(case: Case) -> float:
    model, plain, replies = case.model(), case.model(), [[*reply, EOS] for reply in REPLIES]
    case.fit(case.module(SFT, model), DIALOGUES)
    return gradient_error(model, plain, -case.plain_totals(plain, replies).sum() / sum(map(len, replies)))


class RecordingGRPO(GRPO):
    def rollout(self, prompts: Any) -> Rollout:
        self.recorded = super().rollout(prompts)
        return self.recorded


def grpo_gradient(case: Case, **settings: Any) -> float:
    """One step equals that of the paper's loss, written as a loop over the same samples."""
    model, plain, reference = case.model(), case.model(), case.model()
    module = case.module(RecordingGRPO, model, scale_rewards=False, **ONLINE, **settings)
    module.keep_reference()
    for parameter in model.parameters():  # Away from the reference, so that KL has a gradient.
        parameter.data *= 1 + 0.2 * parameter.requires_grad * torch.randn_like(parameter)
    plain.load_state_dict(model.state_dict())
    rollout = case.fit(module, TEXTS).recorded
    rewards = rollout.rewards.view(-1, GROUP)
    losses = []
    for i, advantage in enumerate((rewards - rewards.mean(1, keepdim=True)).flatten()):
        reply = rollout.completion_ids[i, rollout.mask[i]].tolist()
        log_p, log_ref = (case.plain_log_p(m, i // GROUP, reply, sampled=True) for m in (plain, reference))
        kl = (log_p.exp() * (log_p - log_ref.detach())).sum(1)
        losses.append((KL_COEF * kl - advantage * log_p[range(len(reply)), reply]).mean())
    return gradient_error(model, plain, torch.stack(losses).mean())


def resume(case: Case) -> float:
    """Two steps equal one step, a checkpoint, and one more step of a new module."""
    new = partial(case.module, PPO, **ONLINE, update_epochs=1)
    start, whole = weights(new()), weights(case.fit(new(), TEXTS, steps=2))
    with TemporaryDirectory() as folder:
        case.fit(new(), TEXTS).trainer.save_checkpoint(path := f"{folder}/last.ckpt")
        resumed = weights(case.fit(new(), TEXTS, steps=2, resume=path))
    return distance(resumed - start, whole - start)


def export(case: Case, model: Any = None, **settings: Any) -> float:
    """Plain transformers finds in a merged export what LoRA learned."""
    module = case.module(SFT, model, **{"lora": {"r": 4}, "optimizer": None, "lr": 1e-2} | settings)
    start = weights(module).cpu()
    if torch.equal(weights(case.fit(module, DIALOGUES, steps=2)).cpu(), start):
        raise ArithmeticError("the adapter had no gradient")
    with TemporaryDirectory() as folder:
        module.export(folder, merge=True)
        exported = subjects.auto_class(module.policy.core.config).from_pretrained(folder).to(case.device)
        return distance(case.plain_totals(exported, REPLIES), case.log_probs(module))


def in_nf4(check: Callable[..., float], case: Case) -> float:
    """Weights are quantised as they load, so the model goes through a folder."""
    with TemporaryDirectory() as folder:
        case.model().save_pretrained(folder)
        return check(case, folder, lora={"r": 4}, quantize="nf4")


# Each check, and the largest error that bf16's rounding explains. A gradient gathers more of it than a log-prob.
FP32_LIMIT = 1e-3
CHECKS: dict[str, tuple[Callable[[Case], float], float]] = {
    "step zero": (sampler, 0.02),
    "step zero, LoRA": (partial(sampler, lora={"r": 4, "init_lora_weights": False}), 0.02),
    "step zero, DPO": (first_dpo_loss, 0.02),
    "padding": (padding, 0.005),
    "gradient, SFT": (sft_gradient, 0.1),
    "gradient, GRPO": (grpo_gradient, 0.1),
    "micro-batches": (partial(grpo_gradient, micro_batch_size=3), 0.1),
    "checkpointing": (partial(grpo_gradient, activation_checkpointing=True), 0.1),
    "resume": (resume, 0.02),
    "export": (export, FP32_LIMIT),
}
NF4_CHECKS: dict[str, tuple[Callable[[Case], float], float]] = {  # These need bitsandbytes.
    "step zero, nf4": (partial(in_nf4, sampler), 0.02),
    "export, nf4": (partial(in_nf4, export), FP32_LIMIT),
}
