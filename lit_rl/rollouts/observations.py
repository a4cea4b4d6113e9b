"""What a world says after a reply, and how that is cut to a length that the model can read."""

from dataclasses import dataclass, field
from typing import Any

from lit_rl.errors import UsageError
from lit_rl.text.codec import Codec
from lit_rl.text.media import pictures_in
from lit_rl.text.messages import Message

LEAST_LIMIT, MOST_LIMIT = 256, 8192  # tokens, for the default limit
LONGEST_TOKEN = 32  # characters. It bounds how much of a long text is tokenised.
CANNOT_SEE = (
    "A tool or the environment returned an image, but this model cannot see. Use a vision-language model, and if it is "
    "one, set vision='frozen'. Or return text instead, as MCPTools does with images=False."
)


@dataclass(frozen=True)
class Observation:
    """What an environment's `step` returns.

    Args:
        text: What the model reads next. After a plain prompt it is appended as it is. In a chat it is a user
            message, or a list of messages. That message may also be an image, or a list of texts and images.
        reward: What the turn earned.
        done: Whether the episode is over.
    """

    text: Any = ""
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
        left_out: The tokens of each picture for which there was no room.
        failure: Why the episode cannot go on, and is not scored.
    """

    observation: str | list[Message] = ""
    reward: float | None = None
    over: bool = False
    finished: bool = False
    tool_errors: list[str] = field(default_factory=list)
    cut: int = 0
    left_out: list[int] = field(default_factory=list)
    failure: str | None = None


def shorten(outcome: Outcome, codec: Codec, limit: int | None, budget: int) -> None:
    """Cut each message of the observation to `limit` tokens, by default half of the episode's `budget`, and say so."""
    tokens = limit or min(max(budget // 2, LEAST_LIMIT), MOST_LIMIT)
    most_kept = limit or min(tokens, budget // 2)  # Even in a small budget, the model must get to read the note.

    def short(content: Any) -> Any:
        if not isinstance(content, str):
            return _with_whole_pictures(content, outcome, codec, tokens, most_kept)
        if (len(content) <= tokens and content.isascii()) or _size(content, codec, tokens) <= tokens:
            return content
        outcome.cut += 1
        return _cut(content, codec, tokens, most_kept)

    said = outcome.observation
    outcome.observation = short(said) if isinstance(said, str) else [m | {"content": short(m["content"])} for m in said]


def _size(text: str, codec: Codec, limit: int) -> int:
    """Its tokens, or for a very long text just some number above the limit."""
    return limit + 1 if len(text) > limit * LONGEST_TOKEN else len(codec.encode(codec.literal(text)))


def _cut(text: str, codec: Codec, limit: int, room: int) -> str:
    kept = text[: limit * LONGEST_TOKEN]
    while kept and (count := _size(kept, codec, limit)) > room:
        kept = kept[: len(kept) * room // count]
    return f"{kept}\n[Cut: these are the first {len(kept)} of {len(text)} characters.]"


def _with_whole_pictures(parts: list[dict[str, Any]], outcome: Outcome, codec: Codec, limit: int, room: int) -> Any:
    """A picture stays whole or is left out. Pictures take their room first, and the texts get the rest."""
    if (processing := codec.processing) is None:
        raise UsageError(CANNOT_SEE)
    sizes = [
        len(codec.encode(processing.tagged(processing.marker, [part["image"]])))
        if "image" in part
        else _size(part["text"], codec, limit)
        for part in parts
    ]
    if sum(sizes) <= limit:
        return parts
    outcome.cut += 1
    kept = list(parts)
    for place, part in sorted(enumerate(parts), key=lambda pair: "image" not in pair[1]):
        if sizes[place] <= room:
            room -= sizes[place]
        elif "image" in part:
            outcome.left_out.append(sizes[place])
            width, height = part["image"].size
            note = f"[Left out: an image of {width} by {height} pixels, for which there is no room.]"
            kept[place] = {"type": "text", "text": note}
        else:
            kept[place], room = part | {"text": _cut(part["text"], codec, limit, room)}, 0
    return kept if pictures_in([{"content": kept}]) else "".join(part["text"] for part in kept)
