"""One row of data as text, before it is tokenised."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from lit_rl.errors import UsageError
from lit_rl.text.media import pictures_in
from lit_rl.text.messages import Message, read_messages, read_template_columns

Prompt = str | list[str] | list[Message]


@dataclass
class Example:
    """One row of data, before tokenising.

    Args:
        turns: Strings that alternate prompt, output, prompt, output; or chat messages.
        score: How good the dialogue was.
        rejected: A worse alternative to the last output: its text or, in a chat, one whole assistant message.
            A list is a worse trajectory: the turns that take the place of the last `reply_turns`.
        columns: Anything else. Rewards receive these by name. A chat's template receives `tools` and
            `chat_template_kwargs`.
        model_prompt: What a policy is sampled from in place of the prompt, such as a masked copy of it.
        reply_start: In a chat, the start of the last reply, which is already written. It is not in `turns`: the
            reply, and `rejected`, continue it.
        reply_turns: In a pair of trajectories, how many of the last turns are the chosen one.
    """

    turns: list[Any]
    score: float | None = None
    rejected: str | Message | list[Any] | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    model_prompt: str | None = None
    reply_start: str = ""
    reply_turns: int = 1

    def __post_init__(self) -> None:
        tools = self.columns and self.columns.get("tools")
        _check_characters([self.turns, self.rejected, self.model_prompt, self.reply_start, tools])

    def __repr__(self) -> str:
        # A checkpoint knows its data by a digest of this text, so a row that uses no newer field keeps its text.
        unused = {"reply_start": not self.reply_start, "reply_turns": self.reply_turns == 1}
        shown = [f.name for f in fields(self) if f.repr and not unused.get(f.name)]
        return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    @property
    def is_chat(self) -> bool:
        return isinstance(self.turns[0], dict)

    @property
    def reply(self) -> str | None:
        """The last output, if the turns end with one."""
        if self.is_chat:
            return (self.turns[-1].get("content") or "") if self.turns[-1]["role"] == "assistant" else None
        return self.turns[-1] if len(self.turns) % 2 == 0 else None

    @property
    def context(self) -> list[Any]:
        """The turns before the reply, or before a pair's trajectories."""
        return self.turns if self.reply is None else self.turns[: -self.reply_turns]

    @property
    def completion(self) -> str | list[Message]:
        """All that follows the context, as rewards see it: messages, or one string."""
        following = self.turns[len(self.context) :]
        return following if self.is_chat else "".join(following)

    @property
    def pictures(self) -> list[Any]:
        """The `Picture`s of its messages, in order."""
        return pictures_in(self.turns) + pictures_in(self.rejected)

    def sides(self) -> list[Self]:
        """This example, and for a pair also the one in which `rejected` follows the context."""
        if self.rejected is None:
            return [self]
        worse = self.rejected if isinstance(self.rejected, list) else with_reply(self.context, self.rejected)[-1:]
        return [self, replace(self, turns=[*self.context, *worse], rejected=None, reply_turns=len(worse))]

    @property
    def prompt(self) -> Prompt:
        """The context as rewards see it: messages, which end with any start of the reply, or one string."""
        if not self.is_chat:
            return "".join(self.context)
        return with_reply(self.context, self.reply_start) if self.reply_start else self.context

    def as_chat(self, system: str | None = None) -> Self:
        """With plain turns as user and assistant messages.

        A chat that has no system message opens with the row's `system` column, or else with `system`.
        """
        turns, columns, rejected = self.turns, self.columns, self.rejected
        if not self.is_chat:
            turns = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]
            columns = read_template_columns(columns)
            if isinstance(rejected, list):
                rejected = [{"role": ("assistant", "user")[i % 2], "content": turn} for i, turn in enumerate(rejected)]
        system = columns.get("system") or system
        if system is not None and turns[0]["role"] != "system":
            turns = [*read_messages([{"role": "system", "content": system}], "`system`"), *turns]
        return replace(self, turns=turns, columns=columns, rejected=rejected)


def with_reply(context: list[Any], reply: str | Message) -> list[Any]:
    """The turns followed by a reply, which is its text or, in a chat, a whole message."""
    if isinstance(context[0], dict) and isinstance(reply, str):
        reply = {"role": "assistant", "content": reply}
    return [*context, reply]


def _check_characters(values: Iterable[Any]) -> None:
    """JSON can spell half of a character, which no tokenizer reads."""
    for value in values:
        if isinstance(value, str):
            if not value.isascii() and (half := re.search("[\ud800-\udfff]", value)):
                raise UsageError(
                    f"The text {value[max(half.start() - 30, 0) : half.end()]!r} ends in half of a character, as when "
                    "an emoji is cut in two. Remove that half."
                )
        elif isinstance(value, (list, dict)):
            _check_characters(value.values() if isinstance(value, dict) else value)
