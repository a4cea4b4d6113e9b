"""KL and perplexity, measured so that only one model is in memory at a time.

Exact KL needs both models' distributions at once. Instead, at each position of its responses, B leaves `DRAWS` tokens
from evenly spaced places in its distribution. The mean of log B − log A over those is an unbiased estimate of the KL
there, whether the response itself came from top-k, greedy or beam search.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lit_rl.algorithms import GenerativeAlgorithm
from lit_rl.models.head import ACCELERATOR_TILE, CPU_TILE
from lit_rl.training.divergence import in_pieces, sequence_log_probs
from lit_rl.types import Sequences, padded

DRAWS = 16
WINDOW = 1024  # the most tokens of a text that are read together


@dataclass
class Trace:
    """What B leaves of one response: its row, the `tokens` `[T, DRAWS]`, and their `log_prob` summed over positions."""

    row: Sequences
    tokens: Tensor
    log_prob: float
    processor: dict[str, Any] | None  # the settings that gave its images their tokens


def traces_of(module: GenerativeAlgorithm, rollout: Sequences) -> list[Trace]:
    rows = Sequences(
        prompt_ids=rollout.prompt_ids,
        prompt_mask=rollout.prompt_mask,
        pictures=rollout.pictures,
        completion_ids=rollout.completion_ids,
        mask=rollout.mask,
        sequence=torch.zeros_like(rollout.completion_ids) if rollout.sequence is None else rollout.sequence,
    )
    tokens, log_probs = _read(module, rows)
    each = zip(rows.to("cpu").split(1), tokens.cpu(), log_probs, strict=True)
    processor = _processor(module) if rollout.pictures else None
    return [Trace(row, drawn[: row.mask.shape[1]].clone(), log_prob, processor) for row, drawn, log_prob in each]


def _processor(module: GenerativeAlgorithm) -> dict[str, Any] | None:
    return module.policy.processing.described() if module.policy.processing else None


def kl_from(module: GenerativeAlgorithm, own: Sequences, traces: Sequence[Trace]) -> list[float | None]:
    """KL(B ‖ this model) along each of B's responses. This model reads its `own` prompts, one for each trace.

    An episode's prompt and observations depend on how it went, so those are read as B had them.
    """
    first, *others = (replace(trace.row, extras={"drawn": trace.tokens[None]}) for trace in traces)
    rows, policy = first.join(*others).to(own.mask.device), module.policy
    if not module.source.rules.interactive:
        rows = replace(rows, prompt_ids=own.prompt_ids, prompt_mask=own.prompt_mask, pictures=own.pictures)
    elif (theirs := next(filter(None, (trace.processor for trace in traces)), None)) and theirs != _processor(module):
        return [None] * len(traces)  # This model would give the images in B's episodes other tokens.
    lengths = zip(rows.prompt_mask.sum(1).tolist(), (rows.present & (rows.sequence == 0)).sum(1).tolist(), strict=True)
    if any(policy.overflows(*pair) for pair in lengths):
        return [None] * len(traces)
    return [trace.log_prob - log_prob for trace, log_prob in zip(traces, _read(module, rows)[1], strict=True)]


def _read(module: GenerativeAlgorithm, rows: Sequences) -> tuple[Tensor, list[float]]:
    """The tokens at each position, which are drawn unless the rows bring them, and each row's log-prob of them."""
    policy, temperature = module.policy, module.eval_sampling.temperature or 1.0
    generator = torch.Generator().manual_seed(hash((module.seed, *rows.completion_ids.sum(1).tolist())) % 2**63)
    # A model can sample one of the rows that pad its embeddings, which the other may lack.
    padding = (rows.completion_ids >= policy.vocabulary) & rows.mask
    rows = replace(rows, completion_ids=rows.completion_ids.masked_fill(padding, policy.vocabulary - 1))

    def read(piece: Sequences) -> dict[str, Tensor]:
        hidden, head = policy(piece), policy.head
        size = max((CPU_TILE if hidden.is_cpu else ACCELERATOR_TILE) // head.size, 1)
        given = piece.extras["drawn"][piece.mask].split(size) if "drawn" in piece.extras else None
        tokens, means = [], []
        for number, tile in enumerate(hidden.split(size)):
            with policy.autocast():
                log_probs = (head(tile) / temperature).log_softmax(1)
            drawn = (_drawn(log_probs.exp(), generator) if given is None else given[number]).clamp(max=head.size - 1)
            tokens.append(drawn.int())
            means.append(log_probs.gather(1, drawn.long()).mean(1))
        return {"tokens": piece.spread(torch.cat(tokens)), "log_probs": piece.spread(torch.cat(means))}

    found = module.room.attempt(rows, lambda: in_pieces(rows, module.micro_batches, read))
    return found["tokens"], found["log_probs"].cpu().double().sum(1).tolist()


def _drawn(chances: Tensor, generator: torch.Generator) -> Tensor:
    """`[M, DRAWS]`, by systematic sampling."""
    places = (torch.arange(DRAWS) + 1 - torch.rand(len(chances), 1, generator=generator)) / DRAWS
    edges = chances.cumsum(1)
    return torch.searchsorted(edges, places.to(edges.device) * edges[:, -1:])


def losses_on(module: GenerativeAlgorithm, texts: Sequence[str]) -> list[tuple[float, int]]:
    """Each text's negative log-likelihood after a start token, and its number of tokens. Long ones go in parts."""
    policy, codec = module.policy, module.codec
    size = min(WINDOW, (policy.context or WINDOW + 1) - 1)
    encoded = [codec.encode(codec.literal(text)) for text in texts]
    parts = [(number, ids[i : i + size]) for number, ids in enumerate(encoded) for i in range(0, len(ids), size)]
    losses = [0.0] * len(texts)
    if parts:
        (start, present), (ids, mask) = padded([codec.start_ids] * len(parts)), padded([part for _, part in parts])
        rows = Sequences(prompt_ids=start, prompt_mask=present, completion_ids=ids, mask=mask).to(policy.device)
        log_probs = module.room.attempt(rows, lambda: sequence_log_probs(policy, rows, module.micro_batches))
        for (number, _), log_prob in zip(parts, log_probs.tolist(), strict=True):
            losses[number] -= log_prob
    return list(zip(losses, map(len, encoded), strict=True))
