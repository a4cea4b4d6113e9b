"""The online step: sample, score, estimate advantages, update.

It maximises E[reward] − kl_coef · KL(policy ‖ reference) over whole responses, with both models at the
sampling temperature. Each rank samples its own prompts; the small parts of the rollouts are then gathered,
so that advantages, baselines and metrics see the global batch without any code for it.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lit_rl.algorithms.generative import GenerativeAlgorithm
from lit_rl.algorithms.metrics import response_metrics
from lit_rl.algorithms.step import Update
from lit_rl.errors import require, require_at_least, require_choice, require_positive
from lit_rl.models.load import Source
from lit_rl.objectives import adapt_kl_coef, centre, clipped_policy_loss, later_kl, sampled_kl
from lit_rl.rewards.base import Rewards
from lit_rl.runs.ranks import gather
from lit_rl.types import Batch, Completions, OnlineBatch, Prompt, Prompts, Rollout, Sample


class OnlineAlgorithm(GenerativeAlgorithm):
    """The base of PPO, GRPO, RLOO and REINFORCE. Its hooks are `rollout`, `advantages` and `loss`.

    Args:
        policy: A hub name, a folder, an earlier export or adapter, or a transformers model.
        reward: A function, a `Reward`, or a list of them.
        group_size: Samples per prompt.
        update_epochs: Passes over each rollout.
        updates_per_epoch: Optimiser steps per pass.
        clip: How far a token's probability ratio may move from 1 and still have a gradient.
        kl_coef: The price of one nat of KL from the reference. At 0 no reference is kept.
        kl_target: Nats per response. If given, the coefficient adapts towards it.
        kl_horizon: The number of samples over which the coefficient adapts.
        kl_estimator: "exact" sums over the vocabulary; "k1" and "k3" use only the sampled token.
        max_update_kl: Ends a rollout's updates once the policy is this many nats per token from the sampler.
    """

    view = "prompts"
    whole_groups = False

    def __init__(
        self,
        policy: Source,
        reward: Rewards | None = None,
        *,
        group_size: int = 1,
        update_epochs: int = 1,
        updates_per_epoch: int = 1,
        clip: float = 0.2,
        kl_coef: float = 0.05,
        kl_target: float | None = None,
        kl_horizon: int = 10_000,
        kl_estimator: Literal["exact", "k1", "k3"] = "exact",
        max_update_kl: float | None = None,
        **kwargs: Any,
    ) -> None:
        require_at_least(1, group_size=group_size, update_epochs=update_epochs, updates_per_epoch=updates_per_epoch)
        require_at_least(0, kl_coef=kl_coef)
        require_positive(clip=clip, kl_target=kl_target, kl_horizon=kl_horizon, max_update_kl=max_update_kl)
        require_choice("kl_estimator", kl_estimator, ("exact", "k1", "k3"))
        require(kl_coef or kl_target is None, "kl_target adapts kl_coef, which cannot grow from 0. Raise kl_coef.")
        super().__init__(policy, reward, **kwargs)
        require(
            self.sampling.temperature > 0 and self.sampling.num_beams == 1,
            "Training needs random samples, so `sampling` cannot have temperature 0 or beams. "
            "Put those in eval_sampling.",
        )
        self.group_size, self.update_epochs, self.updates_per_epoch = (group_size, update_epochs, updates_per_epoch)
        self.clip, self.max_update_kl = clip, max_update_kl
        self.kl_coef, self.kl_target, self.kl_horizon = kl_coef, kl_target, kl_horizon
        self.kl_estimator = kl_estimator
        self._rollout_metrics: dict[str, float] = {}
        self._rollouts_this_step = 0

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    @property
    def samples_in_validation(self) -> bool:
        return True

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            require(
                any(part.weight for part in self.reward.parts.values())
                or type(self).rollout.__module__.partition(".")[0] != "lit_rl",
                f"{type(self).__name__} needs a `reward` with a weight other than 0 to learn from.",
            )
            rows = getattr(getattr(self.trainer, "datamodule", None), "batch_size", None)
            samples = (rows or self.updates_per_epoch) * self.trainer.world_size * self.group_size
            require(
                self.updates_per_epoch <= samples,
                f"updates_per_epoch is {self.updates_per_epoch}, but a rollout has only {samples} samples. "
                "Lower it, or raise batch_size or group_size.",
            )

    @torch.no_grad()
    def rollout(self, prompts: Prompts | Sequence[Prompt]) -> Rollout:
        """Sample and score `group_size` responses to each of this rank's prompts."""
        prompts = prompts if isinstance(prompts, Prompts) else self.as_prompts(prompts, self.sampling)
        completions, samples = self.respond(prompts, self.sampling, self.group_size, self._next_seed())
        scored = completions.finished.new_tensor([sample["reward"] is not None for sample in samples])
        rewards = completions.old_log_probs.new_tensor([sample["reward"] or 0.0 for sample in samples])
        groups, counts = rewards.view(-1, self.group_size), scored.view(-1, self.group_size).sum(1)
        rewards = torch.where(scored, rewards, (groups.sum(1) / counts.clamp(min=1)).repeat_interleave(self.group_size))
        with self.timed("reference"):
            comparison = self._compare_with_reference(completions, self.kl_estimator)
        return Rollout(**vars(completions), **comparison, rewards=rewards, scored=scored, samples=samples)

    def advantages(self, rollout: Rollout) -> Tensor:
        """`[N]` or `[N, T]`, for the rollout of all ranks together."""
        raise NotImplementedError

    def token_advantages(self, advantages: Tensor, rollout: Rollout) -> Tensor:
        """Charge each token for the KL of the positions after it, which makes the gradient exact."""
        return advantages - self.kl_coef * later_kl(rollout.kl, rollout.mask)

    def loss(self, batch: OnlineBatch) -> Tensor:
        """One micro-batch's share of the loss. Average with its `token_mean` or `sequence_mean`."""
        policy_loss = clipped_policy_loss(batch.ratio, batch.advantages, self.clip, self.clip)
        return batch.sequence_mean(policy_loss + self.kl_coef * batch.kl)

    def plan(self, batch: Batch) -> Iterable[Update]:
        local: list[Rollout] = []

        def roll() -> Rollout | None:
            self._rollouts_this_step = 0
            local.extend([self.rollout(batch.prompts)] if batch.prompts else [])
            return replace(local[0], hidden=None, ref_hidden=None).to("cpu") if local else None

        parts = gather(self.trainer, roll)
        first, *rest = (part for part in parts if part is not None)
        whole = first.join(*rest).to(self.device)
        self._note(whole)

        advantages = torch.as_tensor(self.advantages(whole), device=self.device)
        require(
            advantages.shape in (whole.rewards.shape, whole.mask.shape),
            f"advantages() returned the shape {list(advantages.shape)}. It must return one value per response, "
            f"{list(whole.rewards.shape)}, or per token, {list(whole.mask.shape)}.",
        )
        advantages = torch.where(whole.scored[:, None], advantages.reshape(len(whole), -1), 0)
        advantages = torch.where(whole.mask, self.token_advantages(advantages, whole), 0)
        start = sum(len(part) for part in parts[: self.global_rank] if part)
        mine = None
        if local:
            own = advantages[start : start + len(local[0]), : local[0].mask.shape[1]]
            mine = replace(local[0], hidden=None, extras=local[0].extras | {"advantages": own})
        return self._updates_of(whole, mine, start)

    def _updates_of(self, whole: Rollout, mine: Rollout | None, start: int) -> Iterator[Update]:
        count = min(self.updates_per_epoch, len(whole))
        intact = len(whole) % whole.group_size == 0 and len(whole) // whole.group_size >= count
        unit = whole.group_size if intact else 1  # Whole groups share their prompt's computation.
        for epoch in range(self.update_epochs):
            # Each run of `count` units gives one to every update, so that the ranks stay evenly loaded.
            generator = np.random.default_rng([self.seed, self.global_step, epoch])
            runs = np.tile(np.arange(count), (-(-len(whole) // (unit * count)), 1))
            turns = torch.from_numpy(generator.permuted(runs, axis=1).repeat(unit)[: len(whole)])
            for turn in range(count):
                chosen = (turns == turn).to(self.device)
                rows = None
                if mine is not None:
                    rows = mine if count == 1 else mine.select(chosen[start : start + len(mine)])
                    rows = rows if intact and len(rows) % unit == 0 else replace(rows, group_size=len(rows))
                yield Update(rows, int(whole.mask[chosen].sum()), int(chosen.sum()), first=epoch == turn == 0)

    def forward_pass(self, rows: Rollout, update: Update) -> OnlineBatch:  # type: ignore[override]
        hidden = self.policy(rows)
        reference = None if rows.ref_hidden is None else (self.reference.head, rows.ref_hidden[rows.mask])
        scores = self.policy.score(rows, hidden, self.sampling.temperature, reference, entropy=True)
        batch = OnlineBatch(
            rows=rows,
            mask=rows.mask,
            hidden=hidden,
            old_log_probs=rows.old_log_probs,
            advantages=rows.extras["advantages"],
            **scores._asdict(),
            **update.totals,
        )
        if rows.ref_log_probs is not None:
            batch.kl = batch.ratio * sampled_kl(batch.log_probs, rows.ref_log_probs, self.kl_estimator)
        if update.first:
            batch.log("sampler_gap", batch.token_mean((batch.log_probs - batch.old_log_probs).abs()))
            batch.log("entropy", batch.token_mean(batch.entropy))
        else:
            batch.log("update_kl", batch.token_mean(sampled_kl(batch.old_log_probs, batch.log_probs, "k3")))
            batch.log("clip_fraction", batch.token_mean(((batch.ratio - 1).abs() > self.clip).float()))
        return batch

    def should_apply(self, update: Update, metrics: dict[str, float]) -> bool:
        return self.max_update_kl is None or update.first or metrics["update_kl"] <= self.max_update_kl

    def finish_batch(self) -> dict[str, float]:
        metrics = self._rollout_metrics | {"kl_coef": self.kl_coef}
        if self.kl_target is not None:
            seen = len(self.samples)
            self.kl_coef = adapt_kl_coef(self.kl_coef, metrics["kl"], self.kl_target, seen, self.kl_horizon)
        return metrics

    def evaluation_samples(self, prompts: Prompts) -> list[Sample]:
        completions, samples = self._respond_to_evaluate(prompts, None)
        return self._with_kl(samples, self._compare_with_reference(completions, "exact")["kl"])

    def saved_state(self) -> dict[str, Any]:
        return super().saved_state() | ({"kl_coef": self.kl_coef} if self.kl_target else {})

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        if self.kl_target:
            self.kl_coef = state.get("kl_coef", self.kl_coef)

    def _next_seed(self) -> tuple[int, ...]:
        """A subclass that calls `rollout` again within a step gets new samples."""
        self._rollouts_this_step += 1
        return self.seed + self.earlier_fits, self.global_step, self._rollouts_this_step

    def _compare_with_reference(self, completions: Completions, estimator: str) -> dict[str, Any]:
        """The KL at each position, and what the gradient pass needs of the reference."""
        self.keep_reference()
        if self.reference is None:
            return {"kl": torch.zeros_like(completions.old_log_probs)}
        temperature, kl, kept = self.sampling.temperature, [], []
        for rows in completions.split(self.micro_batch_size):
            ref_hidden = self.reference(rows)
            if estimator == "exact":
                hidden = self.policy(rows) if rows.hidden is None else rows.hidden[rows.mask]
                scores = self.policy.score(rows, hidden, temperature, (self.reference.head, ref_hidden))
                kl.append(scores.kl[rows.mask])
                kept.append(ref_hidden)
            else:
                kept.append(self.reference.score(rows, ref_hidden, temperature).log_probs[rows.mask])
                kl.append(sampled_kl(rows.old_log_probs[rows.mask], kept[-1], estimator))
        name = "ref_hidden" if estimator == "exact" else "ref_log_probs"
        return {"kl": completions.spread(torch.cat(kl)), name: completions.spread(torch.cat(kept))}

    def _with_kl(self, samples: list[Sample], kl: Tensor) -> list[Sample]:
        if self.reference is None:
            return samples
        return [sample | {"kl": value} for sample, value in zip(samples, kl.sum(1).tolist(), strict=True)]

    def _note(self, rollout: Rollout) -> None:
        rewards = zip(rollout.samples, rollout.rewards.tolist(), rollout.scored.tolist(), strict=True)
        samples = [sample | {"reward": reward if scored else None} for sample, reward, scored in rewards]
        self.samples = self._with_kl(samples, rollout.kl * rollout.mask)
        self._rollout_metrics = response_metrics(self.samples)
        if rollout.group_size > 1 and len(rollout) % rollout.group_size == 0:
            groups = (x.view(-1, rollout.group_size) for x in (rollout.rewards, rollout.scored))
            self._rollout_metrics["flat_groups"] = float((centre(*groups) == 0).all(1).float().mean())
        if self._rollout_metrics["empty"] == 1 and self.trainer.is_global_zero:
            warnings.warn(
                "Every response in a batch was empty. Training goes on, but has little to learn from. "
                "Set sampling.min_new_tokens, or check that prompts do not look finished to the model.",
                stacklevel=1,
            )
