"""Where a module's episodes come from. Here the policy samples them itself; `engines.supply` has the other ways."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from lightning import Trainer

from lit_rl.models.policy import Policy
from lit_rl.rewards.combined import WeightedSum
from lit_rl.rollouts.assembling import without_partial_totals
from lit_rl.rollouts.collector import Collector
from lit_rl.rollouts.episode_rules import Rules
from lit_rl.sampling import Sampling
from lit_rl.sampling.responses import Guide
from lit_rl.sampling.sampler import Sampler, Samples
from lit_rl.sampling.turn_stream import Stream, adds_nothing
from lit_rl.text.codec import Codec
from lit_rl.training.clock import Clock
from lit_rl.training.gathering import GlobalRollout, Ledger, gather_rollouts, without_flat_groups
from lit_rl.training.lightning_habits import progress_of
from lit_rl.training.needs import batches_of
from lit_rl.training.room import SAMPLED_PER_TRAINED, Room
from lit_rl.training.stuck import save_and_exit
from lit_rl.types import Batch, Completions, Prompts, Rollout, Rows

EVALUATION_STREAM = 2**32  # Evaluation draws the same random numbers at every step, and none of training's.
CALLS_PER_ATTEMPT = 2**16  # keeps the seeds of dynamic sampling's attempts apart
Seed = Sequence[int]


class Owner(Protocol):
    """What a source reads of its module. It reads at each use, since a callback may change a setting."""

    source: "RolloutSource"
    policy: Policy
    codec: Codec
    reward: WeightedSum
    sampling: Sampling
    eval_sampling: Sampling
    group_size: int
    eval_samples: int
    seed: int
    earlier_fits: int
    micro_batch_size: int | None
    micro_batch_tokens: int | None
    cuda_graphs: bool
    importance_cap: float
    clock: Clock
    room: Room

    @property
    def trainer(self) -> Trainer: ...
    @property
    def global_step(self) -> int: ...
    def micro_batches(self, rows: Rows) -> list[Any]: ...
    def sample(
        self, prompts: Prompts, sampling: Sampling, seeds: Sequence[Seed], guide: Guide | None
    ) -> Completions: ...


class RolloutSource:
    """Holds the sampler, the rules of an episode, and the ledger of what a step has sampled."""

    def __init__(self, owner: Owner, rules: Rules) -> None:
        self.owner, self.rules, self.ledger = owner, rules, Ledger()
        self._sampler: Sampler | None = None
        self._sizes: tuple[int | None, ...] = ()  # what it was made with, before it may have lowered them

    def gather(self, batch: Batch, roll: Callable[[Prompts], Rollout], tries: int, with_kl: bool) -> GlobalRollout:
        """A step's episodes from all ranks. Each rank calls `roll`, which is the module's `rollout`, on its prompts.

        Dynamic sampling then takes up to `tries` more batches, to replace groups whose rewards are all equal.
        """
        trainer, step = self.owner.trainer, self.owner.global_step

        def attempt(number: int) -> GlobalRollout:
            rows = batches_of(trainer).spare_batch(step, number - 1).to(self.owner.policy.device) if number else batch
            self.ledger.calls = number * CALLS_PER_ATTEMPT
            own = partial(roll, rows.prompts) if rows.prompts else lambda: None
            return gather_rollouts(trainer, lambda: self.ledger.collect(own, with_kl))

        first = attempt(0)
        return without_flat_groups(first, map(attempt, range(1, tries + 1)), self.owner.group_size) if tries else first

    def for_training(self, prompts: Prompts, states: bool, entropy: bool = False) -> Rollout:
        """A group of scored episodes for each prompt, with their hidden `states` and their `entropy` if asked."""
        return self.play(
            prompts, self.owner.sampling, self.owner.group_size, self._next_seed(), states, entropy=entropy
        )

    def for_evaluation(self, prompts: Prompts, states: bool = False) -> Rollout:
        owner = self.owner
        rollout = self.play(prompts, owner.eval_sampling, owner.eval_samples, (owner.seed, EVALUATION_STREAM), states)
        return without_partial_totals(rollout)

    def play(
        self,
        prompts: Prompts,
        sampling: Sampling,
        count: int,
        seed: Seed,
        states: bool = False,
        scored: bool = True,
        entropy: bool = False,
    ) -> Rollout:
        collector = self.collector(self.owner.clock, self.owner.global_step, scored)
        with self.sampler.session(turns=self.rules.interactive, states=states, entropy=entropy):
            return collector.collect(prompts, sampling, count, seed)

    def collector(self, clock: Clock, step: int, scored: bool = True) -> Collector:
        """It samples through the module's `sample` hook, which by default comes back to `sampler`."""
        owner = self.owner
        hook: Callable[..., Completions] = owner.sample
        reward = self.reward(step) if scored else WeightedSum(None)
        if reward:
            self.rules.check_whole()
        common = owner.codec, lambda *turn: hook(*turn, None), reward, clock
        if not self.rules.interactive:
            return Collector(*common)

        from lit_rl.rollouts.player import Player

        def stream(size: int, sampling: Sampling) -> Stream | None:
            return self.sampler.stream(size, sampling) if adds_nothing(hook) else None

        player, context = Player, owner.policy.context
        if self.rules.agent:
            from lit_rl.rollouts.agents.player import AgentPlayer

            # Past the switch, longrope would read a sequence in another way than it was sampled.
            player, context = AgentPlayer, owner.policy.rope_switch or context
        return player(*common, self.rules, context, stream, partial(save_and_exit, owner))

    def reward(self, step: int) -> WeightedSum:
        """The module's reward, on the policy's device, and told how far training has come."""
        reward = copy.copy(self.owner.reward)
        reward.to(self.owner.policy.device)
        reward.progress = progress_of(self.owner, step)
        return reward

    @property
    def sampler(self) -> Samples:
        return self.built_in

    @property
    def built_in(self) -> Sampler:
        """It is made again when sharding has replaced the policy, or the framing or the limits are new."""
        owner, sampler, limits = self.owner, self._sampler, self.owner.room.limits
        slots = limits.slots or (owner.micro_batch_size and owner.micro_batch_size * SAMPLED_PER_TRAINED)
        sizes = slots, limits.prefill_tokens, limits.prepared_bytes
        if (
            not sampler
            or sampler.policy is not owner.policy
            or sampler.codec is not owner.codec
            or sizes != self._sizes
        ):
            sampler = self._sampler = Sampler(owner.policy, owner.codec, slots, owner.cuda_graphs, *sizes[1:])
            self._sizes = sizes
        return sampler

    def seed(self, step: int, call: int) -> Seed:
        return self.owner.seed + self.owner.earlier_fits, step, call

    def _next_seed(self) -> Seed:
        self.ledger.calls += 1  # A subclass that calls `rollout` again within a step gets new samples.
        return self.seed(self.owner.global_step, self.ledger.calls)

    def states_fit(self, rows: int, sampling: Sampling) -> bool:
        """Whether to keep a rollout's hidden states, rather than compute them again for each micro-batch.

        A gradient pass holds at least one state per token in each layer, so up to that size they add nothing to
        what a micro-batch needs anyway.
        """
        if self.rules.agent:  # Nothing but the context bounds each of its sequences.
            return False
        layers = getattr(self.owner.policy.core.config.get_text_config(decoder=True), "num_hidden_layers", 1)
        tokens = rows * self.rules.most_actions(sampling.max_new_tokens)
        limits = (rows, self.owner.micro_batch_size), (tokens, self.owner.micro_batch_tokens)
        return self.owner.room.limits.states and all(limit is None or size <= limit * layers for size, limit in limits)
