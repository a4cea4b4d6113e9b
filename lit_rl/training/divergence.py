"""Passes without gradient over rows that are already there, such as the one that measures KL."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from lit_rl.models.policy import Policy
from lit_rl.objectives import sampled_kl
from lit_rl.sampling import Sampling
from lit_rl.training.clock import Clock
from lit_rl.training.room import Room
from lit_rl.types import Completions, Rollout, Rows, Sequences

ROWS_PER_CALL = 64  # in generate and log_probs, whose lists may be of any length
S = TypeVar("S", bound=Sequences)
Divide = Callable[[Any], list[Any]]  # from rows to their micro-batches, in any order


def in_pieces(rows: S, divide: Divide, compute: Callable[[S], dict[str, Tensor]]) -> dict[str, Tensor]:
    """`compute`'s tensors `[n, t, ...]` for each micro-batch, put together as `[N, T, ...]`."""
    results: dict[str, Tensor] = {}
    places = torch.arange(len(rows), device=rows.mask.device)
    for piece in divide(replace(rows, extras=rows.extras | {"place": places})):
        for name, value in compute(piece).items():
            if name not in results:
                results[name] = value.new_zeros(*rows.mask.shape, *value.shape[2:])
            results[name][piece.extras["place"], : value.shape[1]] = value
    return results


def states_of(policy: Policy, rows: Completions) -> Tensor:
    """`[M, d]`: the states that the actions were chosen from, computed again if the sampler's were not kept."""
    return policy(rows) if rows.hidden is None else rows.hidden[rows.mask]


def sequence_log_probs(policy: Policy, rows: Sequences, divide: Divide) -> Tensor:
    """`[N]`: each row's summed log-prob, at temperature 1."""

    def log_probs(piece: Sequences) -> dict[str, Tensor]:
        return {"log_probs": policy.token_stats(piece, policy(piece)).log_probs}

    found = in_pieces(rows, lambda rows: [x for part in divide(rows) for x in part.split(ROWS_PER_CALL)], log_probs)
    return found["log_probs"].sum(1)


class Compared(Protocol):
    """What `with_kl` reads of an online algorithm."""

    policy: Policy
    reference: Policy | None
    sampling: Sampling
    clock: Clock
    room: Room

    def micro_batches(self, rows: Rows) -> list[Any]: ...
    def reference_states(self, reference: Policy, rows: Rollout) -> Tensor: ...


@torch.no_grad()
def with_kl(rollout: Rollout, module: Compared, estimator: str, keep: bool) -> Rollout:
    """The rollout with the KL at each action, and with what the gradient pass needs of the reference.

    For exact KL that is the reference's hidden states. Unless told to `keep` them, it leaves them to be computed again.
    """
    policy, reference, temperature = module.policy, module.reference, module.sampling.temperature
    if reference is None:
        return rollout

    def compare(rows: Rollout) -> dict[str, Tensor]:
        ref_hidden = module.reference_states(reference, rows)
        if estimator == "exact":
            kl = policy.token_stats(rows, states_of(policy, rows), temperature, (reference.head, ref_hidden)).kl
            return {"kl": kl, "ref_hidden": rows.spread(ref_hidden)} if keep else {"kl": kl}
        ref_log_probs = reference.token_stats(rows, ref_hidden, temperature).log_probs
        return {"kl": sampled_kl(rows.old_log_probs, ref_log_probs, estimator), "ref_log_probs": ref_log_probs}

    with module.clock("reference"):
        compared: dict[str, Any] = module.room.attempt(
            rollout, lambda: in_pieces(rollout, module.micro_batches, compare)
        )
    return replace(rollout, **compared)
