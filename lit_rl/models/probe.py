"""Finds out which fast paths are safe for a model by comparing each with the plain way on a few tokens.

There is no list of model families to keep up to date: a family that is new to transformers gets the fast
paths that it passes, and the plain ones otherwise.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from lit_rl.models.decoding import start_decoding
from lit_rl.types import Sequences, padded

if TYPE_CHECKING:
    from lit_rl.models.policy import Policy


class Shortcuts(NamedTuple):
    logits: int
    linear_head: bool
    head_alone: bool
    cached_decoding: bool
    shared_prompts: bool


@torch.no_grad()
def probe(policy: "Policy") -> Shortcuts:
    device = policy.device
    tolerance = 1e-3 if policy.frozen_dtype == torch.float32 else 5e-2
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(policy.vocabulary, (4, 4), generator=generator).tolist()
    prompt_ids, prompt_mask = padded([tokens[0], tokens[0], tokens[0][:1]], "left")
    ids, mask = padded([row[:3] for row in tokens[1:]])
    rows = Sequences(prompt_ids=prompt_ids, prompt_mask=prompt_mask, completion_ids=ids, mask=mask).to(device)

    def agrees(shortcut: Callable[[], Tensor], expected: Tensor) -> bool:
        try:
            return bool((shortcut() - expected).float().norm() <= tolerance * expected.float().norm())
        except Exception:  # However a model refuses a shortcut, the plain way still works.
            return False

    def decoded() -> Tensor:
        decoding = start_decoding(policy, rows, cached=True)
        states = [decoding.hidden]
        for column in rows.completion_ids.T[:-1]:
            decoding.append(column)
            states.append(decoding.hidden)
        return torch.stack(states, 1)[rows.mask]

    def shared() -> Tensor:
        # Recurrent layers overwrite their cache in place, which no gradient can flow back through.
        _, cache = policy.extend(rows.prompt_ids, rows.prompt_mask, None)
        if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers):
            raise NotImplementedError
        return policy.shared_rows(rows)

    with torch.autocast(device.type, enabled=False):
        plain = policy(rows) if policy.has_encoder else policy.separate_rows(rows)
        # Large inputs, because soft-capping leaves small logits alone.
        loud = 100 * torch.randn(2, plain.shape[1], generator=generator).to(device)
        layer, logits = policy.core.get_output_embeddings(), policy.own_logits(loud)
        with policy.autocast():
            linear = type(layer) is nn.Linear and torch.equal(layer(loud).float(), logits.float())
        alone = not linear and agrees(lambda: policy.own_logits(loud, alone=True), logits)
        cached = policy.cache_argument is not None and agrees(decoded, plain)
        shares = cached and not policy.has_encoder and agrees(shared, plain)
    return Shortcuts(logits.shape[1], linear, alone, cached, shares)
