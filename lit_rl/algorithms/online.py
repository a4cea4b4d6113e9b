"""The online step: collect a rollout, estimate advantages, update. `plan` is the place to start reading.

It maximises E[reward] − kl_coef · KL(policy ‖ reference) over whole episodes, with both models at the
sampling temperature. Each rank samples its own prompts; the small parts of the rollouts are then gathered,
so that advantages, baselines and metrics see the global batch without any code for it.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor

from lit_rl.algorithms.generative import GenerativeAlgorithm
from lit_rl.errors import require, require_at_least, require_choice, require_positive
from lit_rl.models.head import TokenStats
from lit_rl.models.load import Source
from lit_rl.models.policy import Policy
from lit_rl.models.reference import load_reference
from lit_rl.objectives import adapt_kl_coef, best_and_worst, clipped_policy_loss, is_clipped, later_kl, sampled_kl
from lit_rl.rewards.base import Rewards
from lit_rl.rollouts.prompts import Row
from lit_rl.rollouts.refusals import Agent, Environments, check_chat, make_rules
from lit_rl.rollouts.tools import AnyTool
from lit_rl.training.anchors import anchored, importance_weights, sampler_gaps, with_anchors
from lit_rl.training.checks import ONE_UPDATE, warn_if_idle
from lit_rl.training.divergence import with_kl
from lit_rl.training.evaluation import Evaluation
from lit_rl.training.futility import check_ranks
from lit_rl.training.gathering import with_batch_verdicts
from lit_rl.training.losses import ZERO_WITHOUT_ADVANTAGE, declares, early_loss, sum_over_tokens, zero_without_advantage
from lit_rl.training.metrics import samples_of, training_metrics
from lit_rl.training.needs import batches_of, findings_of
from lit_rl.training.skipping import mean_entropy, without_idle_rows
from lit_rl.training.step import Plan
from lit_rl.training.updates import Update, updates_of
from lit_rl.types import Batch, OnlineBatch, Prompts, Rollout

if TYPE_CHECKING:  # A run without an engine does not import it.
    from lit_rl.rollouts.engine import Engine


class OnlineAlgorithm(GenerativeAlgorithm):
    """The base of every algorithm that samples as it trains. Its hooks are `rollout`, `advantages` and `loss`.

    Args:
        policy: A hub name, a folder, an earlier export or adapter, or a transformers model.
        reward: A function, a `Reward`, or a list of them. With an environment or an agent it is optional.
        environment: A class or function that makes one episode's environment, whose `step(reply)` returns an
            `Observation`. In a dict of them, each row's `environment` column chooses.
        environment_factory: The same for TRL's kind of environment, whose public methods are all tools.
        tools: Functions that the model may call, with type hints and docstrings, or `Tool`s or `MCPTools`.
        agent: A function, plain or async, that plays an episode by calling the OpenAI-compatible endpoint that it is
            given first. It returns the episode's reward, or None.
        tool_timeout: The seconds that one call of a tool or of an environment's method may take, and that an agent
            may go without calling the endpoint.
        plain_calls: How tools and environments that are not async run: one at a time, side by side on "threads",
            or in "processes", which are killed when they take too long.
        max_concurrent: The most episodes under way at once. By default all are, and the calls that run at once are
            kept within the limit on open files.
        max_turns: The most replies in an episode. `sampling.max_new_tokens` limits each one.
        max_episode_tokens: The most tokens after the prompt, observations included; by default what the
            model's context leaves.
        max_observation_tokens: A longer observation or result is cut, with a note. By default half of what an
            episode may have, but at least 256 and at most 8,192.
        group_size: Samples per prompt.
        dynamic_sampling: How many more batches of prompts a step may sample, to replace groups whose rewards are
            all equal. True means 10.
        update_epochs: Passes over each rollout.
        updates_per_epoch: Optimiser steps per pass.
        clip: How far a token's probability ratio may move from 1 and still have a gradient.
        reference: Another model to measure KL against, with the policy's vocabulary. By default the policy's start.
        kl_coef: The price of one nat of KL from the reference. At 0 no reference is kept.
        kl_target: Nats per response. If given, the coefficient adapts towards it.
        kl_horizon: The number of samples over which the coefficient adapts.
        kl_estimator: "exact" sums over the vocabulary; "k1" and "k3" use only the sampled token.
        max_update_kl: Ends a rollout's updates once they have moved the policy this many nats per token.
        engine: What samples during a fit, such as `VLLM(url)`; by default the policy itself.
        max_lag: How many steps old the weights may be that sample a rollout. Above 0, the next rollouts are
            collected while this one trains.
        importance_cap: The largest weight that a token gets where the sampler differs from the policy.
    """

    view = "prompts"
    whole_groups = False
    samples_itself = True
    needs_reward: ClassVar[bool] = True
    in_pairs: ClassVar[bool] = False  # whether `loss` gets only each group's highest advantage, and then its lowest
    keeps_states: ClassVar[bool] = False  # whether `rollout` wants the sampler's hidden states, as PPO's values do

    def __init__(
        self,
        policy: Source,
        reward: Rewards | None = None,
        *,
        environment: Environments = None,
        environment_factory: Environments = None,
        tools: list[AnyTool] | AnyTool | None = None,
        agent: Agent = None,
        tool_timeout: float | None = 60.0,
        plain_calls: Literal["serial", "threads", "processes"] = "serial",
        max_concurrent: int | None = None,
        max_turns: int = 16,
        max_episode_tokens: int | None = None,
        max_observation_tokens: int | None = None,
        group_size: int = 1,
        dynamic_sampling: bool | int = 0,
        update_epochs: int = 1,
        updates_per_epoch: int = 1,
        clip: float = 0.2,
        reference: Source | None = None,
        kl_coef: float = 0.05,
        kl_target: float | None = None,
        kl_horizon: int = 10_000,
        kl_estimator: Literal["exact", "k1", "k3"] = "exact",
        max_update_kl: float | None = None,
        engine: "Engine | None" = None,
        max_lag: int = 0,
        importance_cap: float = 2.0,
        **kwargs: Any,
    ) -> None:
        require_at_least(1, group_size=group_size, update_epochs=update_epochs, updates_per_epoch=updates_per_epoch)
        require_at_least(0, kl_coef=kl_coef, dynamic_sampling=dynamic_sampling)
        require(
            group_size > 1 or not dynamic_sampling, "dynamic_sampling compares a group's rewards. Raise group_size."
        )
        require_positive(clip=clip, kl_target=kl_target, kl_horizon=kl_horizon, max_update_kl=max_update_kl)
        require_at_least(0, max_lag=max_lag)
        require_at_least(1, importance_cap=importance_cap)
        is_engine = engine is None or hasattr(engine, "replicas")
        require(is_engine, "`engine` must be an Engine, such as VLLM('http://localhost:8000').")
        require_choice("kl_estimator", kl_estimator, ("exact", "k1", "k3"))
        require(kl_coef or kl_target is None, "kl_target adapts kl_coef, which cannot grow from 0. Raise kl_coef.")
        limits = tool_timeout, max_turns, max_episode_tokens, plain_calls, max_concurrent, max_observation_tokens
        rules = make_rules(environment, environment_factory, tools, *limits, agent)
        super().__init__(policy, reward, **kwargs)
        self.reference = load_reference(reference, self.policy, self.tokenizer, None, self.hparams["trust_remote_code"])
        self.source.rules, self.codec = rules, self.codec.framed(tools=rules.tools.schemas)
        require(
            not (rules.interactive and self.policy.has_encoder),
            "Episodes append to one sequence of tokens, which an encoder-decoder model cannot do. Use a decoder-only "
            "model, or remove `environment`, `tools` and `agent`.",
        )
        if rules.factories:
            self.reward.inputs += ("environments",)
        if rules.interactive and self.policy.processing:
            self.reward.inputs += ("images",)
        require(
            not rules.agent or self.tokenizer.chat_template,
            "An agent sends chats, but the tokenizer has no chat template. Use a chat model, or set `chat_template`.",
        )
        if rules.tools:
            check_chat(self.codec, rules.tools.schemas, steps=False)
        require(
            self.sampling.temperature > 0 and self.sampling.num_beams == 1,
            "Training needs random samples, so `sampling` cannot have temperature 0 or beams. "
            "Put those in eval_sampling.",
        )
        self.group_size, self.update_epochs, self.updates_per_epoch = (group_size, update_epochs, updates_per_epoch)
        self.clip, self.max_update_kl = clip, max_update_kl
        self.kl_coef, self.kl_target, self.kl_horizon = kl_coef, kl_target, kl_horizon
        self.kl_estimator = kl_estimator
        self.engine, self.max_lag, self.importance_cap = engine, max_lag, importance_cap
        self.updates_once = update_epochs == updates_per_epoch == 1
        self.dynamic_sampling = 10 if dynamic_sampling is True else int(dynamic_sampling)
        if self.updates_once:
            warn_if_idle(ONE_UPDATE, clip=clip != 0.2, max_update_kl=max_update_kl is not None)
        if not self.needs_reference:
            warn_if_idle("kl_coef is 0", kl_estimator=kl_estimator != "exact")
        if not rules.interactive:
            warn_if_idle("there is no environment and there are no tools", max_turns=max_turns != 16)

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    @property
    def skips_rows(self) -> bool:
        """Whether a row whose advantages are all 0 takes no pass. `max_update_kl` needs to see every row move."""
        needs_all = self.kl_coef or self.max_update_kl is not None or self.in_pairs or self.whole_groups
        hooks = self.forward_pass, self.clipping, self.loss
        return not needs_all and all(declares(self, hook, ZERO_WITHOUT_ADVANTAGE) for hook in hooks)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != "fit":
            return
        check_ranks(self.reward, self.group_size)
        batches = (
            batches_of(self.trainer) if self.dynamic_sampling or self.max_lag else findings_of(self.trainer).batches
        )
        samples = (
            (batches.batch_size if batches else self.updates_per_epoch) * self.trainer.world_size * self.group_size
        )
        require(
            self.updates_per_epoch <= samples,
            f"updates_per_epoch is {self.updates_per_epoch}, but a rollout has only {samples} samples. "
            "Lower it, or raise batch_size or group_size.",
        )
        if self.engine or self.max_lag:
            from lit_rl.engines.supply import Supply

            self.source = Supply(self.source, self.engine, self.max_lag)

    def plan(self, batch: Batch) -> Plan:
        """From a batch of prompts to its updates. The shared step runs `forward_pass` and `loss` on each."""
        rollouts = self.source.gather(batch, self.rollout, self.dynamic_sampling, self.needs_reference)
        self.samples = rollouts.samples
        metrics = training_metrics(self.samples, rollouts.whole, self.group_size) | rollouts.metrics
        metrics["kl_coef"] = self.kl_coef
        rollouts = with_batch_verdicts(rollouts)
        if (whole := rollouts.whole) is None:  # A subclass's `rollout` has kept no row.
            return Plan([Update(None, tokens=0, sequences=0)], metrics)
        has_reward = any(part.weight for part in self.reward.parts.values()) or self.source.rules.author
        require(
            has_reward or not self.needs_reward or whole.scored.any(),  # A subclass's `rollout` may give rewards.
            f"{type(self).__name__} needs a `reward` whose weight is not 0, or an `environment`, to learn from.",
        )
        advantages = torch.as_tensor(self.advantages(whole), device=self.device)
        require(
            advantages.shape in (whole.rewards.shape, whole.mask.shape),
            f"advantages() returned the shape {list(advantages.shape)}. It must return one value per response, "
            f"{list(whole.rewards.shape)}, or per token, {list(whole.mask.shape)}.",
        )
        # A response that no reward scored has no advantage, and nor has a token that is not an action.
        advantages = torch.where(whole.scored[:, None], advantages.reshape(len(whole), -1), 0)
        pairs = best_and_worst(advantages.sum(1), whole.group_size) if self.in_pairs else None
        advantages = torch.where(whole.mask, self.token_advantages(advantages, whole), 0)
        seed, limit = (self.seed, self.global_step), self.max_update_kl
        updates = updates_of(rollouts, advantages, self.update_epochs, self.updates_per_epoch, seed, pairs)
        if self.skips_rows:
            updates = without_idle_rows(updates, whole, advantages, self.trainer, self.policy.trains_vision)
            metrics["entropy"] = mean_entropy(whole)
        updates = with_anchors(updates, self.updates_per_epoch, whole, self, self.trainer)
        return Plan(updates, metrics, accepts=lambda found: limit is None or found.get("update_kl", 0) <= limit)

    @torch.no_grad()
    def rollout(self, prompts: Prompts | Sequence[Row]) -> Rollout:
        """Sample and score `group_size` episodes for each of this rank's prompts, and measure their KL."""
        prompts = prompts if isinstance(prompts, Prompts) else self.as_prompts(prompts, self.sampling)
        self.keep_reference()
        fits = self.source.states_fit(len(prompts) * self.group_size, self.sampling)
        has_exact_kl = self.needs_reference and self.kl_estimator == "exact"
        states = fits and (has_exact_kl or self.keeps_states)
        rollout = self.source.for_training(prompts, states, entropy=self.skips_rows)
        return self.source.ledger.enter(with_kl(rollout, self, self.kl_estimator, keep=fits), self.needs_reference)

    def advantages(self, rollout: Rollout) -> Tensor:
        """`[N]` or `[N, T]`, for the rollout of all ranks together."""
        raise NotImplementedError

    def token_advantages(self, advantages: Tensor, rollout: Rollout) -> Tensor:
        """Charge each token for the KL of the positions after it, which makes the gradient exact."""
        return advantages - self.kl_coef * later_kl(rollout.kl, rollout.mask)

    def reference_states(self, reference: Policy, rows: Rollout) -> Tensor:
        """`[M, d]`: the reference's state before each action."""
        return reference(rows)

    @zero_without_advantage
    def forward_pass(self, rows: Rollout, update: Update) -> OnlineBatch:  # type: ignore[override]
        """Run the policy on one micro-batch, with gradient, and gather all that `loss` may want."""
        hidden, reference, kept = self.policy(rows), None, rows.ref_hidden
        if self.reference is not None and rows.ref_log_probs is None:  # Exact KL needs the reference's states.
            with torch.no_grad():
                ref_hidden = self.reference_states(self.reference, rows) if kept is None else kept[rows.mask]
            reference = self.reference.head, ref_hidden

        def batch_of(stats: TokenStats) -> OnlineBatch:
            own = anchored(rows, stats.log_probs) if update.first else rows  # So the first ratio is exactly 1.
            weights = importance_weights(own, self.importance_cap)
            known: Any = {"old_log_probs": own.old_log_probs, "advantages": weights * rows.extras["advantages"]}
            batch = OnlineBatch(rows=own, mask=rows.mask, hidden=hidden, **known, **stats._asdict(), **update.totals)
            if rows.ref_log_probs is not None:  # A sampled KL gets its gradient through the ratio.
                batch.kl = batch.ratio * sampled_kl(batch.log_probs, rows.ref_log_probs, self.kl_estimator)
            batch.kl = weights * batch.kl
            return batch

        # The head turns hidden states into log-probs, entropy and KL, a few tokens at a time.
        temperature, loss = self.sampling.temperature, early_loss(self, batch_of)
        batch = batch_of(self.policy.token_stats(rows, hidden, temperature, reference, entropy=True, loss=loss))
        if update.note:
            update.note(rows, batch.log_probs)
        if update.first:
            batch.log("sampler_gap", batch.token_mean(sampler_gaps(batch.rows).abs()) / update.passed)
            batch.log("entropy", batch.token_mean(batch.entropy) / update.passed)
        else:
            moved = sampled_kl(batch.old_log_probs, batch.log_probs, "k3")
            batch.log("update_kl", batch.token_mean(moved) / update.passed)
            batch.log("clip_fraction", batch.token_mean(is_clipped(*self.clipping(batch)).float()))
        return batch

    @zero_without_advantage
    def clipping(self, batch: OnlineBatch) -> tuple[Tensor, Tensor, float, float]:
        """The ratios that the loss clips, their advantages, and how far they may fall below and rise above 1."""
        return batch.ratio, batch.advantages, self.clip, self.clip

    @zero_without_advantage
    @sum_over_tokens
    def loss(self, batch: OnlineBatch) -> Tensor:
        """One micro-batch's share of the loss. Average with its `token_mean` or `sequence_mean`."""
        return batch.sequence_mean(clipped_policy_loss(*self.clipping(batch)) + self.kl_coef * batch.kl)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.kl_target is not None and self.samples:
            kl, seen = self.latest_metrics["train/kl"], len(self.samples)
            self.kl_coef = adapt_kl_coef(self.kl_coef, kl, self.kl_target, seen, self.kl_horizon)

    def evaluate(self, batch: Batch) -> Evaluation:
        result = super().evaluate(batch)
        if batch.prompts:
            fits = self.source.states_fit(len(batch.prompts) * self.eval_samples, self.eval_sampling)
            rollout = self.source.for_evaluation(batch.prompts, states=fits and self.needs_reference)
            result.samples[:0] = samples_of(with_kl(rollout, self, "exact", keep=False), self.reference is not None)
        return result

    def saved_state(self) -> dict[str, Any]:
        state = super().saved_state() | ({"kl_coef": self.kl_coef} if self.kl_target else {})
        return state | self.source.rules.describe()

    def restore_state(self, state: dict[str, Any]) -> None:
        super().restore_state(state)
        self.source.rules.warn_if_lacking(state)
        if self.kl_target:
            self.kl_coef = state.get("kl_coef", self.kl_coef)
