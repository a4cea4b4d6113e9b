"""Shows users' text in a terminal as text: no markup is read, and no escape sequence gets through."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from lit_rl.text.media import text_only

_DIRECTION_OVERRIDES = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def as_text(value: Any) -> str:
    """A string as it is, or chat messages as one line each."""
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        return "\n".join(f"{m.get('role')}: {m.get('content')}{_calls_in(m)}" for m in text_only(value, "[image]"))
    return f"{value:.3f}" if isinstance(value, float) else "" if value is None else str(value)


def _calls_in(message: dict[str, Any]) -> str:
    return "".join(f" {call.get('function', call)}" for call in message.get("tool_calls") or ())


def response_of(sample: dict[str, Any]) -> str:
    """A sample's response. An episode has a line for each turn, with what the model wrote in ⟦brackets⟧."""
    if "turns" not in sample:
        return sample["response"]
    if "sequences" in sample:
        return _calls_of(sample)
    lines = []
    for turn in sample["turns"]:
        observation, earned = as_text(turn["observation"]), f" (reward {turn['reward']:g})" if turn["reward"] else ""
        gap = "\n" if isinstance(turn["observation"], list) else ""
        lines.append(f"⟦{turn['reply']}⟧{earned}{gap}{observation}".rstrip())
    unread = sample["turns"][-1]["observation"] not in ("", [{"role": "user", "content": ""}])
    return "\n".join(lines) + " (came after the last reply)" * unread


def observed_in(sample: dict[str, Any]) -> list[Any]:
    """The messages that an episode's world or agent sent."""
    heard = (turn.get("sent") or turn["observation"] for turn in sample.get("turns", ()))
    return [message for messages in heard if isinstance(messages, list) for message in messages]


def _calls_of(sample: dict[str, Any]) -> str:
    """Each call of an agent: the messages that were new to the model, and its reply."""
    lines = []
    for number, turn in enumerate(sample["turns"], 1):
        place = f", sequence {turn['sequence'] + 1}" if sample["sequences"] > 1 else ""
        lines += [f"(call {number}{place})", as_text(turn["sent"]), f"⟦{turn['reply']}⟧"]
    return "\n".join(filter(None, [*lines, sample.get("failure")]))


def visible(value: Any) -> str:
    """`as_text`, with control characters other than line breaks spelt out."""
    return "".join(
        ascii(c)[1:-1] if c != "\n" and (unicodedata.category(c) in ("Cc", "Cs") or c in _DIRECTION_OVERRIDES) else c
        for c in as_text(value)
    )


def show(value: Any) -> None:
    Console(highlight=False).print(value if isinstance(value, Text) else Text(visible(value)), soft_wrap=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]], lines: bool = True) -> None:
    table = Table(title=Text(visible(title)), title_justify="left", show_lines=lines)
    for name in header:
        table.add_column(Text(visible(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(visible(cell)) for cell in row))
    Console(highlight=False).print(table)
