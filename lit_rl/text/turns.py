"""What a model must write for one reply, and what a template writes between two replies.

Nothing here needs markers in the template. Each text is found from the difference between two renderings.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from os.path import commonprefix

from lit_rl.errors import UsageError, require
from lit_rl.text.messages import Message
from lit_rl.text.template import MARK, QUESTION, REASONING, Template, calling, reasoning_of, with_inline_thought

_PIECES = re.compile(r"(?s)<[^<>\s]+>|\[[^\[\]\s]+\]|.")  # Renderings are compared without cutting a tag in half.
_OPEN_THOUGHT = re.compile(r"<think>(\s*)\Z")
_INLINE_THOUGHT = re.compile(r"(?s)\s*<think>(.*?)</think>\s*")
_ANSWER: Message = {"role": "assistant", "content": MARK}


class ThinkingIsOff(UsageError):
    """A reply has reasoning, which the model could not write after this generation prompt."""


def reply_text(template: Template, context: Sequence[Message], cue: str, reply: Message) -> str:
    """What follows `cue`, the rendered context and generation prompt, to the end of the rendered reply."""
    content, reasoning = reply.get("content") or "", reasoning_of(reply)
    text, skipped = _after_cue(template, context, cue, reply)
    opened, inline = _OPEN_THOUGHT.search(cue), _INLINE_THOUGHT.match(content)
    if inline and not reasoning:
        reasoning, content = inline[1], content[inline.end() :]
        if opened and (skipped or "<think>" in text or "</think>" not in text):  # The cue has written that tag.
            reply = reply | {"content": content, "reasoning_content": reasoning.strip()}
            text, skipped = _after_cue(template, context, cue, reply)
        elif "</think>" not in text and reasoning.strip() not in text.replace(content, "", 1):
            skipped = skipped or "</think>" * cue.rstrip().endswith("</think>")
            text = inline[0] + text  # The template strips a thought even from the newest reply.

    require(
        content.strip() in text or reply.get("tool_calls") or template.shows([*context, reply], "content"),
        f"The chat template rewrites message {len(context) + 1}, so that its text is lost. Set another "
        "`chat_template` on the module, or render the chat yourself and give it as `dialogue`.",
    )
    lost = bool(reasoning_of(reply)) and not template.shows([*context, reply], *REASONING)
    if opened and (lost or (skipped and "</think>" not in text)):  # The model has to finish the open thought.
        thought = reasoning.strip() + opened[1] if reasoning.strip() else ""
        return thought + (text if text.lstrip().startswith("</think>") else f"</think>{opened[1] * 2}{text}")
    thinking = replace(template, variables={**template.variables, "enable_thinking": True})
    if lost and not thinking.shows([*context, reply], *REASONING):
        require(
            "<think>" in template.text or "think" not in template.text.lower(),
            f"The chat template leaves out the reasoning of message {len(context) + 1}, and has tags of its own for a "
            "thought. Write the reasoning in `content` with those tags, set another `chat_template`, or remove it.",
        )
        return reply_text(template, context, cue, with_inline_thought(reply))
    if lost or (skipped.strip() and reasoning.strip() and not opened):
        raise ThinkingIsOff(
            f"Message {len(context) + 1} has reasoning, but the generation prompt turns thinking off. Turn it on in "
            "chat_template_kwargs, as with {'enable_thinking': True}, or remove the reasoning."
        )
    return text


def _after_cue(template: Template, context: Sequence[Message], cue: str, reply: Message) -> tuple[str, str]:
    """The rendered reply after its header, and any end of the cue that the rendered reply does not have."""
    whole = template.render([*context, reply])
    if whole.startswith(cue):
        return whole[len(cue) :], ""
    # The reply may change how earlier turns are rendered, so compare only what follows the last of them.
    marked = [*context[:-1], context[-1] | {"content": MARK}]
    _, in_cue, cue = template.render(marked, cue=True).partition(MARK)
    _, in_whole, whole = template.render([*marked, reply]).partition(MARK)
    shared = len(_shared(cue, whole))
    text, skipped = whole[shared:], cue[shared:]
    is_bare = text.lstrip().startswith((reply.get("content") or "").strip())
    require(
        in_cue and in_whole and (is_bare or not skipped.strip() or re.search("think|thought|channel", skipped)),
        f"The chat template rewrites message {len(context) + 1}, so that it does not follow the generation prompt. "
        "Set another `chat_template` on the module, or render the chat yourself and give it as `dialogue`.",
    )
    return text, skipped


def continued(template: Template, context: Sequence[Message], start: str, rest: Message) -> tuple[str, str]:
    """The prompt for a reply whose `start` is already written, and the text of the `rest` of that reply."""
    require(
        not reasoning_of(rest),
        "The prompt ends with the start of the reply, so no reasoning can come before it. Remove one of the two.",
    )
    cue = template.render(context, cue=True)
    before, found, after = reply_text(template, context, cue, rest | {"content": start + MARK}).partition(MARK)
    require(found, "The chat template leaves out the start of the reply. End the prompt with a user message.")
    if start.lstrip().startswith("<think>") and "</think>" not in start:  # The thought itself goes on.
        before = start.lstrip().removeprefix("<think>").lstrip() if _OPEN_THOUGHT.search(cue) else start
    return cue + before, (rest.get("content") or "") + after


def between_replies(template: Template, messages: Sequence[Message], stops: Collection[str]) -> tuple[str, str]:
    """The end of a reply, then these messages and the next generation prompt. Also that end, if it is the last.

    The reply is a stand-in, which has a call for each tool message.
    """
    results = [message for message in messages if message["role"] == "tool"]
    reply = calling(*(result.get("name") or "f" for result in results), argument=MARK) if results else _ANSWER
    linked = []
    calls = iter(reply.get("tool_calls", ()))
    for message in messages:
        if message["role"] == "tool":
            call = next(calls)
            call["id"] = message.get("tool_call_id", call["id"])
            message = {"name": call["function"]["name"], "tool_call_id": call["id"]} | message
        linked.append(message)
    template.check([QUESTION, *([calling("f")] if results else []), *linked])

    def after_reply(chat: list[Message], cue: bool) -> str:
        _, found, text = template.render([QUESTION, *chat], cue).rpartition(MARK)
        require(found, "The chat template leaves out earlier replies, so a chat cannot go on by appending to it.")
        return text

    text, ending = after_reply([reply, *linked], True), after_reply([_ANSWER], False)
    if results:  # What closes the call itself is the model's to write.
        closed = after_reply([reply], False)
        ends = [closed.find(end) for end in (*stops, *_PIECES.findall(ending.strip())[:1]) if end in closed]
        body = _shared(closed[: min(ends, default=None)], text)
        text, ending = text[len(body) :], closed[len(body) :]
    return text, ending


def _shared(first: str, second: str) -> str:
    return "".join(commonprefix([_PIECES.findall(first), _PIECES.findall(second)]))
