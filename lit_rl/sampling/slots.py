"""A cache of fixed shape, and the attention that writes into it and reads from it.

Each row has a slot, in which a token's place is its position. So rows of any lengths are fed together, a row can be
continued later, and a slot can pass to another row. The model runs without a cache of its own: transformers calls the
attention below in place of its usual one, and hands it the rule of each layer's mask instead of building the mask.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from lit_rl.internals import attention_of, using_attention
from lit_rl.models.language_model import LanguageModel
from lit_rl.models.network import align_left
from lit_rl.models.policy import Policy
from lit_rl.types import Sequences

ATTENTION = "lit_rl_slots"
# Attention looks at a multiple of this many positions. On an accelerator, each new shape has a cost.
CPU_GRAIN, ACCELERATOR_GRAIN = 4, 256

# (row, head, query's position, key's position) -> whether the query sees the key
Rule = Callable[[Tensor, int, Tensor, Tensor], Tensor]


class Slots:
    """The keys and values of `count` rows. Whatever lies past a row's length is junk that nothing attends to.

    `stores` holds `[count, heads, positions, width]` tensors: the ids, then keys and values in the order of their use.
    """

    def __init__(self, model: LanguageModel, count: int) -> None:
        self.model, self.usual = model, attention_of(model.text_config)
        self.lengths = torch.zeros(count, dtype=torch.long, device=model.device)
        self.stores: list[Tensor] = []
        # The positions that attention looks at, that there is room for, and that a row is expected to need at most.
        self.span = self.capacity = self.most = 0

    def reserve(self, length: int) -> None:
        """Get ready for rows of up to this many tokens. The place after them takes the junk."""
        grain = CPU_GRAIN if self.lengths.is_cpu else ACCELERATOR_GRAIN
        self.span = _round_up(length + 1, grain)
        if self.span > self.capacity:
            self.capacity = max(self.span, min(2 * self.span, _round_up(self.most, grain)))
            for i, store in enumerate(self.stores):
                self.stores[i] = F.pad(store, (0, 0, 0, self.capacity - store.shape[2]))

    def attending(self) -> AbstractContextManager[None]:
        """Must surround `step`. It is no part of it, because torch 2.11 cannot compile a change to a config."""
        return using_attention(self.model.text_config, ATTENTION)

    def feed(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Append `ids` `[n, t]`, padded on the right, to the first rows. Returns the state after each row's last."""
        lengths, counts = self.lengths[: len(ids)], mask.sum(1)
        empty = not lengths.any()
        self.reserve(int((lengths + counts).max()))
        positions = lengths[:, None] + mask.cumsum(1) - 1  # Padding repeats the last, and is written after it.
        with self.attending():
            hidden = self._run(ids, positions, positions + ~mask, empty)
        lengths += counts
        return hidden[torch.arange(len(ids), device=ids.device), counts - 1]

    def step(self, tokens: Tensor) -> Tensor:
        """The state after one more token in each of the first rows. It counts once the row's length is raised."""
        positions = self.lengths[: len(tokens), None]
        return self._run(tokens[:, None], positions, positions, empty=False)[:, 0]

    def copy(self, slots: Tensor, source: "Slots", rows: Tensor) -> None:
        """Put these `rows` of `source` in these `slots`."""
        self.reserve(source.span - 1)
        self.stores = self.stores or [self.new_store(store) for store in source.stores]
        for ours, theirs in zip(self.stores, source.stores, strict=True):
            ours[slots, :, : source.span] = theirs[rows, :, : source.span]
        self.lengths[slots] = source.lengths[rows]

    def rewind(self, ids: Tensor, most: Tensor) -> Tensor:
        """Cut each of the first rows back to what it has in common with `ids`, and to `most`. Returns the lengths."""
        held, lengths = self.stores[0][: len(ids), 0, : ids.shape[1], 0], self.lengths[: len(ids)]
        common = (held == ids[:, : held.shape[1]]).cumprod(1).sum(1)
        return lengths.copy_(lengths.minimum(common).minimum(most))

    def new_store(self, like: Tensor) -> Tensor:
        return like.new_zeros(len(self.lengths), like.shape[1], self.capacity, like.shape[3])

    def _run(self, ids: Tensor, positions: Tensor, places: Tensor, empty: bool) -> Tensor:
        current = _Pass(self, places, empty)
        current.write(ids[:, None, :, None])
        # Without any mask, transformers would search the positions for packed rows.
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
        with self.model.autocast():
            return self.model.core.base_model(**inputs, use_cache=False, slot_pass=current)[0]


