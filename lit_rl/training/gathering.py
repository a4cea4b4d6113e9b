"""Joins the ranks' rollouts into one, and mends what only the whole shows: flat groups and missing verdicts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count

import torch
from lightning import Trainer
from torch import Tensor

from lit_rl.errors import require
from lit_rl.rewards.verdicts import filled, total
from lit_rl.runs.ranks import gather
from lit_rl.training.metrics import flat_groups, samples_of
from lit_rl.types import Rollout, Sample


@dataclass
class GlobalRollout:
    """The rollout of all ranks, and this rank's part of it.

    Args:
        whole: Every rank's rows, without hidden states. None if a subclass has filtered them all out.
        local: This rank's rows, in the same order. A short last batch may leave it without any.
        is_local: `[N]`: which rows of `whole` those are.
        samples: All that was sampled, including what is not trained on.
        metrics: What the source has to report, such as the lag.
    """

    whole: Rollout | None
    local: Rollout | None
    is_local: Tensor
    samples: list[Sample]
    metrics: dict[str, float] = field(default_factory=dict)

    def join(self, other: "GlobalRollout") -> "GlobalRollout":
        whole, local = _joined([self.whole, other.whole]), _joined([self.local, other.local])
        return GlobalRollout(whole, local, torch.cat([self.is_local, other.is_local]), self.samples + other.samples)

    def select(self, chosen: Tensor) -> "GlobalRollout":
        """Only the rows of `whole` where `chosen` is true."""
        whole = self.whole and self.whole.select(chosen).trimmed()
        local = self.local and self.local.select(chosen[self.is_local])
        return GlobalRollout(whole, local.trimmed() if local else None, self.is_local[chosen], self.samples)


class Ledger:
    """Counts the calls of `rollout`, and remembers their samples, since a subclass may filter what they return."""

    def __init__(self) -> None:
        self.calls = 0
        self._samples: dict[int, Sample] | None = None  # by serial number, while a step is collecting
        self._serials = count()

    def enter(self, rollout: Rollout, with_kl: bool) -> Rollout:
        """Note a rollout as it was sampled. Its rows get serial numbers, which stay with them through `select`."""
        serials = [next(self._serials) for _ in range(len(rollout))]
        if self._samples is not None:
            self._samples |= zip(serials, samples_of(rollout, with_kl), strict=True)
        return replace(rollout, extras=rollout.extras | {"serial": torch.tensor(serials, device=rollout.mask.device)})

    def collect(self, roll: Callable[[], Rollout | None], with_kl: bool) -> tuple[Rollout | None, list[Sample]]:
        """What `roll` returns, and all that it sampled. Rows that it returns count with any rewards that it changed."""
        self._samples = samples = dict[int, Sample]()
        try:
            rollout = roll()
        finally:
            self._samples = None
        if not rollout:
            return None, list(samples.values())
        if "serial" not in rollout.extras:
            return rollout, samples_of(rollout, with_kl)
        samples |= zip(rollout.extras["serial"].tolist(), samples_of(rollout, with_kl), strict=True)
        return rollout, list(samples.values())


def gather_rollouts(trainer: Trainer, roll: Callable[[], tuple[Rollout | None, list[Sample]]]) -> GlobalRollout:
    """Run `roll` on every rank. Hidden states are large, and stay where they are."""
    local: Rollout | None = None

    def shared_part() -> tuple[Rollout | None, list[Sample]]:
        nonlocal local
        rollout, samples = roll()
        if rollout is None:
            return None, samples
        local = replace(rollout, hidden=None)
        small = replace(local, ref_hidden=None)
        return small.to("cpu") if trainer.world_size > 1 else small, samples

    parts, samples = zip(*gather(trainer, shared_part), strict=True)
    device, whole = trainer.strategy.root_device, _joined(list(parts))
    owners = torch.tensor([rank for rank, part in enumerate(parts) for _ in range(len(part or ()))], device=device)
    everything = [sample for part in samples for sample in part]
    return GlobalRollout(whole and whole.to(device), local, owners == trainer.global_rank, everything)


def without_flat_groups(first: GlobalRollout, further: Iterator[GlobalRollout], group_size: int) -> GlobalRollout:
    """As many groups as `first` sampled, with flat ones replaced from `further` for as long as that lasts.

    This is DAPO's dynamic sampling (arXiv:2503.14476). Every rank sees all the rewards, and so chooses alike.
    """
    wanted, pool = len(first.samples) // group_size, first
    while int((~_flat(pool, group_size)).sum()) < wanted and (more := next(further, None)):
        pool = pool.join(more)
    flat = _flat(pool, group_size)
    chosen = torch.zeros_like(flat)
    chosen[flat.argsort(stable=True)[:wanted]] = True
    return pool if chosen.all() else pool.select(chosen.repeat_interleave(group_size))


def _flat(pool: GlobalRollout, group_size: int) -> Tensor:
    if pool.whole is None:
        return torch.zeros(0, dtype=torch.bool)
    require(len(pool.whole) % group_size == 0, "With dynamic_sampling, `rollout` must keep or drop whole groups.")
    return flat_groups(pool.whole.rewards, pool.whole.scored, group_size)


def _joined(parts: list[Rollout | None]) -> Rollout | None:
    found = [part for part in parts if part is not None]
    return found[0].join(*found[1:]) if found else None


def with_batch_verdicts(rollouts: GlobalRollout) -> GlobalRollout:
    """A part that scored none of a group counts there as its mean over all ranks. The samples keep their totals."""
    whole, local = rollouts.whole, rollouts.local
    if whole is None or not whole.verdicts:
        return rollouts
    pairs = zip(whole.verdicts, filled(whole.verdicts), strict=True)
    shift = whole.rewards.new_tensor([(total(after) or 0.0) - (total(before) or 0.0) for before, after in pairs])
    return replace(rollouts, whole=_shifted(whole, shift), local=local and _shifted(local, shift[rollouts.is_local]))


def _shifted(rollout: Rollout, shift: Tensor) -> Rollout:
    prefixes = {name: x + shift[:, None] for name, x in rollout.extras.items() if name == "prefix_scores"}
    return replace(rollout, rewards=rollout.rewards + shift, extras=rollout.extras | prefixes)
