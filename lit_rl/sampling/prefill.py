"""Long prompts in pieces, for a model that uses its own cache.

transformers builds a mask of every new token against every token, so only a few new tokens are given at a time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_rl.internals import attention_of
from lit_rl.models.policy import Policy
from lit_rl.models.trials import fault
from lit_rl.sampling.footprint import queries_at_once
from lit_rl.types import Sequences


def piece_width(policy: Policy, rows: int, length: int, tokens: int) -> int:
    """How many columns of `[rows, length]` prompts go in one pass: all, if the model cannot continue a prompt."""
    config = policy.text_config
    heads = getattr(config, "num_attention_heads", 1)
    planes = 1 if attention_of(config) == "sdpa" else heads  # a mask alone, or each head's scores
    width = min(max(1, tokens // rows), queries_at_once(rows * planes * length, policy.width // 8))
    # Longrope would turn the first pieces as it turns a short prompt.
    whole = width >= length or (policy.rope_switch is not None and length > policy.rope_switch)
    return length if whole or not policy.passes("long prompts in pieces", lambda x: _trial(policy, x)) else width


def extend_in_pieces(policy: Policy, ids: Tensor, mask: Tensor, width: int) -> tuple[Tensor, Any, Tensor | None]:
    """The state after each of these prompts, which are padded on the left, their cache, and `extend`'s shifts."""
    cache, shown = None, policy.shown(ids, mask)
    width = ids.shape[1] if shown and shown.both_ways else width  # A picture's first tokens need its last.
    for end in reversed(range(ids.shape[1], 0, -width)):
        piece = slice(max(end - width, 0), end)
        hidden, cache = policy.extend(ids[:, piece], mask[:, :end], cache, shown and shown[:, piece])
    return hidden[:, -1], cache, shown.shifts[:, -1:].to(ids.device) if shown else None


def caches_pictures(policy: Policy) -> bool:
    return policy.passes_with_pictures("a cache for sampling", lambda rows: _decoded(policy, rows))


def _trial(policy: Policy, rows: Sequences) -> Tensor:
    """The states of `rows` after prompts in pieces. A lost recurrent state may hardly show there, so it is compared."""
    ids, mask = rows.prompt_ids, rows.prompt_mask
    (_, cache, _), (_, whole, _) = (extend_in_pieces(policy, ids, mask, width) for width in (2, ids.shape[1]))
    for ours, theirs in zip(_recurrent_states(cache), _recurrent_states(whole), strict=True):
        if fault(policy, ours.clone, theirs.clone):
            raise NotImplementedError("its recurrent state does not carry over from one piece to the next")
    return _decoded(policy, rows, 2)


def _decoded(policy: Policy, rows: Sequences, width: int | None = None) -> Tensor:
    mask = rows.prompt_mask
    hidden, cache, shifts = extend_in_pieces(policy, rows.prompt_ids, mask, width or mask.shape[1])
    states = [hidden]
    for column in rows.completion_ids.T[:-1]:
        mask = F.pad(mask, (0, 1), value=True)
        hidden, cache = policy.extend(column[:, None], mask, cache, shifts=shifts)
        states.append(hidden[:, -1])
    return torch.stack(states, 1)[rows.mask]


def _recurrent_states(cache: Any) -> list[Tensor]:
    found: list[Any] = []
    for layer in getattr(cache, "layers", [cache]):
        held = getattr(layer, "recurrent_states", None)
        found += list(held.values()) if isinstance(held, dict) else held if isinstance(held, list) else [held]
    return [state for state in found if isinstance(state, Tensor)]
