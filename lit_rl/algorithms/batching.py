"""Divides a batch where another forward pass costs less than the padding that it saves."""

import torch
from torch import Tensor

from lit_rl.types import Rows

# What a pass costs beyond its tokens, in tokens: on a CPU moving the weights, on an accelerator launching kernels.
CPU_PASS, ACCELERATOR_PASS = 128, 8192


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
