"""A tokenizer's chat template, and what it silently leaves out of a chat."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from lit_rl.errors import UsageError, require
from lit_rl.internals import under_both_names
from lit_rl.text.media import CANNOT_SEE, PICTURE_TAG, image_parts
from lit_rl.text.messages import Message

if TYPE_CHECKING:
    from lit_rl.text.processing import Processing

BREAK = "Qz7break7zQ"  # Put inside a text that spells a control token, where it is cut before it is tokenised.
# Stands in for a text, to show where a template puts that text. No template trims or escapes it.
MARK = "Qz7mark7zQ"
QUESTION: Message = {"role": "user", "content": "?"}
REASONING = ("reasoning_content", "thinking", "reasoning")  # transformers takes these keys for one another
OTHER_TEMPLATE = "Use a model whose template shows them, or set chat_template='chatml_tools' on the module"


def starts_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Finds the first character of each of these, wherever a text spells it."""
    spelt = "|".join(re.escape(text) for text in tokens if len(text) > 1)
    return re.compile(f"(?s)(?={spelt or '(?!)'}).")


def broken(value: Any, starts: re.Pattern[str]) -> Any:
    """A text, or every text in lists and dicts, with a break after each of those characters."""
    if isinstance(value, list):
        return [broken(item, starts) for item in value]
    if isinstance(value, dict):
        return {broken(key, starts): broken(item, starts) for key, item in value.items()}
    return starts.sub(rf"\g<0>{BREAK}", value) if isinstance(value, str) else value


