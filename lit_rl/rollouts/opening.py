"""An episode's prompt: the row's, with what its environment's `reset` adds."""

from typing import Any

from lit_rl.errors import require
from lit_rl.rollouts.contents import Content, joined
from lit_rl.text.messages import Message
from lit_rl.types import Prompt

BLANK = {"role": "user", "content": ""}  # the prompt of a row that has none, in a chat


def extended(prompt: Prompt, added: Content | list[Message] | None, needs_chat: bool) -> Prompt:
    """The prompt with what `reset` returned. Text and images join the prompt's last text, and messages follow it."""
    turns: Any = prompt
    if isinstance(prompt, str):
        if not needs_chat and not isinstance(added, list):
            return prompt + (added or "")
        turns = [{"role": "user", "content": prompt}]
    if isinstance(added, list) and "role" in added[0]:
        own_system = added[0]["role"] == "system"  # It takes the place of the prompt's.
        before = [turn for turn in turns if turn != BLANK and not (own_system and turn["role"] == "system")]
        return [*added[:own_system], *before, *added[own_system:]]
    require(
        not isinstance(added, list) or turns[-1]["role"] != "assistant",
        "The prompt ends with the start of a reply, which cannot hold the image that `reset` returned. End it with a "
        "user message.",
    )
    if added and turns[-1]["role"] in ("system", "developer"):
        turns = [*turns, BLANK]
    return [*turns[:-1], turns[-1] | {"content": joined(turns[-1]["content"], added)}] if added else turns


def is_blank(prompt: Prompt) -> bool:
    return prompt == "" or prompt[-1] == BLANK
