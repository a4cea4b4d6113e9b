"""From an agent's messages to token ids, and from sampled ids to its reply.

A call that repeats an earlier call's messages and its reply, and only adds to them, goes on from that call's own ids.
The comparison is of what the messages say, since no client gives a reply back exactly as the model wrote it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

from lit_rl.errors import UsageError
from lit_rl.rollouts.agents.requests import ChatRequest
from lit_rl.sampling import Sampling
from lit_rl.sampling.constraints import Stops
from lit_rl.text.codec import Codec
from lit_rl.text.example import Example
from lit_rl.text.messages import Message
from lit_rl.text.replies import CLOSE, OPEN, ParsedReply, read_reply, read_text
from lit_rl.text.template import QUESTION, reasoning_of
from lit_rl.types import Opening

Gist = tuple[str, Any, list[Any]]  # a message's role, its words or parts, and its tool calls


@dataclass(eq=False)
class Prepared:
    """A request with the ids that its reply is to follow.

    Args:
        parent: The call that it goes on from, if any.
        opening: What its first tokens were made from, in this call or in the first that it goes on from.
        forced: The last of `prompt_ids`, with which `tool_choice` begins the reply. They are not actions.
    """

    request: ChatRequest
    parent: "Call | None"
    opening: Opening
    prompt_ids: list[int]
    forced: list[int]

    @property
    def added(self) -> list[Message]:
        """The messages that the model reads for the first time."""
        return self.request.messages[len(self.parent.request.messages) + 1 if self.parent else 0 :]


@dataclass(eq=False)
class Call(Prepared):
    """A request that has been answered. `number` counts the episode's requests as they arrive."""

    number: int
    ids: list[int]
    log_probs: list[float]
    finished: bool
    reply: ParsedReply

    @cached_property
    def message(self) -> Message:
        """The reply as the agent gets it."""
        reply, made = self.reply, self.reply.message.get("tool_calls", [])[: self.request.most_calls]
        text = reply.text.strip() if made or reply.text != reply.written else reply.text
        message: Message = {"role": "assistant", "content": text}
        if reply.thought:
            message["reasoning_content"] = reply.thought
        if made:  # Some templates print an id, and insist on nine letters or digits.
            message["tool_calls"] = [{"id": f"c{self.number:05}{i:03}"} | call for i, call in enumerate(made)]
        return message

    @cached_property
    def gists(self) -> list[Gist]:
        return [_gist(message) for message in self.request.messages]

    def is_repeated_in(self, request: ChatRequest, gists: list[Gist]) -> bool:
        """Whether `request`, whose messages have these `gists`, starts with this call's messages and its reply."""
        own, count = self.request, len(self.gists)
        if (request.tools, request.variables) != (own.tools, own.variables) or len(gists) <= count:
            return False
        role, words, made = _gist(self.message)
        # An agent may put back the string that stopped a reply, and keep only the calls of one that has calls.
        forms = [words, *(words + _words(stop) for stop in own.stop), *[""] * bool(made)]
        return gists[:count] == self.gists and gists[count] in [(role, form, made) for form in forms]

    def likeness(self, message: Message) -> int:
        """Tells replies apart that say the same."""
        ids = [[call.get("id") for call in each.get("tool_calls", ())] for each in (message, self.message)]
        return (ids[0] == ids[1]) + (reasoning_of(_with_thought_apart(message)).strip() == self.reply.thought)


def prepare(codec: Codec, request: ChatRequest, earlier: Sequence[Call], columns: dict[str, Any]) -> Prepared:
    """The ids for a request, after the `earlier` calls of its episode. `columns` are the row's."""
    gists, continued = [_gist(message) for message in request.messages], {call.parent for call in earlier}
    parent = max(
        (call for call in reversed(earlier) if call.is_repeated_in(request, gists)),
        key=lambda call: (len(call.gists), call.likeness(request.messages[len(call.gists)]), call not in continued),
        default=None,
    )
    framing = template_columns(codec, request, columns)
    messages, ids = as_template_reads(codec, request.messages, framing), None
    if parent:
        with suppress(UsageError):  # With some templates a chat cannot go on by appending.
            added = codec.observation_ids(messages[len(parent.gists) + 1 :], parent.ids[-1], framing)
            ids, opening = parent.prompt_ids + parent.ids + added, parent.opening
    if ids is None:
        messages = codec.framing.apply(Example(messages)).turns  # with the system prompt, if it has none
        ids = codec.cued_ids(messages, framing)
        parent, opening = None, Opening(messages, framing, len(ids))
    forced = _start_of_call(codec, request.must_call, framing) if request.must_call else []
    return Prepared(request, parent, opening, ids + forced, forced)


