"""The limits that keep the sampler's memory linear in the length, and the peak that follows from them."""

from collections.abc import Iterator, Sequence

# By default, the most prompt tokens in one pass through the model, padding included.
PREFILL_TOKENS = 8192
# The most elements of a mask or of attention's scores, and the most logits, that are held at once.
SCORES, LOGITS = 2**26, 2**25
# Attention looks at a multiple of this many positions. On an accelerator, each new shape has a cost.
CPU_GRAIN, ACCELERATOR_GRAIN = 4, 256


def batches(lengths: Sequence[int], tokens: int) -> Iterator[slice]:
    """Runs of rows that have at most `tokens` when padded to their longest. A longer row is a run of its own."""
    first = longest = 0
    for row, length in enumerate(lengths):
        longest = max(longest, length)
        if row > first and (row + 1 - first) * longest > tokens:
            yield slice(first, row)
            first, longest = row, length
    yield slice(first, len(lengths))


def queries_at_once(elements: int, key_width: int) -> int:
    """How many of a row's tokens attend together, if each needs so many `elements` of a mask or of scores.

    The limit by `key_width`, which is that of all key heads, keeps a mask in proportion to the cache.
    """
    return max(1, min(max(128, key_width), SCORES // elements))


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def sampler_bytes(
    *,
    layers: int,
    heads: int,
    key_heads: int,
    head_width: int,
    hidden_size: int,
    intermediate_size: int,
    vocabulary: int,
    element_size: int,
    slots: int,
    length: int,
    new_tokens: int,
    prefill_tokens: int | None = None,
    rows: int | None = None,
    group_size: int = 1,
    states: bool = False,
    truncates: bool = False,
    holds_scores: bool = False,
    experts_per_token: int = 0,
    accelerator: bool = True,
) -> int:
    """The peak of the tensors that sampling in slots makes. The weights and their prepared copies come on top.

    Args:
        intermediate_size: For a mixture, that of one expert.
        element_size: The bytes of a number in the type that the model computes in.
        length: The most tokens in a row, with its prompt and all its turns.
        new_tokens: The most tokens in one response.
        rows: How many responses one call asks for; by default `slots`.
        group_size: How many rows share a prompt. Give 1 for episodes, whose later turns differ.
        states: Whether the responses' hidden states are kept.
        truncates: Whether top-p or exploration is on, which takes more copies of the logits.
        holds_scores: Whether attention has sinks or capped scores, which no fused kernel computes.
        experts_per_token: For a mixture, how many experts each token uses.
    """
    rows, limit = rows or slots, prefill_tokens or PREFILL_TOKENS
    slots, grain = min(slots, rows), ACCELERATOR_GRAIN if accelerator else CPU_GRAIN
    prompt, key_width = max(length - new_tokens, 1), key_heads * head_width
    per_position = 2 * layers * key_width * element_size + 8
    span, prompt_span = round_up(length + 1, grain), round_up(prompt + 1, grain)

    # Prompts are computed in a small cache of their own, and copied to the slots of their group.
    prompts = min(-(-slots // group_size), max(limit // prompt, 1))
    tokens = min(prompts * prompt, limit)
    caches = (slots * span + prompts * prompt_span) * per_position
    responses = rows * ((new_tokens + 1) * (17 + states * hidden_size * 4) + prompt * 18)

    # Of the rest, one is held at a time. A pass keeps three fp32 states: the embedding, the residual and its norm.
    feed_forward = experts_per_token * (4 * intermediate_size + 2 * hidden_size) or 3 * intermediate_size

    def one_pass(count: int, queries: int, keys: int) -> int:
        each = keys * (heads if holds_scores else heads // key_heads)
        block = min(count * min(queries, queries_at_once(each, key_width)) * each, max(SCORES, each))
        repeated = min(count * 2 * heads * head_width * keys, SCORES) * element_size
        scores = block * (2 * element_size + 4) + repeated if holds_scores else block * (element_size + 1)
        attention = count * queries * 4 * heads * head_width * element_size + scores
        return count * queries * 12 * hidden_size + max(attention, count * queries * feed_forward * element_size)

    passes = max(one_pass(prompts, tokens // prompts, prompt_span), one_pass(slots, 1, span))
    logits = min(slots, max(LOGITS // vocabulary, 1)) * vocabulary * (36 if truncates else 16)
    moved = slots * span * key_width * element_size  # The cache grows, and swaps rows, one tensor at a time.
    return caches + responses + max(passes, logits, moved)
