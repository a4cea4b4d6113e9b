"""Divides a batch into passes: to fit in memory, and where another pass costs less than the padding it saves."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lit_rl.training.packed_batching import divide_packed
from lit_rl.types import Rows

# What a pass costs beyond its tokens, in tokens: on a CPU moving the weights, on an accelerator launching kernels.
CPU_PASS, ACCELERATOR_PASS = 128, 8192
CPU_TOKENS = 1024  # the default limit on a CPU, where a larger pass takes more memory and is no faster


def micro_batches(
    rows: Rows,
    size: int | None,
    tokens: int | None,
    whole_groups: bool,
    packed: bool = False,
    holds_trunks: Callable[[Rows], bool] = lambda rows: False,
) -> list[Any]:
    """Pieces that together hold every row once, not always in order. They must go through the model in their order.

    Args:
        rows: What to divide.
        size: The most rows in a piece.
        tokens: The most tokens that a piece puts through the model.
        whole_groups: Whether a group must stay in one piece. A group or row that is over a limit is never cut.
        packed: Whether the model packs rows. It then computes no padding, and each distinct beginning once.
        holds_trunks: Whether the model can hold a beginning from one piece to the next.
    """
    if size is None and tokens is None and packed and rows.prompt_ids.is_cpu:
        tokens = CPU_TOKENS
    unit = rows.group_size if whole_groups else 1
    most = max((size or len(rows)) // unit, 1) * unit
    if packed:
        return divide_packed(rows, unit, most // unit, tokens, holds_trunks)
    pieces = []
    for part in by_length(rows):
        if tokens is None:
            pieces += part.split(most)
        else:
            ends = _ends_within(part, most, tokens, unit)
            # Pieces of equal numbers of rows have a lower peak, so they win unless there would be more of them.
            even = _ends_within(part, math.ceil(len(part) / unit / len(ends)) * unit, tokens, unit)
            ends = even if len(even) == len(ends) else ends
            pieces += [part.select(slice(*span)).trimmed() for span in pairwise([0, *ends])]
    return pieces


def _ends_within(rows: Rows, most: int, tokens: int, unit: int) -> list[int]:
    """Where each piece of padded rows ends, if each takes as many as fit."""
    sizes, start, ends = rows.sizes.cpu(), 0, []
    while start < len(rows):
        widths = sizes[start : start + most].cummax(0).values
        start += max(int((widths * torch.arange(1, len(widths) + 1) <= tokens).sum()) // unit, 1) * unit
        ends.append(start)
    return ends


def by_length(rows: Rows) -> list[Rows]:
    """Parts of whole groups, longest first."""
    group = rows.group_size
    prompts, sizes = (x.view(-1, group).amax(1).cpu() for x in (rows.prompt_mask.sum(1), rows.sizes))
    replies = (rows.sizes - rows.prompt_mask.sum(1)).view(-1, group).amax(1).cpu() * group
    order = sizes.argsort(descending=True, stable=True)
    # A group's prompt and replies are padded apart. A single row is padded as a whole.
    widths = torch.stack([prompts, replies], 1) if group > 1 else sizes[:, None]
    counts = _divide(widths[order], CPU_PASS if rows.prompt_ids.is_cpu else ACCELERATOR_PASS)
    members = (order[:, None] * group + torch.arange(group)).to(rows.prompt_ids.device)
    return [rows.select(part.flatten()) for part in members.split(counts)]


def _divide(widths: Tensor, overhead: int) -> list[int]:
    """How many groups each part has: cut at the best place, for as long as a cut pays."""
    count = torch.arange(1, len(widths) + 1)
    before, after = (x.cummax(0).values.sum(1) * count for x in (widths, widths.flip(0)))
    divided = before[:-1] + after.flip(0)[1:] + overhead
    if len(divided) == 0 or divided.min() >= before[-1]:
        return [len(widths)]
    cut = int(divided.argmin()) + 1
    return _divide(widths[:cut], overhead) + _divide(widths[cut:], overhead)
