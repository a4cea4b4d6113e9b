"""Prompts on their way into slots. Each is computed once for its group, and a beginning that all share once for all."""

from collections import deque

import torch
from torch import Tensor

from lit_rl.models.language_model import LanguageModel
from lit_rl.models.network import align_left
from lit_rl.sampling.footprint import batches
from lit_rl.sampling.slots import Slots
from lit_rl.types import FIRST_PICTURE_ID, Rows

# A shared beginning takes a pass of its own, and what follows it needs a mask. So it must spare at least this many
# tokens, and be at least this share of the longest prompt. On an accelerator, even a short pass takes its launches.
CPU_LEAST_SPARED, ACCELERATOR_LEAST_SPARED, LEAST_SHARE = 64, 1024, 1 / 8


class PromptQueue:
    """Computes the distinct prompts of at most `size` rows at a time, in passes of at most so many `tokens`."""

    def __init__(self, model: LanguageModel, prompts: Rows, size: int, tokens: int) -> None:
        self.model, self.tokens = model, tokens
        self.waiting: deque[tuple[Tensor, Tensor, list[int]]] = deque()
        for piece in prompts.split(size):
            ids, mask, owner = piece.distinct_prompts()
            owners = owner.tolist()
            for part in batches(mask.sum(1).tolist(), tokens):
                places = [i - part.start for i in owners if part.start <= i < part.stop]
                self.waiting.append((*align_left(ids[part], mask[part]), places))
        ids, mask = align_left(*prompts.distinct_prompts()[:2])
        self.shared, self.beginning = shared_length(ids, mask, model.rope_switch), None
        if self.shared:
            self.beginning = Slots(model, 1)
            self.beginning.feed(ids[:1, : self.shared], mask[:1, : self.shared], tokens)

    def pop(self) -> tuple[Slots, Tensor, list[int]]:
        """The next prompts' cache, the state after each, and which of them each of the next rows has."""
        ids, mask, places = self.waiting.popleft()
        source = Slots(self.model, len(ids))
        if self.beginning:
            every = torch.arange(len(ids), device=ids.device)
            source.reserve(ids.shape[1])
            source.copy(every, self.beginning, torch.zeros_like(every))
            self.beginning = self.beginning if self.waiting else None
        return source, source.feed(ids[:, self.shared :], mask[:, self.shared :], self.tokens), places


def shared_length(ids: Tensor, mask: Tensor, rope_switch: int | None) -> int:
    """How many tokens to compute once for all these prompts, which are padded on the right. Each keeps its last."""
    count, longest = ids.shape
    if count == 1 or (rope_switch is not None and longest > rope_switch):  # Longrope goes by a row's whole length.
        return 0
    length = int(((ids == ids[0])[:, :-1] & mask[:, 1:]).all(0).cumprod(0).sum())
    before, following = ids[0, :length], ids[:, length]
    pictures = following[following >= FIRST_PICTURE_ID]
    # A picture may come in tiles, and pictures that touch may see each other. Neither can be cut.
    if length and len(pictures) and (before[-1] >= FIRST_PICTURE_ID or torch.isin(pictures, before).any()):
        length = int((before < FIRST_PICTURE_ID).cumprod(0).sum())
    least = CPU_LEAST_SPARED if ids.is_cpu else ACCELERATOR_LEAST_SPARED
    return length if (count - 1) * length >= least and length >= LEAST_SHARE * longest else 0
