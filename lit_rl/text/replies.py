"""Finds the tool calls in a reply. They are read as JSON or as text, and never evaluated.

A tokenizer that can parse its model's replies does so. For the others, these forms are known:

    Qwen, SmolLM     <tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>, or a list of such objects
    Qwen3-Coder      <tool_call><function=add><parameter=a>1</parameter></function></tool_call>
    Llama 3          {"name": "add", "parameters": {"a": 1}} as the whole reply, perhaps after <|python_tag|>
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from lit_rl.text.messages import Message

_TAGGED = re.compile(r"<tool_call>(.*?)(?:(</tool_call>)|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_BARE = re.compile(r'\s*(?:<\|python_tag\|>|(?=\{.*?"name"\s*:.*"(?:parameters|arguments)"\s*:))', re.DOTALL)


@dataclass
class ToolCall:
    """A call, or with a `problem`, something that was meant as one and cannot be read."""

    name: str = "unknown"
    arguments: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


def read_reply(
    tokenizer: Any, text: str, ids: list[int], context: list[int], schemas: list[dict[str, Any]]
) -> tuple[Message, list[ToolCall]]:
    """The reply as an assistant message, and its calls. `context` holds the ids that came before `ids`."""
    if getattr(tokenizer, "response_template", None) is not None:
        try:
            message = tokenizer.parse_response(ids, prefix=context, tools=schemas)
            calls = [_call_of(call.get("function", call)) for call in message.get("tool_calls") or ()]
        except Exception as error:
            message, calls = {"content": text}, [_unreadable(error)]
    else:
        message, calls = _read_text(text, schemas)
    message = {key: value for key, value in message.items() if key != "tool_calls"}
    message = {"role": "assistant", **message, "content": message.get("content") or ""}
    if made := [{"name": call.name, "arguments": call.arguments} for call in calls if call.problem is None]:
        message["tool_calls"] = [{"type": "function", "function": function} for function in made]
    return message, calls


def _read_text(text: str, schemas: list[dict[str, Any]]) -> tuple[Message, list[ToolCall]]:
    thoughts, closing, rest = text.rpartition("</think>")  # A call that is only thought about is not made.
    if rest.lstrip().startswith("<think>"):
        return {"content": text}, []
    if bare := _BARE.match(rest):
        calls, content = _read_body(rest[bare.end() :], schemas), ""
    else:
        calls, content = [], _TAGGED.sub("", rest)
        for body, closed in _TAGGED.findall(rest):
            calls += _read_body(body, schemas) if closed else [_unreadable("it has no </tool_call>")]
    if not calls or any(call.problem for call in calls):
        return {"content": text}, calls
    return {"content": (thoughts + closing + content).strip()}, calls


def _read_body(body: str, schemas: list[dict[str, Any]]) -> list[ToolCall]:
    try:
        if function := _FUNCTION.fullmatch(body.strip()):
            name, texts = function[1], dict(_PARAMETER.findall(function[2]))
            return [ToolCall(name, {key: _typed(name, key, text, schemas) for key, text in texts.items()})]
        found = json.loads(body)
        return [_call_of(call) for call in (found if isinstance(found, list) and found else [found])]
    except (ValueError, RecursionError) as error:
        return [_unreadable(error)]


def _typed(tool: str, argument: str, text: str, schemas: list[dict[str, Any]]) -> Any:
    """Only the schema says whether the text 7 is a number or a string."""
    parameters = {schema["function"]["name"]: schema["function"]["parameters"]["properties"] for schema in schemas}
    if parameters.get(tool, {}).get(argument, {}).get("type", "string") == "string":
        return text
    return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))


def _call_of(found: Any) -> ToolCall:
    if not isinstance(found, dict) or not isinstance(found.get("name"), str):
        return _unreadable("it has no name")
    arguments = found.get("arguments", found.get("parameters", {}))
    if not isinstance(arguments, dict):
        return _unreadable("its arguments are not an object")
    return ToolCall(found["name"], arguments)


def _unreadable(cause: object) -> ToolCall:
    return ToolCall(problem=f"The call cannot be read: {cause}")
