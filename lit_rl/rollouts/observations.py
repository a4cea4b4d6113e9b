"""What a world says after a reply, and how that is cut to a length that the model can read."""

from dataclasses import dataclass, field

from lit_rl.text.codec import Codec
from lit_rl.text.messages import Message

LEAST_LIMIT, MOST_LIMIT = 256, 8192  # tokens, for the default limit
LONGEST_TOKEN = 32  # characters. It bounds how much of a long text is tokenised.


@dataclass(frozen=True)
class Observation:
    """What an environment's `step` returns.

    Args:
        text: What the model reads next. After a plain prompt it is appended as it is. In a chat it is a user
            message, or a list of messages.
        reward: What the turn earned.
        done: Whether the episode is over.
    """

    text: str | list[Message] = ""
    reward: float = 0.0
    done: bool = False


@dataclass
class Outcome:
    """What followed a reply.

    Args:
        observation: Text after a plain prompt, and messages in a chat.
        reward: None if there was nothing to give one.
        over: Whether the episode ends here.
        finished: Whether it has then come to its natural end, rather than to a limit.
        tool_errors: What went wrong in each call that failed.
        cut: How many of the observation's texts were too long, and were cut.
        failure: Why the episode cannot go on, and is not scored.
    """

    observation: str | list[Message] = ""
    reward: float | None = None
    over: bool = False
    finished: bool = False
    tool_errors: list[str] = field(default_factory=list)
    cut: int = 0
    failure: str | None = None


def shorten(outcome: Outcome, codec: Codec, limit: int | None, budget: int) -> None:
    """Cut each text of the observation to `limit` tokens, by default half of the episode's `budget`, and say so."""
    tokens = limit or min(max(budget // 2, LEAST_LIMIT), MOST_LIMIT)
    most_kept = limit or min(tokens, budget // 2)  # Even in a small budget, the model must get to read the note.

    def short(text: str) -> str:
        if len(text) <= tokens and text.isascii():
            return text
        kept = text[: tokens * LONGEST_TOKEN]
        count = len(codec.encode(codec.literal(kept)))
        if kept == text and count <= tokens:
            return text
        while count > most_kept and kept:
            kept = kept[: len(kept) * most_kept // count]
            count = len(codec.encode(codec.literal(kept)))
        outcome.cut += 1
        return f"{kept}\n[Cut: these are the first {len(kept)} of {len(text)} characters.]"

    said = outcome.observation
    outcome.observation = short(said) if isinstance(said, str) else [m | {"content": short(m["content"])} for m in said]
