"""A model's state while it generates, one token at a time."""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from lit_rl.types import Rows, Sequences

if TYPE_CHECKING:
    from lit_rl.models.policy import Policy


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

    `hidden` `[n, d]` is the state that each row's next token is chosen from.
    """

    hidden: Tensor

    def __init__(self, policy: "Policy", prompts: Rows) -> None:
        self.policy = policy
        self.ids, self.mask = prompts.prompt_ids, prompts.prompt_mask
        self.tokens = self.ids[:, :0]
        self._recompute()

    def append(self, tokens: Tensor) -> None:
        """Feed each row its next token."""
        self.tokens = torch.cat([self.tokens, tokens[:, None]], 1)
        self._recompute()

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows only."""
        self.ids, self.mask, self.tokens = self.ids[rows], self.mask[rows], self.tokens[rows]

    def _recompute(self) -> None:
        ids = F.pad(self.tokens, (0, 1))
        every = torch.ones_like(ids, dtype=torch.bool)
        rows = Sequences(prompt_ids=self.ids, prompt_mask=self.mask, completion_ids=ids, mask=every)
        hidden = self.policy(rows) if self.policy.has_encoder else self.policy.separate_rows(rows)
        self.hidden = hidden.view(*ids.shape, -1)[:, -1]


class CausalDecoding(Decoding):
    def __init__(self, policy: "Policy", prompts: Rows) -> None:
        self.policy = policy
        ids, mask, owner = prompts.distinct_prompts()
        hidden, self.cache = policy.extend(ids, mask, None)
        self.hidden, self.mask = hidden[owner, -1], mask
        self.keep(owner)
        _make_room(self.cache)

    def append(self, tokens: Tensor) -> None:
        self.mask = F.pad(self.mask, (0, 1), value=True)
        hidden, self.cache = self.policy.extend(tokens[:, None], self.mask, self.cache)
        self.hidden = hidden[:, -1]

    def keep(self, rows: Tensor) -> None:
        self.mask = self.mask[rows]
        self.cache.reorder_cache(rows)


class EncoderDecoding(Decoding):
    def __init__(self, policy: "Policy", prompts: Rows) -> None:
        self.policy = policy
        self.cache: Any = None
        self.states, self.mask, owner = policy.encode(prompts)
        self._feed(owner.new_tensor(policy.decoder_prefix).expand(len(self.states), -1))
        self.hidden = self.hidden[owner]
        self.keep(owner)
        _make_room(self.cache)

    def append(self, tokens: Tensor) -> None:
        self._feed(tokens[:, None])

    def keep(self, rows: Tensor) -> None:
        self.states, self.mask = self.states[rows], self.mask[rows]
        self.cache.reorder_cache(rows)

    def _feed(self, ids: Tensor) -> None:
        options = {str(self.policy.cache_argument): self.cache, "use_cache": True}
        hidden, self.cache = self.policy.decode(ids, self.states, self.mask, **options)
        self.hidden = hidden[:, -1]


def start_decoding(policy: "Policy", prompts: Rows, cached: bool) -> Decoding:
    kind = Decoding if not cached else EncoderDecoding if policy.has_encoder else CausalDecoding
    return kind(policy, prompts)
