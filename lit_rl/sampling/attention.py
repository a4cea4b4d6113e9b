"""Attention that writes into the sampler's cache and reads from it, in memory that is linear in the length.

transformers calls it in place of its usual attention, and hands it the rule of each layer's mask instead of building
the mask. Where a mask or the scores must be held, queries attend a block at a time.
"""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from lit_rl.sampling.footprint import SCORES, queries_at_once

ATTENTION = "lit_rl_slots"

# (row, head, query's position, key's position) -> whether the query sees the key
Rule = Callable[[Tensor, int, Tensor, Tensor], Tensor]


class Pass(Protocol):
    """What the layers share in one pass through the model."""

    positions: Tensor  # `[n, t]`: where the new tokens are written
    empty: bool  # whether the rows held nothing before
    usual: str  # the attention that the model was loaded with

    def horizons(self, sliding: bool) -> Tensor | None:
        """`[n, t]`: the last position that each new token sees in such a layer, if some look ahead within a picture."""

    def write(self, new: Tensor) -> Tensor: ...


class _Mask:
    """Stands in for the mask of one kind of layer, such as those with a sliding window, during one pass."""

    def __init__(self, mask_function: Rule, local_size: int | None = None, **_: Any) -> None:
        self.rule, self.sliding = mask_function, bool(local_size)
        self.built: dict[int, Tensor] = {}

    def whole(self, current: Pass, keys: Tensor, repeats: int) -> Tensor:
        """A mask that is small enough to be kept for the other layers."""
        if repeats not in self.built:
            self.built[repeats] = self.block(current, keys, repeats, slice(0, None), slice(None))
        return self.built[repeats]

    def block(self, current: Pass, keys: Tensor, repeats: int, which: slice, part: slice) -> Tensor:
        """`[n, 1, repeats × t, span]`, to be added, for a `part` of the new tokens in some rows."""
        positions, first = current.positions[which, part], which.start
        (n, length), span = positions.shape, keys.shape[2]
        rows, places = torch.arange(first, first + n, device=keys.device), torch.arange(span, device=keys.device)
        seen = self.rule(rows[:, None, None, None], 0, positions[:, None, :, None], places)
        if (horizons := current.horizons(self.sliding)) is not None:
            seen = seen | ((places > positions[:, None, :, None]) & (places <= horizons[which, None, part, None]))
        mask = keys.new_full((n, repeats, length, span), torch.finfo(keys.dtype).min).masked_fill_(seen, 0)
        return mask.view(n, 1, -1, span)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Mask, slot_pass: Pass, **extra: Any
) -> tuple[Tensor, None]:
    query, key, scale = query.to(value.dtype), key.to(value.dtype), extra.get("scaling")
    keys, values = slot_pass.write(key), slot_pass.write(value)
    n, heads, length, width = query.shape
    # PyTorch's kernels have neither capped scores nor sinks, so the family's own formula does that work.
    own = slot_pass.usual != "sdpa" and (extra.get("softcap") is not None or extra.get("s_aux") is not None)
    fused = not own and _has_fused_kernel(query, value)
    causal = attention_mask.rule is causal_mask_function and slot_pass.horizons(attention_mask.sliding) is None
    if fused and slot_pass.empty and causal:
        return _causal(query, key, value, scale).transpose(1, 2).contiguous(), None

    def attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        if own:
            formula = vars(inspect.getmodule(module))["eager_attention_forward"]
            return formula(module, query, keys, values, mask, **extra)[0]
        # The query heads that share a key head become further queries of that head, so no key is repeated.
        folded = query.reshape(len(query), keys.shape[1], -1, width)
        output = F.scaled_dot_product_attention(folded, keys, values, mask, scale=scale)
        return output.reshape(*query.shape[:3], -1).transpose(1, 2)

    repeats, span = 1 if own else heads // key.shape[1], keys.shape[2]
    each = span * (repeats if fused else heads)
    columns = min(length, queries_at_once(each, key.shape[1] * width))
    copies = 0 if fused else 2 * heads * width * span  # Without a fused kernel, keys and values are copied.
    count = max(1, SCORES // (columns * each + copies))
    if count >= n and columns == length:
        return attend(query, keys, values, attention_mask.whole(slot_pass, keys, repeats)).contiguous(), None
    output = value.new_empty(n, length, heads, value.shape[3])
    for first in range(0, n, count):
        for start in range(0, length, columns):
            rows, part = slice(first, first + count), slice(start, start + columns)
            mask = attention_mask.block(slot_pass, keys, repeats, rows, part)
            output[rows, part] = attend(query[rows, :, part], keys[rows], values[rows], mask)
            del mask  # before the next is made
    return output, None


def _has_fused_kernel(query: Tensor, value: Tensor) -> bool:
    """Whether PyTorch surely has a kernel for these that does not hold every score."""
    if query.is_cuda:  # The memory-efficient kernel, which takes masks and fp32 too.
        return query.dtype != torch.float64 and query.shape[3] % 8 == 0 and value.shape[3] % 8 == 0
    return query.is_cpu and query.shape[3] == value.shape[3]


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Attention among the tokens of one pass, which needs no mask."""
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and not query.is_cpu:
        # Of CUDA's fused kernels only flash takes `enable_gqa`, and not in fp32, on wide heads or on older GPUs.
        key, value, repeats = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1), 1
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=repeats > 1)


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, _Mask)
