"""Chat messages and tool schemas as people store them, in the one form that chat templates read.

Arrow gives every dict in a column all the keys that any of them has, with None for those that it lacked. So a
None in a dict means "absent" here. Only in arguments and schemas that are stored as JSON text is it a value.
"""

import ast
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from lit_rl.errors import UsageError, require
from lit_rl.text.media import is_empty, is_image_part

Message = dict[str, Any]

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant"}
ROLES |= {"observation": "tool", "function": "tool", "ipython": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")


def decoded(value: Any, name: str) -> Any:
    """What a cell spells out as JSON, or as the Python literal that pandas writes. Other values stay as they are."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        with suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval(value.strip())
        raise UsageError(f"{name} is not valid JSON: {error.msg} at character {error.pos + 1}. Mend it.") from None


def _held(source: Any) -> Any:
    from lit_rl.text.pictures import read_held

    return read_held(source)


def read_messages(turns: Any, name: str, read: Callable[[Any], Any] = _held) -> list[Message]:
    """Copies in which `content` is text and each call's arguments are a dict. Other keys are kept.

    A message with images has a list of parts instead. `read` makes a `Picture` of what an image part holds.
    """
    return [_message(turn, f"Turn {place} of {name}", read) for place, turn in enumerate(turns, 1)]


def split_reply_start(messages: list[Message]) -> tuple[list[Message], str]:
    """A chat prompt without a last assistant message, and that message's text, which the reply continues."""
    *before, last = messages
    if last["role"] != "assistant":
        return messages, ""
    require(before, "The prompt is one assistant message, so there is nothing to reply to. Add a user message.")
    beside = [key for key in ("tool_calls", "reasoning_content", "reasoning", "thinking") if last.get(key)]
    require(
        not beside,
        f"The prompt ends with an assistant message, which the reply continues, but `{', '.join(beside)}` cannot be "
        "continued. Put the start of the reply in `content`, or end the prompt with a user or tool message.",
    )
    return before, last["content"]


def read_template_columns(columns: dict[str, Any]) -> dict[str, Any]:
    """The columns, with `tools` as a list and `chat_template_kwargs` as a dict, or None where a cell is empty."""
    read = {name: _stored(columns[name], f"`{name}`") for name in ("tools", "chat_template_kwargs") if name in columns}
    if (tools := read.get("tools")) is not None:
        listed = tools if isinstance(tools, list) else [tools]
        read["tools"] = [decoded(tool, "A tool in `tools`") for tool in listed]
        require(
            all(isinstance(tool, dict) or callable(tool) for tool in read["tools"]),
            f"`tools` must be a list of JSON schemas, but is {tools!r:.200}.",
        )
    settings = read.get("chat_template_kwargs")
    require(isinstance(settings, dict | None), f"`chat_template_kwargs` must be a dict, but is {settings!r:.200}.")
    return columns | read


def _stored(value: Any, name: str) -> Any:
    """A structure that is stored either as text or as itself."""
    if isinstance(value, str):
        return decoded(value, name) if value.strip() else None
    return _without_fillers(value)


def _without_fillers(value: Any, in_array: bool = False) -> Any:
    """pandas also holds each list as an array, and inside it has made 1.0 of any 1 that another row lacks."""
    if isinstance(value, str) or (getattr(value, "ndim", 0) > 1 and value.dtype == "uint8"):  # an image's pixels
        return value
    if isinstance(value, Mapping):
        return {key: _without_fillers(item, in_array) for key, item in value.items() if item is not None}
    if hasattr(value, "tolist"):
        return _without_fillers(value.tolist(), in_array=True)
    if isinstance(value, list | tuple):
        return [_without_fillers(item, in_array) for item in value]
    return int(value) if in_array and isinstance(value, float) and value.is_integer() else value


def _message(turn: Any, name: str, read: Callable[[Any], Any]) -> Message:
    message = _without_fillers(turn) if isinstance(turn, Mapping) else {}
    if "role" not in message and "from" in message:  # ShareGPT
        message = {{"from": "role", "value": "content"}.get(key, key): item for key, item in message.items()}
    speaker = str(message.get("role")).lower()
    if speaker not in ROLES:
        raise UsageError(f"{name} must have a `role` of system, user, assistant or tool, but is {turn!r:.200}.")
    message["role"] = ROLES[speaker]
    if speaker == "function_call":
        message["tool_calls"], message["content"] = message.get("content"), ""
    if calls := _stored(message.pop("tool_calls", None) or message.pop("function_call", None), name):
        message["tool_calls"] = [_call(call, name) for call in (calls if isinstance(calls, list) else [calls])]
    # Without this, text under another key, such as `text` or `parts`, would pass for an empty message.
    if not ({"content", "value"} & set(turn) or {"tool_calls", "reasoning_content", "thinking"} & set(message)):
        raise UsageError(f"{name} must have its text in `content`, but is {turn!r:.200}.")
    return message | {"content": _content(message.get("content", ""), message["role"], name, read)}


def _content(content: Any, role: str, name: str, read: Callable[[Any], Any]) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    # A tool's data may well have a key called `image`.
    is_data = [role == "tool" and isinstance(part, dict) and "type" not in part for part in parts]
    shown = [is_image_part(part) and not data for part, data in zip(parts, is_data, strict=True)]
    if role == "tool" and not any(shown) and not any(kind in (*_TEXT_PARTS, "audio", "video") for kind in kinds):
        return json.dumps(content, ensure_ascii=False, default=str)  # a result that is data
    require(
        role != "assistant" or not any(shown),
        f"{name} is the assistant's and has an image, but a model can only read images. Move it to a user message.",
    )
    read_parts = [
        _image(part, read) if is_image else {"type": "text", "text": _text(part, kind, name, content)}
        for part, kind, is_image in zip(parts, kinds, shown, strict=True)
    ]
    return read_parts if any(shown) else "".join(part["text"] for part in read_parts)


def _text(part: Any, kind: Any, name: str, content: Any) -> str:
    require(
        kind in (None, *_TEXT_PARTS),
        f"{name} has a part of the type {kind!r}, but only text and images can be read. Remove the part, or the row.",
    )
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise UsageError(f"{name} must have text as its `content`, but has {content!r:.200}. Put it in quotes.")
    return text


def _image(part: Any, read: Callable[[Any], Any]) -> dict[str, Any]:
    """From the form of transformers, OpenAI, Anthropic or MCP. An empty part waits for one of the row's images."""
    if not isinstance(part, dict):
        return {"type": "image", "image": read(part)}
    held = part["source"] if isinstance(part.get("source"), dict) else part
    for key in ("image", "image_url", "url", "bytes", "path", "base64", "data"):
        if not is_empty(source := held.get(key)):
            is_bare = key in ("base64", "data") and isinstance(source, str) and not source.startswith("data:")
            return {"type": "image", "image": read(f"data:;base64,{source}" if is_bare else source)}
    return {"type": "image"} | ({"index": part["index"]} if "index" in part else {})


def _call(call: Any, name: str) -> dict[str, Any]:
    call = decoded(call, f"{name} has a tool call that")
    if isinstance(call, dict) and "function" not in call:
        outer = {key: call[key] for key in ("id", "type") if key in call}
        call = outer | {"function": {key: item for key, item in call.items() if key not in outer}}
    function = call["function"] if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UsageError(f"{name} has a tool call without a function's `name`: {call!r:.200}.")
    given = function.get("arguments", function.get("parameters"))
    arguments = decoded(given or {}, f"{name} calls {function['name']} with `arguments` whose text")
    require(isinstance(arguments, dict), f"{name} must have a dict as a call's `arguments`, not {given!r:.200}.")
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}
