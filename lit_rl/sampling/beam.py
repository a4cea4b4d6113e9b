"""Beam search, which is left to transformers."""

from dataclasses import replace

import torch
from torch import Tensor
from transformers import GenerationConfig

from lit_rl.errors import require
from lit_rl.models.policy import Policy
from lit_rl.sampling.constraints import Stops, forbid_repeats, token_limits
from lit_rl.sampling.prefill import piece_width
from lit_rl.sampling.settings import Sampling
from lit_rl.types import Completions, Rows, Sequences, padded


@torch.no_grad()
def beam_search(policy: Policy, prompts: Rows, sampling: Sampling, stops: Stops, prefill_tokens: int) -> Completions:
    """The best `prompts.group_size` beams of each prompt, best first."""
    count = prompts.group_size
    require(
        count <= sampling.num_beams,
        f"{sampling.num_beams} beams cannot give {count} responses to a prompt. Raise num_beams.",
    )
    limits = token_limits(prompts, sampling)
    firsts = zip(prompts.prompt_ids[::count], prompts.prompt_mask[::count], limits[::count].tolist(), strict=True)
    stored = policy.core.generation_config
    policy.core.generation_config = GenerationConfig()  # Or it would fill in every setting left unsaid.
    try:
        beams = [
            beam
            for ids, real, limit in firsts
            for beam in _search(policy, ids[real], limit, sampling, stops, count, prefill_tokens)
        ]
    finally:
        policy.core.generation_config = stored

    ids, mask = padded([ids for ids, _ in beams])
    rows = Sequences(prompt_ids=prompts.prompt_ids, prompt_mask=prompts.prompt_mask, completion_ids=ids, mask=mask).to(
        policy.device
    )
    hidden = policy(rows)
    found = Completions(
        **vars(replace(rows, group_size=count)),
        old_log_probs=torch.zeros_like(rows.mask, dtype=torch.float32),
        finished=torch.tensor([finished for _, finished in beams], device=policy.device),
        hidden=rows.spread(hidden),
    )
    return replace(found, old_log_probs=policy.token_stats(found, hidden).log_probs)


def _search(
    policy: Policy, prompt: Tensor, limit: int, sampling: Sampling, stops: Stops, count: int, prefill_tokens: int
) -> list[tuple[list[int], bool]]:
    inputs = {"input_ids": prompt[None], "attention_mask": torch.ones_like(prompt)[None]}
    if policy.has_encoder:
        inputs["decoder_input_ids"] = prompt.new_tensor([policy.decoder_prefix])
    if has_pictures := policy.has_pictures(prompt):
        from lit_rl.models.vision import with_pixels

        inputs |= with_pixels(policy, prompt)
    start = len(policy.decoder_prefix) or len(prompt)

    def lengths(ids: Tensor) -> Tensor:
        return ids.new_full((len(ids),), ids.shape[1] - start)

    def restrict(ids: Tensor, logits: Tensor) -> Tensor:
        if policy.banned:
            logits = logits.index_fill(1, ids.new_tensor(policy.banned), -torch.inf).log_softmax(1)
        if ids.shape[1] - start < sampling.min_new_tokens:
            logits = logits.index_fill(1, ids.new_tensor(stops.ids), -torch.inf)
        size = sampling.no_repeat_ngram_size
        return forbid_repeats(logits, ids[:, start:], lengths(ids), size) if size else logits

    def stopped(ids: Tensor, *_: object, **__: object) -> Tensor:
        found = torch.isin(ids[:, -1], ids.new_tensor(stops.ids))
        return found | stops.reached_string(ids[:, start:], lengths(ids), sampling.min_new_tokens)

    whole = policy.has_encoder or has_pictures
    width = len(prompt) if whole else piece_width(policy, sampling.num_beams, len(prompt), prefill_tokens)
    config = GenerationConfig(
        prefill_chunk_size=width if width < len(prompt) else None,
        num_beams=sampling.num_beams,
        num_return_sequences=count,
        max_new_tokens=limit,
        eos_token_id=stops.ids or None,
        pad_token_id=(stops.ids or [0])[0],
        decoder_start_token_id=policy.decoder_prefix[0] if policy.has_encoder else None,
    )
    with policy.autocast():
        beams = policy.core.generate(
            **inputs, generation_config=config, logits_processor=[restrict], stopping_criteria=[stopped]
        )
    results = []
    for beam in beams:
        end = next((n for n in range(start + 1, len(beam) + 1) if stopped(beam[None, :n])), None)
        results.append((beam[start:end].tolist(), end is not None))
    return results
