"""ILQL (Snell et al. 2022, arXiv:2206.11871): learn values from scored dialogues, and steer decoding by them.

One transformer carries the language model and all the heads, as in trlx. Unlike both, the default Q head
is factored through the token embeddings (see `QHead`).
"""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.algorithms.generative import GenerativeAlgorithm
from lit_rl.errors import require, require_at_least, require_choice
from lit_rl.models.head import token_stats
from lit_rl.models.load import Source
from lit_rl.models.value_heads import QHead, QKind, ValueHead
from lit_rl.objectives import expectile_loss, td_targets
from lit_rl.rewards.base import Rewards
from lit_rl.rollouts.prompts import Row
from lit_rl.sampling import Sampling
from lit_rl.sampling.responses import Guide
from lit_rl.training.evaluation import Evaluation
from lit_rl.training.metrics import response_metrics
from lit_rl.training.needs import Findings
from lit_rl.training.step import Plan
from lit_rl.training.updates import Update
from lit_rl.types import Batch, Completions, MicroBatch, Prompts, Sample, Sequences


class ILQL(GenerativeAlgorithm):
    """Implicit language Q-learning.

    Args:
        policy: A hub name, a folder, an earlier export or adapter, or a transformers model.
        reward: For validation only. Training uses the rows' scores.
        guidance: β. Decoding adds β (Q − V) to the log-probs, so 0 is the plain language model.
        eval_guidance: More strengths for validation to try.
        gamma: The discount per action.
        tau: The expectile that V learns. Towards 1, V follows the best actions in the data.
        cql_weight: The weight of the loss that lowers Q for actions that the data does not take.
        lm_weight: The weight of the language-model loss. At 0 training does not compute it.
        lm_beta: Weights each token's language-model loss by exp(lm_beta · (Q − V)).
        target_rate: How far the target heads move towards the online ones.
        target_interval: Optimiser steps between those moves.
        q_head: "factored" through the token embeddings, or the usual "mlp" with an output per token.
        freeze_policy: Train the heads alone.
        head_lr: The heads' learning rate; by default `lr`.
        logit_mask: `[V, V]`, true where the column's token may follow the row's. By default the data
            module's, if it has one.
        sampling: How to decode; by default among the top 20 tokens.
    """

    view = "scored"
    default_lr = 1e-4
    samples_itself = True
    logit_mask: Tensor | None

    def __init__(
        self,
        policy: Source,
        reward: Rewards | None = None,
        *,
        guidance: float = 4.0,
        eval_guidance: Sequence[float] = (0.0,),
        gamma: float = 0.99,
        tau: float = 0.7,
        cql_weight: float = 0.1,
        lm_weight: float = 1.0,
        lm_beta: float = 0.0,
        target_rate: float = 0.1,
        target_interval: int = 5,
        q_head: QKind = "factored",
        freeze_policy: bool = False,
        head_lr: float | None = None,
        logit_mask: Any = None,
        sampling: Sampling = Sampling(top_k=20),  # noqa: B008
        **kwargs: Any,
    ) -> None:
        require(0 < tau < 1, f"tau must be between 0 and 1, but is {tau}.")
        require(0 <= gamma <= 1 and 0 < target_rate <= 1, "gamma and target_rate must each be from 0 to 1.")
        require_at_least(0, cql_weight=cql_weight, lm_weight=lm_weight, head_lr=head_lr)
        require_at_least(1, target_interval=target_interval)
        require_choice("q_head", q_head, ("factored", "mlp"))
        require(not freeze_policy or kwargs.get("lora") is None, "freeze_policy would freeze `lora` too. Remove one.")
        super().__init__(policy, reward, sampling=sampling, **kwargs)
        self.guidance, self.eval_guidance = guidance, list(dict.fromkeys([*eval_guidance, guidance]))
        self.gamma, self.tau, self.head_lr = gamma, tau, head_lr
        self.cql_weight, self.lm_weight, self.lm_beta = cql_weight, lm_weight, lm_beta
        self.target_rate, self.target_interval, self.updates_done = target_rate, target_interval, 0
        if freeze_policy:
            self.policy.requires_grad_(False)
        width = self.policy.width
        self.value_head = ValueHead(width, 2 * width)
        self.q_heads: Any = nn.ModuleList(QHead(q_head, width, self._embeddings.shape) for _ in range(2))
        self.target_heads: Any = copy.deepcopy(self.q_heads).requires_grad_(False)
        self.register_buffer("logit_mask", None)
        self._use_mask(logit_mask)
        self.to(self.policy.device)

    @property
    def _embeddings(self) -> Tensor:
        return self.policy.core.get_output_embeddings().weight

    def adopt(self, findings: Findings, stage: str) -> None:
        super().adopt(findings, stage)
        if self.logit_mask is None:
            self._use_mask(findings.logit_mask)

    def plan(self, batch: Batch) -> Plan:
        return replace(super().plan(batch), after_update=self._move_targets)

    def forward_pass(self, rows: Sequences, update: Update) -> MicroBatch:
        if self.lm_weight or not torch.is_grad_enabled():
            return super().forward_pass(rows, update)
        unused = torch.zeros_like(rows.mask, dtype=torch.float32)  # The output head would be half of the step.
        return MicroBatch(rows=rows, mask=rows.mask, log_probs=unused, hidden=self.policy(rows), **update.totals)

    def loss(self, batch: MicroBatch) -> Tensor:
        rows, hidden, embeddings = batch.rows, batch.hidden, self._embeddings
        actions, values = rows.completion_ids[rows.mask], self.value_head(hidden)
        with torch.no_grad():
            target_q = torch.minimum(*(q.taken(q.state(hidden), embeddings, actions) for q in self.target_heads))
        returns = td_targets(values, rows.extras["scores"], rows.mask, self.gamma)
        states = [(q, q.state(hidden)) for q in self.q_heads]
        terms = {
            "q": sum((q.taken(state, embeddings, actions) - returns).square() for q, state in states),
            "v": expectile_loss(target_q - values, self.tau),
            "cql": -sum(token_stats(q.tokens(embeddings), state, actions).log_probs for q, state in states),
            "lm": -batch.log_probs[rows.mask] * (self.lm_beta * (target_q - values.detach())).exp(),
        }
        means = {name: batch.token_mean(rows.spread(term)) for name, term in terms.items()}
        for name, mean in means.items():
            batch.log(f"{name}_loss", mean)
        return means["q"] + means["v"] + self.cql_weight * means["cql"] + self.lm_weight * means["lm"]

    @torch.no_grad()
    def _move_targets(self) -> None:
        self.updates_done += 1
        if self.updates_done % self.target_interval == 0:
            for target, online in zip(self.target_heads.parameters(), self.q_heads.parameters(), strict=True):
                target.lerp_(online, self.target_rate)

    def guide(self, guidance: float | None = None) -> Guide | None:
        beta = self.guidance if guidance is None else guidance
        if not beta and self.logit_mask is None:
            return None
        if beta and 0 < self.updates_done < self.target_interval:
            message = f"Guidance has no effect before step {self.target_interval}, when the target heads first move."
            warnings.warn(f"{message} Train for longer, or lower target_interval.", stacklevel=1)
        tables = [(q.state, q.tokens(self._embeddings)) for q in self.target_heads]

        def steer(logits: Tensor, hidden: Tensor, previous: Tensor) -> Tensor:
            if self.logit_mask is not None:
                logits = logits.masked_fill(~self.logit_mask[previous], -torch.inf)
            q = torch.minimum(*(tokens(state(hidden)) for state, tokens in tables))
            return logits.log_softmax(1) + beta * (q - self.value_head(hidden)[:, None])

        return steer

    def sample(
        self, prompts: Prompts, sampling: Sampling, seeds: Sequence[Sequence[int]], guide: Guide | None = None
    ) -> Completions:
        return super().sample(prompts, sampling, seeds, guide or self.guide())

    @contextmanager
    def _guided_by(self, guidance: float | None) -> Iterator[None]:
        usual, self.guidance = self.guidance, self.guidance if guidance is None else guidance
        try:
            yield
        finally:
            self.guidance = usual

    def generate(self, prompts: Sequence[Row], guidance: float | None = None, **sampling: Any) -> list[str]:
        """One response per prompt, at this `guidance`. Other keywords change fields of `eval_sampling`."""
        with self._guided_by(guidance):
            return super().generate(prompts, **sampling)

    def evaluate(self, batch: Batch) -> Evaluation:
        result = super().evaluate(batch)
        for beta in self.eval_guidance:
            with self._guided_by(beta):
                samples = self.source.for_evaluation(batch.prompts).samples if batch.prompts else []
            result.samples += [sample | {"guidance": beta} for sample in samples]
        return result

    def summarise(self, means: dict[str, float], samples: list[Sample]) -> dict[str, float]:
        metrics = super().summarise(means, [s for s in samples if s.get("guidance") in (None, self.guidance)])
        for beta in self.eval_guidance:
            sweep = response_metrics([sample for sample in samples if sample.get("guidance") == beta])
            metrics |= {f"guidance_{beta:g}/{name}": value for name, value in sweep.items()}
        return metrics

    def saved_state(self) -> dict[str, Any]:
        return super().saved_state() | {"updates_done": self.updates_done, "masked": self.logit_mask is not None}

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        self.updates_done = state.get("updates_done", 0)
        if state.get("masked") and self.logit_mask is None:  # A placeholder, for the saved weights to fill.
            self._use_mask(torch.ones(len(self._embeddings), len(self._embeddings)))

    def _use_mask(self, mask: Any) -> None:
        if mask is not None:
            mask, size = torch.as_tensor(mask).bool(), len(self._embeddings)
            require(mask.shape == (size, size), f"logit_mask must be {size} × {size}, but is {list(mask.shape)}.")
            # A token that nothing may follow, such as a stop token in a prompt, restricts nothing.
            self.logit_mask = (mask | ~mask.any(1, keepdim=True)).to(self.policy.device)
