"""Finds out which fast paths are safe for a model by comparing each with the plain way on a few tokens.

So a family that is new to transformers gets the fast paths that it passes, and the plain ones otherwise.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_rl.internals import CONVOLUTION, DELTA_RULE, has_recurrent_state
from lit_rl.models.language_model import LanguageModel
from lit_rl.models.trials import exact_arithmetic, fault
from lit_rl.types import Sequences, padded

KEYS_AND_VALUES_ONLY = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}  # The last holds nothing.


class Shortcuts(NamedTuple):
    logits: int
    linear_head: bool
    head_alone: bool
    cached_decoding: bool
    only_keys_and_values: bool  # Its cache holds nothing else, and is right for padded prompts.
    packed_rows: bool


def trial_rows(model: LanguageModel) -> Sequences:
    """Three short rows. The first two share a prompt, and the third one's prompt is padded."""
    tokens = torch.randint(model.vocabulary, (4, 4), generator=torch.Generator().manual_seed(0)).tolist()
    prompt_ids, prompt_mask = padded([tokens[0], tokens[0], tokens[0][:1]], "left")
    ids, mask = padded([row[:3] for row in tokens[1:]])
    return Sequences(prompt_ids=prompt_ids, prompt_mask=prompt_mask, completion_ids=ids, mask=mask).to(model.device)


def probe(model: LanguageModel) -> tuple[Shortcuts, dict[str, str]]:
    """The fast paths that are safe, and the cause for each that such a model usually has and this one lacks."""
    rows, layer = trial_rows(model), model.core.get_output_embeddings()
    with exact_arithmetic(model):
        plain = model.encoded_rows(rows) if model.has_encoder else model.separate_rows(rows)
        # Large inputs, because soft-capping leaves small logits alone.
        loud = 100 * torch.randn(2, plain.shape[1], generator=torch.Generator().manual_seed(0)).to(model.device)
        logits = model.own_logits(loud)
        with model.autocast():
            linear = type(layer) is nn.Linear and torch.equal(layer(loud).float(), logits.float())
    alone = not linear and not fault(model, lambda: model.own_logits(loud, alone=True), lambda: logits)

    decoded = _decoded_with_encoder if model.has_encoder else _decoded
    uncached = fault(model, lambda: decoded(model, rows), lambda: plain)
    only_keys, unpacked = False, None
    if not model.has_encoder:
        others = [] if uncached else _other_states(model, rows)
        only_keys = not (uncached or others)
        unpacked = uncached or _unknown(model, others)
        unpacked = unpacked or (None if model.takes_positions else "it takes no position_ids")
        packed = model.as_loaded(model.packed_rows)
        unpacked = unpacked or fault(model, lambda: packed(rows), lambda: plain)
    packs = not (model.has_encoder or unpacked)
    shortcuts = Shortcuts(logits.shape[1], linear, alone, not uncached, only_keys, packs)
    lost = {"a cache for sampling": uncached, "packing": unpacked}
    return shortcuts, {path: cause for path, cause in lost.items() if cause}


def _decoded(model: LanguageModel, rows: Sequences) -> Tensor:
    """The states of `rows`, token by token from the model's own cache."""
    ids, mask, owner = rows.distinct_prompts()
    hidden, cache = model.extend(ids, mask, None)
    cache.reorder_cache(owner)
    states, mask = [hidden[owner, -1]], mask[owner]
    for column in rows.completion_ids.T[:-1]:
        mask = F.pad(mask, (0, 1), value=True)
        hidden, cache = model.extend(column[:, None], mask, cache)
        states.append(hidden[:, -1])
    return torch.stack(states, 1)[rows.mask]


def _decoded_with_encoder(model: LanguageModel, rows: Sequences) -> Tensor:
    encoded, mask, owner = model.encode(rows)
    states, cache = [], None
    for ids in (owner.new_tensor(model.decoder_prefix).expand(len(rows), -1), *rows.completion_ids.split(1, 1)[:-1]):
        options = {str(model.cache_argument): cache, "use_cache": True}
        hidden, cache = model.decode(ids, encoded[owner], mask[owner], **options)
        cache.reorder_cache(torch.arange(len(rows), device=model.device))
        states.append(hidden[:, -1])
    return torch.stack(states, 1)[rows.mask]


def _other_states(model: LanguageModel, rows: Sequences) -> list[Any]:
    """The layers of its cache that hold something other than keys and values."""
    with exact_arithmetic(model):
        _, cache = model.extend(rows.prompt_ids, rows.prompt_mask, None)
    return [layer for layer in getattr(cache, "layers", [cache]) if type(layer).__name__ not in KEYS_AND_VALUES_ONLY]


def _unknown(model: LanguageModel, layers: list[Any]) -> str | None:
    """Whatever passes from token to token is in the cache. A leak through it can be too faint for a trial to show."""

    def is_known(layer: Any) -> bool:
        function = DELTA_RULE if has_recurrent_state(layer) else CONVOLUTION
        return type(layer).__name__ == "LinearAttentionLayer" and function in model.mixers

    names = ", ".join(sorted({type(layer).__name__ for layer in layers if not is_known(layer)}))
    return f"its layers keep a state other than keys and values ({names})" if names else None
