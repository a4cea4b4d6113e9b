"""A model's state while it generates, one token at a time: with its own cache, or with none.

These serve the models that cannot use `slot_decoding`. They take one batch from its prompts to its end.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from lit_rl.models.policy import Policy
from lit_rl.sampling.footprint import batches
from lit_rl.sampling.prefill import caches_pictures, extend_in_pieces, piece_width
from lit_rl.types import Rows, Sequences


class _RoomyLayer(DynamicLayer):
    """A cache layer that writes new tokens into spare room, instead of copying itself for each one."""

    ROOM = 64

    def __init__(self, layer: DynamicLayer) -> None:
        self.__dict__.update(vars(layer))
        self._store: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        start: int = self.keys.shape[-2]
        end = start + key_states.shape[-2]
        if not self._store or end > self._store[0].shape[-2]:
            self._store = [F.pad(x, (0, 0, 0, end - start + self.ROOM)) for x in (self.keys, self.values)]
        self._store[0][..., start:end, :] = key_states
        self._store[1][..., start:end, :] = value_states
        self.keys: Tensor = self._store[0][..., :end, :]
        self.values: Tensor = self._store[1][..., :end, :]
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        self._store = []


def _make_room(cache: Any) -> None:
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
    for i, layer in enumerate(layers):
        if type(layer) is DynamicLayer and layer.is_initialized:
            layers[i] = _RoomyLayer(layer)


class Decoding:
    """Decoding without a cache: slow, and right for any model.

    `rows` `[n]` are the rows being decoded, and `hidden` `[n, d]` the states that their next tokens are chosen from.
    """

    hidden: Tensor
    # Rows that have ended are dropped once only this share goes on. Dropping them copies a cache.
    DROP_AT = 1.0

    def __init__(self, policy: Policy, prompts: Rows, rows: Tensor, prefill_tokens: int) -> None:
        self.policy, self.rows, self.prefill_tokens = policy, rows, prefill_tokens
        self._start(prompts.select(rows).trimmed())

    def advance(self, tokens: Tensor, live: Tensor) -> bool:
        """Feed each row that is `live` its next token. Returns whether any row is left."""
        kept = live.nonzero()[:, 0]
        if len(kept) == 0:
            return False
        if len(kept) <= len(live) * self.DROP_AT:
            self.rows, tokens, live = self.rows[kept], tokens[kept], live[kept]
            self._keep(kept)
        self._append(tokens[:, None], live[:, None])
        return True

    def _start(self, prompts: Rows) -> None:
        self.ids, self.mask = prompts.prompt_ids, prompts.prompt_mask
        self.tokens = self.ids[:, :0]
        self._append(self.tokens, self.mask[:, :0])

    def _append(self, tokens: Tensor, live: Tensor) -> None:
        self.tokens = torch.cat([self.tokens, tokens], 1)
        ids = F.pad(self.tokens, (0, 1))
        every = torch.ones_like(ids, dtype=torch.bool)
        rows = Sequences(prompt_ids=self.ids, prompt_mask=self.mask, completion_ids=ids, mask=every)
        hidden = self.policy(rows) if self.policy.has_encoder else self.policy.separate_rows(rows)
        self.hidden = hidden.view(*ids.shape, -1)[:, -1]

    def _keep(self, rows: Tensor) -> None:
        self.ids, self.mask, self.tokens = self.ids[rows], self.mask[rows], self.tokens[rows]


class CausalDecoding(Decoding):
    DROP_AT = 7 / 8

    def _start(self, prompts: Rows) -> None:
        ids, mask, owner = prompts.distinct_prompts()
        width = piece_width(self.policy, len(ids), ids.shape[1], self.prefill_tokens)
        hidden, self.cache, self.shifts = extend_in_pieces(self.policy, ids, mask, width)
        self.hidden, self.mask = hidden[owner], mask
        self._keep(owner)
        _make_room(self.cache)

    def _append(self, tokens: Tensor, live: Tensor) -> None:
        self.mask = torch.cat([self.mask, live], 1)  # A row that has ended may have no position left.
        hidden, self.cache = self.policy.extend(tokens, self.mask, self.cache, shifts=self.shifts)
        self.hidden = hidden[:, -1]

    def _keep(self, rows: Tensor) -> None:
        self.mask, self.shifts = self.mask[rows], None if self.shifts is None else self.shifts[rows]
        self.cache.reorder_cache(rows)


class EncoderDecoding(Decoding):
    DROP_AT = 7 / 8

    def _start(self, prompts: Rows) -> None:
        self.cache: Any = None
        self.states, self.mask, owner = self._encode(prompts)
        prefix = owner.new_tensor(self.policy.decoder_prefix).expand(len(self.states), -1)
        self._append(prefix, torch.ones_like(prefix))
        self.hidden = self.hidden[owner]
        self._keep(owner)
        _make_room(self.cache)

    def _encode(self, prompts: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """As `Policy.encode`, a few prompts at a time. An encoder looks both ways, so it must see each one whole."""
        ids, mask, owner = prompts.distinct_prompts()
        distinct, states, masks = Rows(prompt_ids=ids, prompt_mask=mask), [], []
        for part in batches(mask.sum(1).tolist(), self.prefill_tokens):
            encoded, real, _ = self.policy.encode(distinct.select(part))
            states.append(F.pad(encoded, (0, 0, 0, ids.shape[1] - real.shape[1])))
            masks.append(F.pad(real, (0, ids.shape[1] - real.shape[1])))
        return torch.cat(states), torch.cat(masks), owner

    def _append(self, tokens: Tensor, live: Tensor) -> None:
        options = {str(self.policy.cache_argument): self.cache, "use_cache": True}
        hidden, self.cache = self.policy.decode(tokens, self.states, self.mask, **options)
        self.hidden = hidden[:, -1]

    def _keep(self, rows: Tensor) -> None:
        self.states, self.mask = self.states[rows], self.mask[rows]
        self.cache.reorder_cache(rows)


def start_decoding(policy: Policy, prompts: Rows, rows: Tensor, prefill_tokens: int) -> Decoding:
    cached = EncoderDecoding if policy.has_encoder else CausalDecoding
    safe = policy.shortcuts.cached_decoding and (not policy.has_pictures(prompts.prompt_ids) or caches_pictures(policy))
    return (cached if safe else Decoding)(policy, prompts, rows, prefill_tokens)
