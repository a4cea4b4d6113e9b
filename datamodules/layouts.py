"""From a row in any of the usual layouts to an `Example`."""

import json
import math
import re
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any

from lit_rl.errors import UsageError, require
from lit_rl.types import Example

COLUMNS = ("prompt", "completion", "text", "messages", "dialogue", "chosen", "rejected", "reward", "label")
_MAY_FOLLOW = {
    None: ("system", "developer", "user"),
    "system": ("system", "developer", "user", "assistant"),
    "developer": ("developer", "user"),
    "user": ("assistant",),
    "assistant": ("user", "tool", "system"),
    "tool": ("tool", "assistant"),
}


def parse_row(row: Any, bare_prompts: bool) -> Example:
    """A bare string is a prompt if `bare_prompts`, and otherwise an output that follows a start token."""
    if isinstance(row, str):
        return Example([row] if bare_prompts else ["", row])
    if isinstance(row, list | tuple):
        return Example(_turns(row, "the row"))
    require(isinstance(row, Mapping), f"A row must be text, a list of turns or a dict, but is {row!r}.")
    given = {name: row[name] for name in COLUMNS if row.get(name) is not None}
    score = given.get("reward", given.get("label"))
    columns = {name: value for name, value in row.items() if name != "prompt"}
    prompt = _prompt(given["prompt"]) if "prompt" in given else None

    if "chosen" in given or "rejected" in given:
        require("chosen" in given and "rejected" in given, "A pair needs both `chosen` and `rejected`.")
        turns, rejected = _pair(prompt, given["chosen"], given["rejected"])
        return Example(turns, score, rejected, columns)
    if "messages" in given or "dialogue" in given:
        name = "messages" if "messages" in given else "dialogue"
        return Example(_turns(given[name], f"`{name}`"), score, None, columns)
    if "completion" in given:
        if prompt is None:
            raise UsageError(
                "There is a `completion` but no `prompt`. Say which column it is, as in "
                "columns={'prompt': 'question'}, or call the completion `text` to train on it alone."
            )
        return Example(_followed(prompt, given["completion"], "completion"), score, None, columns)
    if "text" in given and (prompt is None or not bare_prompts):
        return Example(["", text(given["text"], "text")], score, None, columns)
    if prompt is None:
        raise UsageError(
            f"There is no `prompt`, `text`, `messages`, `dialogue` or `chosen` among the filled columns: "
            f"{', '.join(name for name, value in row.items() if value is not None)}. Say which is which, as in "
            "columns={'prompt': 'question'} or --data.columns.prompt question. If those are not column names, "
            "make the header the file's first line."
        )
    return Example(prompt, score, None, columns)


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


def with_reply(context: list[Any], reply: str) -> list[Any]:
    return [*context, {"role": "assistant", "content": reply} if isinstance(context[0], dict) else reply]


def _prompt(value: Any) -> list[Any]:
    return _turns(value, "`prompt`") if isinstance(value, list | tuple) else [text(value, "prompt")]


def _followed(context: list[Any], reply: Any, name: str) -> list[Any]:
    if not isinstance(reply, list | tuple):
        return _turns(with_reply(context, text(reply, name)), f"`prompt` with `{name}`")
    if isinstance(context[0], str):
        context = [{"role": "user", "content": context[0]}] if context[0] else []
    # Some data sets repeat the prompt at the start of the replies.
    whole = list(reply[: len(context)]) == context or (len(reply) > 1 and reply[0].get("role") != "assistant")
    return _turns(reply if whole else [*context, *reply], f"`{name}`")


def _turns(value: Any, name: str) -> list[Any]:
    if isinstance(value, str):  # A table's cell holds a list as JSON.
        try:
            value = json.loads(value)
        except json.JSONDecodeError:
            value = None
    require(isinstance(value, list | tuple) and value, f"{name} must be a list of turns, in JSON if in a table.")
    if all(isinstance(turn, str) for turn in value):
        return list(value)
    previous = None
    for place, message in enumerate(value, 1):
        require(
            isinstance(message, Mapping) and "role" in message and isinstance(message.get("content"), str),
            f"Turn {place} of {name} must have a `role` and text as its `content`, but is {message!r:.200}.",
        )
        require(
            message["role"] in _MAY_FOLLOW[previous],
            f"The roles of {name} are out of order: turn {place} is {message['role']!r}, where "
            f"{' or '.join(_MAY_FOLLOW[previous])} should come. Make user and assistant take turns.",
        )
        previous = message["role"]
    return [{key: item for key, item in message.items() if item is not None} for message in value]


def _pair(prompt: list[Any] | None, chosen: Any, rejected: Any) -> tuple[list[Any], str]:
    if prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
        # Whole transcripts: the prompt ends after the last "Speaker:" that they share, or the last word.
        shared = commonprefix([chosen, rejected])
        cue = re.match(r"(?s).*\n\w+:", shared) or re.match(r"(?s).*\S(?=\s)", shared)
        end = cue.end() if cue else 0
        return [chosen[:end], chosen[end:]], rejected[end:]
    good = Example(_followed(prompt or [""], chosen, "chosen"))
    bad = Example(_followed(prompt or [""], rejected, "rejected"))
    require(
        good.context == bad.context and good.reply is not None and bad.reply is not None,
        "`chosen` and `rejected` must end with a reply, and differ in that reply alone.",
    )
    return good.turns, bad.reply or ""
