"""Reads the body of a Chat Completions request. What cannot be honoured is refused, in words that say why."""

from dataclasses import dataclass
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from lit_rl.rollouts.contents import read_sent
from lit_rl.text.messages import Message, read_messages


class Refusal(Exception):
    """An error for the agent, with the fields that OpenAI's clients read."""

    def __init__(self, message: str, code: str | None = None, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.param, self.status = code, param, status


def _object(*required: str, **properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(required), "properties": properties}


_TEXT, _COUNT, _FLAG = {"type": "string", "minLength": 1}, {"type": "integer", "minimum": 1}, {"type": "boolean"}
_FUNCTION = _object("function", type={"const": "function"}, function=_object("name", name=_TEXT))
_HONOURED = {
    "messages": {"type": "array", "minItems": 1, "items": _object("role")},
    "tools": {"type": "array", "items": _FUNCTION},
    "tool_choice": {"anyOf": [{"enum": ["auto", "none", "required"]}, _FUNCTION]},
    "parallel_tool_calls": _FLAG,
    "stop": {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]},
    "max_tokens": _COUNT,
    "max_completion_tokens": _COUNT,
    "stream": _FLAG,
    "stream_options": _object(),
    "chat_template_kwargs": _object(),
}
_SHAPE = Draft202012Validator(_object("messages", **_HONOURED))
# Training decides how tokens are drawn, or the loss would be of another distribution than the samples.
_OVERRULED = {"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "reasoning_effort", "verbosity"}
_OVERRULED |= {"frequency_penalty", "presence_penalty", "repetition_penalty"}
_NO_EFFECT = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_NO_EFFECT |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
# For each of these, the only value that can be served, and what to do in place of another.
_FIXED: dict[str, tuple[Any, str]] = {
    "n": (1, "Make one call for each reply."),
    "response_format": ({"type": "text"}, "Replies are drawn freely, so ask for the format in the prompt."),
    "logprobs": (False, "Remove it."),
    "top_logprobs": (0, "Remove it."),
    "modalities": (["text"], "A reply can only be text."),
}


@dataclass(frozen=True)
class ChatRequest:
    """One call of an agent.

    Args:
        variables: For the chat template.
        must_call: The tools of which the reply has to call one. Empty if it is free.
        most_calls: How many tool calls the reply may make. None if there is no limit.
        with_usage: Whether a stream ends with the counts of tokens.
    """

    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    must_call: list[str]
    most_calls: int | None
    stop: list[str]
    max_tokens: int | None
    stream: bool
    with_usage: bool


def read_request(body: Any) -> ChatRequest:
    if isinstance(body, dict):
        body = {name: value for name, value in body.items() if value is not None}
    if error := best_match(_SHAPE.iter_errors(body)):
        param = ".".join(map(str, error.absolute_path)) or None
        raise Refusal(f"`{param or 'The request'}` is not valid: {error.message:.300}", "invalid_value", param)
    for name in sorted(body.keys() - _HONOURED.keys() - _OVERRULED - _NO_EFFECT):
        if name not in _FIXED:
            raise Refusal(f"lit_rl's endpoint has no `{name}`. Remove it.", "unsupported_parameter", name)
        if body[name] != _FIXED[name][0]:
            message = f"lit_rl's endpoint cannot serve {name}={body[name]!r:.200}. {_FIXED[name][1]}"
            raise Refusal(message, "unsupported_value", name)
    tools, choice, stop = body.get("tools", []), body.get("tool_choice", "auto"), body.get("stop", [])
    names = [tool["function"]["name"] for tool in tools]
    must_call = [choice["function"]["name"]] if isinstance(choice, dict) else names if choice == "required" else []
    if choice not in ("auto", "none") and not set(must_call) & set(names):
        raise Refusal("`tool_choice` asks for a tool that is not in `tools`.", "invalid_value", "tool_choice")
    only_one = isinstance(choice, dict) or not body.get("parallel_tool_calls", True)
    limit = body.get("max_completion_tokens", body.get("max_tokens"))
    return ChatRequest(
        # A client may leave out the content of a reply that had none.
        messages=read_messages([{"content": None} | m for m in body["messages"]], "`messages`", read_sent),
        tools=tools,
        variables=body.get("chat_template_kwargs", {}),
        must_call=must_call,
        most_calls=0 if choice == "none" or not tools else 1 if only_one else None,
        stop=[text for text in ([stop] if isinstance(stop, str) else stop) if text],
        max_tokens=limit and int(limit),
        stream=body.get("stream", False),
        with_usage=bool(body.get("stream_options", {}).get("include_usage")),
    )
