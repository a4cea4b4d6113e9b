"""Makes what a world says fit to be read: of a bounded length, and with no control tokens."""

from lit_rl.rollouts.environments import Outcome
from lit_rl.text.codec import Codec

LEAST_LIMIT, MOST_LIMIT = 256, 8192  # tokens, for the default limit
LONGEST_TOKEN = 32  # characters. It bounds how much of a long text is tokenised.


def shorten(outcome: Outcome, codec: Codec, limit: int | None, budget: int) -> None:
    """Cut each text of the observation to `limit` tokens, by default half of the episode's `budget`, and say so."""
    tokens = limit or min(max(budget // 2, LEAST_LIMIT), MOST_LIMIT)

    def short(text: str) -> str:
        if len(text) <= tokens and text.isascii():
            return text
        kept = text[: tokens * LONGEST_TOKEN]
        while (count := len(codec.encode(codec.literal(kept)))) > tokens:
            kept = kept[: len(kept) * tokens // count]
        if kept == text:
            return text
        outcome.cut += 1
        return f"{kept}\n[Cut: these are the first {len(kept)} of {len(text)} characters.]"

    said = outcome.observation
    outcome.observation = short(said) if isinstance(said, str) else [m | {"content": short(m["content"])} for m in said]