def takes_slots(policy: Policy) -> bool:
    """Whether this cache gives the model's own numbers. Only a model that keeps nothing but keys and values can."""
    return policy.shortcuts.only_keys_and_values and policy.passes(
        "the sampler's fixed cache", lambda rows: decoded_in_slots(Slots(policy, len(rows)), rows)
    )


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
    """What the layers share in one pass through the model."""

    def __init__(self, slots: Slots, positions: Tensor, empty: bool) -> None:
        self.slots, self.positions, self.empty = slots, positions, empty
        self.rows, self.written = torch.arange(len(positions), device=positions.device)[:, None], 0

    def write(self, new: Tensor) -> Tensor:
        """Put `new` `[n, heads, t, width]` in the next store, and return what those rows now hold there."""
        stores = self.slots.stores
        if self.written == len(stores):
            stores.append(self.slots.new_store(new))
        store = stores[self.written]
        store[self.rows, :, self.positions] = new.transpose(1, 2)  # In bf16 on a CPU, `scatter_` would copy it all.
        self.written += 1
        return store[: new.shape[0], :, : self.slots.span]


class _Mask:
    """Stands in for the mask of one kind of layer, such as those with a sliding window, during one pass."""

    def __init__(self, mask_function: Rule, **_: Any) -> None:
        self.rule = mask_function
        self.built: dict[int, Tensor] = {}

    def additive(self, positions: Tensor, keys: Tensor, repeats: int) -> Tensor:
        """`[n, 1, repeats × t, span]`, for queries at `positions` `[n, t]`."""
        if repeats not in self.built:
            rows, places = (torch.arange(size, device=keys.device) for size in (len(keys), keys.shape[2]))
            seen = self.rule(rows[:, None, None, None], 0, positions.repeat(1, repeats)[:, None, :, None], places)
            self.built[repeats] = keys.new_full(seen.shape, torch.finfo(keys.dtype).min).masked_fill_(seen, 0)
        return self.built[repeats]


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Mask, slot_pass: _Pass, **extra: Any
) -> tuple[Tensor, None]:
    query, key, scale = query.to(value.dtype), key.to(value.dtype), extra.get("scaling")
    keys, values = slot_pass.write(key), slot_pass.write(value)
    if slot_pass.slots.usual != "sdpa" and (extra.get("softcap") is not None or extra.get("s_aux") is not None):
        # PyTorch's kernel has neither capped scores nor sinks, so the family's own formula does the work.
        formula = vars(inspect.getmodule(module))["eager_attention_forward"]
        mask = attention_mask.additive(slot_pass.positions, keys, 1)
        return formula(module, query, keys, values, mask, **extra)[0], None
    n, heads, length, width = query.shape
    repeats = heads // key.shape[1]
    if slot_pass.empty and attention_mask.rule is causal_mask_function:
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=repeats > 1)
    else:
        # The query heads that share a key head become further queries of that head, so no key is repeated.
        folded = query.reshape(n, -1, repeats * length, width)
        mask = attention_mask.additive(slot_pass.positions, keys, repeats)
        output = F.scaled_dot_product_attention(folded, keys, values, mask, scale=scale).reshape(n, heads, length, -1)
    return output.transpose(1, 2).contiguous(), None


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, _Mask)
