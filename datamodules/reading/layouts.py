"""From a row in any of the usual layouts to an `Example`."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from os.path import commonprefix
from typing import Any

import numpy as np

from lit_rl.errors import UsageError, require
from lit_rl.text.example import Example
from lit_rl.text.framing import ROW_FRAMING
from lit_rl.text.messages import decoded, read_messages, read_template_columns, split_reply_start

_CHATS = ("messages", "dialogue")
SEPARATOR = "\n\n"  # between the turns of an Alpaca row that stays plain text
COLUMNS = (
    *_CHATS,
    "conversations",
    "prompt",
    "completion",
    "text",
    "chosen",
    "rejected",
    "reward",
    "label",
    *ROW_FRAMING,
)
# A cell that spells out messages. Any other JSON may be the very text that a model should write.
_SPELT_MESSAGES = re.compile(
    r"""(?s)[\s\[]*\{(?=.*["'](role|from)["']\s*:\s*["'](user|assistant|human|gpt)["'])"""
    r"""(?=.*["'](content|value|tool_calls)["']\s*:)"""
)
_PROMPT_NAMES = ("question", "query", "input", "problem", "context", "history", "conversation")
_BOOKKEEPING = re.compile(r"(^|_)(id|idx|index|source|subset|split|category|model|score|rating)($|_)")


def parse_row(row: Any, bare_prompts: bool) -> Example:
    """A bare string is a prompt if `bare_prompts`, and otherwise an output that follows a start token."""
    if isinstance(row, str):
        return Example([row] if bare_prompts else ["", row])
    if isinstance(row, list | tuple):
        return Example(_turns(row, "the row"))
    if not isinstance(row, Mapping):
        raise UsageError(f"A row must be text, a list of turns or a dict, but is {row!r:.200}.")
    given = {name.lower(): value for name, value in row.items() if value is not None}
    if "conversations" in given and not given.keys() & {"prompt", "text", *_CHATS}:  # ShareGPT
        given["messages"] = given["conversations"]
    example = _layout(given | _alpaca(given), bare_prompts)
    example.score = given.get("reward", given.get("label"))
    example.columns = {name: value for name, value in row.items() if name != "prompt"}
    if example.is_chat:
        example.columns = read_template_columns(example.columns)
        example = example.as_chat()  # for the `system` column
    return example


def is_alpaca(row: Any, example: Example) -> bool:
    """Whether the example's plain prompt is the row's instruction, which nothing yet sets apart from its output."""
    if example.is_chat or not isinstance(row, Mapping):
        return False
    if "instruction" not in map(str.lower, row) and not example.columns.keys() >= row.keys():
        return False  # A task has made its own turns of an `input` and an `output`.
    try:
        given = {name.lower(): value for name, value in row.items() if value is not None}
        return _alpaca(given).get("prompt") == example.context
    except UsageError:  # A task has read the row in its own way.
        return False


def separated(example: Example, first: bool) -> Example:
    """With a separator around each later prompt, and after the `first` one unless a prompt template frames that."""
    turns = list(example.turns)
    turns[2::2] = [SEPARATOR + turn + SEPARATOR for turn in turns[2::2]]
    turns[0] += SEPARATOR * first
    return replace(example, turns=turns)


def text(value: Any, name: str) -> str:
    require(isinstance(value, str), f"`{name}` must be text, but is {value!r}. Put it in quotes.")
    return value


def number(value: Any, name: str = "The score") -> float:
    """A finite number, which a table's cell holds as text."""
    require(value not in (None, ""), f"{name} is missing. Give every row a number in its `reward` column.")
    try:
        result = float({"true": 1, "false": 0}.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        result = math.nan
    require(math.isfinite(result), f"{name} must be a number such as 0.5, but is {value!r}.")
    return result


def _layout(given: dict[str, Any], bare_prompts: bool) -> Example:
    prompt = _text_or_turns(given["prompt"], "prompt") if "prompt" in given else None
    prompt = [prompt] if isinstance(prompt, str) else prompt
    name = next((name for name in _CHATS if given.get(name, "") != ""), None)
    if given.get("chosen", "") != "" or given.get("rejected", "") != "" or {"chosen", "rejected"} <= set(given):
        return _pair(prompt, name, given)
    if name is not None:
        chat = Example(_turns(given[name], f"`{name}`"))
        if prompt and chat.is_chat and not any(turn["role"] == "user" for turn in chat.turns):
            return _exchange(prompt, chat.turns, name)
        if chat.reply is not None or "completion" not in given:
            return chat
        prompt = chat.turns
    if "completion" in given:
        if prompt is None:
            raise UsageError(
                "There is a `completion` but no `prompt`. Say which column it is, as in "
                "columns={'prompt': 'question'}, or call the completion `text` to train on it alone."
            )
        return _exchange(prompt, _text_or_turns(given["completion"], "completion"), "completion")
    if "text" in given and (prompt is None or not bare_prompts):
        whole = text(given["text"], "text")
        require(
            prompt is None or (isinstance(prompt[0], str) and whole.startswith("".join(prompt))),
            "There is a `prompt`, and a `text` that does not start with it. If the text is the reply, set "
            "columns={'completion': 'text'}. To train on the text alone, remove the `prompt` column.",
        )
        return Example(["", whole])
    if prompt is None:
        raise UsageError(
            f"There is no `prompt`, `text`, `messages`, `dialogue` or `chosen` among the filled columns: "
            f"{', '.join(given)}. Say which is which, as in columns={{'prompt': 'question'}} or "
            "--data.columns.prompt question. If those are not column names, make the header the file's first line."
        )
    if bare_prompts and isinstance(prompt[0], dict):
        prompt, start = split_reply_start(prompt)
        return Example(prompt, reply_start=start)
    return Example(prompt)


def _alpaca(given: dict[str, Any]) -> dict[str, Any]:
    """The `prompt` and `completion` of a row with an `instruction`, or else an `input` and an `output`.

    It has none if other columns already hold them.
    """
    instruction, has_prompt = given.get("instruction"), given.keys() & {"prompt", "text", *_CHATS}
    if instruction is None:
        if has_prompt or "chosen" in given or not all(isinstance(given.get(n), str) for n in ("input", "output")):
            return {}
    elif has_prompt and given.get("prompt") != instruction:
        return {}
    parts = [text(given[name], name) for name in ("instruction", "input", "context") if name in given]
    history = decoded(given.get("history") or [], "`history`")
    require(
        isinstance(history, list) and all(np.shape(pair) == (2,) for pair in history),
        "`history` must be a list of [instruction, output] pairs.",
    )
    earlier = [text(turn, "history") for pair in history for turn in pair]
    outputs = [given[name] for name in ("output", "response") if isinstance(given.get(name), str)]
    reply = given.get("completion", next(iter(outputs), None))
    prompt = [*earlier, "\n\n".join(part for part in parts if part.strip())]
    return {"prompt": prompt} | ({} if reply is None else {"completion": reply})


def _text_or_turns(value: Any, name: str) -> str | list[Any]:
    if isinstance(value, list | tuple | Mapping) or (isinstance(value, str) and _SPELT_MESSAGES.match(value)):
        return _turns(value, f"`{name}`")
    return text(value, name)


def _turns(value: Any, name: str) -> list[Any]:
    value = decoded(value, f"{name} must be a list of turns, but")
    value = [value] if isinstance(value, Mapping) else value
    require(isinstance(value, list | tuple) and value, f"{name} must be a list of turns, in JSON if in a table.")
    return list(value) if all(isinstance(turn, str) for turn in value) else read_messages(value, name, _later)


def _later(image: Any) -> Any:
    """The data module reads a message's images, since it knows the file's folder and the limits."""
    return image


def _exchange(prompt: list[Any], reply: str | list[Any], name: str) -> Example:
    """A prompt and what follows it. Some data sets repeat the prompt, or its end, at the start of the replies."""
    plain = isinstance(prompt[0], str)
    if isinstance(reply, str):
        if plain:
            return Example([*prompt, reply])
        reply = [{"role": "assistant", "content": reply}]
    require(isinstance(reply[0], dict), f"`{name}` must be one text, or messages, but is a list of texts.")
    roles = [message["role"] for message in reply]
    # A trajectory may hold a user's later turns without the first.
    goes_on = roles[0] == "assistant" and prompt[0] not in (message["content"] for message in reply)
    if prompt == [""] or (plain and "user" in roles and not goes_on):
        return Example(reply)
    context = Example(prompt).as_chat().turns if plain else prompt
    if repeated := next((n for n in range(len(reply) - 1, 0, -1) if context[-n:] == reply[:n]), 0):
        return Example([*context, *reply[repeated:]])
    if roles[0] != "assistant":
        # After a prompt that still awaits its reply, a chat of its own can only be that prompt written again.
        is_whole = reply[0] == context[0] or ("user" in roles and context[-1]["role"] == "user")
        return Example(reply if is_whole else [*context, *reply])
    context, start = split_reply_start(context)
    require(
        len(reply) == 1 or not start,
        f"`prompt` ends with the start of a reply, so `{name}` must be the one message that continues it.",
    )
    return Example([*context, *reply], reply_start=start)


def _pair(prompt: list[Any] | None, chat: str | None, given: dict[str, Any]) -> Example:
    require("chosen" in given and "rejected" in given, "A pair needs both `chosen` and `rejected`.")
    chosen, rejected = (_text_or_turns(given[name], name) for name in ("chosen", "rejected"))
    is_reply = isinstance(chosen, str) or len(chosen) == 1
    if chat and prompt in (None, [""]) and not is_reply and _opens_with_reply(chosen):
        earlier = Example(_turns(given[chat], f"`{chat}`"))
        prompt = prompt if earlier.reply is not None else earlier.turns
    elif chat and prompt in (None, [""]) and is_reply:
        earlier = Example(_turns(given[chat], f"`{chat}`"))
        prompt = earlier.context
        require(
            earlier.reply in (None, *(r if isinstance(r, str) else Example(r).reply for r in (chosen, rejected))),
            f"`{chat}` ends with a reply that is neither `chosen` nor `rejected`. Remove that reply.",
        )
    if prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
        return _transcripts(chosen, rejected, given)
    if all(isinstance(side, list) and isinstance(side[0], str) for side in (chosen, rejected)):
        require(
            chosen[0] == rejected[0] and (prompt is None or prompt == chosen[: len(prompt)] == rejected[: len(prompt)]),
            "As lists of texts, `chosen` and `rejected` must be whole dialogues that open with the same prompt. If "
            "they are several replies to choose from, make a row of each pair.",
        )
        good, bad = Example(list(chosen)), Example(list(rejected))
    else:
        good, bad = _exchange(prompt or [""], chosen, "chosen"), _exchange(prompt or [""], rejected, "rejected")
        if good.is_chat != bad.is_chat:  # One side is a text after a plain prompt.
            good, bad = good.as_chat(), bad.as_chat()
    require(
        good.reply is not None and bad.reply is not None,
        "`chosen` and `rejected` must each end with a reply. Remove what follows the assistant's last turn.",
    )
    if good.prompt != bad.prompt:
        return _trajectories(good, bad, prompt, given)
    if not good.context:
        raise _no_prompt([name for name in given if name not in COLUMNS])
    is_text = not bad.is_chat or bad.turns[-1].keys() == {"role", "content"}
    return replace(good, rejected=bad.reply if is_text else bad.turns[-1])


def _opens_with_reply(turns: Any) -> bool:
    return isinstance(turns[0], dict) and turns[0]["role"] == "assistant"


def forks(chosen: list[Any], rejected: list[Any]) -> list[int]:
    """The places at which both chats, or both dialogues, have a reply to the same turns."""
    places = []
    for place, both in enumerate(zip(chosen, rejected, strict=False)):
        if place and all(turn["role"] == "assistant" if isinstance(turn, dict) else place % 2 for turn in both):
            places.append(place)
        if both[0] != both[1]:
            break
    return places


def _trajectories(good: Example, bad: Example, prompt: list[Any] | None, given: dict[str, Any]) -> Example:
    """They start after the row's prompt. Without one, they start at the last reply before which they are equal."""
    places = forks(good.turns, bad.turns)
    if not places and _opens_with_reply(good.turns) and _opens_with_reply(bad.turns):
        raise _no_prompt([name for name in given if name not in COLUMNS])
    require(
        places and not good.reply_start and not bad.reply_start,
        "`chosen` and `rejected` must answer the same prompt, but they differ before their first reply. Give both the "
        "same opening, or remove the row.",
    )
    asked = math.inf if prompt in (None, [""]) else len(Example(prompt or []).context)
    start = next((place for place in places if place >= asked), places[-1])
    return Example(good.turns, rejected=bad.turns[start:], reply_turns=len(good.turns) - start)


def _transcripts(chosen: str, rejected: str, given: dict[str, Any]) -> Example:
    """The prompt ends after the last "Speaker:" that two whole transcripts share, or else the last word."""
    shared = commonprefix([chosen, rejected])
    speaker = re.match(r"(?s).*\n\w+:", shared)
    unread = [
        name
        for name, value in given.items()
        if name not in COLUMNS
        and (name in _PROMPT_NAMES or not (speaker or _BOOKKEEPING.search(name)))
        and (isinstance(value, list) or (isinstance(value, str) and value.strip() not in shared))
    ]
    if unread:
        raise _no_prompt(unread)
    cue = speaker or re.match(r"(?s).*\S(?=\s)", shared)
    end = cue.end() if cue else 0
    return Example([chosen[:end], chosen[end:]], rejected=rejected[end:])


def _no_prompt(others: list[str]) -> UsageError:
    name = next((name for name in (*_PROMPT_NAMES, *others) if name in others), "question")
    return UsageError(
        f"The pair has no `prompt`. Say which column it is, as in columns={{'prompt': {name!r}}}. If `chosen` and "
        "`rejected` each start with the prompt, remove the other columns of text."
    )