def template_columns(codec: Codec, request: ChatRequest, columns: dict[str, Any]) -> dict[str, Any]:
    variables = (columns.get("chat_template_kwargs") or {}) | codec.literal(request.variables)
    return {"tools": codec.literal(request.tools), "chat_template_kwargs": variables}


def as_template_reads(codec: Codec, messages: list[Message], framing: dict[str, Any]) -> list[Message]:
    """One message for each, in which all that the agent wrote stays text."""
    knows_developer = "developer" in codec.framing.template(codec.tokenizer, framing).text
    names, result = dict[str | None, str](), []
    for message in map(_with_thought_apart, messages):
        names |= {call.get("id"): call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool" and message.get("tool_call_id") in names:
            message = {"name": names[message.get("tool_call_id")]} | message
        if message["role"] == "developer" and not knows_developer:
            message = message | {"role": "system"}
        result.append(codec.literal(message))
    return result


def answered(
    codec: Codec, sampling: Sampling, asked: Prepared, number: int, ids: list[int], log_probs: list[float], ended: bool
) -> Call:
    """The call whose reply is `ids`, up to where the request says that it stops.

    A reply that is cut afterwards is the one that stopping there would have given, with any sampler.
    """
    request, forced, stops = asked.request, asked.forced, Stops(sampling, codec)
    context = asked.prompt_ids[: len(asked.prompt_ids) - len(forced)]

    def read(length: int, finished: bool, with_calls: bool = request.most_calls != 0) -> ParsedReply:
        own = forced + ids[:length]
        text = stops.text(own, ended and length == len(ids), False, sampling.min_new_tokens)
        whole, text = text, text[: min((text.find(stop) for stop in request.stop if stop in text), default=None)]
        own = own if text == whole else codec.encode(text)  # A tokenizer's own parser reads ids.
        return read_reply(codec.tokenizer, text, own, context, "", request.tools * with_calls, finished)

    def has_stop(length: int) -> bool:
        text = codec.decode(forced + ids[:length])
        return any(stop in text for stop in request.stop)

    def has_call(length: int) -> bool:
        return "tool_calls" in read(length, False).message

    length, finished = len(ids), ended
    if request.stop and has_stop(length):
        length, finished = bisect_left(range(length), True, lo=1, key=has_stop), True
    reply = read(length, finished)
    if request.most_calls == 1 and len(reply.calls) > 1 and has_call(length):
        length, finished = bisect_left(range(length), True, lo=1, key=has_call), True
        reply = read(length, finished)
    if reply.calls and "tool_calls" not in reply.message:  # A call that cannot be read reaches the agent as text.
        reply = read(length, finished, with_calls=False)
    sampled: dict[str, Any] = {"ids": ids[:length], "log_probs": log_probs[:length], "finished": finished}
    return Call(**vars(asked), number=number, reply=reply._replace(tokens=length), **sampled)


def _start_of_call(codec: Codec, names: list[str], framing: dict[str, Any]) -> list[int]:
    """The ids with which the template begins every call of these tools."""

    def written(name: str, arguments: dict[str, Any]) -> list[int]:
        call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}
        chat = Example([QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}])
        return codec.last_exchange(replace(chat, columns=framing))[1]

    calls: Any = [written(codec.literal(name), arguments) for name in names for arguments in ({}, {"x": 0})]
    return list(commonprefix(calls))


def _with_thought_apart(message: Message) -> Message:
    """A reply whose thought came back inside its content, with that thought where templates look for it."""
    content = message["content"]
    if message["role"] != "assistant" or not (content.lstrip().startswith(OPEN) and CLOSE in content):
        return message
    reply = read_text(content)
    return message | {"content": reply.text.strip(), "reasoning_content": reply.thought}


def _gist(message: Message) -> Gist:
    if message["role"] != "assistant":
        return message["role"], message["content"], []
    made = [call["function"] for call in message.get("tool_calls", ())]
    return "assistant", _words(_with_thought_apart(message)["content"]), made


def _words(text: str) -> str:
    return "".join(text.split())
