"""Reads a reply into its thought, its text and its tool calls, given the prompt that it continues.

A thought is what stands in `<think>` tags, which the prompt may have opened and the length limit may have cut off.
Nothing in a thought is an answer or a call. Calls are read as JSON or as text, and never evaluated.

A tokenizer with a `response_template` knows its model's other forms. For the rest, these calls are known:

    Qwen, SmolLM     <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>, or a list of such objects
    Qwen3-Coder      <tool_call><function=add><parameter=a>1</parameter></function></tool_call>
    Llama 3          {"name": "add", "parameters": {"a": 1}} as the whole reply, perhaps after <|python_tag|>
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from lit_rl.text.arguments import Schema, from_text
from lit_rl.text.media import FIRST_PICTURE_ID, without_pictures
from lit_rl.text.messages import Message
from lit_rl.text.template import reasoning_of

OPEN, CLOSE = "<think>", "</think>"
_THOUGHT = re.compile(r"<think>(?P<thought>.*?)(?:(?P<closed></think>)|\Z)|(?P<stray></think>)", re.DOTALL)
_TAGGED = re.compile(r"<tool_call>(.*?)(?:(</tool_call>)|\Z)", re.DOTALL)
_THOUGHT_OR_CALL = re.compile(f"{_THOUGHT.pattern}|<tool_call>.*?</tool_call>", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_BARE = re.compile(r'\s*(?:<\|python_tag\|>|(?=\{(?>.*?"name"\s*:).*"(?:parameters|arguments)"\s*:))', re.DOTALL)
_IN_A_SENTENCE = re.compile(r"""(?:[\w,] +|[`'"(])\Z""")  # what comes before a tag that is only spoken of


class ToolCall(NamedTuple):
    """A call, or with a `problem`, something that was meant as one and cannot be read."""

    name: str
    arguments: dict[str, Any]
    problem: str | None = None


class ParsedReply(NamedTuple):
    """One reply of a model.

    Args:
        written: All that the model wrote, without whatever stopped it.
        thought: Its reasoning.
        text: What it says besides its thought and its calls.
        calls: Its tool calls. None are looked for unless there are tools.
        message: The reply as a chat message.
        said: `written`, less a thought that never ended.
        opened: Whether the prompt had opened the thought.
        tokens: How many tokens the model wrote, the stop token included.
    """

    written: str
    thought: str
    text: str
    calls: list[ToolCall]
    message: Message
    said: str
    opened: bool
    tokens: int = 0


def read_reply(
    tokenizer: Any,
    written: str,
    ids: list[int],
    context: list[int],
    start: str | None,
    schemas: Sequence[Schema] = (),
    finished: bool = True,
) -> ParsedReply:
    """Read the reply `written`, whose tokens are `ids` and followed those of `context`.

    Args:
        start: In a chat, what the prompt has already written of this reply, which is usually "". None in plain text.
        schemas: The tools that it may call.
        finished: Whether it stopped by itself.
    """
    context = without_pictures(context) if context and max(context) >= FIRST_PICTURE_ID else context
    recent = context if start is None else context[-len(start.encode()) - 16 :]
    opened = opens_thought(tokenizer.decode(recent), start, written, finished)
    if start is None or getattr(tokenizer, "response_template", None) is None:
        return read_text(written, opened, schemas)._replace(tokens=len(ids))
    reply = read_text(written, opened)._replace(tokens=len(ids))

    def parse(more: str = "") -> Message:
        if opened or reply.text != written:  # Not every template knows that a call in these tags is only a thought.
            message = tokenizer.parse_response(reply.text.lstrip() + more, prefix="", tools=list(schemas))
            return message | ({"reasoning_content": reply.thought} if reply.thought else {})
        following = tokenizer.encode(more, add_special_tokens=False)
        message = tokenizer.parse_response(ids + following, prefix=context, tools=list(schemas))
        return message | {"content": (message.get("content") or "").removeprefix(start)}

    return _by_template(reply, parse, bool(schemas), finished)


def opens_thought(prompt: str, start: str | None = None, written: str = "", finished: bool = True) -> bool:
    """Whether the reply `written` starts inside `<think>`. In a chat, only its own turn can have opened that.

    A plain prompt that goes on after the tag may only speak of it, as a reply shows by ending with no `</think>`.
    """
    if start is not None:
        by_template = prompt.rstrip().removesuffix(start.strip()).rstrip().endswith(OPEN)
        begun = OPEN * by_template + start
        return begun.rfind(OPEN) > begun.rfind(CLOSE)
    before, found, after = prompt.rpartition(OPEN)
    if not found or CLOSE in after:
        return False
    spoken_of = _IN_A_SENTENCE.search(before[-8:]) or "<|" in after
    return not after.strip() or (not spoken_of and (not finished or CLOSE in written.partition(OPEN)[0]))


def read_text(written: str, opened: bool = False, schemas: Sequence[Schema] = ()) -> ParsedReply:
    """Read a reply without a tokenizer. `opened` says whether it starts inside a thought."""
    whole = OPEN * opened + written
    thoughts, texts, end, said = list[str](), list[str](), 0, written
    for found in (_THOUGHT_OR_CALL if schemas else _THOUGHT).finditer(whole):  # A call's arguments may spell a tag.
        if found["stray"]:  # Whatever opened this thought, all so far was part of it.
            thoughts, texts, end = [whole[: found.start()].removeprefix(OPEN)], [], found.end()
        elif found["thought"] is not None:
            thoughts.append(found["thought"])
            texts.append(whole[end : found.start()])
            end = found.end()
            said = said if found["closed"] else whole[len(OPEN) * opened : found.start()]
    rest = "\n".join(text for text in (*texts, whole[end:]) if text)
    calls, text = _read_calls(rest, schemas) if schemas else ([], rest)
    content = written
    if calls and not any(call.problem for call in calls):
        content = (whole[len(OPEN) * opened : end] + _read_calls(whole[end:], schemas)[1]).strip()
    thought = "\n".join(thoughts).strip()
    return ParsedReply(written, thought, text, calls, _message({"content": content}, calls), said, opened)


def _by_template(reply: ParsedReply, parse: Callable[..., Message], has_tools: bool, finished: bool) -> ParsedReply:
    try:
        message = parse()
        calls = [_call_of(call.get("function", call)) for call in message.get("tool_calls") or () if has_tools]
        # The parser takes the end of the text for the end of a call. After a whole call, more text would be content.
        if calls and not finished and parse("x").get("content") == message.get("content"):
            calls[-1] = _unreadable("it was cut off")
    except Exception as error:
        return reply._replace(calls=[_unreadable(error)] * has_tools)
    thought, content = reasoning_of(message), message.get("content") or ""
    if thought and not reply.thought and not (content or calls):
        reply = reply._replace(said="")
    if calls or (thought and not reply.thought):
        reply = reply._replace(thought=thought, text=content, calls=calls)
    return reply._replace(message=_message(message, calls)) if has_tools else reply


def _message(fields: Message, calls: list[ToolCall]) -> Message:
    message = {key: value for key, value in fields.items() if key != "tool_calls"}
    message = {"role": "assistant", **message, "content": message.get("content") or ""}
    if made := [{"name": call.name, "arguments": call.arguments} for call in calls if call.problem is None]:
        message["tool_calls"] = [{"type": "function", "function": function} for function in made]
    return message


def _read_calls(text: str, schemas: Sequence[Schema]) -> tuple[list[ToolCall], str]:
    """The calls in a text that has no thought, and the rest of it."""
    if bare := _BARE.match(text):
        return _read_body(text[bare.end() :], schemas), ""
    calls = []
    for body, closed in _TAGGED.findall(text):
        calls += _read_body(body, schemas) if closed else [_unreadable("it has no </tool_call>")]
    return calls, _TAGGED.sub("", text)


def _read_body(body: str, schemas: Sequence[Schema]) -> list[ToolCall]:
    try:
        if function := _FUNCTION.fullmatch(body.strip()):
            tools = {schema["function"]["name"]: schema for schema in schemas}
            typed = partial(from_text, tools.get(function[1]))
            return [ToolCall(function[1], {key: typed(key, text) for key, text in _PARAMETER.findall(function[2])})]
        found = json.loads(body)
        return [_call_of(call) for call in (found if isinstance(found, list) and found else [found])]
    except (ValueError, RecursionError) as error:
        return [_unreadable(error)]


def _call_of(found: Any) -> ToolCall:
    if not isinstance(found, dict) or not isinstance(found.get("name"), str):
        return _unreadable("it has no name")
    arguments = found.get("arguments", found.get("parameters", {}))
    if not isinstance(arguments, dict):
        return _unreadable("its arguments are not an object")
    return ToolCall(found["name"], arguments)


def _unreadable(cause: object) -> ToolCall:
    return ToolCall("unknown", {}, f"The call cannot be read: {cause}")
