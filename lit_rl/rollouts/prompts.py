"""Prompts that a caller hands over directly, as to `generate`, rather than through a data module."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lit_rl.errors import require
from lit_rl.text.codec import Codec
from lit_rl.text.media import refuse_media
from lit_rl.types import Example, Prompt, Prompts, padded

Row = Prompt | Mapping[str, Any]  # a prompt, or a dict with `prompt` and other columns


def split_row(row: Row, prompt_is_optional: bool = False) -> tuple[Prompt, dict[str, Any]]:
    """Its prompt, and its other columns."""
    if not isinstance(row, Mapping):
        return row, {}
    refuse_media(row)
    row = {"prompt": row["messages"], **row} if "messages" in row else row
    require(
        "prompt" in row or (prompt_is_optional and "role" not in row),
        f"A row needs a `prompt`, but this one has {', '.join(map(str, row))}. A chat is a list of messages, so one "
        "chat is given as [[message, ...]].",
    )
    prompt = row.get("prompt", "")
    if row.get("system"):
        prompt = Example([prompt] if isinstance(prompt, str) else prompt).as_chat(row["system"]).turns
    return prompt, {name: value for name, value in row.items() if name != "prompt"}


def tokenise(codec: Codec, rows: Sequence[Row], prompt_is_optional: bool = False) -> Prompts:
    """Frames each prompt as the training rows were framed."""
    require(not isinstance(rows, str | Mapping), "Give a list of prompts, even for one: [prompt].")
    given = [split_row(row, prompt_is_optional) for row in rows]
    prompts, columns = [codec.like_training(prompt) for prompt, _ in given], [others for _, others in given]
    ids, mask = padded([codec.prompt_ids(*row) for row in zip(prompts, columns, strict=True)], "left")
    return Prompts(
        prompt_ids=ids,
        prompt_mask=mask,
        prompts=[_as_rewards_see(prompt) for prompt in prompts],
        columns=columns,
        origins=[f"prompt {number + 1}" for number in range(len(ids))],
        index=torch.arange(len(ids)),
    )


def _as_rewards_see(prompt: Any) -> Prompt:
    """Messages, or one string."""
    return prompt if isinstance(prompt, str) or isinstance(prompt[0], dict) else "".join(prompt)
