"""Fills in the verdicts that a whole group lacks, for the algorithms whose baseline spans the batch."""

from dataclasses import replace

from torch import Tensor

from lit_rl.rewards.verdicts import filled, total
from lit_rl.training.gathering import GlobalRollout
from lit_rl.types import Rollout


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