def schema(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
    function = {"name": name, "description": "x", "parameters": parameters}
    return {"type": "function", "function": function, **function}  # Templates read one form or the other.


def calling(*names: str, content: str = "", argument: str = "x") -> Message:
    """A stand-in reply that calls these tools."""
    calls = [
        {"type": "function", "id": f"call{i:05}", "function": {"name": name, "arguments": {"x": argument}}}
        for i, name in enumerate(names)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


RESULT: Message = {"role": "tool", "name": "f", "tool_call_id": "call00000", "content": MARK}
# For each thing that a chat may hold, a stand-in chat in which that thing is the mark.
PROBES: dict[str, list[Message]] = {
    "`tools`": [QUESTION],
    "tool calls": [QUESTION, calling(MARK)],
    "all but one of a message's tool calls": [QUESTION, calling(MARK, f"{MARK}2")],
    "tool messages": [QUESTION, calling("f"), RESULT],
    "the text beside a tool call": [QUESTION, calling("f", content=MARK)],
    "system messages": [{"role": "system", "content": MARK}, QUESTION],
    "developer messages": [{"role": "developer", "content": MARK}, QUESTION],
    "user messages": [QUESTION | {"content": MARK}],
}
CALLS = tuple(PROBES)[1:4]
_probed: dict[tuple[str, str, str], bool | None] = {}


def reasoning_of(message: Message) -> str:
    return next(filter(None, map(message.get, REASONING)), "")


def with_inline_thought(message: Message) -> Message:
    """The message with its reasoning at the start of its content, for a template that has no place for it."""
    content = f"<think>{reasoning_of(message)}</think>\n{message.get('content') or ''}"
    return {key: value for key, value in message.items() if key not in REASONING} | {"content": content}


@dataclass(frozen=True)
class Template:
    """A tokenizer's template, with the tools and variables of one chat. Pictures need the model's `processing`."""

    tokenizer: Any
    tools: Sequence[Any] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    processing: "Processing | None" = None

    @property
    def text(self) -> str:
        require(
            self.tokenizer.chat_template,
            "These are chat messages, but the tokenizer has no chat template. Use a chat model, set "
            "`chat_template` on the module, or give plain strings.",
        )
        return self.tokenizer.get_chat_template(tools=list(self.tools) or None)

    def render(self, messages: Sequence[Message], cue: bool = False, **options: Any) -> Any:
        """The chat as text. With `cue`, the generation prompt follows it."""
        messages = self.in_own_form(messages)
        parts = image_parts(messages)
        if self.processing is None:
            require(not parts, CANNOT_SEE)
            return self._apply(messages, cue, **options)
        require(
            all("image" in part for part in parts),
            "A message has an image part that is empty. Put the image in it, or in the row's `images`.",
        )
        starts = starts_of([PICTURE_TAG, *self.processing.tokens(self.tokenizer)])  # Only a picture may bring these.
        plain = replace(self, tools=broken(list(self.tools), starts))
        text = plain._apply(broken(messages, starts), cue, **options)
        return self.processing.tagged(text, [part["image"] for part in parts]) if parts else text

    def in_own_form(self, messages: Sequence[Message]) -> list[Message]:
        """The messages with their content and arguments in the form that this template reads."""
        if self._takes("user messages", "parts"):
            messages = [_in_form(message, "parts") for message in messages]
        if any(message.get("tool_calls") for message in messages) and self._takes("tool calls", "json"):
            messages = [_in_form(message, "json") for message in messages]
        return list(messages)

    def check(self, messages: Sequence[Message], things: Collection[str] = PROBES) -> None:
        """Refuse a chat that would lose one of these things."""
        held = {f"{message['role']} messages" for message in messages} | ({"`tools`"} if self.tools else set())
        for message in messages:
            if calls := message.get("tool_calls"):
                held |= {"tool calls"} | ({"all but one of a message's tool calls"} if len(calls) > 1 else set())
                held |= {"the text beside a tool call"} if message.get("content") else set()
        for thing in things:
            if thing in held and self._probe(thing) is False:
                raise UsageError(f"The chat template leaves out {thing}. {OTHER_TEMPLATE}, or remove them.")

    def shows(self, messages: Sequence[Message], *keys: str) -> bool:
        """Whether what the last message has under these keys reaches the text."""
        return MARK in self.render([*messages[:-1], messages[-1] | dict.fromkeys(keys, MARK)])

    def _takes(self, thing: str, form: str) -> bool:
        """Whether the template shows this thing only when it is in that other form."""
        return not self._probe(thing, "as it is") and bool(self._probe(thing, form))

    def _probe(self, thing: str, form: str = "") -> bool | None:
        """Whether the thing reaches the text. None if the template raises an error, which is no silent loss."""
        key = self.text, thing, form
        if key not in _probed:
            chat = [_in_form(message, form) for message in PROBES[thing]]
            tools = [schema(MARK)] if thing == "`tools`" else [schema("f")] if self.tools else []
            probe, cue = replace(self, tools=tools), chat[-1]["role"] != "assistant"
            try:
                text = probe._apply(chat, cue) if form else probe.render(chat, cue)
                _probed[key] = MARK in text and (f"{MARK}2" in text or f"{MARK}2" not in str(chat))
            except UsageError:
                _probed[key] = None
        return _probed[key]

    def _apply(self, messages: Sequence[Message], cue: bool, tokenize: bool = False) -> Any:
        text, tools = self.text, list(self.tools) or None
        try:
            return self.tokenizer.apply_chat_template(
                [under_both_names(message, reasoning_of(message)) for message in messages],
                tools=tools,
                chat_template=text,
                add_generation_prompt=cue,
                tokenize=tokenize,
                return_dict=False,
                **self.variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise UsageError(f"The chat template refuses these messages: {error}") from error


def _in_form(message: Message, form: str) -> Message:
    """Some templates want content as a list of parts, and some want a call's arguments as JSON text."""
    if form == "parts" and isinstance(message.get("content"), str):
        return message | {"content": [{"type": "text", "text": message["content"]}]}
    if form == "json" and message.get("tool_calls"):
        calls = [call | {"function": dict(call["function"])} for call in message["tool_calls"]]
        for function in (call["function"] for call in calls):
            if not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return message | {"tool_calls": calls}
    return message
