"""A cache of fixed shape.

Each row has a slot, in which a token's place is its position. So rows of any lengths are fed together, a row can be
continued later, and a slot can pass to another row. The model runs without a cache of its own: its attention is
replaced by one that uses this cache.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_rl.internals import attention_of, using_attention
from lit_rl.models.language_model import LanguageModel
from lit_rl.models.network import align_left
from lit_rl.models.policy import Policy
from lit_rl.sampling.attention import ATTENTION
from lit_rl.sampling.footprint import ACCELERATOR_GRAIN, CPU_GRAIN, PREFILL_TOKENS, batches, round_up
from lit_rl.types import Sequences

if TYPE_CHECKING:  # A run on text does not import it.
    from lit_rl.models.vision import Shown


class Slots:
    """The keys and values of `count` rows. Whatever lies past a row's length is junk that nothing attends to.

    `stores` holds `[count, heads, positions, width]` tensors: the ids, then keys and values in the order of their use.
    """

    def __init__(self, model: LanguageModel, count: int) -> None:
        self.model, self.usual = model, attention_of(model.text_config)
        self.lengths = torch.zeros(count, dtype=torch.long, device=model.device)
        # With M-RoPE a picture takes fewer positions than places. This is what that adds to a row's next position.
        self.shifts = torch.zeros_like(self.lengths) if model.sight else None
        self.stores: list[Tensor] = []
        # The positions that attention looks at, that there is room for, and that a row is expected to need at most.
        self.span = self.capacity = self.most = 0

    @property
    def contents(self) -> list[Tensor]:
        """All that has an entry for each slot."""
        return [self.lengths, *self.stores] if self.shifts is None else [self.lengths, self.shifts, *self.stores]

    def reserve(self, length: int) -> None:
        """Get ready for rows of up to this many tokens. The place after them takes the junk."""
        grain = CPU_GRAIN if self.lengths.is_cpu else ACCELERATOR_GRAIN
        self.span = round_up(length + 1, grain)
        if self.span > self.capacity:
            self.capacity = max(self.span, min(2 * self.span, round_up(self.most, grain)))
            for i, store in enumerate(self.stores):
                self.stores[i] = F.pad(store, (0, 0, 0, self.capacity - store.shape[2]))

    def attending(self) -> AbstractContextManager[None]:
        """Must surround `step`. It is no part of it, because torch 2.11 cannot compile a change to a config."""
        return using_attention(self.model.text_config, ATTENTION)

    def feed(self, ids: Tensor, mask: Tensor, tokens: int = PREFILL_TOKENS, first: int = 0) -> Tensor:
        """Append `ids` `[n, t]`, padded on the right, to the rows from `first` on. Returns the state after each.

        A pass takes at most so many `tokens`: several short rows, or a piece of a long one.
        """
        counts = mask.sum(1)
        ends, sizes, states = self.lengths[first : first + len(ids)] + counts, counts.tolist(), []
        self.reserve(int(ends.max()))
        shown = self._shown(ids, mask, slice(first, first + len(ids)))
        for rows in batches(sizes, tokens):
            width, end = max(sizes[rows]), 0
            while (start := end) < width:
                end = min(start + tokens, width)
                if shown and shown.both_ways:  # A picture's first tokens need its last, so it stays in one piece.
                    end += int(shown.ahead[rows, end - 1].max())
                piece, slots = (rows, slice(start, end)), slice(first + rows.start, first + rows.stop)
                part = shown and shown[rows, [*range(start, end), -1]]
                state = self._feed_piece(ids[piece], mask[piece], slots, ends[rows], part)
            states.append(state)
        self.reserve(int(ends.max()))
        return torch.cat(states)

    def _shown(self, ids: Tensor, mask: Tensor, rows: slice) -> "Shown | None":
        """For the new tokens and one column of padding, given all that the rows hold. It also sets their `shifts`."""
        if self.shifts is None:
            return None
        held = self.stores[0][rows, 0, : self.span, 0] if self.stores else ids[:, :0]
        real = torch.arange(held.shape[1], device=ids.device) < self.lengths[rows, None]
        shown = self.model.shown(*(F.pad(torch.cat(parts, 1), (0, 1)) for parts in ((held, ids), (real, mask))))
        self.shifts[rows] = shown.shifts[:, -1].to(ids.device) if shown else 0
        return shown and shown[:, held.shape[1] :]

    def _feed_piece(self, ids: Tensor, mask: Tensor, rows: slice, ends: Tensor, shown: "Shown | None") -> Tensor:
        lengths, counts = self.lengths[rows], mask.sum(1)
        if self.model.rope_switch is not None and (lengths + counts < ends).any():
            # Longrope goes by a row's highest position, which padding carries into the earlier pieces.
            ids, mask = F.pad(ids, (0, 1)), F.pad(mask, (0, 1))
        self.reserve(int((lengths + counts).max()))
        places = lengths[:, None] + mask.cumsum(1) - mask.long()  # Padding is written after the last token.
        positions = torch.where(mask, places, ends[:, None] - 1)
        current, pictures = _Pass(self, places, not lengths.any(), rows.start), {}
        if shown := shown and shown[:, : ids.shape[1]]:
            pictures = shown.inputs(positions, own_masks=False)
            if shown.both_ways and shown.ahead.any():
                current.reach = dict.fromkeys(shown.both_ways, places + shown.ahead.to(ids.device))
        with self.attending():
            hidden = self._run(ids, positions, current, pictures)
        lengths += counts
        return hidden[torch.arange(len(ids), device=ids.device), counts - 1]

    def step(self, tokens: Tensor) -> Tensor:
        """The state after one more token in each of the first rows. It counts once the row's length is raised."""
        places = self.lengths[: len(tokens), None]
        positions = places if self.shifts is None else places + self.shifts[: len(tokens), None]
        return self._run(tokens[:, None], positions, _Pass(self, places, empty=False), {})[:, 0]

    def copy(self, slots: Tensor, source: "Slots", rows: Tensor) -> None:
        """Put these `rows` of `source` in these `slots`."""
        self.reserve(source.span - 1)
        self.stores = self.stores or [self.new_store(store) for store in source.stores]
        for ours, theirs in zip(self.stores, source.stores, strict=True):
            ours[slots, :, : source.span] = theirs[rows, :, : source.span]
        self.lengths[slots] = source.lengths[rows]
        if self.shifts is not None and source.shifts is not None:
            self.shifts[slots] = source.shifts[rows]

    def rewind(self, ids: Tensor, most: Tensor, first: int = 0) -> Tensor:
        """Cut the rows from `first` on back to what they have in common with `ids`, and to `most`. Returns lengths."""
        rows = slice(first, first + len(ids))
        held, lengths = self.stores[0][rows, 0, : ids.shape[1], 0], self.lengths[rows]
        common = (held == ids[:, : held.shape[1]]).cumprod(1).sum(1)
        return lengths.copy_(lengths.minimum(common).minimum(most))

    def new_store(self, like: Tensor) -> Tensor:
        return like.new_zeros(len(self.lengths), like.shape[1], self.capacity, like.shape[3])

    def _run(self, ids: Tensor, positions: Tensor, current: "_Pass", pictures: dict[str, Any]) -> Tensor:
        current.write(ids[:, None, :, None])
        # Without any mask, transformers would search the positions for packed rows.
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
        with self.model.autocast():
            return self.model.core.base_model(**inputs | pictures, use_cache=False, slot_pass=current)[0]


