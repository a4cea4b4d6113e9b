"""Writes a reply as OpenAI's clients read it: whole, or as the events of a stream."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from lit_rl.rollouts.agents.exchanges import Call

MODEL = "policy"


def completion(call: Call) -> dict[str, Any]:
    choice = {"index": 0, "message": _message(call), "finish_reason": _finish_reason(call), "logprobs": None}
    return _header("chat.completion") | {"choices": [choice], "usage": _usage(call)}


def events(call: Call) -> Iterator[str]:
    """The reply is whole before its stream begins, so each part of it comes in one piece."""
    header, message = _header("chat.completion.chunk"), _message(call)
    deltas: list[dict[str, Any]] = [{"role": "assistant"}]
    if call.reply.thought:
        deltas.append({"reasoning_content": call.reply.thought})
    if message["content"] is not None:
        deltas.append({"content": message["content"]})
    deltas += [{"tool_calls": [{"index": i} | made]} for i, made in enumerate(message.get("tool_calls", ()))]
    choices: list[dict[str, Any]] = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": _finish_reason(call)})
    chunks = [header | {"choices": [choice]} for choice in choices]
    if call.request.with_usage:
        chunks.append(header | {"choices": [], "usage": _usage(call)})
    yield from (f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))


def _header(kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": MODEL}


def _message(call: Call) -> dict[str, Any]:
    message = dict(call.message)
    if made := message.get("tool_calls"):
        texts = (json.dumps(each["function"]["arguments"], ensure_ascii=False) for each in made)
        written = [x | {"function": x["function"] | {"arguments": text}} for x, text in zip(made, texts, strict=True)]
        message |= {"content": message["content"] or None, "tool_calls": written}
    return message


def _finish_reason(call: Call) -> str:
    return "length" if not call.finished else "tool_calls" if "tool_calls" in call.message else "stop"


def _usage(call: Call) -> dict[str, int]:
    read, written = len(call.prompt_ids), len(call.ids)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