def takes_slots(policy: Policy, pictures: bool = False) -> bool:
    """Whether this cache gives the model's own numbers. Only a model that keeps nothing but keys and values can."""
    trial = "the sampler's fixed cache", lambda rows: decoded_in_slots(Slots(policy, len(rows)), rows)
    with_text = policy.shortcuts.only_keys_and_values and policy.passes(*trial)
    return with_text and (not pictures or policy.passes_with_pictures(*trial))


def decoded_in_slots(slots: Slots, rows: Sequences, step: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """The states of `rows`, token by token, for a trial against the plain way."""
    states = [slots.feed(*align_left(rows.prompt_ids, rows.prompt_mask))]
    slots.reserve(rows.prompt_ids.shape[1] + rows.mask.shape[1])
    for tokens in rows.completion_ids.T[:-1]:
        with slots.attending():
            states.append((step or slots.step)(tokens))
        slots.lengths += 1
    return torch.stack(states, 1)[rows.mask]


class _Pass:
    """One pass through the model, for the slots from `first` on."""

    def __init__(self, slots: Slots, positions: Tensor, empty: bool, first: int = 0) -> None:
        self.slots, self.positions, self.empty, self.usual = slots, positions, empty, slots.usual
        self.first, self.end, self.written = first, first + len(positions), 0
        self.rows = torch.arange(first, self.end, device=positions.device)[:, None]
        self.reach: dict[bool, Tensor] = {}

    def horizons(self, sliding: bool) -> Tensor | None:
        return self.reach.get(sliding)

    def write(self, new: Tensor) -> Tensor:
        """Put `new` `[n, heads, t, width]` in the next store, and return what those rows now hold there."""
        stores = self.slots.stores
        if self.written == len(stores):
            stores.append(self.slots.new_store(new))
        store = stores[self.written]
        store[self.rows, :, self.positions] = new.transpose(1, 2)  # In bf16 on a CPU, `scatter_` would copy it all.
        self.written += 1
        return store[self.first : self.end, :, : self.slots.span]
